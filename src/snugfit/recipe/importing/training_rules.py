"""These rules translate another trainer's training settings: method, batch, schedule, precision and so on."""

import math
import re
from pathlib import Path

from snugfit.console import format_count
from snugfit.errors import InputError
from snugfit.recipe.importing.config import ForeignConfig, as_list, leaves, read_config
from snugfit.recipe.importing.trainers import AXOLOTL, LLAMA_FACTORY, TRL
from snugfit.recipe.resolving import build_recipe
from snugfit.recipe.rules import conflict
from snugfit.recipe.schema import KEYS

_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant", "constant_with_warmup": "constant"}
_OPTIMIZERS = {
    **dict.fromkeys(("adamw", "adamw_hf", "adamw_torch", "adamw_torch_fused", "paged_adamw_32bit"), "adamw"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit"), "adamw_8bit"),
    "paged_adamw_8bit": "paged_adamw_8bit",
}
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "bf16": "bf16", "fp16": "fp16"}
_ADAPTER = ("rank", "alpha", "rslora", "dropout", "all_linear", "targets")


def include_deepspeed(config: ForeignConfig) -> None:
    """Read the DeepSpeed file that the config names, and add its keys to the config's own, under `deepspeed.`."""
    name = config.get("deepspeed")
    if not isinstance(name, str):
        return
    candidates = (config.find(name), config.file.with_name(Path(name).name))
    if file := next((path for path in candidates if path.is_file()), None):
        tree = read_config(file)
        if not isinstance(tree, dict):
            raise InputError(f"{file} is not a DeepSpeed config. Correct `{config.key('deepspeed')}` in {config.file}.")
        config.given |= leaves(tree, file, "deepspeed.")
        config.judge("translated", f"the keys of {file} are listed under deepspeed", "deepspeed")
    else:
        config.judge("unsupported", "the file is missing, so its settings are unknown", "deepspeed")


def method(config: ForeignConfig) -> None:
    """Decide between LoRA, QLoRA and full tuning, and translate the settings of the one that is chosen."""
    named = str(config.get("method") or config.values.get("tuning.method")).lower()
    # Without a value for `adapter`, Axolotl tunes all the weights, even if the config has LoRA keys.
    lacks_adapter = (config.trainer == AXOLOTL or "adapter" in config.given) and not config.key("method")
    is_full = named == "full" or config.get("method") is False or lacks_adapter
    is_4bit = named == "qlora" or config.is_on("4bit") or config.number("bits") == 4
    if is_full or not (config.key("method") or is_4bit or named == "lora" or any(map(config.key, _ADAPTER))):
        if is_full or config.key("model"):
            config.set("tuning.method", "full", "method")
        config.judge("not needed", "all the weights are tuned", *_ADAPTER, "4bit", "bits", "double_quant")
        return
    if named not in {"none", "true", "lora", "qlora"}:
        raise InputError(f"{config.file}: `{config.key('method')}` is {named}; snugfit tunes with lora, qlora or full.")
    if is_4bit:
        config.set("tuning.method", "qlora", "method", "4bit", "bits")
        if config.key("double_quant"):
            config.set("tuning.double_quant", config.get("double_quant"), "double_quant")
    else:
        config.set("tuning.method", "lora", "method")
        config.judge("unsupported", "train.int8=all keeps the base in 8 bits, and tuning.method=qlora in 4", "bits")
        config.judge("not needed", "the base model is not quantized", "double_quant")
    _adapter(config)


def _adapter(config: ForeignConfig) -> None:
    """Translate the LoRA adapter's rank, alpha, dropout and target modules."""
    for meaning in ("rank", "alpha", "dropout"):
        if config.key(meaning):
            config.set(f"tuning.{meaning}", config.number(meaning), meaning)
    rank, alpha = config.number("rank"), config.number("alpha")
    if config.trainer == LLAMA_FACTORY and rank:
        alpha = alpha or 2 * rank
    if config.is_on("rslora") and rank and alpha and rank > 0:
        config.set("tuning.alpha", alpha * math.sqrt(rank), "alpha", "rslora", remark="alpha times sqrt(rank)")
    targets = config.get("targets")
    if config.is_on("all_linear") or targets in ("all", "all-linear", ["all"], ["all-linear"]):
        config.set("tuning.targets", "all-linear", "targets")
        if config.is_on("all_linear"):
            config.set("tuning.targets", "all-linear", "all_linear")
        if extra := re.findall(r"embed_tokens|lm_head", str(targets)):  # Axolotl adapts these too.
            why = f"all-linear leaves out {' and '.join(extra)}; list every module in `tuning.targets` instead"
            config.judge("unsupported", why, "targets")
    elif isinstance(targets, str) and re.search(r"[*+?|\[(\\]", targets):
        config.judge("unsupported", "`tuning.targets` takes names, not a pattern, and keeps its default", "targets")
    elif targets:
        names = re.split(r"[\s,]+", targets.strip()) if isinstance(targets, str) else targets
        config.set("tuning.targets", names, "targets")


def batch(config: ForeignConfig) -> None:
    """Set `train.batch_size` to the global batch size, or else to micro-batch x accumulation steps x devices."""
    # If the config has no key for the micro-batch size, its `batch_size` is taken to mean that.
    micro_batch = "micro_batch" if config.key("micro_batch") else "batch"
    factors = {meaning: config.number(meaning) for meaning in (micro_batch, "accumulation", "devices")}
    for meaning, factor in factors.items():
        if factor is not None and (factor < 1 or factor % 1):
            raise InputError(f"{config.file}: `{config.key(meaning)}` is {factor}. It must be a whole number from 1.")
    rows, steps, devices = (factor or 1 for factor in factors.values())
    if config.key("devices"):
        config.set("hardware.count", devices, "devices")
    meanings = [micro_batch, "accumulation"]
    whole = config.number("global_batch")
    if config.trainer == AXOLOTL and config.key("batch") and not factors["accumulation"]:
        # Axolotl's `batch_size` is the micro-batch times the accumulation steps.
        steps, meanings = max(1, config.number("batch") // rows), [*meanings, "batch"]
    elif config.key("micro_batch"):
        config.judge("not needed", f"`{config.key('micro_batch')}` is used instead", "batch")

    remark = ""
    if whole and (not factors[micro_batch] or whole == rows * steps * devices or not factors["devices"]):
        meanings.append("global_batch")
    elif factors[micro_batch] or factors["accumulation"]:
        whole = rows * steps * devices
        remark = f"{rows} per device x {steps} accumulated x {format_count(devices, 'device')}"
        if not factors["devices"]:
            remark += "; the file does not say how many devices it was for"
        config.judge("unsupported", "it disagrees with the batch size for a device", "global_batch")
    else:
        return
    config.set("train.batch_size", whole, *meanings, remark=remark)
    if config.objective == "grpo" and (config.trainer in (AXOLOTL, TRL) or config.key("generations")):
        _count_prompts(config, whole, meanings)


def _count_prompts(config: ForeignConfig, responses: int, meanings: list[str]) -> None:
    """Convert the size of a GRPO batch from responses, which TRL counts, to prompts."""
    group = (config.values | config.overrides).get("objective.group_size", KEYS["objective.group_size"].default)
    if not (isinstance(responses, int) and isinstance(group, int) and group > 0):
        return  # The recipe's own validation names the wrong value.
    counted = f"{responses} responses in groups of {group}"
    config.set("train.batch_size", max(1, responses // group), *meanings, remark=counted)
    if responses % group:
        why = f"a batch of {counted} leaves a group incomplete, so it was for more devices; set `train.batch_size`"
        config.judge("unsupported", why, *meanings)


def packing(config: ForeignConfig) -> None:
    """Report packing as a difference, because a batch of the other trainer then counts packs of several rows."""
    if config.trainer and config.objective == "sft":
        why = "its batch counts packs of rows, but train.batch_size counts rows; multiply that by the rows in a pack"
        for key in config.keys("packing"):
            if config.given[key] is True:
                config.judge_key(key, "unsupported", why)


def length_and_schedule(config: ForeignConfig) -> None:
    """Translate the run's length, warm-up, schedule and optimizer, and how often it validates and saves."""
    if (config.number("steps") or 0) > 0:
        config.set("train.steps", config.number("steps"), "steps")
        config.judge("not needed", "the number of steps is given", "epochs")
    else:
        config.judge("not needed", "it sets no limit", "steps")
        if config.key("epochs"):
            config.set("train.epochs", config.number("epochs"), "epochs")

    warmups = ["warmup_steps", "warmup_share"]
    used = next(filter(config.number, warmups), None) or next(filter(config.key, warmups), None)
    if config.trainer and config.get("schedule") == "constant":
        config.set("train.warmup", 0, *warmups, remark="transformers' `constant` schedule has no warm-up")
    elif used:
        config.judge("not needed", f"`{config.key(used)}` sets the warm-up", *warmups)
        is_whole_run = used == "warmup_share" and config.number(used) == 1  # train.warmup would read 1 as one step.
        config.set("train.warmup", 0.999999 if is_whole_run else config.number(used), used)
    elif config.trainer == AXOLOTL:
        config.translate_implied("warm-up", "train.warmup", 0.03, "Axolotl's default, which it limits to 100 steps")
    for meaning, ours in (("eval_steps", "train.eval_every"), ("save_steps", "train.save_every")):
        if (config.number(meaning) or 0) >= 1:
            config.set(ours, config.number(meaning), meaning)
        else:
            config.judge("unsupported", f"`{ours}` takes a number of steps, and stays auto", meaning)
    if config.is_on("no_shuffle"):
        config.set("train.shuffle", False, "no_shuffle")
    _choose(config, "schedule", _SCHEDULES)
    _choose(config, "optimizer", _OPTIMIZERS)


def _choose(config: ForeignConfig, meaning: str, ours: dict[str, str]) -> None:
    """Translate the setting `meaning`, such as "optimizer". `ours` maps other trainers' values to snugfit's."""
    name, key = str(config.get(meaning)).lower(), f"train.{meaning}"
    if name in ours:
        config.set(key, ours[name], meaning, remark="the same arithmetic, not paged" if "32bit" in name else "")
    else:
        choices = ", ".join(dict.fromkeys(ours.values()))
        config.judge("unsupported", f"`{key}` is one of {choices}, and stays {KEYS[key].default}", meaning)


def precision(config: ForeignConfig) -> None:
    """Translate the bf16 and fp16 flags, and the weights' dtype, into `train.precision`."""
    if config.is_on("bf16") and config.is_on("fp16"):
        raise InputError(f"{config.file}: `{config.key('bf16')}` and `{config.key('fp16')}` are both on. Keep one.")
    dtype = _PRECISIONS.get(str(config.get("dtype")).lower().removeprefix("torch."))
    if config.is_on("pure_bf16"):
        is_full = config.values.get("tuning.method") == "full"
        config.set("train.precision", "bf16-pure" if is_full else "bf16", "pure_bf16", "bf16")
    elif chosen := next(filter(config.is_on, ("bf16", "fp16")), None):
        config.set("train.precision", chosen, chosen)
    elif config.trainer in (AXOLOTL, TRL) and config.given.get("bf16") is False and not dtype:
        config.set("train.precision", "fp32", "bf16")
    # TRL computes in bf16 unless it is told not to, whichever type it loads the weights in.
    is_only_stored_type = config.trainer == TRL and dtype != "bf16" and not (config.key("bf16") or config.is_on("fp16"))
    if dtype and not is_only_stored_type and config.values.get("train.precision", dtype) == dtype:
        config.set("train.precision", dtype, "dtype")
    elif dtype:
        config.judge("not needed", "`train.precision` sets the type of the weights and of the matmuls", "dtype")


def sharding(config: ForeignConfig) -> None:
    """Translate DeepSpeed ZeRO and FSDP, with their offloading, into `fit.sharding` and `fit.offload_optimizer`."""
    meanings = ("zero", "zero_on_several", "fsdp", "offload_optimizer", "offload_weights")
    asked = [meaning for meaning in meanings if config.is_on(meaning)]
    offloads = [meaning for meaning in asked if meaning.startswith("offload")]
    config.judge("not needed", "it is off", *meanings)
    remark = "weights, gradients and optimizer state are all sharded, as at stage 3"

    if config.number("devices") == 1:
        config.judge("not needed", "there is one device", *asked)
        config.judge("unsupported", "the optimizer is offloaded only in a run on several devices", *offloads)
    elif not _can_be_sharded(config):
        reason = "an 8-bit optimizer cannot be sharded; each device holds a copy"
        config.judge("unsupported", reason, *asked)
    elif asked:
        config.set("fit.sharding", "shard", *asked, remark=remark)
        if offloads:
            config.set("fit.offload_optimizer", True, *offloads, remark="weights and gradients go to the host too")
    elif config.number("zero") == 0:
        config.set("fit.sharding", "replicate", "zero")


def _can_be_sharded(config: ForeignConfig) -> bool:
    keys = {"train.optimizer": config.values.get("train.optimizer", "adamw")}
    return not conflict(build_recipe({"model": "unnamed", "fit.sharding": "shard"} | keys, config.file))


def trackers(config: ForeignConfig) -> None:
    """Translate the settings for TensorBoard and Weights & Biases into the `log` section."""
    names = {str(name).lower() for name in as_list(config.get("trackers") or [])} - {"none", "false"}
    if config.is_on("tensorboard"):
        names.add("tensorboard")
    if config.key("project") and "base_model" in config.given:  # Axolotl switches W&B on by naming its project.
        names.add("wandb")
    known = sorted(names & {"tensorboard", "wandb"})
    config.judge("not needed", "no tracker is used", "trackers", "tensorboard", "project", "entity", "run_name")
    if known:
        config.set("log.to", known, "trackers", "tensorboard")
        for name in filter(config.key, ("project", "entity", "run_name")):
            config.set(f"log.{name}", str(config.get(name)), name)
    if others := sorted(names.difference(known)):
        config.judge("unsupported", f"`log.to` takes tensorboard and wandb, and not {', '.join(others)}", "trackers")


def pushing(config: ForeignConfig) -> None:
    """Translate the settings for pushing to the Hub into the `push` section."""
    if config.key("repo") and (config.is_on("push") or "base_model" in config.given):
        config.set("push.repo", config.get("repo"), "repo", "push", remark="the result is uploaded when the run ends")
        if config.key("private"):
            config.set("push.private", config.get("private"), "private")
    else:
        config.judge("not needed", "nothing is pushed to the Hub", "repo", "private")
        if config.is_on("push"):
            config.judge("unsupported", "no repository is named; set `push.repo`", "push")


# A rule may depend on what those before it have set.
RULES = (method, batch, packing, length_and_schedule, precision, sharding, trackers, pushing)
