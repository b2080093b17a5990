"""Find the local files that a recipe names, and rewrite the recipe for a machine that receives copies of them."""

import glob
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from snugfit.console import note, warn
from snugfit.data.data_report import DataReport
from snugfit.data.file_ages import AGES_FILE, ages_of_files
from snugfit.data.formats import RowFormats
from snugfit.data.git_history import history_file, history_named
from snugfit.data.logs.harbor import files_beside
from snugfit.data.own_output import matches_of
from snugfit.data.questions import names_tasks
from snugfit.data.reading_rules import DEFAULT_RULES, Rules
from snugfit.data.repository import has_secret_name, project_files
from snugfit.data.sources import find_files
from snugfit.errors import InputError
from snugfit.files.python_functions import MOVE_TO_A_FILE, is_pickled, shown_name
from snugfit.launching.outbox import Outbox
from snugfit.recipe import Recipe
from snugfit.recipe.resolving import DATA_KEYS, HISTORY_PREFIX, path_keys
from snugfit.recipe.schema import Hardware
from snugfit.runs import find_model
from snugfit.runs.python_objects import place_in_run
from snugfit.tasks.databases import databases_in
from snugfit.tasks.formats import USUAL_COLUMNS
from snugfit.tasks.formats.harbor import task_folders
from snugfit.tasks.sql_folders import question_files
from snugfit.tasks.task_files import is_benchmark, task_rows

_TASK_KEYS = {"eval.tasks", "data.decontaminate"}
_SAVED_DATA_SET_INDEXES = ("dataset_dict.json", "state.json")
# Trainers leave these files beside a model. They are not sent, and the pickled arguments may hold an access token.
_TRAINER_STATE = re.compile(r"training_args\.bin|(optimizer|scheduler|scaler|rng_state.*)\.(pt|pth|bin)")


@dataclass
class PortableRecipe:
    """A recipe whose paths point into a bundle, which is a zip archive of the recipe's local files.

    The bundle is unpacked beside the recipe.
    """

    recipe: Recipe
    outbox: Outbox

    @property
    def files(self) -> dict[str, Path]:
        """Return the file on this machine for each path in the bundle."""
        return self.outbox.files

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


def make_portable(recipe: Recipe, rules: Rules = DEFAULT_RULES) -> PortableRecipe:
    """List the recipe's local files for a zip archive, and rewrite the recipe's paths to point into that archive."""
    packer = _Packer(recipe, rules)
    changes: dict[str, Any] = {}
    for key in sorted(path_keys(recipe) - {"output"}):
        if isinstance(given := recipe.get(key), str):
            changes[key] = packer.relocate(key, given, key)
        elif given:
            changes[key] = [packer.relocate(key, value, f"{key}.{index}") for index, value in enumerate(given, 1)]
    portable = PortableRecipe(packer.outbox.recipe_to_send(recipe.replace(changes)), packer.outbox)
    packer.outbox.warn_of_secrets()
    return portable


class _Packer:
    """Puts the files that each value of a recipe names into the outbox."""

    def __init__(self, recipe: Recipe, rules: Rules) -> None:
        self._recipe, self._rules, self.outbox = recipe, rules, Outbox(recipe)
        # A file that the recipe names twice is sent once, or else once as data and once for its other uses.
        self._places: dict[tuple[Path, bool], PurePosixPath] = {}

    def relocate(self, key: str, value: str, label: str) -> str:
        """Add the files that `value` names to the archive under inputs/`label`, and return the rewritten value."""
        # Only the rows of a history are sent, and not the repository.
        if key in DATA_KEYS and (repository := history_named(value, self._recipe.data)) is not None:
            rows = history_file(repository, self._recipe.data, self._rules)
            self.outbox.add_rows(sent := f"inputs/{label}/{rows.name}", rows, lambda names: "commit" in names)
            return HISTORY_PREFIX + sent
        if is_pickled(value):
            _check_pickled(key, value)
        local = local_part(value)
        if local is None:
            names_benchmark = self._recipe.objective.rows_are_prompts and is_benchmark(value)
            if key in DATA_KEYS and "/" not in value and not names_benchmark:
                raise InputError(f"`{key}`: {value} does not exist. Give a file, a folder, or a Hub id as owner/name.")
            return value
        path, rest = _weights_in(key, local[0]), local[1]
        root = next(part for part in (path, *path.parents) if part.exists()) if key in DATA_KEYS else path
        place = PurePosixPath("inputs", label, place_in_run(root) or root.name)
        place = self._places.setdefault((root, key in DATA_KEYS), place) if root.is_file() else place
        if key in _TASK_KEYS or (key in DATA_KEYS and names_tasks(value, self._recipe)):
            self._add_tasks(key, path, root, place)
        elif key in DATA_KEYS:
            self._add_data(key, path, root, place)
        elif is_pickled(value):
            self.outbox.add_function(str(place), path)
        else:
            for file in _other_files(key, path):
                if file != path and has_secret_name(file):
                    self.outbox.left_out[file] = "secret"
                else:
                    self.outbox.add_file(_inside(place, file, root), file)
        return f"{_inside(place, path, root)}{rest}"

    def _add_data(self, key: str, path: Path, root: Path, place: PurePosixPath) -> None:
        """Add the files under `path` that training would read, and no others."""
        report, knows = DataReport(), RowFormats(self._recipe.data, vocabulary=0).knows
        sources = find_files(self._recipe.data, str(path), key.removeprefix("data."), knows, report, self._rules)
        for warning in report.warnings():
            note(warning)
        if not sources:
            kind = "matches" if glob.has_magic(str(path)) else "holds"
            raise InputError(f"`{key}`: {path} {kind} no training data. Name other files.")
        for source in sources:
            if source.is_code:  # One with a secret has been skipped.
                self.outbox.add_as_it_is(_inside(place, source.path, root), source.path)
            else:
                for file in source.parts:
                    self.outbox.add_rows(_inside(place, file, root), file, knows)
                self._add_databases(key, source.path, source.rows or [], _inside(place, source.path, root))
        if names := [source.name for source in sources if source.is_code and source.root == root]:
            ages = ages_of_files(root, report)
            if known := {name: ages[name] for name in names if name in ages}:
                self.outbox.add_text(str(place / AGES_FILE), json.dumps(known))
        saved = {folder for source in sources if source.path.suffix == ".arrow" for folder in source.path.parents[:2]}
        indexes = (folder / name for folder in sorted(saved) for name in _SAVED_DATA_SET_INDEXES)
        for file in (*(file for source in sources for file in files_beside(source.path)), *indexes):
            if file.is_file() and file.is_relative_to(root):
                self.outbox.add_file(_inside(place, file, root), file)

    def _add_tasks(self, key: str, path: Path, root: Path, place: PurePosixPath) -> None:
        named = matches_of(str(path)) if key in DATA_KEYS and not path.exists() else []
        split = key.removeprefix("data.") if key in DATA_KEYS else "validation"
        if any(task_folders(name) for name in named or [path] if name.is_dir()):
            raise InputError(
                f"`{key}`: {path} holds Harbor's tasks, which are not sent, since they need containers or your keys "
                "to Harbor's back end. Run `snugfit train` on a machine that has those."
            )
        for file in (
            file for name in named or [path] for file in question_files(name, split) or _other_files(key, name)
        ):
            sent = _inside(place, file, root)
            if file.suffix == ".py":  # a problem of KernelBench
                self.outbox.add_file(sent, file)
                continue
            add = self.outbox.add_rows if key in DATA_KEYS else self.outbox.add_tasks
            add(sent, file, _names_a_task)
            rows = task_rows(str(file))
            self._add_databases(key, file, rows, sent)  # Even reading a task takes its database's schema.
            if key != "data.decontaminate":
                self._add_needed_by_tasks(key, file, [row for _, row in rows], PurePosixPath(sent).parent)

    def _add_databases(self, key: str, file: Path, rows: list[tuple[str, Any]], sent: str) -> None:
        """Add the databases that the `rows` of `file` name, beside the place `sent` at which that file is sent."""
        folder = file.resolve().parent
        needed = (row for _, row in rows if not (key in DATA_KEYS and self.outbox.is_excluded(row)))
        for path in map(Path, databases_in(needed)):
            if not Path(os.path.normpath(path)).is_relative_to(folder):
                raise InputError(f"`{key}`: the tasks need {path}, which cannot be sent. Move it into {folder}.")
            self.outbox.add_file(_inside(PurePosixPath(sent).parent, Path(os.path.normpath(path)), folder), path)
            if path in self.outbox.left_out:
                raise InputError(
                    f"`{key}`: the tasks need {path}, which seems to hold a secret and is not sent. Take the secret "
                    "out, or set data.secrets=warn to send it."
                )

    def _add_needed_by_tasks(self, key: str, file: Path, rows: list[dict[str, Any]], place: PurePosixPath) -> None:
        """Add the `check` functions and the repositories that the tasks in `file` name. `place` is its folder."""
        folder = file.resolve().parent
        if key in DATA_KEYS:
            rows = [row for row in rows if not self.outbox.is_excluded(row)]
        projects = [row for row in rows if row.get("fail_to_pass")]
        if needed := next((row["dependencies"] for row in projects if row.get("dependencies")), None):
            raise InputError(
                f"`{key}`: the tasks need {needed[0]}, which is not sent. Make them on the other machine, and train "
                "there."
            )
        if python := next((row["python"] for row in projects if row.get("python")), None):
            warn(f"`{key}`: {python} is not sent. The tests will run with snugfit's Python, which needs their imports.")
        repositories = {Path(row["repository"]) for row in rows if isinstance(row.get("repository"), str)}
        functions = {Path(row["check"].rpartition(":")[0]) for row in rows if ".py:" in str(row.get("check"))}
        for path in sorted(repositories | functions):
            if not path.exists():
                raise InputError(f"`{key}`: the tasks need {path}, which does not exist. Check the path.")
            if not path.resolve().is_relative_to(folder):
                raise InputError(f"`{key}`: the tasks need {path}, which cannot be sent. Move it into {folder}.")
        for function in sorted(functions):
            self.outbox.add_file(_inside(place, function.resolve(), folder), function)
        for repository in sorted(repositories):
            reasons = dict(project_files(repository.resolve()))
            for path, reason in reasons.items():
                # A link is sent as a copy of its target, provided that the target is sent too.
                if reason is None or (reason == "link" and reasons.get(path.resolve(), "outside") is None):
                    self.outbox.add_file(_inside(place, path, folder), path)
                else:
                    self.outbox.left_out[path] = reason


def _inside(place: PurePosixPath, file: Path, root: Path) -> str:
    """Return the path of a file in the bundle, given that `root` is at `place`."""
    return str(place / file.relative_to(root).as_posix())


def _names_a_task(columns: Iterable[str]) -> bool:
    return not USUAL_COLUMNS.isdisjoint(columns)


def _weights_in(key: str, path: Path) -> Path:
    """Return the folder with the weights, if `key` takes a run folder and `path` is one. Otherwise return `path`."""
    if key == "objective.teacher" and path.is_dir():
        source = find_model(path)
        if source.adapter:
            raise InputError(f"`{key}`: {path} is an adapter, which cannot be sent. Export it merged, and name that.")
        return Path(source.base)
    if key == "tuning.adapter" and path.is_dir():
        return find_model(path).adapter or path
    return path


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
