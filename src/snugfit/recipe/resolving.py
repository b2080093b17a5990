"""Combine a recipe file and `key=value` overrides into a validated recipe with absolute paths."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from snugfit.console import note
from snugfit.errors import InputError
from snugfit.files.decoding import COMPRESSION_SUFFIXES
from snugfit.files.rows import DATA_SUFFIXES
from snugfit.recipe.mistakes import TEXT_KEYS, describe, key_suggestion
from snugfit.recipe.objective_records import SERVER_KEYS
from snugfit.recipe.rules import check_rules
from snugfit.recipe.schema import KEYS, SECTIONS, Recipe
from snugfit.recipe.yaml_text import parse_yaml, read_yaml

Overrides = Sequence[str] | Mapping[str, Any]
RecipeSource = Recipe | str | os.PathLike[str]

_LOCAL_PATHS = {"output", "chat_template"}
DATA_KEYS = {"data.train", "data.validation", "data.test"}
HISTORY_PREFIX = "git:"  # A source of data that begins like this is the commits of the repository that follows.
_HUB_ID_OR_PATHS = {"model", "tuning.adapter", "objective.teacher", *DATA_KEYS}
_TASK_NAME_OR_PATHS = {"data.decontaminate", "eval.tasks"}
FUNCTION_KEYS = {"objective.reward", "objective.tools"}  # file.py:name, or the name of a built-in one
PATH_KEYS = _LOCAL_PATHS | _HUB_ID_OR_PATHS | _TASK_NAME_OR_PATHS | FUNCTION_KEYS
_FILE_SUFFIXES = DATA_SUFFIXES | COMPRESSION_SUFFIXES | {".txt", ".xlsx"}
_RUN_LENGTHS = {"train.epochs", "train.steps", "train.tokens"}
_MAPPINGS = ("model_overrides.", "chat_template_kwargs.", "data.where.")  # An override may set one entry of these.
_OVERRIDE = "Override"
_SEE_KEYS = " docs/recipe.md lists the keys."


def load_recipe(path: str | os.PathLike[str] | None = None, overrides: Overrides = ()) -> Recipe:
    """Read a recipe. `overrides` replace the file's values, and are `key=value` strings or a mapping of dotted keys."""
    file = None if path is None else Path(path)
    return check_rules(build_recipe(read_yaml(file) if file else {}, file, overrides))


def path_keys(recipe: Recipe) -> set[str]:
    """Return the keys that can hold a path, apart from `objective` keys that this recipe's objective does not take."""
    own = {f"objective.{key}" for key in recipe.objective.record.keys}
    return {key for key in PATH_KEYS if key in own or not key.startswith("objective.")}


def build_recipe(tree: Any, file: Path | None, overrides: Overrides = ()) -> Recipe:
    """Build a validated recipe from `tree`, the parsed YAML of `file`, and from the overrides.

    Relative paths in `tree` are resolved against the file's folder.
    """
    folder = file.parent if file else Path()
    written = {key: _absolute_path(key, value, folder) for key, value in dotted_values(tree, str(file)).items()}
    given = read_overrides(overrides)
    values = not_overridden(written, given)
    places = dict.fromkeys(values, str(file)) | dict.fromkeys(given, _OVERRIDE)
    for key, value in given.items():
        values[key] = value
        for prefix in filter(key.startswith, _MAPPINGS):
            mapping, path = prefix.removesuffix("."), key.removeprefix(prefix).split(".")
            values[mapping] = _set_nested(values.get(mapping), path, values.pop(key))

    if not values.get("model"):
        if file is None and Path("recipe.yaml").is_file():
            raise InputError("No model is named. To use the recipe.yaml in this folder, add its name to the command.")
        raise InputError("No model is named. Add `model: <hub id or folder>` to the recipe, or pass model=<…>.")
    if values.get("output") is None:
        name = file.stem if file else Path(str(values["model"])).name
        values["output"] = os.path.abspath(folder / "runs" / name)  # noqa: PTH100 (symbolic links stay as given)
    try:
        return Recipe.model_validate(nest(values))
    except ValidationError as error:
        raise InputError(describe(error, values, places)) from None


def read_overrides(overrides: Overrides) -> dict[str, Any]:
    """Parse overrides into a dictionary of dotted keys and values. If a key is given twice, its last value wins."""
    if isinstance(overrides, str):
        overrides = [overrides]
    pairs = overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides)
    return {key: _absolute_path(key, value, Path()) for pair in pairs for key, value in _flatten(*pair, _OVERRIDE)}


def not_overridden(values: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `values` that the overrides in `given` do not replace.

    `train.epochs`, `train.steps` and `train.tokens` all set the run's length, so overriding one removes all three.
    Overriding where responses are sampled removes the keys that described the server before.
    """
    replaced = given.keys() | (_RUN_LENGTHS if given.keys() & _RUN_LENGTHS else set())
    if given.get("objective.sampler") == "local":
        replaced |= {f"objective.{key}" for key in (*SERVER_KEYS, "sample_ahead")}
    elif given.get("objective.sampler_url"):
        replaced |= {f"objective.{key}" for key in SERVER_KEYS}
    return {key: value for key, value in values.items() if key not in replaced}


def nest(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn dotted keys into nested dictionaries, so that {"train.epochs": 2} becomes {"train": {"epochs": 2}}."""
    tree: dict[str, Any] = {}
    for key, value in values.items():
        tree = _set_nested(tree, key.split("."), value)
    return tree


def _set_nested(tree: Any, path: list[str], value: Any) -> Any:
    """Return a copy of the nested dictionaries `tree` in which the keys in `path` lead to `value`."""
    if not path:
        return value
    tree = tree if isinstance(tree, dict) else {}
    return tree | {path[0]: _set_nested(tree.get(path[0]), path[1:], value)}


def dotted_values(tree: Any, place: str) -> dict[str, Any]:
    """Return the values of a parsed recipe file by dotted key. `place` names the file in errors."""
    if not isinstance(tree, dict | None):
        raise InputError(f"{place} is not a recipe: it must hold `key: value` lines. `snugfit init` writes one.")
    values: dict[str, Any] = {}
    for name, section in (tree or {}).items():
        for key, value in _flatten(str(name), section, place):
            if key in values:
                raise InputError(f"{place}: `{key}` is given twice. Keep one.")
            values[key] = value
    return values


def _flatten(key: str, value: Any, place: str) -> Iterator[tuple[str, Any]]:
    """Yield the dotted keys and values under `key`, and refuse a key that recipes do not have."""
    if key in KEYS or key.startswith(_MAPPINGS):
        yield key, value
    elif isinstance(value, Mapping) and (value or key in SECTIONS):
        for name, inner in value.items():
            yield from _flatten(f"{key}.{name}", inner, place)
    elif key not in SECTIONS:
        raise InputError(f"{place}: `{key}` is not a recipe key.{key_suggestion(key) or _SEE_KEYS}")
    elif value is not None:
        first = next(iter(SECTIONS[key].model_fields))
        raise InputError(f"{place}: `{key}` is a section and takes no value. Set a key in it, such as `{key}.{first}`.")


def _parse_override(override: str) -> tuple[str, Any]:
    """Split `key=value`, and parse the value as YAML unless the key takes plain text or a path."""
    key, equals, text = override.partition("=")
    key = key.strip()
    if not equals or not key:
        raise InputError(f"`{override}` is not an override. Write key=value, such as train.epochs=2.")
    if not text.strip():
        raise InputError(f"The override `{override}` has no value. Give one, or write {key}=null.")
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    if not is_quoted and text != "null":
        # YAML would read the template `{code}` as a mapping, the glob `*.json` as an alias, and cut a path at ` #`.
        if key in TEXT_KEYS:
            if "\\n" in text:
                note(f"In the override of {key}, \\n is read as a line break.")
            return key, text.replace("\\n", "\n")
        if key in PATH_KEYS and not text.startswith("["):
            return key, text
    return key, parse_yaml(text, f"The override `{override}`")


def _absolute_path(key: str, value: Any, folder: Path) -> Any:
    """If `key` takes paths, resolve `value` against `folder`. Hub ids and other values are returned unchanged."""
    if key == "objective.sampler_command" and isinstance(value, str) and "/" in value:
        return str((folder / Path(value).expanduser()).absolute())
    if key not in PATH_KEYS:
        return value
    if isinstance(value, list | tuple):
        if value and isinstance(value[0], Mapping | list):  # These are rows, and not the names of files.
            return value
        return [_absolute_path(key, item, folder) for item in value]
    if key in FUNCTION_KEYS and not (isinstance(value, str) and re.search(r"\.(py|pickle):", value)):
        return value
    if key in DATA_KEYS and isinstance(value, str) and value.startswith(HISTORY_PREFIX):
        repository = value.removeprefix(HISTORY_PREFIX)
        is_url = re.match(r"//|\w+://|git@", repository)
        return value if is_url else HISTORY_PREFIX + os.path.abspath(folder / Path(repository).expanduser())  # noqa: PTH100
    if not isinstance(value, str | os.PathLike) or value == "":
        return value
    if key == "objective.teacher" and str(value).startswith(("openai:", "ollama:")):
        return value
    path = folder / Path(value).expanduser()
    if key in _LOCAL_PATHS | FUNCTION_KEYS or not _could_be_hub_id(value) or os.path.lexists(path):
        return os.path.abspath(path)  # noqa: PTH100 (symbolic links stay as given)
    return value


def _could_be_hub_id(value: str | os.PathLike[str]) -> bool:
    looks_like_one = isinstance(value, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(:[\w.:-]+)?", value)
    return bool(looks_like_one) and Path(value).suffix.lower() not in _FILE_SUFFIXES
