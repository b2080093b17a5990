"""The `plan` function, which turns a recipe into a `Plan`."""

import math
from collections.abc import Hashable
from dataclasses import asdict, replace
from pathlib import Path

from snugfit.console import warn
from snugfit.data.preparing import prepare
from snugfit.errors import InputError
from snugfit.model.adapters import alpha_of
from snugfit.planning.advice import advise
from snugfit.planning.alternatives import alternatives
from snugfit.planning.cards import CARDS
from snugfit.planning.fitting import Fitter
from snugfit.planning.hardware import Target, card_target, find_target, hardware_of
from snugfit.planning.known_shapes import planning_config
from snugfit.planning.memory_model import Memory
from snugfit.planning.meta_model import MetaModel
from snugfit.planning.model_checks import check_with_model
from snugfit.planning.plans import Plan, Range
from snugfit.planning.stock import StockFitter, StockTracer
from snugfit.planning.time_model import measured_rates, table_rates
from snugfit.planning.tracing import Tracer
from snugfit.planning.workload import FORWARD_SHARE, Rows, Workload
from snugfit.recipe import Recipe, RecipeSource
from snugfit.recipe.schema import Hardware
from snugfit.runs import as_recipe
from snugfit.step.optimizer import peak_learning_rate
from snugfit.step.settings import Settings

_ROWS_WITHOUT_DATA = 1000
_MOST_ROWS = 10**8
_TIME_RANGE = Range(0.7, 1.0, 1.6)
_SAMPLING_TIME_RANGE = Range(0.1, 1.0, 1.6)  # responses may be far shorter than their limit
_MOST_VALIDATIONS = 10


def plan(
    recipe: RecipeSource,
    *,
    rows: int | None = None,
    tokens: int | None = None,
    compare: bool = False,
    stock: bool = False,
    micro_batch: int | None = None,
    autocast: bool = False,
) -> Plan:
    """Return a `Plan` that says whether the recipe fits, with which settings, how long it takes and what it costs.

    No weights are loaded. Give `rows` or `tokens` to plan for that much data without reading any. `compare` adds a plan
    for each known card. `stock` plans the same job as plain transformers and peft would run it, with `micro_batch` rows
    in a pass, and with mixed precision if `autocast` is true.
    """
    recipe = as_recipe(recipe)
    _check_arguments(recipe, rows, tokens, stock, micro_batch, autocast)
    config, from_table = planning_config(recipe)
    recipe = check_with_model(recipe, config)
    workload = _workload(recipe, rows, tokens, has_tokenizer=not from_table and not Path(recipe.model).is_file())
    model, target = MetaModel(config, recipe), find_target(hardware_of(recipe))
    tracers: dict[Hashable, Tracer] = {}

    def fitter_for(target: Target) -> Fitter:
        device = target.device
        new = StockTracer(model, device, micro_batch or 1, autocast) if stock else Tracer(model, device)
        # Cards that take the same kernels share their traces.
        tracer = tracers.setdefault((device.kind, device.has_bf16, device.has_flash_attention), new)
        if isinstance(tracer, StockTracer):
            return StockFitter.padded(recipe, tracer, workload, target)
        return Fitter(recipe, tracer, workload, target)

    result = _plan(fitter_for(target), offer_alternatives=not compare)
    if not compare:
        return result
    alike = Hardware(count=target.count, reserved=0, host_memory=recipe.hardware.host_memory)
    targets = [target if card.name == target.card.name else card_target(card, alike) for card in CARDS]
    if target.device.is_accelerator and target not in targets:
        targets.append(target)
    return replace(result, compare=[_plan(fitter_for(other), offer_alternatives=False) for other in targets])


def plan_run(recipe: Recipe, tracer: Tracer, workload: Workload, target: Target, earlier: Settings | None) -> Plan:
    """Return the plan that `train` follows. A resumed run passes its `earlier` settings, which stay if they fit."""
    fitter = Fitter(recipe, tracer, workload, target)
    earlier = earlier if earlier and earlier.teacher_weights in fitter.teacher_choices else None
    if earlier:  # The comparison of kernels may have switched these off on this machine.
        keeps = {key: getattr(earlier, key) and getattr(recipe.fit, key) for key in ("keep_attention", "keep_prefix")}
        earlier = replace(earlier, compile=fitter.compiles, **keeps)
    earlier = earlier if earlier and earlier.int8 == recipe.train.int8 else None
    is_still_good = earlier and earlier.plain_kernels == recipe.fit.plain_kernels and fitter.fits(earlier)
    return _plan(fitter, offer_alternatives=True, chosen=earlier if is_still_good else None)


def _plan(fitter: Fitter, offer_alternatives: bool, chosen: Settings | None = None) -> Plan:
    recipe, workload, target, model = fitter.recipe, fitter.workload, fitter.target, fitter.model
    chosen = chosen or fitter.best()
    settings = chosen or fitter.leanest()
    memory, reuse_below = _with_room_for_reuse(target, settings, fitter.memory.of(settings))
    steps = workload.batches.steps

    rates = table_rates(target, settings.precision)
    if target.device.is_present and chosen:
        rates = measured_rates(target, settings, model.text_config.hidden_size)
    speed = fitter.tokens_per_second(settings, rates)
    eval_every = _eval_every(recipe, workload)
    validated = (1 + math.ceil(steps / eval_every)) * workload.validation_tokens * FORWARD_SHARE
    seconds = (_SAMPLING_TIME_RANGE if fitter.memory.sampling else _TIME_RANGE).times(
        (workload.tokens + validated) / speed
    )

    advice = advise(fitter, settings, memory, seconds.expected)
    if not chosen and offer_alternatives:
        advice += alternatives(fitter)
    keys = settings.tuning_method.keys
    resolved = {
        "alpha": alpha_of(recipe.tuning) if "alpha" in keys else None,
        "expert_rank": model.expert_rank if model.has_experts and "expert_rank" in keys else None,
        "quantize_experts": model.quantizes_experts if model.has_experts and "quantize_experts" in keys else None,
        "learning_rate": peak_learning_rate(recipe),
        "eval_every": eval_every,
    }
    return Plan(
        fits=chosen is not None,
        model=recipe.model,
        gpu=target.card.name,
        peak_bytes=memory.peak,
        needed_bytes=memory.needed,
        available_bytes=target.available,
        context_bytes=target.context,
        headroom_bytes=target.headroom,
        breakdown=memory.parts,
        peak_phase=memory.phase,
        state_bytes=sum(fitter.memory.state(settings).values()),
        host_bytes=memory.host,
        disk_bytes=fitter.memory.disk(settings),
        settings=asdict(settings) | resolved,
        layers=model.layer_count,
        steps=steps,
        tokens=workload.tokens,
        tokens_per_second=speed,
        seconds=seconds,
        cost=None if target.price is None else seconds.times(target.price * target.count / 3600),
        price_source=target.card.price_source if target.price == target.card.price else None,
        advice=advice,
        measured=_what_was_measured(target, settings),
        server=fitter.memory.server.of(settings) if fitter.memory.server else None,
        reuse_below_bytes=reuse_below,
    )


def _with_room_for_reuse(target: Target, settings: Settings, memory: Memory) -> tuple[Memory, int]:
    """Let a run on a CPU keep freed memory for reuse, which is faster, if the machine has room for that.

    Return the run's enlarged `memory`, and the process size above which freed memory is given back to the system. That
    size is 0 if there is no room. The size is checked only between layers, so the plan has room above it for twice what
    a layer or the head needs.
    """
    room = 2 * memory.largest_stage
    added = max(0, max(room, memory.beyond_peak_to_save) - memory.margin)
    # FSDP's freed buffers would add up to the whole model. The layers of a span run with no check between them.
    is_suited = target.device.kind == "cpu" and not settings.sharded and settings.recompute_span == 1
    if not is_suited or memory.needed + added > target.available:
        return memory, 0
    # Freed blocks never fit new tensors exactly. Without some slack, they would be given back in every pass.
    added += min(memory.parts["activations"] + room, (target.available - memory.needed - added) // 4)
    parts = memory.parts | {"runtime": memory.parts["runtime"] + added}
    return replace(memory, parts=parts, margin=memory.margin + added), memory.needed + added - room


def _what_was_measured(target: Target, settings: Settings) -> str | None:
    if not (kept := target.measurements):
        return None
    parts = {"the speed": kept.precision == settings.precision, "the CUDA context's size": kept.context_bytes}
    used = list(filter(parts.get, parts))
    return f"{' and '.join(used)}, by `snugfit check` on {kept.date}" if used else None


def _eval_every(recipe: Recipe, workload: Workload) -> int:
    if recipe.train.eval_every != "auto":
        return recipe.train.eval_every
    affordable = 0.1 * workload.tokens / max(1, workload.validation_tokens * FORWARD_SHARE)
    # Validate at least twice, so that a run that is going wrong shows it by the half-way point.
    return math.ceil(workload.batches.steps / min(_MOST_VALIDATIONS, max(2, int(affordable))))


def _workload(recipe: Recipe, rows: int | None, tokens: int | None, has_tokenizer: bool) -> Workload:
    length = recipe.data.max_length
    if recipe.objective.rows_are_prompts:
        length = min(length, recipe.data.max_prompt_length or length)
    if not rows and not tokens and recipe.data.train:
        if has_tokenizer:
            data = prepare(recipe)
            return Workload(recipe, Rows.of(data.train), Rows.of(data.validation))
        warn(f"The data cannot be measured without the model's tokenizer, so each row counts as {length:,} tokens.")
    if (rows or tokens) and (recipe.train.steps or recipe.train.tokens):
        key, option = "steps" if recipe.train.steps else "tokens", "rows" if rows else "tokens"
        warn(f"train.{key} decides how long the run is, whatever --{option} says. For whole epochs: train.{key}=null.")
    if tokens:
        rows = math.ceil(tokens / length)
    elif not rows and (recipe.train.steps or recipe.train.tokens):
        rows = recipe.train.batch_size
    elif not rows:
        rows = _ROWS_WITHOUT_DATA
        warn(f"The time is for {rows:,} rows of {length:,} tokens. Give --rows or --tokens for that of your data.")
    if rows > _MOST_ROWS:
        raise InputError(f"That is over {_MOST_ROWS:,} rows. Plan a part of them: time and cost grow in proportion.")
    return Workload(recipe, Rows.alike(rows, length))


def _check_arguments(
    recipe: Recipe, rows: int | None, tokens: int | None, stock: bool, micro_batch: int | None, autocast: bool
) -> None:
    if rows is not None and tokens is not None:
        raise InputError("--rows and --tokens both give the size of the data. Keep one of them.")
    for name, value in (("--rows", rows), ("--tokens", tokens), ("--micro-batch", micro_batch)):
        if value is not None and value < 1:
            raise InputError(f"{name} is {value}. Give a number from 1 up.")
    if not stock and (micro_batch or autocast):
        raise InputError("--micro-batch and --autocast describe plain training. Add --stock.")
    if stock and recipe.objective.name != "sft":
        raise InputError(f"--stock describes sft only, and the objective is {recipe.objective.name}. Leave it out.")
    if stock and recipe.fit.recompute_layers not in ("auto", "all", "none", 0):
        raise InputError("Plain training recomputes all layers or none. Set fit.recompute_layers to one of those.")
    if stock and recipe.fit.stream_layers not in ("auto", "none", 0):
        raise InputError("Plain training does not stream weights. Leave fit.stream_layers out.")
    if stock and recipe.train.optimizer != "adamw":
        warn("--stock describes torch's AdamW, whatever train.optimizer says.")
