"""The advice that is printed below a plan. It points out choices that are allowed but probably unwise."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from huggingface_hub import constants as hub

from snugfit.model.dimensions import context_length
from snugfit.model.families import family_of
from snugfit.model.weights.dequantizing import stored_format
from snugfit.planning.fitting import Fitter
from snugfit.planning.hardware import free_disk
from snugfit.planning.memory_model import Memory
from snugfit.planning.time_model import table_rates
from snugfit.recipe.units import format_duration, format_size, parse_duration, parse_size
from snugfit.step.optimizer import peak_learning_rate, warmup_steps
from snugfit.step.settings import Settings

_FEWEST_TOKENS_FOR_FULL_TUNING = 8192
_COLAB_HOST_MEMORY, _KAGGLE_DISK = 12 * 10**9, 20 * 10**9


def advise(fitter: Fitter, settings: Settings, memory: Memory, seconds: float) -> list[str]:
    return [
        *_on_the_model(fitter, settings),
        *_on_the_card(fitter, settings),
        *_on_streaming(fitter, settings),
        *_on_learning(fitter, settings, seconds),
        *_on_the_machine(fitter, settings, memory),
    ]


def _on_the_model(fitter: Fitter, settings: Settings) -> Iterator[str]:
    config, method = fitter.model.config, settings.tuning_method
    yield from fitter.tracer.path_remarks(settings)
    if fitter.tracer.failure:
        yield f"The model cannot be traced ({fitter.tracer.failure}), so this is an estimate. Try `train --dry-run`."
    if (context := context_length(config)) and fitter.workload.longest_sample > context:
        yield (
            f"Rows of {fitter.workload.longest_sample:,} tokens are past the model's context of {context:,}. "
            f"Lower {'objective.max_new_tokens' if fitter.recipe.objective.samples else 'data.max_length'}, "
            "or set RoPE scaling in model_overrides."
        )
    if fitter.model.has_experts and method.has_adapter:
        rank = fitter.model.expert_rank
        yield (
            f"Each expert has an adapter of rank {rank}."
            if rank
            else "The experts have no adapters (tuning.expert_rank)."
        )
    adapted = {weight.layer for weight in fitter.model.weights if weight.in_adapter and weight.layer is not None}
    if method.has_adapter and (bare := fitter.model.layer_count - len(adapted)):
        yield (
            f"{bare} of the model's {fitter.model.layer_count} layers get no adapter, since none of tuning.targets "
            "is in them. The default targets adapt every layer."
        )
    if fitter.model.has_other_experts and method.has_adapter:
        yield "snugfit cannot adapt or quantize this family's kind of experts, so they stay frozen and unquantized."
    if (stored := stored_format(config)) == "bnb4":
        yield "The model is stored in 4 bits, so it trains with QLoRA. A merged export will be in 16 bits."
    elif stored:
        held = "4-bit NF4" if method.is_quantized else "int8" if method.stores_int8 else settings.precision
        yield f"The model is stored in {stored.upper()}, which is converted to {held} as it loads."
    if fitter.recipe.tuning.method == "auto" and method.is_quantized and stored != "bnb4" and fitter.fits(settings):
        yield "LoRA does not fit, so the base model is quantized to 4 bits (QLoRA)."
    if settings.precision == "fp16" and family_of(config).overflows_fp16:
        yield "This family overflows fp16, so its residual stream and its largest activations are kept in fp32."


def _on_the_card(fitter: Fitter, settings: Settings) -> Iterator[str]:
    target, card, hardware, fit = fitter.target, fitter.target.card, fitter.recipe.hardware, fitter.recipe.fit
    device = target.device
    if settings.precision.startswith("bf16") and not device.has_bf16:
        yield f"bf16 is emulated on {card.name}, and much slower there than train.precision={device.fastest_precision}."
    if settings.int8 != "none" and not device.has_fast_int8:
        yield f"This CPU has no fast int8, so train.int8={settings.int8} is much slower here than train.int8=none."
    if device.kind == "cuda" and device.is_present:
        built = [
            divmod(int(name.split("_")[1].rstrip("af")), 10) for name in device.backend.get_arch_list() if "_" in name
        ]
        if built and card.capability < min(built):
            yield f"This build of torch has no kernels for {card.name}. Install its cu126 build."
    elif device.kind == "cuda" and card.capability < (7, 5):
        yield f"Recent builds of torch have no kernels for {card.name}; it needs the cu126 build."
    if card.has_guessed_rates and not device.is_present:
        yield f"The time is a guess: describe {card.name} with hardware.tflops and hardware.bandwidth."
    if device.is_present and (hardware.tflops or hardware.bandwidth or hardware.capability):
        yield "hardware.tflops, .bandwidth and .capability describe a named card; this machine's own are measured."
    if card.shared_gib and not device.is_present:
        yield f"macOS lets the GPU use {format_size(card.memory)} of this Mac's {card.shared_gib} GiB."
    elif hardware.memory != "auto" and parse_size(hardware.memory) > target.available + parse_size(hardware.reserved):
        yield f"hardware.memory is more than {card.name} has free, so the plan is for {format_size(target.available)}."
    if fit.offload is True and not device.has_own_memory and not settings.stream_layers:
        yield f"fit.offload has no effect on {card.name}, whose memory is the host's."
    if (fit.sharding == "shard" or fit.offload_optimizer) and target.count == 1:
        yield "There is one device, so nothing is sharded and the optimizer stays on it."
    if settings.sharded and not settings.gather_to_sample and (settings.sampling_batch or fitter.recipe.eval.tasks):
        yield "Sampling fetches every layer from the other devices for each token, which is slow without NVLink."


def _on_streaming(fitter: Fitter, settings: Settings) -> Iterator[str]:
    if not settings.stream_layers or not fitter.fits(settings):
        return
    streaming, rates = fitter.memory.streaming, table_rates(fitter.target, settings.precision)
    streamed = streaming.of(settings)
    speed = fitter.tokens_per_second(settings, rates)
    longer = fitter.tokens_per_second(replace(settings, stream_layers=0), rates) / speed - 1
    layers = f"{settings.stream_layers} of {fitter.model.layer_count} layers"
    yield (
        f"The frozen weights of {layers}{' and the embeddings' if streamed.embeddings else ''} "
        f"({format_size(streamed.total)}) wait {'on disk' if settings.stream_from_disk else 'in host memory'}. "
        f"Copying them makes a step about {max(0.01, longer):.0%} longer."
    )
    objective = fitter.recipe.objective
    if objective.sampler == "local" and (objective.samples or fitter.recipe.eval.tasks):
        yield (
            "Sampling copies the streamed layers again for every token, so a batch of responses grows by one token "
            f"each {streaming.copy_seconds(settings):.2g} seconds at best."
        )


def _on_learning(fitter: Fitter, settings: Settings, seconds: float) -> Iterator[str]:
    train, steps = fitter.recipe.train, fitter.workload.batches.steps
    if warmup_steps(train, steps) > steps:
        yield f"The warm-up of {train.warmup:.0f} steps is longer than the run of {steps}. Lower train.warmup."
    (lowest, highest), rate = settings.tuning_method.usual_rates, peak_learning_rate(fitter.recipe, fitter.model.config)
    if not fitter.recipe.objective.record.is_supervised:
        lowest /= 10
    if not lowest <= rate <= highest:
        yield f"A learning rate of {rate:g} is far off for {settings.method}: {lowest:g} to {highest:g} is usual."
    if not settings.tuning_method.has_adapter and fitter.workload.tokens / steps < _FEWEST_TOKENS_FOR_FULL_TUNING:
        yield f"{fitter.workload.tokens // steps:,} tokens a step make full tuning noisy. Raise train.batch_size."
    if sampling := fitter.memory.sampling:
        twice = " Each step may sample twice, to replace groups that teach nothing." if sampling.rounds > 1 else ""
        yield sampling.episode.assumption() + twice
    if train.time_limit and seconds > parse_duration(train.time_limit):
        yield (
            f"The run takes about {format_duration(seconds)}, longer than train.time_limit ({train.time_limit}). "
            "It will save and stop then, and the same command goes on."
        )


def _on_the_machine(fitter: Fitter, settings: Settings, memory: Memory) -> Iterator[str]:
    recipe, target, disk = fitter.recipe, fitter.target, fitter.memory.disk(settings)
    for_run = disk["checkpoints"] + disk["result"]
    if target.host_available and memory.host > target.host_available:
        yield f"It needs {format_size(memory.host)} of host memory, and there are {format_size(target.host_available)}."
    if not target.device.is_present:
        if target.card.name in ("t4", "p100"):
            if memory.host > _COLAB_HOST_MEMORY:
                yield f"It needs {format_size(memory.host)} of host memory; a free Colab notebook has about 12 GB."
            if (with_export := for_run + disk["merged_export"]) > _KAGGLE_DISK:
                yield f"With a merged export it needs {format_size(with_export)} of disk; Kaggle keeps 20 GB."
        return
    free = free_disk(Path(recipe.output))
    if for_run > free:
        yield (
            f"The checkpoints and the result may need {format_size(for_run)} of disk, and {recipe.output} has "
            f"{format_size(free)}. Lower train.keep_checkpoints, or choose another `output`."
        )
    elif for_run + disk["merged_export"] > free:
        yield f"A merged export will need {format_size(disk['merged_export'])} of disk, more than will be left here."
    cache = Path(hub.HF_HUB_CACHE)
    is_here = Path(recipe.model).exists() or any(
        cache.glob(f"models--{recipe.model.replace('/', '--')}/**/*.safetensors")
    )
    if not is_here and disk["download"] > free_disk(cache):
        yield f"The download needs {format_size(disk['download'])} of disk, more than {cache} has. Set HF_HOME."
