"""Decide whether a folder is a data set or a source tree, and which of a data set's files hold its rows."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from snugfit.data.data_report import DataReport
from snugfit.data.own_output import has_dump, is_own_output
from snugfit.data.reading_rules import Rules
from snugfit.data.repository import why_skipped
from snugfit.data.split_names import SPLIT_NAMES
from snugfit.errors import InputError
from snugfit.files.rows import DATA_SUFFIXES, KnowsColumns, data_suffix, read_rows

_ABOUT_DATA = re.compile(r"(readme|licen[cs]e|notice|citation).*", re.IGNORECASE)
# Operating systems, Office and the `datasets` library leave these beside the data.
_LEFT_BY_PROGRAMS = re.compile(
    r"\..*|~\$.*|thumbs\.db|desktop\.ini|__macosx|.*zone\.identifier|dataset_infos?\.json|manifest\.json", re.IGNORECASE
)
_NOTES_SUFFIXES = {".md", ".txt", ".rst", ".log", ".md5", ".sha256"}
_UNREAD_SUFFIXES = {".xlsx", ".xls", ".ods", ".zip"}
_MOST_STRAYS = 5  # A folder with more text files than this beside its data is a source tree.


def data_files_in(folder: Path, knows: KnowsColumns, report: DataReport, rules: Rules) -> list[Path]:
    """Return the files that hold a data set's rows, or an empty list if the folder is a source tree."""
    data, others, texts = [], [], []
    for path in _files_under(folder):
        if data_suffix(path) in DATA_SUFFIXES:
            data.append(path)
        else:
            others.append(path)
            if path.is_file() and why_skipped(path, rules) is None:
                texts.append(path)
            if len(texts) > _MOST_STRAYS:
                return []

    if has_dump(folder) and not data and all(path.suffix.lower() in _NOTES_SUFFIXES for path in texts):
        return [folder / f"{name}.jsonl" for name in SPLIT_NAMES]  # There is nothing else that the user could mean.
    if not (data or texts):  # Reading a workbook says how to save it, which is better than training on a README.
        return sorted(path for path in others if path.suffix.lower() in _UNREAD_SUFFIXES)

    # A JSON file with one object that is not a row holds settings or statistics. If there is nothing else, it is read
    # all the same, so that the error lists its keys.
    settings = {path for path in data if _is_settings(path, knows)}
    rows = sorted(set(data) - settings)
    if any(path.suffix.lower() not in _NOTES_SUFFIXES for path in texts):
        # This may be a small program with fixtures, or a data set with the script that made it.
        is_data = any(_looks_like_training_data(path, folder, knows) for path in rows)
    else:
        is_data = bool(rows or not texts)
    if not is_data:
        return []
    if rows:
        _warn_of_left_out(sorted([*others, *settings]), report)
    return rows or ([] if others else sorted(settings))


def without_companions(matches: list[Path], report: DataReport) -> list[Path]:
    """Remove files such as READMEs and licences from a glob's matches, if the glob also matches data files."""
    if not any(data_suffix(path) in DATA_SUFFIXES - {".json"} for path in matches):
        return matches
    _warn_of_left_out([path for path in matches if _is_companion(path.name)], report)
    return [path for path in matches if not _is_companion(path.name)]


def split_of(path: Path) -> str | None:
    """Return the split that a word in the path names, such as "validation" for dev-01.jsonl, or None."""
    words = set(re.findall("[a-z]+", str(path).lower()))
    return next((split for split, names in SPLIT_NAMES.items() if words & names), None)


def _files_under(folder: Path) -> Iterator[Path]:
    """Yield the files under `folder`, except READMEs, licences, and what snugfit and other programs leave.

    A subfolder that is a symbolic link or is unreadable is not entered. Its own path is yielded instead.
    """
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _LEFT_BY_PROGRAMS.fullmatch(name)]
        folders[:] = [name for name in folders if not is_own_output(Path(parent, name))]
        inner = (Path(parent, name) for name in folders)
        yield from (path for path in inner if path.is_symlink() or not os.access(path, os.R_OK | os.X_OK))
        files = (Path(parent, name) for name in names if not _is_companion(name))
        yield from (path for path in files if not is_own_output(path))


def _is_companion(name: str) -> bool:
    """Return whether a file of this name describes the data, or was left beside it by another program."""
    is_about_data = _ABOUT_DATA.fullmatch(name) and data_suffix(Path(name)) not in DATA_SUFFIXES
    return bool(is_about_data or _LEFT_BY_PROGRAMS.fullmatch(name))


def _is_settings(path: Path, knows: KnowsColumns) -> bool:
    rows = _first_rows(path, knows) if data_suffix(path) == ".json" else []
    return len(rows) == 1 and isinstance(rows[0], dict) and not knows(rows[0])


def _looks_like_training_data(path: Path, folder: Path, knows: KnowsColumns) -> bool:
    """Return whether a file shows at least two of three signs of being training data.

    The signs are that its path contains "train" or "training", that it is in `folder` itself and not in a subfolder,
    and that its first rows have the columns of a known row format, which the function `knows` decides.
    """
    has_known_columns = any(isinstance(row, dict) and knows(row) for row in _first_rows(path, knows))
    return sum([split_of(path.relative_to(folder)) == "train", path.parent == folder, has_known_columns]) >= 2


def _first_rows(path: Path, knows: KnowsColumns) -> list[object]:
    try:
        return [row for _, row in islice(read_rows(path, knows, lambda _: None), 2)] if path.is_file() else []
    except InputError:
        return []  # If the file is used, reading all of it will report what is wrong.


def _warn_of_left_out(paths: list[Path], report: DataReport) -> None:
    if paths:
        names = ", ".join(map(str, paths[:_MOST_STRAYS]))
        report.warn(f"Files beside the data that are not read as rows are left out: {len(paths)}, such as {names}.")
