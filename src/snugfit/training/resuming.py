"""Deciding whether a recipe continues the run that is already in its output folder."""

import json
from pathlib import Path
from typing import Any

from snugfit.console import note, warn
from snugfit.errors import InputError
from snugfit.files.hub import hub_id
from snugfit.files.python_functions import shown_name
from snugfit.model.devices import Device
from snugfit.recipe import Recipe
from snugfit.recipe.objective_records import SERVER_KEYS
from snugfit.recipe.resolving import FUNCTION_KEYS
from snugfit.recipe.schema import KEYS
from snugfit.runs import RunFolder
from snugfit.runs.origins import find_damage
from snugfit.runs.run_folder import HUB_KEYS
from snugfit.runs.weight_identity import is_same_base
from snugfit.step.settings import Settings
from snugfit.text import shell_words
from snugfit.training.active_run import HAD_NOT_RETURNED
from snugfit.training.finishing import step_of_result
from snugfit.training.inputs import edited_functions

_LEARNING_TRAIN_KEYS = "batch_size learning_rate schedule warmup weight_decay max_grad_norm optimizer precision shuffle"
# The adapter and the teacher are compared by content instead. A run may move to another sampler or server.
_FREE_OBJECTIVE_KEYS = ("function_timeout", "sampler", *SERVER_KEYS, "sample_ahead", "teacher_url", "teacher_weights")
_FREE_TO_CHANGE = {"tuning.adapter", "objective.teacher", *(f"objective.{key}" for key in _FREE_OBJECTIVE_KEYS)}
# A run refuses to resume if one of these keys has changed.
LEARNING_KEYS = [
    "seed",
    "model_overrides",
    "chat_template_kwargs",
    *(key for key in KEYS if key.startswith(("tuning.", "objective.")) and key not in _FREE_TO_CHANGE),
    *(f"train.{name}" for name in _LEARNING_TRAIN_KEYS.split()),
]
_DATA_KEYS = ["chat_template", "chat_template_kwargs", *(key for key in KEYS if key.startswith("data."))]
# These affect the data, since rows that hold an evaluation task are dropped.
_DATA_KEYS += ["eval.tasks", "eval.limit"]


def continued(run: RunFolder, recipe: Recipe, found: dict[str, Any]) -> Recipe | None:
    """Check that `recipe` continues the run in the folder `run`, and return the recipe to resume with.

    The result is None if there is nothing to resume. Otherwise its `auto` keys that affect learning have the values
    that the run was started with. `found` identifies the present inputs (see `inputs.fingerprints`).
    If those, or a setting that affects learning, differ from the run's, `InputError` is raised.
    """
    if not run.exists():
        return None
    if not run.has_weights():
        note(f"The run in {run.path} had saved nothing yet, so it starts from the beginning.")
        return None

    record, frozen = run.record(), run.recipe_as_trained()
    was = {key: frozen.get(key) for key in LEARNING_KEYS}
    # A run keeps its choice of int8, but may be given another, since the device that it moves to may have no int8.
    was["train.int8"] = record["fit"].get("int8", "none")
    recipe = recipe.replace({key: value for key, value in was.items() if recipe.get(key) == "auto"})
    changes = [_change(key, frozen, recipe) for key in LEARNING_KEYS if _setting(recipe, key) != _setting(frozen, key)]
    if recipe.objective.name != frozen.objective.name:  # Its other keys then differ too, and are not listed.
        changes = [_change("objective.name", frozen, recipe)]
    stored = record["fingerprints"]
    changes += _changed_weights(stored, found, frozen, recipe)
    if found["data"] != stored["data"]:
        named = [_change(key, frozen, recipe) for key in _DATA_KEYS if recipe.get(key) != frozen.get(key)]
        if not (named or changes) and (advice := advice_on_missed_fixes(run)):
            raise InputError(f"{run.path} was trained on other tokens than this recipe now gives. {advice}")
        changes += named or ["the data has changed, though its name has not"]
    edited = [shown_name(location) for location in edited_functions(recipe, stored, found)]
    if not _may_have_faulty_function(record):
        changes += [f"the code of {name} has changed" for name in edited]
    if changes:
        raise InputError(
            f"{run.path} holds a run that this recipe does not continue: {'; '.join(dict.fromkeys(changes))}. "
            f"Undo that to resume, or choose a new `output`{_how_to_build_on(run, frozen)}."
        )
    for name in edited:
        note(f"The code of {name} has changed since the run ended with an error. The run goes on with the new code.")
    return recipe


def on_this_device(resumed: Recipe, given: Recipe, device: Device) -> Recipe:
    """Return the `resumed` recipe, without its int8 if the `given` one leaves that open and this device has none."""
    if given.train.int8 != "auto" or resumed.train.int8 == "none" or device.has_fast_int8:
        return resumed
    note(f"{device.name} has no fast int8, so the run goes on with train.int8=none.")
    return resumed.replace({"train.int8": "none"})


def _changed_weights(stored: dict[str, Any], found: dict[str, Any], frozen: Recipe, recipe: Recipe) -> list[str]:
    """Describe each of the model, the adapter and the teacher that is not the one which the run began with."""
    changes = []
    for part, key in HUB_KEYS.items():
        was, location = stored.get(part), recipe.get(key)
        if part != "teacher":
            is_same = was == found[part] or (was and location and is_same_base(was, location))
        elif was:
            is_same = all(stored.get(name) == found[name] for name in ("teacher", "teacher_adapter", "teacher_format"))
        else:  # A teacher without a fingerprint, such as a served one, is known only by its name.
            is_same = location == frozen.get(key)
        if not is_same and location and hub_id(location) == frozen.get(key):
            changes.append(f"the {part} has changed, though its name has not")
        elif not is_same:
            changes.append(_change(key, frozen, recipe))
    return changes


def _may_have_faulty_function(record: dict[str, Any]) -> bool:
    """Return whether the run ended with an error or a hang, which a mistake in a reward or a tool can cause."""
    return record["status"] == "failed" or HAD_NOT_RETURNED in record.get("error", "")


def has_more_to_do(run: RunFolder, recipe: Recipe, record: dict[str, Any], steps: int) -> bool:
    """Return whether the run has steps left to take, or still has to write its final adapter or model.

    `record` is the content of run.json, and is empty for a new run. `steps` is the total that the recipe asks for.
    """
    if not record:
        return True
    done = record["step"] if record["status"] == "finished" else max(run.saved_steps(), default=0)
    if steps < done:
        raise InputError(
            f"{run.path} is at step {done}, and this recipe asks for {steps}. Raise train.epochs or train.steps to "
            "go on, or choose a new `output`."
        )
    result = run.result(recipe.tuning.method)
    patience, waited = recipe.train.patience, record.get("validations_without_gain", 0)
    has_given_up = patience is not None and waited >= patience
    if (steps > done and not has_given_up) or record["status"] != "finished" or not result.is_dir():
        return True
    wanted, saved = step_of_result(run, recipe.train, record.get("best_step"), done), run.saved_steps()
    if wanted != record.get("result_step", done) and wanted in saved and done in saved:
        return True
    if damage := find_damage(result):
        warn(f"{result} is damaged: {damage}. It is written again from the checkpoints.")
    return bool(damage)


def warn_of_missing_metrics(run: RunFolder, step: int) -> None:
    if missing := run.missing_metrics(step, (line["step"] for line in run.metrics() if "loss" in line)):
        warn(missing)


def advice_on_missed_fixes(run: RunFolder) -> str:
    """Return advice for a run that began before a bug fix changed how snugfit turns data into tokens.

    The advice names the fixes and says how to continue. It is "" if there were none, or if the run has saved nothing.
    """
    if not (run.has_weights() and (fixes := "; ".join(run.kept().missed_fixes))):
        return ""
    return (
        f"If the run's data has not changed, snugfit now reads it differently. It has corrected {fixes}. "
        "`snugfit prepare --show 1` shows the new text. Finish the run with the version of snugfit that began it, or "
        f"choose a new `output`{_how_to_build_on(run, run.recipe())}."
    )


def refuse_to_lose_result(run: RunFolder, method: str) -> None:
    if run.result(method).exists():
        raise InputError(
            f"{run.path} has no whole checkpoint to go on from, and starting again would replace its result. "
            f"Choose a new `output`{_how_to_build_on(run, run.recipe())}."
        )


def earlier_settings(run: RunFolder, recipe: Recipe, record: dict[str, Any], count: int) -> Settings | None:
    """Return the memory settings (`fit`) that a resumed run last used, or None if they have to be planned again.

    That is so if the recipe's `fit` section or the device `count` has changed. `record` is the content of run.json. A
    resumed run keeps its settings where it can, because other settings would give other dropout masks.
    """
    if record and record["fit"]["count"] == count and run.recipe().fit == recipe.fit:
        return Settings(**record["fit"])
    return None


def resolved(recipe: Recipe, settings: dict[str, Any]) -> Recipe:
    """Return the recipe with its `auto` keys that affect learning replaced by the values in the plan's `settings`.

    This is the recipe that the run stores in recipe.yaml.
    """
    keys = ["tuning.method", "tuning.alpha", "tuning.expert_rank", "tuning.quantize_experts"]
    keys += ["train.learning_rate", "train.precision", "train.int8", "train.eval_every"]
    return recipe.replace(
        {
            key: chosen
            for key in keys
            if recipe.get(key) == "auto" and (chosen := settings.get(key.partition(".")[2])) is not None
        }
    )


def _setting(recipe: Recipe, key: str) -> Any:
    """Return the value of the recipe's `key`, in the form that is compared to decide whether a run may resume.

    The location of a user's function loses its folder, so its file can be moved.
    """
    value = recipe.get(key)
    if key in FUNCTION_KEYS:
        return [Path(location).name for location in ([value] if isinstance(value, str) else value)]
    return value


def _change(key: str, frozen: Recipe, recipe: Recipe) -> str:
    was, now = (json.dumps(one.get(key), default=str) for one in (frozen, recipe))
    return f"{key} was {was} and is now {now}"


def _how_to_build_on(run: RunFolder, frozen: Recipe) -> str:
    """Return a clause for an error message, which says how a new run can start from the weights that `run` trained.

    `frozen` is the recipe that it was trained with. The result is "" if it has no usable weights.
    """
    result = run.result(frozen.tuning.method)
    if not frozen.tuning_method.has_adapter:
        return f", with {shell_words(f'model={result}')} to start from what it has learnt" if result.exists() else ""
    if result.exists() and find_damage(result):
        return ""
    adapter = result if result.exists() else run.saved_steps()[max(run.saved_steps())]
    return f", with {shell_words(f'tuning.adapter={adapter}')} to start from what it has learnt"
