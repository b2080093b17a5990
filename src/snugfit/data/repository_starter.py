"""Choose what `snugfit init` writes for a repository, so that there is no length, share or rate to guess."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from snugfit.data.git import Git, top_folder
from snugfit.recipe.resolving import HISTORY_PREFIX, build_recipe, nest, not_overridden
from snugfit.recipe.schema import Recipe

_MODEL = "Qwen/Qwen2.5-Coder-1.5B"  # a base model that can infill, and is quick enough to follow typing
_CHARACTERS_PER_ROW = 3000
_FEWEST_STEPS, _BATCH_SIZES = 400, (16, 8, 4, 2)
_KEYS_OF_STEP_SIZE = {"tuning.rank", "tuning.alpha", "tuning.adapter", "train.learning_rate"}


def repository_keys(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys for tuning an editor's model on `data.train`, or none if that is not a folder of source code."""
    source = chosen.get("data.train")
    if not (isinstance(source, str) and (folder := _folder_of(source))):
        return {}
    # These are slow to import, and `init` needs them only for a folder.
    from snugfit.data.data_report import DataReport
    from snugfit.data.git_history import history_named
    from snugfit.data.questions import formats_for
    from snugfit.data.reading_rules import DEFAULT_RULES
    from snugfit.data.sources import find_files
    from snugfit.tasks.languages import language_of

    recipe = build_recipe(nest({"model": _MODEL}), None, chosen)
    if not recipe.objective.record.is_supervised:
        return {}
    keys: dict[str, Any] = {"model": _MODEL}
    if recipe.data.rows == "next_edit":
        rows = int(Git(folder).run("rev-list", "--count", "HEAD", "--"))  # A commit gives about one row.
    elif history_named(source, recipe.data):
        return {}
    else:
        knows = formats_for(recipe, vocabulary=0).knows
        files = find_files(recipe.data, source, "train", knows, DataReport(), DEFAULT_RULES)
        if not any(file.is_code and language_of(file.name) for file in files):
            return {}
        rows = sum(file.path.stat().st_size // _CHARACTERS_PER_ROW + 1 for file in files)
        keys["data.max_length"] = 2048
        if rows < _BATCH_SIZES[-1] * _FEWEST_STEPS:
            keys |= _keys_for_little_code(recipe, chosen)
    # A small repository needs small batches, or its run would end after a few steps.
    keys["train.batch_size"] = next((size for size in _BATCH_SIZES if rows >= size * _FEWEST_STEPS), _BATCH_SIZES[-1])
    return keys | {"data.rows": recipe.data.rows, "data.exclude": list(recipe.data.exclude)}


def _keys_for_little_code(recipe: Recipe, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Make up for a short run with a second pass and larger steps, unless the user has chosen their number or size."""
    keys = not_overridden({"train.epochs": 2}, chosen)
    if recipe.tuning_method.has_adapter and not chosen.keys() & _KEYS_OF_STEP_SIZE:
        # With the automatic rate, this doubles the size of a step. Unlike a fixed rate, it follows the model's width.
        keys["tuning.alpha"] = 128
    return keys


def _folder_of(source: str) -> Path | None:
    """Return the folder that an entry of `data.train` names, with or without `git:`, if it names one."""
    path = Path(source.removeprefix(HISTORY_PREFIX))
    return path if path.is_absolute() and path.is_dir() else None


def beside_repository(source: str, place: Path) -> Path | None:
    """If `place` is inside the repository that `source` names, return a folder beside it to write into instead."""
    folder = _folder_of(source)
    assert folder
    top = (top_folder(folder) or folder).resolve()
    return top.with_name(f"{top.name}-tuning") if place.resolve().is_relative_to(top) and top.name else None
