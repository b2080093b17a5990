"""Predicting a step's time, by dividing the FLOPs and memory traffic that its trace counts by the device's speeds."""

import statistics
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from snugfit.model.expert_kernels import grouped_kernel
from snugfit.model.kernel_choice import Kernels
from snugfit.model.precision import DTYPES
from snugfit.objectives.objective import objective_class
from snugfit.planning.hardware import Target
from snugfit.planning.int8_model import int8_traffic
from snugfit.planning.meta_model import MetaModel
from snugfit.planning.savings.recomputing import layers_run_again
from snugfit.planning.savings.sharding import ShardingModel
from snugfit.planning.savings.streaming import HOST_BYTES_PER_SECOND, StreamingModel
from snugfit.planning.timing import best_rates, int8_rate, rates_in_16_bits
from snugfit.planning.tracing import Tracer
from snugfit.planning.workload import Effort, Workload, attention_calls
from snugfit.step.settings import Settings

# Shares of a card's stated rates that real kernels reach. docs/planning.md compares the outcome with published runs.
_MEMORY_SHARE = 0.8
_LINK_SHARE = 0.5
_FLASH_SHARE, _OTHER_ATTENTION_SHARE = 0.65, 0.4
_EMULATED_BF16_SHARE = 0.5  # of the fp32 rate
SECONDS_PER_CALL = 15e-6
_CALLS_PER_BLOCK = 25
_CALLS_FOR_AN_INT8_EXPERT = 10  # the matmul, a compiled function that scales its sums, and a copy


@dataclass(frozen=True)
class Rates:
    """The speeds that a device sustains, all per second.

    `flops` and `attention_flops` are the operations in matmuls and in attention. `bytes` is the traffic to the device's
    own memory, and `link` is the bytes that it can send to another device.
    """

    flops: float
    attention_flops: float
    bytes: float
    link: float
    int8_speedup: float = 1  # how many times as fast as `flops` a matmul in int8 is


def table_rates(target: Target, precision: str) -> Rates:
    card = target.card
    tflops = card.fp32_tflops if precision == "fp32" else card.half_tflops
    if precision.startswith("bf16") and target.device.is_accelerator and not target.device.has_bf16:
        tflops = card.fp32_tflops * _EMULATED_BF16_SHARE
    flops = tflops * 1e12 * card.sustained
    has_flash = target.device.kind == "cpu" or (target.device.has_flash_attention and precision != "fp32")
    attention = flops * (_FLASH_SHARE if has_flash else _OTHER_ATTENTION_SHARE)
    int8_speedup = card.int8_speedup * card.half_tflops / tflops
    return Rates(flops, attention, card.bandwidth * 1e9 * _MEMORY_SHARE, card.link * 1e9 * _LINK_SHARE, int8_speedup)


def measured_rates(target: Target, settings: Settings, width: int) -> Rates:
    """Return the measured speeds of this machine's device, for a model whose hidden size is `width`.

    They come from `snugfit check` if it has stored any for this precision. Otherwise a few kernels are timed now, which
    takes under a second. Attention on a CPU in 16 bits is always timed, since its speed does not follow the matmuls'.
    """
    precision = settings.precision
    table, device, dtype = table_rates(target, precision), target.device, DTYPES[precision]
    attention = None
    if device.kind == "cpu" and dtype != torch.float32:
        flops, attention, moved = rates_in_16_bits(device, dtype, width)
    if (kept := target.measurements) and kept.precision == precision:
        flops, moved = kept.flops, kept.bytes_per_second
    elif attention is None:
        flops, moved = best_rates(device, dtype, width)
        flops, moved = flops * target.card.sustained, moved * _MEMORY_SHARE
    attention = attention or table.attention_flops * flops / table.flops
    if settings.int8 != "none":
        with suppress(RuntimeError):  # If the kernel is missing, the trial before a run finds that out.
            table = replace(table, int8_speedup=int8_rate(device, width) * target.card.sustained / flops)
    sharers = 1 if device.is_accelerator else target.count
    return replace(table, flops=flops / sharers, attention_flops=attention / sharers, bytes=moved / sharers)


def weight_bytes(model: MetaModel, settings: Settings) -> float:
    """Return the bytes of memory traffic needed to use each of the layers' weight matrices once."""
    return settings.tuning_method.traffic(DTYPES[settings.precision].itemsize) * model.quantizable_parameters


def _overlapped(computing: float, copying: float) -> float:
    """Return the seconds that `computing` and `copying`, both in seconds, take when they run at the same time.

    The overlap is taken to be imperfect, so a tenth of the shorter time is added to the longer.
    """
    return max(computing, copying) + 0.1 * min(computing, copying)


class TimeModel:
    def __init__(self, tracer: Tracer, workload: Workload, target: Target) -> None:
        self._sharding = ShardingModel(tracer.model)
        self._tracer, self._workload, self._target = tracer, workload, target
        self._model, self._streaming = tracer.model, StreamingModel(tracer.model, target)

    def tokens_per_second(self, settings: Settings, rates: Rates, traced_at: int | None = None) -> float:
        """Return the predicted tokens of data per second, over all devices, leaving out any time spent sampling.

        If `traced_at` is given, a micro-batch of that many tokens is traced, and its work is scaled to the real size.
        One trace can then serve for many micro-batch sizes.
        """
        attention = self._tracer.attention(settings)
        effort = self._workload.effort(settings, None, attention)
        settings = self._of_a_usual_pass(settings, effort)
        pack = self._workload.worst_packs(
            replace(settings, micro_batch_tokens=traced_at or settings.micro_batch_tokens)
        )[0]
        busy = calls = copying = 0.0
        # Attention's work is counted apart from the trace, so one trace serves whether or not its output is kept.
        timeline = self._tracer.timeline(replace(settings, keep_attention=False), pack)
        for stage in timeline:
            times = effort.targets / len(pack.targets) if stage.phase == "head" else effort.computed / len(pack)
            work = stage.usage
            busy += times * (
                (work.flops + work.int8_operations / rates.int8_speedup) / rates.flops + work.moved / rates.bytes
            )
            copying += times * 2 * work.offloaded / HOST_BYTES_PER_SECOND
            calls += work.host_calls * (times if stage.phase == "head" else effort.passes)
        more_blocks = effort.blocks - effort.passes * attention_calls(pack, attention)
        calls += _CALLS_PER_BLOCK * more_blocks * sum(bool(layer.heads) for layer in self._model.layer_shapes)
        calls += effort.passes * self._calls_of_expert_loops(settings)
        has_no_grad_pass = timeline[1].phase == "no_grad"
        busy += self._attention_flops(settings, has_no_grad_pass) / rates.attention_flops
        busy += effort.passes * self._weight_traffic(settings) / rates.bytes
        # A GPU computes while Python prepares the next call, but on a CPU the two times add up.
        waiting = calls * SECONDS_PER_CALL
        seconds = busy + waiting if self._target.device.kind == "cpu" else max(busy, waiting)
        # A streamed layer is copied for its forward and its backward pass, and twice more if its span is run again.
        copies = 3 if has_no_grad_pass else 2
        if settings.recompute_span > 1:
            copies += 2
        copying += effort.passes * copies * self._streaming.copy_seconds(settings)
        seconds = _overlapped(seconds, copying) if self._target.device.has_own_memory else seconds + copying
        return effort.tokens / (
            self._with_communication(seconds, settings, effort, rates) + self._update(settings, rates)
        )

    def _of_a_usual_pass(self, settings: Settings, effort: Effort) -> Settings:
        """Return `settings` with `recompute_layers` set to its mean over the run's passes. Short passes need fewer."""
        if not settings.planned_tokens or not settings.recompute_layers or not effort.sizes:
            return settings
        layers = [settings.recomputed_in(size, self._model.layer_count) for size in effort.sizes]
        usual = statistics.fmean(layers, [size * count for size, count in effort.sizes.items()])
        return replace(settings, recompute_layers=round(usual), planned_tokens=None)

    def _calls_of_expert_loops(self, settings: Settings) -> float:
        """Return the calls that a pass spends on multiplying one expert after another, which a trace leaves out."""
        if grouped_kernel(Kernels(self._target.device, DTYPES[settings.precision], settings.plain_kernels)) != "loop":
            return 0
        matrices = sum(weight.shape[0] for weight in self._model.weights if weight.used_share < 1)
        forward = _CALLS_FOR_AN_INT8_EXPERT if settings.int8 == "all" else 1
        backward = 1 if settings.int8 == "none" else _CALLS_FOR_AN_INT8_EXPERT
        return matrices * (self._forward_passes(settings) * forward + backward)

    def _forward_passes(self, settings: Settings) -> float:
        return 1 + layers_run_again(settings) / max(1, self._model.layer_count)

    def _attention_flops(self, settings: Settings, has_no_grad_pass: bool) -> float:
        # The backward pass does two and a half times the forward pass's work.
        times, repeats = 3.5 + has_no_grad_pass, layers_run_again(settings) / max(1, self._model.layer_count)
        flops = 0.0
        for layer, count in Counter(self._model.layer_shapes).items():
            effort = self._workload.effort(settings, layer.window, self._tracer.attention(settings))
            again = 0 if settings.keep_attention else repeats * effort.attended + effort.attended_again
            flops += 4 * count * layer.heads * layer.head_size * (times * effort.attended + again)
        return flops

    def _weight_traffic(self, settings: Settings) -> float:
        """Return the bytes of weights that a pass reads: forward, backward, and again for each recomputed layer."""
        forward_passes = self._forward_passes(settings)
        converting = int8_traffic(self._model, settings, self._target.device, forward_passes)
        return (forward_passes + 1) * weight_bytes(self._model, settings) + converting

    def _with_communication(self, seconds: float, settings: Settings, effort: Effort, rates: Rates) -> float:
        gradients = 4 * self._model.trained_parameters
        others = (settings.count - 1) / settings.count
        if not settings.sharded:
            return seconds + 2 * gradients * others / rates.link
        # Every pass fetches the weights twice, and once more for a reference or a teacher. It also sums the gradients.
        # That mostly happens while it computes.
        recipe = self._model.recipe
        overhead = objective_class(recipe.objective).overhead(recipe, self._model.trained_parameters, gradients)
        fetches = 3 if overhead.has_second_pass else 2
        traffic = effort.passes * (fetches * self._sharding.gathered(settings).total + gradients)
        waiting = traffic * others / rates.link
        if settings.offload_optimizer:
            waiting += traffic / settings.count / HOST_BYTES_PER_SECOND
        return _overlapped(seconds, waiting)

    def _update(self, settings: Settings, rates: Rates) -> float:
        """Return the seconds of an optimizer update, which reads or writes each trained value about 11 times.

        That count covers clipping, AdamW and zeroing the gradients.
        """
        trained = self._model.trained_parameters
        speed = HOST_BYTES_PER_SECOND if settings.offload_optimizer else rates.bytes
        return 11 * 4 * trained / (settings.count if settings.sharded else 1) / speed
