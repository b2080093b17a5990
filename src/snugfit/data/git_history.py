"""Turn a repository's commits into rows: from a commit's message and the code before it, to its change as a diff.

With `data.rows=next_edit`, a commit gives a few requests for the next edit instead (see next_edits.py).

The rows are written to a file in the cache, oldest first. `git:` followed by such a file reads it in the same way,
which is how a history reaches a rented machine without the repository.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from snugfit.console import ProgressNotes
from snugfit.data.git import Git, top_folder
from snugfit.data.next_edits import ChangedFile, windows_of
from snugfit.data.own_output import HEAD_BYTES, is_in_own_output
from snugfit.data.reading_rules import DEFAULT_RULES, Rules
from snugfit.data.repository import excluder, is_bare_repository, why_path_skipped, why_text_skipped
from snugfit.errors import InputError
from snugfit.files import cache_folder, new_file
from snugfit.files.redacted_copies import marked
from snugfit.files.redacting import kinds_in
from snugfit.files.secret_kinds import PRIVATE_KEY
from snugfit.recipe.resolving import HISTORY_PREFIX
from snugfit.recipe.schema import Data
from snugfit.tasks.languages import language_of
from snugfit.text import did_you_mean

MOST_COMMITS, MOST_FILES, MOST_CHANGED_LINES, MOST_FILE_BYTES = 50_000, 20, 1000, 2**20
MOST_COMMITS_FOR_EDITS, COMMIT_DIGITS = 5000, 12
_FORMAT = 2  # Raise this when the rows change, since it is in the name of their file.
_CHARACTERS_PER_TOKEN = 2.5  # Code has about 3.5, so rows that are sized with this nearly always fit.
_MARGINS = (MOST_FILE_BYTES, 60, 20, 3)  # How many lines around each change may be shown, from the most to the fewest.
_BOT = re.compile(r"\[bot\]|(^|[\s<_-])bot([\s@>_-]|$)|dependabot|renovate|github-actions|pre-commit-ci", re.IGNORECASE)
TRAILER = re.compile(r"^([\w-]+-by|change-id|reviewed-on|git-svn-id|cc): .*\n?", re.IGNORECASE | re.MULTILINE)
_HUNK = re.compile(r"^(@@ -(\d+)(?:,(\d+))? \S+ @@).*", re.MULTILINE)
_FILE_MODES = {"000000", "100644", "100755"}  # absent, plain and executable, as opposed to links and submodules
_DIFF = ("diff-tree", "-r", "-M", "-z", "--raw", "--no-abbrev", "--no-ext-diff", "--no-textconv", "--indent-heuristic")


class _LeftOutError(Exception):
    """A commit is not trained on. The message is the name of the filter that drops it."""


@dataclass(frozen=True)
class _FileChange:
    modes: tuple[str, str]  # Each of these is a pair: before the commit, and after it.
    blobs: tuple[str, str]
    paths: tuple[str, str]


def history_named(name: str, data: Data) -> str | None:
    """Return the repository whose commits an entry of `data.train` stands for, or None if it names something else."""
    if name.startswith(HISTORY_PREFIX):
        return name.removeprefix(HISTORY_PREFIX)
    is_repository = data.rows == "next_edit" and (Path(name, ".git").exists() or is_bare_repository(Path(name)))
    return name if is_repository else None


def history_file(source: str, data: Data, rules: Rules = DEFAULT_RULES) -> Path:
    """Return the file of rows for the repository `source`, which may end in @REVISION. A row fits `data.max_length`.

    A history often holds keys that were deleted later, so the file is redacted unless `data.secrets` asks for them.
    """
    if re.match(r"//|\w+://|git@", source):
        raise InputError(f"git:{source} is a URL, which cannot be read. Clone it, and give git:FOLDER.")
    if Path(source).is_file():
        return Path(source)
    folder, at, revision = source.rpartition("@")
    path, revision = (Path(folder), revision) if at and not Path(source).exists() else (Path(source), "HEAD")
    if not ((path / ".git").exists() or is_bare_repository(path)):
        root = top_folder(path)
        remedy = f" Give git:{root}." if root and path.exists() else did_you_mean(path) or " Check the path."
        raise InputError(f"{path} is not the top folder of a git repository.{remedy}")
    if not shutil.which("git"):
        raise InputError("Reading a repository's history needs git, which is not on the PATH. Install it.")

    are_edits = data.rows == "next_edit"
    with ExitStack() as held:
        redacts = data.removes_secrets and rules.searches_every_column
        history = _History(
            path, round(data.max_length * _CHARACTERS_PER_TOKEN), rules, redacts, excluder(data.exclude), held
        )
        commits = history.commits(revision, MOST_COMMITS_FOR_EDITS if are_edits else MOST_COMMITS)
        # A shallow clone has the same newest commit as a whole one, but fewer commits.
        name = (
            f"{commits[-1][0]}-{len(commits)}-{data.rows if are_edits else data.max_length}-{_FORMAT}-{rules.digest()}"
        )
        if redacts:
            name += "-redacted"
        if data.exclude:
            name += "-" + hashlib.sha256(repr(data.exclude).encode()).hexdigest()[:8]
        file = cache_folder().absolute() / "history" / name / "commits.jsonl"
        file.parent.mkdir(parents=True, exist_ok=True)
        held.enter_context(FileLock(file.with_suffix(".lock")))
        if not file.is_file():
            progress = ProgressNotes()
            with new_file(file) as unfinished, unfinished.open("w", encoding="utf-8") as rows:
                for number, commit in enumerate(commits, start=1):
                    progress.update(f"Reading {path}: {number:,} of {len(commits):,} commits")
                    rows.writelines(json.dumps(row) + "\n" for row in history.rows(*commit, are_edits=are_edits))
    return file


def group_of_commit(commit: str, age: float) -> int:
    """Return the group of a commit's next edits. `age` is below 1, and 0 for the newest, which is held out first."""
    return int(f"{int(age * 2**16):04x}{commit[:COMMIT_DIGITS]}", 16)


def with_prompt_and_answer(row: dict[str, Any]) -> dict[str, Any]:
    """Return a commit's row with a default `prompt` and `completion`, which the recipe's templates may replace."""
    request = f"Make this change, and answer with a unified diff.\n\n{row.get('message')}"
    prompt = "\n\n".join(filter(None, [row.get("code"), request]))
    return row | {"prompt": prompt, "completion": _fenced(str(row.get("diff", "")), "diff")}


class _History:
    """Reads one repository with git. The code and the diff of a row together get about `budget` characters."""

    def __init__(
        self, path: Path, budget: int, rules: Rules, redacts: bool, is_excluded: Callable[[str], bool], held: ExitStack
    ) -> None:
        self._path, self._budget, self._rules, self._redacts = path, budget, rules, redacts
        self._is_excluded, self._git = is_excluded, Git(path)
        self._blobs: Any = held.enter_context(self._git.start("cat-file", "--batch"))

    def commits(self, revision: str, most: int) -> list[list[str]]:
        """Return the hash, parents, author's name and address, and message of each commit, oldest first."""
        options = ("--date-order", "--reverse", f"--max-count={most}", "--encoding=UTF-8")
        form = "--format=%x00%P%x00%an%x00%ae%x00%B%x00"
        output = self._git.run("rev-list", *options, form, "--end-of-options", revision, "--")
        values = output.decode(errors="replace").split("\0")
        if len(values) < 5:
            raise InputError(f"{self._path} has no commits in {revision}. Name another revision.")
        return [[values[at].split()[-1], *values[at + 1 : at + 5]] for at in range(0, len(values) - 1, 5)]

    def rows(
        self, commit: str, parents: str, author: str, address: str, message: str, *, are_edits: bool
    ) -> list[dict[str, Any]]:
        """Return a commit's rows. If it is not to be trained on, there is one, whose `left_out` names the filter."""
        rows: list[dict[str, Any]]
        try:
            if len(parents.split()) != 1:  # Git gives the oldest commit of a shallow clone no parent either.
                raise _LeftOutError("merge_filter" if parents else "first_commit_filter")
            if _BOT.search(f"{author} <{address}>"):
                raise _LeftOutError("bot_filter")
            rows = self._edit_rows(parents, commit) if are_edits else [self._diff_row(parents, commit, message)]
        except _LeftOutError as error:
            return [{"commit": commit, "author": author, "left_out": str(error)}]
        rows = [{"commit": commit, "author": author} | row for row in rows]
        return list(map(marked, rows)) if self._redacts else rows

    def _diff_row(self, parent: str, commit: str, message: str) -> dict[str, Any]:
        subject, _, body = message.strip().partition("\n")
        if not (message := f"{subject}\n{TRAILER.sub('', body)}".strip()):
            raise _LeftOutError("empty_filter")
        files, skipped = self._changed_files(parent, commit, margin=3)
        diff = "".join(file.patch for _, file in files)
        for margin in _MARGINS:
            code = "\n\n".join(
                part for path, file in files for part in _excerpts(path, file.before, file.patch, margin)
            )
            if len(code) + len(diff) + len(message) <= self._budget:
                break
        return {"message": message, "code": code, "diff": diff, "skipped_files": skipped}

    def _edit_rows(self, parent: str, commit: str) -> list[dict[str, Any]]:
        """Return a commit's next edits, as tasks in snugfit's own format."""
        files = [file for _, file in self._changed_files(parent, commit, margin=0)[0]]
        windows = windows_of([file for file in files if file.after and language_of(file.path)], commit)
        if not windows:
            raise _LeftOutError("no_edit_filter")
        return [
            {
                "task_id": f"{commit[:COMMIT_DIGITS]}:{number}:{window.path}",
                "language": language_of(window.path),
                "check": "edit",
                "prompt": window.prompt,
                "current": window.current,
                "reference": window.updated,
            }
            for number, window in enumerate(windows, start=1)
        ]

    def _changed_files(self, parent: str, commit: str, margin: int) -> tuple[list[tuple[str, ChangedFile]], int]:
        """Return the source files that a commit changes, each with its earlier path, and the number of other files.

        Their patches show `margin` lines around each change.
        """
        changes, _ = self._diff(parent, commit)
        if not changes:
            raise _LeftOutError("empty_filter")
        named = self._without_own_output(list(filter(self._may_be_source, changes)), parent, commit)
        if len(named) > MOST_FILES:
            raise _LeftOutError("huge_commit_filter")

        before: dict[str, str] = {}
        after: dict[str, str] = {}
        kept: list[str] = []
        for change in named:
            contents = [self._blob(blob) for blob in change.blobs]
            if any(len(content) > MOST_FILE_BYTES for content in contents):
                raise _LeftOutError("huge_commit_filter")
            texts = [content.decode(errors="surrogateescape") for content in contents]
            if not any(self._is_skipped(text, Path(change.paths[1]).suffix) for text in texts):
                before[change.paths[0]], after[change.paths[1]] = texts
                kept += change.paths
        if not kept:
            raise _LeftOutError("generated_filter")
        shown, patches = self._diff(parent, commit, "--patch", "--text", f"--unified={margin}", "--", *kept)
        if len(re.findall(r"^[+-](?!\+\+ |-- )", "".join(patches), re.MULTILINE)) > MOST_CHANGED_LINES:
            raise _LeftOutError("huge_commit_filter")
        files = []
        for (old, new), patch in zip((change.paths for change in shown), patches, strict=False):
            files.append((old, ChangedFile(new, before.get(old, ""), after.get(new, ""), patch)))
        return files, len(changes) - len(before)

    def _may_be_source(self, change: _FileChange) -> bool:
        is_file = set(change.modes) <= _FILE_MODES
        return is_file and not any(
            why_path_skipped(path, self._rules) or self._is_excluded(path) for path in change.paths
        )

    def _without_own_output(self, changes: list[_FileChange], parent: str, commit: str) -> list[_FileChange]:
        """Leave out the changes to what snugfit wrote, such as a run folder that was committed or deleted."""
        before, after = cache(partial(self._head, parent)), cache(partial(self._head, commit))
        return [
            one
            for one in changes
            if not (is_in_own_output(Path(one.paths[0]), before) or is_in_own_output(Path(one.paths[1]), after))
        ]

    def _head(self, commit: str, path: Path) -> bytes:
        """Return the beginning of a file as it is in a commit, or nothing if it is not there."""
        if "\n" in str(path):  # Git would take this for two requests.
            return b""
        return (self._object(f"{commit}:{path.as_posix()}") or b"")[:HEAD_BYTES]

    def _is_skipped(self, text: str, suffix: str) -> bool:
        # A diff may show some lines of a private key without its first, by which it would be recognised.
        has_key = self._redacts and "PRIVATE KEY" in text and PRIVATE_KEY in kinds_in(text)
        return has_key or why_text_skipped(text, suffix) is not None

    def _diff(self, parent: str, commit: str, *options: str) -> tuple[list[_FileChange], list[str]]:
        """Return the files that a commit changes and, with --patch, the patch of each."""
        values = iter(self._git.run(*_DIFF, parent, commit, *options).decode(errors="replace").split("\0"))
        changes = []
        while (header := next(values, "")).startswith(":"):
            old_mode, new_mode, old_blob, new_blob, status = header[1:].split()
            paths = (first := next(values), next(values) if status[0] == "R" else first)
            changes.append(_FileChange((old_mode, new_mode), (old_blob, new_blob), paths))
        # No model could predict the hashes, and the text after a hunk's numbers depends on git's settings.
        patch = _HUNK.sub(r"\1", re.sub(r"^index .*\n", "", next(values, ""), flags=re.MULTILINE))
        return changes, re.split(r"^(?=diff --git )", patch, flags=re.MULTILINE)[1:]

    def _blob(self, name: str) -> bytes:
        if not name.strip("0"):  # The file does not exist on this side of the commit.
            return b""
        if (content := self._object(name)) is None:
            raise InputError(f"{self._path} lacks the object {name}. Clone it again, without --filter.")
        return content

    def _object(self, name: str) -> bytes | None:
        self._blobs.stdin.write(f"{name}\n".encode())
        self._blobs.stdin.flush()
        # Git's answer ends with the object's size, or with a word such as "missing".
        size = self._blobs.stdout.readline().rpartition(b" ")[2].strip()
        return self._blobs.stdout.read(int(size) + 1)[:-1] if size.isdigit() else None


def _excerpts(path: str, text: str, patch: str, margin: int) -> Iterator[str]:
    """Yield the parts of a file that are within `margin` lines of the patch's hunks, each under a heading."""
    lines = re.findall(r".*\n|.+", text)
    if not lines:
        return
    spans: list[list[int]] = []
    for _, first, count in _HUNK.findall(patch):
        start, end = max(0, int(first) - 1 - margin), min(len(lines), int(first) - 1 + int(count or 1) + margin)
        if spans and start <= spans[-1][1]:
            spans[-1][1] = end
        else:
            spans.append([start, end])
    for start, end in spans:
        heading = path if end - start == len(lines) else f"{path}, lines {start + 1} to {end}"
        yield f"{heading}\n{_fenced(''.join(lines[start:end]))}"


def _fenced(code: str, language: str = "") -> str:
    fence = max(["``", *re.findall("`{3,}", code)], key=len) + "`"
    return f"{fence}{language}\n{code.removesuffix(chr(10))}\n{fence}"
