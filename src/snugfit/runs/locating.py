"""Find the weights that a model's name or path refers to, and check that they have not changed since training."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from snugfit.console import warn
from snugfit.errors import InputError
from snugfit.recipe import Recipe
from snugfit.runs.origins import ORIGIN_FILE, find_damage, read_origin
from snugfit.runs.python_objects import with_unredacted_rows
from snugfit.runs.run_folder import HUB_KEYS, RunFolder
from snugfit.runs.stored_json import read_json_object
from snugfit.runs.weight_identity import as_fingerprinted, is_same_base
from snugfit.text import did_you_mean, nearest_path, shell_words

HUB_ID = r"\w[\w.-]*(/\w[\w.-]*)?"  # a regular expression for a model's id, with or without its owner
_OWNERLESS_IDS = re.compile(r"(distil)?gpt2(-\w+)?")  # A run of such a model is named after it by default.


@dataclass(frozen=True)
class ModelSource:
    """Says where a model's weights, adapter and tokenizer are, and how to load them as they were trained."""

    base: str  # a Hub id or a folder with whole weights
    tokenizer: str
    adapter: Path | None = None
    quantized: bool = False  # whether the adapter was trained on the base in 4 bits (QLoRA)
    double_quant: bool = True
    overrides: dict[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    run: RunFolder | None = None
    quantized_experts: bool = True  # whether QLoRA also stores the experts of a MoE in 4 bits
    trained_on_int8: bool = False  # whether the adapter was trained on the base in 8 bits

    @property
    def checkpoint(self) -> str | None:
        """Return the name of the checkpoint that holds these weights, such as step-200, or None if none does."""
        if self.run and self.adapter and self.adapter.is_relative_to(self.run.checkpoints):
            return self.adapter.parent.name
        return None

    @property
    def trained_folder(self) -> Path:
        """Return the folder that training wrote: the adapter if there is one, and otherwise the whole model."""
        return self.adapter or Path(self.base)

    @property
    def step(self) -> int | None:
        """Return the training step that the weights are from, or None if that is not known."""
        if origin := read_origin(self.trained_folder):
            return origin.step
        if self.checkpoint:
            return int(self.checkpoint.removeprefix("step-"))
        return self.run.record().get("result_step") if self.run else None

    @property
    def weights_id(self) -> str | None:
        origin = read_origin(self.trained_folder)
        return origin.weights_id if origin else None


def find_model(name: str | Path, *, trust_remote_code: bool = False) -> ModelSource:
    """Locate the weights of a run folder, one of its checkpoints, an adapter's folder, a model's folder or a Hub id."""
    # A run's own `trust_remote_code` does not count here, because a run folder may have come from someone else.
    return replace(_locate(name), trust_remote_code=trust_remote_code)


def _locate(name: str | Path) -> ModelSource:
    path = Path(name).expanduser()
    if RunFolder(path).exists():
        return _source_of_run(RunFolder(path))
    checkpoint = path.parent if path.name == "adapter" and path.parent.parent.name == "checkpoints" else path
    if (checkpoint / "adapter").is_dir() and (run := RunFolder(checkpoint.parent.parent)).exists():
        return _source_of_run(run, checkpoint / "adapter")
    if path.is_dir() and path.name in {"adapter", "model"} and RunFolder(path.parent).exists():
        return _source_of_run(RunFolder(path.parent))
    if (config := path / "adapter_config.json").is_file():
        if not (base := read_json_object(config).get("base_model_name_or_path")):
            raise InputError(f"{config} names no model. Set its `base_model_name_or_path`.")
        if origin := read_origin(path):
            base = as_fingerprinted(base, origin.base)
        return ModelSource(base, str(path) if (path / "tokenizer_config.json").is_file() else base, adapter=path)
    location = str(path) if path.exists() else str(name)
    return ModelSource(location, location)


def find_loadable(name: str | Path, *, trust_remote_code: bool = False) -> ModelSource:
    """Locate a model as `find_model` does, and check it before it is loaded.

    An `InputError` is raised if the name clearly cannot be loaded, or if a run's weights or base model have changed
    since training.
    """
    check_name(name)
    source = find_model(name, trust_remote_code=trust_remote_code)
    check_trained_weights(source)
    if source.run and source.adapter:
        check_base(source.run)
    elif source.adapter and _has_other_base(source.adapter, source.base):
        raise InputError(
            f"The adapter {source.adapter} was trained on other weights than those of {source.base}. Name the original "
            f"as `base_model_name_or_path` in its adapter_config.json. If this is on purpose, delete its {ORIGIN_FILE}."
        )
    return source


def check_name(name: str | Path) -> None:
    """Refuse a model's name that clearly cannot load, such as that of a GGUF file or of a folder that is missing."""
    path = Path(name).expanduser()
    is_gguf = path.suffix.lower() == ".gguf" if path.is_file() else any(path.glob("*.gguf"))
    if is_gguf and not any((path / sign).exists() for sign in ("run.json", "config.json", "adapter_config.json")):
        if (path / "Modelfile").is_file():
            raise InputError(
                f"{name} is an Ollama export, which only Ollama runs. "
                f"Add it with `ollama create NAME -f {shell_words(path / 'Modelfile')}`, "
                "then name the model as ollama:NAME."
            )
        raise InputError(
            f"{name} is a GGUF model. Serve it with llama-server, then name the model as openai:NAME with --base-url."
        )
    if path.is_file():
        is_recipe = path.suffix.lower() in {".yaml", ".yml"}
        wanted = "the run folder that `snugfit train` made from it" if is_recipe else "a model's folder, or a Hub id"
        raise InputError(f"The model {name} is a file. Give {wanted}.")
    if not path.exists() and (not re.fullmatch(HUB_ID, str(name)) or _is_mistyped_run(path)):
        remedy = did_you_mean(path) or " Give a run folder, a model's folder, a Hub id or ollama:NAME."
        raise InputError(f"The model {name} does not exist.{remedy}")


def _is_mistyped_run(path: Path) -> bool:
    """Return whether a path that does not exist was meant as a run folder, although it has the form of a Hub id.

    One that is close to a model's folder may still be a Hub id, since such folders are often named after theirs.
    """
    if len(path.parts) > 1 and (path.parts[0] == "runs" or any(path.parent.glob("*/run.json"))):
        return True
    near = nearest_path(path)
    return near is not None and RunFolder(near).exists() and not _OWNERLESS_IDS.fullmatch(str(path))


def check_trained_weights(source: ModelSource) -> None:
    """Refuse a run's weights if they are damaged. Warn if the run is unfinished and has a newer checkpoint."""
    run, folder = source.run, source.trained_folder
    if (run or read_origin(folder)) and (damage := find_damage(folder)):
        if run is None:
            warn(f"{folder} has changed since it was trained: {damage}.")
            return
        remedy = f"`snugfit train {shell_words(run.recipe_file)}` writes it again from the checkpoint"
        on_purpose = f" If you changed it on purpose, delete its {ORIGIN_FILE}." if read_origin(folder) else ""
        raise InputError(
            f"{folder} is damaged: {damage}. {'Name another checkpoint' if source.checkpoint else remedy}.{on_purpose}"
        )
    if run and not source.checkpoint and "result_step" not in (record := run.record()):
        step, newest = source.step, max(run.saved_steps(), default=0)
        if record.get("status") != "finished" and newest > (step or 0):
            other = f", or name {run.saved_steps()[newest]}" if source.adapter else ""
            warn(
                f"{folder} has the weights of {'an earlier step' if step is None else f'step {step}'}, and the run has "
                f"since been trained to step {newest} without finishing. For the newer weights, finish the run{other}."
            )


def as_begun(recipe: Recipe) -> Recipe:
    """Adjust the recipe to resume the run in its `output` folder. If no run is saved there, it is returned unchanged.

    The recipe gets the defaults that the run began with (see kept.py). A Hub model whose repository has changed is
    replaced by the cache's folder of the commit that the run began with.
    """
    run = RunFolder(Path(recipe.output))
    if not run.has_weights():
        return recipe
    given, recipe = recipe, run.kept().applied_to(recipe)
    try:
        fingerprints = run.record().get("fingerprints", {})
        if given.data.removes_secrets and not recipe.data.removes_secrets:
            recipe = with_unredacted_rows(recipe, run.recipe())
    except InputError:  # `train` says what is wrong with the folder, and other commands do not need it.
        return recipe
    changes = {}
    for part, key in HUB_KEYS.items():
        if (name := recipe.get(key)) and (location := as_fingerprinted(name, fingerprints.get(part))) != name:
            changes[key] = location
    return recipe.replace(changes) if changes else recipe


def base_of(run: RunFolder) -> str:
    """Return where to load the model that `run` started from. A Hub model has the commit that it had then."""
    return as_fingerprinted(run.recipe().model, run.record().get("fingerprints", {}).get("model"))


def check_base(run: RunFolder) -> None:
    """Refuse a run whose base model is no longer the one that it was trained on."""
    if not (fingerprint := run.record().get("fingerprints", {}).get("model")):
        return
    base = base_of(run)
    remedy = f"Put the original back, or set `model` in {run.recipe_file} to where it is now."
    if Path(base).is_absolute() and not Path(base).is_dir():
        raise InputError(f"{run.path} was trained on {base}, which does not exist. {remedy}")
    if (is_same := is_same_base(fingerprint, base)) is False:
        raise InputError(f"The model has changed: {base} is not the one that {run.path} was trained on. {remedy}")
    if is_same is None:
        warn(f"snugfit cannot compare a folder with a Hub id, so it trusts that {run.path} was trained on {base}.")


def warn_of_other_base(adapter: Path, base: str) -> None:
    """Warn if `adapter` was trained on another model than `base`. That is no error, since the run trains it further."""
    if _has_other_base(adapter, base):
        warn(f"The adapter {adapter} was trained on other weights than those of {base}.")


def _has_other_base(adapter: Path, base: str) -> bool:
    origin = read_origin(adapter)
    return origin is not None and is_same_base(origin.base, base) is False


def _source_of_run(run: RunFolder, weights: Path | None = None) -> ModelSource:
    """Return where to load the model that `run` trained from, and with which options.

    If `weights` is given, it is the folder of a checkpoint's adapter, to use instead of the run's final result.
    """
    status, recipe = run.record().get("status"), run.recipe()
    result = weights or run.result(recipe.tuning.method)
    if not result.is_dir():
        loadable = [path for path in run.saved_steps().values() if (path / "adapter").is_dir()]
        other = f", or name its newest checkpoint, {loadable[-1]}" if loadable else ""
        raise InputError(
            f"{run.path} has no result yet: its status is {status}. Repeat its `snugfit train` command{other}."
        )
    if not recipe.tuning_method.has_adapter:
        return ModelSource(str(result), str(result), run=run)
    quantized, double_quant = recipe.tuning_method.is_quantized, recipe.tuning.double_quant
    source = ModelSource(base_of(run), str(result), result, quantized, double_quant, recipe.model_overrides, run=run)
    on_int8 = recipe.train.int8 == "all" and not quantized
    return replace(source, quantized_experts=recipe.tuning.quantize_experts is not False, trained_on_int8=on_int8)
