"""Let a run go on as it began, although snugfit's defaults, or its models on the Hub, have changed since."""

from pathlib import Path
from typing import Any

from snugfit.errors import InputError
from snugfit.recipe import Recipe
from snugfit.runs.run_folder import HUB_KEYS, RunFolder
from snugfit.runs.weight_identity import as_fingerprinted

# What each key meant if it was left out, before release 0.3. `sandbox` must never be here.
_FORMER_DEFAULTS = {
    "data.secrets": "warn",
    "data.overlong": "drop",
    "objective.divergence": "reverse_kl",
    "train.result": "last",
    "eval.max_new_tokens": 512,
}
_LAST_FORMER_RENDERING = 4  # A run keeps this number (see data/corrections.py), so it shows which release began it.


def as_begun(recipe: Recipe) -> Recipe:
    """Return the recipe with which the run in its `output` goes on. If nothing is saved there, it is unchanged.

    A key that the recipe leaves out keeps its former default, if the run began with that. A Hub model whose repository
    has changed is replaced by the cache's folder of the commit that the run began with.
    """
    run = RunFolder(Path(recipe.output))
    if not run.has_weights():
        return recipe
    try:
        begun, fingerprints = run.recipe(), run.record().get("fingerprints", {})
    except InputError:  # `train` says what is wrong with the folder, and other commands do not need it.
        return recipe
    is_from_before = int(fingerprints.get("rendering") or 1) <= _LAST_FORMER_RENDERING
    changes = _former_defaults(recipe, begun) if is_from_before else {}
    for part, key in HUB_KEYS.items():
        if (name := recipe.get(key)) and (location := as_fingerprinted(name, fingerprints.get(part))) != name:
            changes[key] = location
    return recipe.replace(changes) if changes else recipe


def _former_defaults(recipe: Recipe, begun: Recipe) -> dict[str, Any]:
    """Return the former defaults that `recipe` leaves open, and that the run's stored recipe, `begun`, has."""
    former = dict(_FORMER_DEFAULTS)
    if "divergence" not in recipe.objective.record.keys or recipe.objective.name != begun.objective.name:
        del former["objective.divergence"]
    if recipe.train.patience:  # The result has always been the best then.
        del former["train.result"]
    # A stored recipe names every key that its release knew.
    return {
        key: value
        for key, value in former.items()
        if not _names(recipe, key) and (begun.get(key) == value or not _names(begun, key))
    }


def _names(recipe: Recipe, key: str) -> bool:
    section, _, name = key.partition(".")
    return name in recipe.get(section).model_fields_set
