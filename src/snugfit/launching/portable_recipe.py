"""Find the local files that a recipe names, and rewrite the recipe for a machine that receives copies of them."""

import glob
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from snugfit.console import note, warn
from snugfit.data.corrections import CURRENT_RULES
from snugfit.data.data_report import DataReport
from snugfit.data.git_history import history_file
from snugfit.data.row_formats import RowFormats
from snugfit.data.sources import find_files
from snugfit.errors import InputError
from snugfit.files.python_functions import MOVE_TO_A_FILE, is_pickled, shown_name
from snugfit.recipe import Recipe
from snugfit.recipe.resolving import DATA_KEYS, HISTORY_PREFIX, path_keys
from snugfit.recipe.schema import Hardware
from snugfit.runs import find_model
from snugfit.runs.python_objects import place_in_run
from snugfit.tasks.task_files import BENCHMARKS, files_beside

_SAVED_DATA_SET_INDEXES = ("dataset_dict.json", "state.json")
# Trainers leave these files beside a model. They are not sent, and the pickled arguments may hold an access token.
_TRAINER_STATE = re.compile(r"training_args\.bin|(optimizer|scheduler|scaler|rng_state.*)\.(pt|pth|bin)")


@dataclass
class PortableRecipe:
    """This holds a recipe whose paths point into a bundle, which is a zip archive of the recipe's local files.

    `files` maps each path in the bundle to the file on this machine. The bundle is unpacked beside the recipe.
    """

    recipe: Recipe
    files: dict[str, Path] = field(default_factory=dict)

    def tree(self) -> dict[str, Any]:
        """Return the keys that the user set, as nested dictionaries. The other machine chooses `output` itself."""
        tree = self.recipe.model_dump(mode="json", exclude_unset=True, exclude={"output"})
        return {key: value for key, value in tree.items() if value != {}}


def local_part(value: str) -> tuple[Path, str] | None:
    """Split a recipe value into its local path and what follows it, such as `:function` in `file.py:function`.

    Loading a recipe makes every local path absolute. Any other value is a Hub id or a built-in name, and gives None.
    """
    match = re.fullmatch(r"(.+\.(?:py|pickle))(:[\w.]+)", value)
    path, rest = (Path(match[1]), match[2]) if match else (Path(value), "")
    return (path, rest) if path.is_absolute() else None


def make_portable(recipe: Recipe) -> PortableRecipe:
    """List the recipe's local files for a zip archive, and rewrite the recipe's paths to point into that archive."""
    files: dict[str, Path] = {}
    places: dict[Path, PurePosixPath] = {}  # A file that the recipe names twice is sent once.

    def relocate(key: str, value: str, label: str) -> str:
        """Add the files that `value` names to the archive under inputs/`label`, and return the rewritten value."""
        if key in DATA_KEYS and value.startswith(HISTORY_PREFIX):  # Only the rows are sent, and not the repository.
            rows = history_file(value.removeprefix(HISTORY_PREFIX), recipe.data)
            files[sent := f"inputs/{label}/{rows.name}"] = rows
            return HISTORY_PREFIX + sent
        if is_pickled(value):
            _check_pickled(key, value)
        local = local_part(value)
        if local is None:
            is_benchmark = recipe.objective.rows_are_prompts and value.partition(":")[0].lower() in BENCHMARKS
            if key in DATA_KEYS and "/" not in value and not is_benchmark:
                raise InputError(f"`{key}`: {value} does not exist. Give a file, a folder, or a Hub id as owner/name.")
            return value
        path, rest = local
        if key == "objective.teacher" and path.is_dir():
            source = find_model(path)
            if source.adapter:
                raise InputError(
                    f"`{key}`: {path} is an adapter, which cannot be sent. Export it merged, and name that."
                )
            path = Path(source.base)
        if key == "tuning.adapter" and path.is_dir():
            path = find_model(path).adapter or path
        root = next(part for part in (path, *path.parents) if part.exists()) if key in DATA_KEYS else path
        found = _data_files(recipe, key, path, root) if key in DATA_KEYS else _other_files(key, path)
        place = PurePosixPath("inputs", label, place_in_run(root) or root.name)
        place = places.setdefault(root, place) if root.is_file() else place
        files.update({str(place / file.relative_to(root).as_posix()): file for file in found})
        if key == "eval.tasks" or (key in DATA_KEYS and recipe.objective.rows_are_tasks):
            for file in found:
                beside = (place / file.relative_to(root).as_posix()).parent
                files.update({str(beside / name): needed for name, needed in _needed_by_tasks(key, file).items()})
        return f"{place / path.relative_to(root).as_posix()}{rest}"

    changes: dict[str, Any] = {}
    for key in sorted(path_keys(recipe) - {"output"}):
        if isinstance(given := recipe.get(key), str):
            changes[key] = relocate(key, given, key)
        elif given:
            changes[key] = [relocate(key, value, f"{key}.{index}") for index, value in enumerate(given, 1)]
    return PortableRecipe(recipe.replace(changes), files)


def without_this_machine(recipe: Recipe) -> Recipe:
    """Return the recipe without the `hardware` settings that describe the local machine.

    If `hardware.gpu` names a card, the settings are taken to describe the remote machine, and all are kept.
    """
    given, usual = recipe.hardware, Hardware()
    if given.gpu.lower() not in ("auto", "cpu"):
        return recipe
    kept = {"count": given.count} if given.gpu.lower() == "auto" and given.count != "auto" else {}
    if left := [f"hardware.{key}" for key, value in given if value != getattr(usual, key) and key not in kept]:
        names = ", ".join(left)
        note(f"These keys describe this machine and are not sent: {names}. Name a card in hardware.gpu to send them.")
    return recipe.replace({"hardware": kept})


def _check_pickled(key: str, location: str) -> None:
    """Refuse a callable that has no copy to send, and say what the other machine needs to load one that has."""
    path, subject = Path(location.rpartition(":")[0]), f"`{key}`: {shown_name(location)} was given as a Python object"
    if not path.is_file():
        raise InputError(f"{subject}, and has no copy that could be sent. {MOVE_TO_A_FILE}")
    version = path.read_bytes().partition(b"\n")[0][:20].decode(errors="replace")
    warn(f"{subject}. The other machine can run it only if it has {version} too. If it has not: {MOVE_TO_A_FILE}")


def _data_files(recipe: Recipe, key: str, path: Path, root: Path) -> list[Path]:
    """Return the data files under `path` that training would read.

    No other file is uploaded, so a source tree's secrets and ignored files stay on the local machine.
    """
    report = DataReport()
    knows = RowFormats(recipe.data, vocabulary=0).knows
    sources = find_files(recipe.data, str(path), key.removeprefix("data."), knows, report, CURRENT_RULES)
    found = [file.path for file in sources]
    found += [file.reward_file for file in sources if file.reward_file and file.reward_file.is_relative_to(root)]
    for warning in report.warnings():
        note(warning)
    if not found:
        kind = "matches" if glob.has_magic(str(path)) else "holds"
        raise InputError(f"`{key}`: {path} {kind} no training data. Name other files.")
    saved = {folder for file in found if file.suffix == ".arrow" for folder in file.parents[:2]}
    indexes = (folder / name for folder in sorted(saved) for name in _SAVED_DATA_SET_INDEXES)
    return found + [file for file in indexes if file.is_file() and file.is_relative_to(root)]


def _needed_by_tasks(key: str, file: Path) -> dict[str, Path]:
    """Return the files that the tasks in `file` refer to, keyed by their paths relative to the folder of `file`."""
    folder, needed = file.resolve().parent, files_beside(file)
    if outside := [path for path in needed if not path.resolve().is_relative_to(folder)]:
        raise InputError(f"`{key}`: the tasks need {outside[0]}, which cannot be sent. Move it into {folder}.")
    return {path.resolve().relative_to(folder).as_posix(): path for path in needed}


def _other_files(key: str, path: Path) -> list[Path]:
    """Return the files to send for a recipe key that is not data, such as a model, an adapter or a task file."""
    needed = {"model": "config.json", "objective.teacher": "config.json", "tuning.adapter": "adapter_config.json"}.get(
        key
    )
    if not path.exists():
        raise InputError(f"`{key}`: {path} does not exist, so it cannot be sent. Check the path.")
    if needed and not (path / needed).is_file():
        raise InputError(f"`{key}`: {path} has no {needed}. Give a folder that has one, or a Hub id.")
    if path.is_file():
        return [path]
    # A folder that is neither a model nor an adapter holds KernelBench problems.
    files = [*path.glob("*"), *path.glob("additional_chat_templates/*")] if needed else list(path.glob("*.py"))
    files = [
        file for file in files if file.is_file() and file.name[0] != "." and not _TRAINER_STATE.fullmatch(file.name)
    ]
    if not files:
        raise InputError(f"`{key}`: {path} is neither a file nor a folder of problems. Give a file.")
    return sorted(files)
