"""Measuring a training pass by running the trainer's own code on fake tensors, which have shapes but no data.

Only a few layers are run, and their figures stand for the model's other layers of the same kind.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from snugfit.model.attention.layout import Attention, Part
from snugfit.model.attention.varlen import suits_varlen
from snugfit.model.devices import Device
from snugfit.model.families import family_of
from snugfit.model.gradient_checkpointing import spans
from snugfit.model.kernel_choice import Kernels
from snugfit.model.packing import Pack
from snugfit.model.policy import Policy, kernels_for, make_policy
from snugfit.model.precision import Precision
from snugfit.objectives.responses import attempts_in
from snugfit.planning import fake_tensors
from snugfit.planning.counting import OperationCounter, Usage
from snugfit.planning.meta_model import MetaModel
from snugfit.planning.savings.recomputing import Offloading
from snugfit.step.building import build_learner
from snugfit.step.ranks import Ranks
from snugfit.step.settings import Settings

Trace = dict[Hashable, Usage]


@dataclass(frozen=True)
class Stage:
    """One part of a pass: a layer's forward or backward pass, the output head, or the work before the first layer."""

    phase: str  # start, no_grad (the pass of a reference or a teacher), forward, head or backward
    layer: int | None
    usage: Usage


def peak_of(timeline: list[Stage]) -> int:
    """Return the most bytes that are alive at any moment of a pass."""
    alive = peak = 0
    for stage in timeline:
        peak = max(peak, alive + stage.usage.peak)
        alive += stage.usage.change
    return peak


@dataclass
class Tracer:
    """Measures the memory and work of a model's passes on one kind of device, by running them on fake tensors.

    Each trace is cached, since the search for settings asks for the same ones many times.
    """

    model: MetaModel
    device: Device

    def __post_init__(self) -> None:
        self.device = replace(self.device, place=torch.device("cpu"), is_present=False)
        self.failure: str | None = None  # If tracing fails, this names the error, and the figures are an estimate.
        self._traces: dict[Hashable, Trace] = {}

    def precision(self, settings: Settings) -> Precision:
        return Precision.named(settings.precision, settings.method)

    def attention(self, settings: Settings) -> Attention:
        kernels = self._kernels(settings)
        sizes = {layer.head_size for layer in self.model.layer_shapes}
        is_unsuited = not all(suits_varlen(kernels.dtype, size, self.device.capability) for size in sizes)
        return "blocks" if kernels.attention == "varlen" and is_unsuited else kernels.attention

    def make_policy(self, settings: Settings, model: Any, precision: Precision, kernels: Kernels) -> Policy:
        return make_policy(model, precision, kernels)

    def path_remarks(self, settings: Settings) -> Iterator[str]:
        """Yield the plan's advice on how the model is run, such as why it cannot use the fast path."""
        if reason := self.model.why_plain:
            yield f"This model trains on the plain path, one row in a pass, because {reason}."

    def _kernels(self, settings: Settings) -> Kernels:
        return Kernels(self.device, self.precision(settings).compute, settings.plain_kernels)

    def timeline(self, settings: Settings, pack: Pack, learning: bool = True) -> list[Stage]:
        """Return the memory and work of one pass over `pack`, in order: each layer forward, the head, each layer back.

        Only one layer of each kind is traced, and its figures are used for all the layers like it. With
        `learning=False`, the pass computes no gradient, as in validation.
        """
        count = self.model.layer_count
        dropping = settings.recomputed_in(len(pack), count) if learning else 0
        recomputed = [index < dropping for index in range(count)]
        by_treatment = {treatment: self._trace(settings, pack, learning, treatment) for treatment in set(recomputed)}
        traces = [by_treatment[treatment] for treatment in recomputed]
        is_wide = kernels_for(self.model.config, self._kernels(settings)).guards_overflow
        input_size = 4 if is_wide else self.precision(settings).weights.itemsize
        input_bytes = len(pack) * self.model.text_config.hidden_size * input_size

        def stage(phase: str, layer: int) -> Stage:
            usage = traces[layer].get((phase, self.model.stands_for[layer]), Usage())
            if settings.offload and recomputed[layer] and phase != "no_grad":
                usage = Offloading.adjusted(usage, phase, input_bytes)
            return Stage(phase, layer, usage)

        forward, backward = ([stage(phase, layer) for layer in range(count)] for phase in ("forward", "backward"))
        again: dict[int, list[Stage]] = {}
        for span in spans(dropping, settings.recompute_span):
            # A span saves only its first layer's input. The others are recomputed when the backward pass reaches the
            # span's last layer.
            again[span[-1]] = [replace(forward[layer], phase="backward") for layer in span[:-1]]
            for layer in span[1:]:
                usage = forward[layer].usage
                forward[layer] = Stage("forward", layer, replace(usage, change=usage.change - input_bytes))
        stages = [Stage("start", None, traces[0]["start"])]
        if "no_grad" in traces[0]:
            stages += [stage("no_grad", layer) for layer in range(count)]
            stages.append(Stage("no_grad", None, traces[0]["no_grad"]))
        # The head frees the embeddings' output, unless gradient checkpointing saved it as the first layer's input.
        stages += [*forward, Stage("head", None, traces[0]["head"])]
        for layer in reversed(range(count)):
            stages += [*again.get(layer, ()), backward[layer]]
        return stages

    def _trace(self, settings: Settings, pack: Pack, learning: bool, recomputed: bool) -> Trace:
        shape = len(pack), len(pack.targets), tuple((branch.shared, branch.own) for branch in pack.branches)
        types, taught = self.precision(settings), sum(len(one.teacher or ()) for one in attempts_in(pack.samples))
        kernels = settings.plain_kernels, settings.compile, settings.keep_attention and learning
        key = settings.method, settings.int8, kernels, types, shape, taught, learning, recomputed
        if key not in self._traces:
            try:
                self._traces[key] = self._run(settings, pack, learning, recomputed)
            except Exception as error:
                if family_of(self.model.config).packs and not self.model.why_plain:
                    raise
                # An unfamiliar model's code may look at its tensors' values, which fake ones do not have.
                self.failure = type(error).__name__
                self._traces[key] = self._estimate(settings, pack, learning, recomputed)
        return self._traces[key]

    def _run(self, settings: Settings, pack: Pack, learning: bool, recomputed: bool) -> Trace:
        fakes, precision = fake_tensors.new_mode(), self.precision(settings)
        is_cpu = not self.device.is_accelerator
        counter = OperationCounter(fakes, torch.get_num_threads() if is_cpu else 1, is_for_this_cpu=is_cpu)
        model = self.model.fake_copy(fakes, precision.weights, self._kernels(settings), settings.tuning_method)
        # One device's pass is traced, with all layers treated alike. `timeline` adds offloading and spans.
        layers = self.model.layer_count if recomputed else 0
        alike = {"recompute_layers": layers, "planned_tokens": None, "recompute_span": 1}
        settings = replace(settings, offload=False, sharding="replicate", **alike)  # type: ignore[arg-type]
        kernel = nullcontext() if self.device.has_fused_attention(precision.compute) else sdpa_kernel(SDPBackend.MATH)
        with torch.random.fork_rng(devices=[]), fakes, kernel:
            recipe, wrap = self.model.recipe, partial(self.make_policy, settings)
            learner = build_learner(model, recipe, settings, Ranks(self.device), wrap, counter.as_one_kernel)
            policy, objective = learner.policy, learner.objective
            policy.train(learning and recipe.objective.record.is_supervised)
            _mark_layers(policy, counter, learning)
            policy.core.get_decoder().register_forward_pre_hook(
                partial(_trace_largest_parts, counter), with_kwargs=True
            )
            with counter:
                if learning:
                    learner.accumulate(pack, 1.0)
                else:
                    policy.measure(pack, objective.validation_loss(pack))
                counter.begin("end")
        return counter.usages

    def _estimate(self, settings: Settings, pack: Pack, learning: bool, recomputed: bool) -> Trace:
        """Estimate each layer's memory and work for a model that cannot run on fake tensors.

        The result has the form of a real trace, and uses generous figures for a typical transformer.
        """
        config, tokens = self.model.text_config, len(pack)
        hidden = 4 * tokens * config.hidden_size
        logits = 4 * tokens * config.vocab_size
        flops = 2 * tokens * sum(weight.size for weight in self.model.weights if weight.layer == 0)
        # `passes` is the work of the backward pass, as a multiple of the forward pass's.
        inside, saved, passes = 48 * hidden, 0, 0
        if learning:
            saved = hidden if recomputed else 40 * hidden
            passes = (1 if settings.tuning_method.has_adapter else 2) + int(recomputed)
        trace: Trace = {"start": Usage(), "head": Usage(4 * logits, flops=logits * config.hidden_size)}
        for layer in set(self.model.stands_for):
            trace["forward", layer] = Usage(inside, saved, flops=flops, moved=inside)
            trace["backward", layer] = Usage(inside - saved, -saved, flops=passes * flops, moved=passes * inside)
        return trace


def _trace_largest_parts(counter: OperationCounter, _model: Any, _inputs: Any, options: dict[str, Any]) -> None:
    """A forward pre-hook that speeds up a trace, by running only the largest of attention's kernel calls.

    Attention over a pack takes several calls, and the largest decide its peak memory. Their counted work is scaled up
    to stand for all the calls. A recurrent layer takes thousands of steps on a long row, and one of each size is run.
    """

    def in_turn(parts: list[Part]) -> Iterator[Part]:
        work, *others = map(list, zip(*(part.sizes() for part in parts), strict=True))
        kept = sorted({at for sizes in (work, *others) if any(sizes) for at in _largest_pair(sizes)})
        # Attention's work is counted from the data, since it depends on the rows' lengths and not on the pack's.
        times = 0 if options["layout"].attention == "batches" else sum(work) / sum(work[at] for at in kept)
        with counter.repeating(len(parts) / len(kept), times):
            yield from (parts[at] for at in kept)

    def in_sequence(levels: list[slice]) -> Iterator[slice]:
        counts = Counter(level.stop - level.start for level in levels)
        for size, level in {level.stop - level.start: level for level in levels}.items():
            with counter.repeating(counts[size], counts[size]):
                yield level

    if layout := options.get("layout"):
        layout.in_sequence = in_sequence
        layout.sdpa = partial(_without_dropout, layout.sdpa)
        if not layout.reuse.keeps_attention:  # Otherwise every call leaves its result in memory, so all have to run.
            layout.in_turn = in_turn


def _without_dropout(sdpa: Any, query: Any, key: Any, value: Any, mask: Any, _dropout: float, **options: Any) -> Any:
    """Call the attention function `sdpa` with its dropout turned off, for a trace.

    A trace uses the CPU's kernel, whose memory becomes quadratic with dropout. On a card, dropout costs no memory.
    """
    return sdpa(query, key, value, mask, **options)


def _largest_pair(sizes: list[int]) -> range:
    """Return the indices of the two consecutive attention kernel calls that together need the most memory.

    `sizes` has one size for each call. Pairs matter because half of a call's memory is still held during the next call.
    """
    first = max(range(len(sizes) - 1), key=lambda at: max(sizes[at], sizes[at] / 2 + sizes[at + 1]), default=0)
    return range(first, min(first + 2, len(sizes)))


def _mark_layers(policy: Policy, counter: OperationCounter, learning: bool) -> None:
    """Add hooks that tell the counter when a layer's forward or backward pass begins, and when the head does."""

    def is_without_grad() -> bool:
        return learning and not torch.is_grad_enabled()

    def entering(index: int, *_: Any) -> None:
        counter.begin(("no_grad" if is_without_grad() else "forward", index))

    def leaving(index: int, _layer: Any, _inputs: Any, output: Any) -> None:
        if index == len(policy.layers) - 1:
            counter.begin("no_grad" if is_without_grad() else "head")
        hidden = output[0] if isinstance(output, tuple) else output
        if hidden.requires_grad:
            hidden.register_hook(lambda _: counter.begin(("backward", index)))

    for index, layer in enumerate(policy.layers):
        layer.register_forward_pre_hook(partial(entering, index))
        layer.register_forward_hook(partial(leaving, index))
