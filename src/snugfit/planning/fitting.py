"""Searching for the fastest settings that fit in memory. Only the recipe's keys that are `auto` are varied."""

import bisect
import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from snugfit.model.devices import Device
from snugfit.model.fast_kernels import LAYERS
from snugfit.model.quantized_shards import can_shard_quantized
from snugfit.model.torch_compile import should_compile
from snugfit.model.weights.dequantizing import stored_format
from snugfit.planning.hardware import Target
from snugfit.planning.int8_model import WORTH_ROUNDING, check_int8, int8_choices
from snugfit.planning.memory_model import MemoryModel
from snugfit.planning.savings import ladder
from snugfit.planning.savings.passes import pass_sizes
from snugfit.planning.savings.reuse import can_keep_attention, can_keep_prefix
from snugfit.planning.savings.saving import Limits, Saving
from snugfit.planning.time_model import Rates, TimeModel, table_rates
from snugfit.planning.tracing import Tracer
from snugfit.planning.workload import Workload
from snugfit.recipe import Recipe
from snugfit.recipe.methods import and_leaner, method_named
from snugfit.recipe.rules import conflict
from snugfit.step.settings import Settings

# Settings that use more memory must be faster by this factor. A smaller gain is within the error of the estimate.
_WORTHWHILE = 1.02
# Keeping attention's output only removes work, so a smaller gain can be trusted.
_WORTH_KEEPING_ATTENTION = 1.005
# A plan that is slightly wrong runs out of memory on a nearly full card. Settings that use more than 95% of it must
# therefore be at least 3% faster than those that do not.
_COMFORTABLE_SHARE, _WORTH_THE_RISK = 0.95, 1.03
# Streaming takes much host memory, so streaming more than is needed to fit must be faster by this factor.
_WORTH_STREAMING = 1.1
_USUAL_PASS = 4096  # in tokens


def precision_for(recipe: Recipe, device: Device) -> str:
    return device.fastest_precision if recipe.train.precision == "auto" else recipe.train.precision


class Fitter:
    """Searches for the fastest settings with which a recipe fits in the memory of the `target` hardware.

    In this class, a budget is a value of `fit.micro_batch_tokens`, the most tokens in one pass.
    """

    memory_model = MemoryModel

    def __init__(self, recipe: Recipe, tracer: Tracer, workload: Workload, target: Target) -> None:
        self.recipe, self.workload, self.target = recipe, workload, target
        self.tracer, self.model = tracer, tracer.model
        is_packed, has_host = not self.model.why_plain, target.device.has_own_memory
        self.limits = Limits(recipe.fit, self.model.layer_count, workload.longest, is_packed, has_host, self._budgets())
        self.memory = self.memory_model(recipe, tracer, workload, target)
        self.time = TimeModel(tracer, workload, target)
        self.teacher_choices: Sequence[str | None] = self.memory.teacher.choices() if self.memory.teacher else [None]
        fit, precision = recipe.fit, precision_for(recipe, target.device)
        self.compiles = should_compile(fit.compile, self.model.config, fit.plain_kernels, target.device, precision)

    def fits(self, settings: Settings) -> bool:
        return self.has_room(settings) and self.memory.of(self._with_store(settings)).fits(self.target)

    def has_room(self, settings: Settings | None = None) -> bool:
        """Return whether the weights, gradients and optimizer state fit on the device, without counting activations.

        This is a quick test that traces no pass. By default it uses the settings that need the least memory.
        """
        resident = self.memory.resident(settings or self._leanest_start())
        return sum(resident.values()) + self.target.runtime <= self.target.available

    def best(self) -> Settings | None:
        """Return the settings to train with, or None if none fit."""
        check_int8(self.recipe, self.model, self.target.device)
        # LoRA is preferred to QLoRA whatever their speeds, because 4 bits change the model, and 8 bits hardly do.
        methods = self._methods()
        for method, with_streaming in (*((method, False) for method in methods), (methods[-1], True)):
            for int8 in self._int8_choices(method):
                fastest = self._fastest(method, int8, with_streaming)
                # Over a slow link, streaming may be faster than sharding.
                if fastest and fastest.sharded and not with_streaming and self.recipe.tuning.method != "auto":
                    fastest = self._fastest(method, int8, with_streaming=True)
                if fastest:
                    return self._with_room_to_spare(fastest)
        return None

    def _int8_choices(self, method: str) -> list[str]:
        """Return the values of `train.int8` to try for a tuning method. The first one that fits is taken.

        That is the fastest, unless a more exact one is nearly as fast. The others may need less memory.
        """
        choices = int8_choices(self.recipe, self.model, self.target.device)
        if len(choices) == 1:
            return choices
        usual = max((size for size in self.limits.pass_sizes if size <= _USUAL_PASS), default=self.limits.pass_sizes[0])
        start = replace(next(self._starts(method, "none")), micro_batch_tokens=usual)
        # Only a supervised objective rounds the inputs of its forward pass, so the others gain no speed from `all`.
        for_speed = choices if self.recipe.objective.record.is_supervised else choices[:2]
        speeds = {choice: self._speed(replace(start, int8=choice)) for choice in for_speed}
        fastest = next(choice for choice in for_speed if speeds[choice] * WORTH_ROUNDING >= max(speeds.values()))
        to_fit = [choice for choice in choices if replace(start, int8=choice).tuning_method.stores_int8]
        return list(dict.fromkeys([fastest, "none", *to_fit]))

    def tokens_per_second(self, settings: Settings, rates: Rates, traced_at: int | None = None) -> float:
        """Return the predicted tokens per second of training with `settings`, including any time spent sampling."""
        speed = self.time.tokens_per_second(settings, rates, traced_at)
        if not self.memory.sampling:
            return speed
        teaching = self.memory.teacher.seconds_per_token(settings, rates) if self.memory.teacher else 0
        speed = 1 / (1 / speed + teaching) / self.recipe.objective.updates_per_batch
        sampling = self.memory.sampling.seconds(settings, rates, self.target)
        if self.recipe.objective.sampler == "local":
            sampling += self.memory.sampling.forward_passes(settings) * self.memory.streaming.copy_seconds(settings)
        return self.workload.tokens / (self.workload.tokens / speed + self.workload.batches.steps * sampling)

    def _fastest(self, method: str, int8: str, with_streaming: bool) -> Settings | None:
        """Return the fastest settings that fit with this tuning method and this `train.int8`, or None if none fit."""
        starts = [way for start in self._starts(method, int8) for way in self._ways_to_share_prefixes(start)]
        fitting = {start: list(self._fitting(start)) for start in starts}
        speeds = {settings: self._speed(settings) for found in fitting.values() for settings in found}
        for start, found in fitting.items():
            if with_streaming and not found and (streamed := self._streaming(start)):
                speeds[streamed] = self._speed(streamed) / _WORTH_STREAMING
        if not speeds:
            return None
        if self.memory.teacher:  # Quantizing changes the teacher, so how it is held is not chosen by speed.
            ranks = {one: (bool(one.stream_layers), self.teacher_choices.index(one.teacher_weights)) for one in speeds}
            speeds = {one: speed for one, speed in speeds.items() if ranks[one] == min(ranks.values())}
        fastest = max(speeds.values())
        chosen = next(one for one, speed in speeds.items() if speed * _WORTHWHILE >= fastest)
        return self._with_sampling_batch(self._with_attention_kept(chosen))

    def _ways_to_share_prefixes(self, start: Settings) -> list[Settings]:
        """Return `start`, and a variant that keeps a shared prefix between passes if the model and data allow that."""
        if can_keep_prefix(self.recipe, self.model, start) and self.workload.longest_kept_prefix(start):
            return [start, replace(start, keep_prefix=True)]
        return [start]

    def _with_attention_kept(self, settings: Settings) -> Settings:
        """Return `settings` with `keep_attention` on, if that is faster even though more layers must be recomputed."""
        is_fused = self.target.device.has_fused_attention(self.tracer.precision(settings).compute)
        if not (is_fused and can_keep_attention(self.recipe, self.model, settings)):
            return settings
        keeping = replace(settings, keep_attention=True)
        speed = self._speed(settings) * _WORTH_KEEPING_ATTENTION
        if self._speed(keeping) < speed:
            return settings
        found = self._least_recomputation(keeping)
        return self._with_store(found) if found and self._speed(self._with_store(found)) >= speed else settings

    def _choices(self, saving: Saving, settings: Settings) -> list[Settings]:
        return saving.choices(settings, self.limits)

    def _leanest_by(self, saving: Saving, settings: Settings) -> Settings:
        return self._choices(saving, settings)[-1]

    def _streaming(self, start: Settings) -> Settings | None:
        """Return a variant of the settings `start` that fits in memory by streaming layers, or None if there is none.

        Among the variants that are nearly the fastest, it is the one that streams the fewest layers. Streaming more
        leaves room for larger passes and less gradient checkpointing, which may be faster.
        """
        streaming_all = self._leanest_by(ladder.STREAMING, start)
        if streaming_all == start:
            return None
        found: list[Settings] = []
        for fast in self._fitting(streaming_all):
            for settings in (fast, self._leanest_by(ladder.RECOMPUTING, fast)):
                if fewest := self._first_that_fits(self._choices(ladder.STREAMING, settings)[1:]):
                    found.append(self._with_store(fewest))
            # On a card, passes grow only until their work hides the copies.
            if self.target.device.has_own_memory and any(
                self._speed(one) * _WORTH_STREAMING >= self._speed(replace(one, stream_layers=0)) for one in found
            ):
                break
        fastest = max(map(self._speed, found), default=0)
        good = [settings for settings in found if self._speed(settings) * _WORTH_STREAMING >= fastest]
        return min(good, key=lambda settings: (settings.stream_layers, -self._speed(settings)), default=None)

    def _first_that_fits(self, choices: list[Settings]) -> Settings | None:
        """Return the first of `choices` that fits. Each of them must need less memory than the one before."""
        index = bisect.bisect_left(choices, True, key=self.fits)
        return choices[index] if index < len(choices) else None

    def _with_store(self, settings: Settings) -> Settings:
        """Return `settings` with any streamed weights in host memory if it has the room, and otherwise on disk."""
        on_host = replace(settings, stream_from_disk=False)
        if not settings.stream_layers:
            return on_host
        is_roomy = self.memory.of(on_host).host <= (self.target.host_available or math.inf)
        return replace(settings, stream_from_disk=not (is_roomy and self.target.device.has_own_memory))

    def _with_room_to_spare(self, fastest: Settings) -> Settings:
        """Return settings that leave 5% of the card's memory free if they are nearly as fast, or else `fastest`."""
        comfortable = int(_COMFORTABLE_SHARE * self.target.available)
        if not self.target.device.is_accelerator or self.memory.of(fastest).needed <= comfortable:
            return fastest
        careful = copy.copy(self)
        careful.target, careful.teacher_choices = replace(self.target, available=comfortable), [fastest.teacher_weights]
        roomy = careful._fastest(fastest.method, fastest.int8, with_streaming=bool(fastest.stream_layers))
        rates = table_rates(self.target, fastest.precision)
        if roomy and self.tokens_per_second(roomy, rates) * _WORTH_THE_RISK > self.tokens_per_second(fastest, rates):
            return roomy
        return fastest

    def _with_sampling_batch(self, settings: Settings) -> Settings:
        """Return `settings` with `sampling_batch`, the number of responses that are sampled at once, as large as fits.

        It is chosen so that a step's responses divide into batches of about equal size.
        """
        if not self.memory.sampling or self.recipe.fit.sampling_batch != "auto":
            return settings
        responses = self.memory.sampling.responses(settings)
        options = [replace(settings, sampling_batch=math.ceil(responses / parts)) for parts in range(1, responses + 1)]
        return self._first_that_fits(options) or settings

    def leanest(self) -> Settings:
        """Return the settings that need the least memory within what the recipe allows, even if they do not fit."""
        settings = self._leanest_start()
        for saving in ladder.IN_A_PASS:
            settings = self._leanest_by(saving, settings)
        return self._with_store(settings)

    def _leanest_start(self) -> Settings:
        method, choices = self._methods()[-1], int8_choices(self.recipe, self.model, self.target.device)
        starts = [start for int8 in reversed(choices) for start in self._starts(method, int8)]
        starts = [self._leanest_by(ladder.STREAMING, start) for start in starts]
        return min(reversed(starts), key=lambda start: sum(self.memory.resident(start).values()))

    def _methods(self) -> list[str]:
        if self.recipe.tuning.method != "auto":
            return [self.recipe.tuning.method]
        methods = list(and_leaner("auto"))
        if stored_format(self.model.config) == "bnb4":
            return [method for method in methods if method_named(method).is_quantized]
        return [method for method in methods if not conflict(self.recipe.replace({"tuning.method": method}))]

    def _starts(self, method: str, int8: str) -> Iterator[Settings]:
        """Yield the settings that the search starts from, for the tuning `method` and a value of `train.int8`.

        There is one for each combination of sharding, way of storing a teacher's weights, and way of sampling from a
        sharded model. Each has the smallest micro-batch and no gradient checkpointing.
        """
        recipe, fit, count = self.recipe, self.recipe.fit, self.target.count
        precision = precision_for(recipe, self.target.device)
        sampling_batch = 1 if fit.sampling_batch == "auto" else fit.sampling_batch
        for sharding, held in itertools.product(self._shardings(method), self.teacher_choices):
            start = Settings(
                method,
                precision,
                self.limits.pass_sizes[0],
                recompute_layers=0,
                offload_optimizer=fit.offload_optimizer and count > 1,
                share_prefixes=fit.share_prefixes and not self.model.why_plain,
                sharding=sharding,
                count=count,
                sampling_batch=sampling_batch if recipe.objective.samples else None,
                compile=self.compiles,
                plain_kernels=fit.plain_kernels,
                teacher_weights=held,
                int8=int8,
            )
            needs_newer_torch = start.sharded and start.tuning_method.stores_int8 and not can_shard_quantized()
            if needs_newer_torch and recipe.train.int8 == "auto":
                continue
            start = self._choices(ladder.STREAMING, start)[0]
            yield from self._ways_to_sample(self._with_budget(start, start.micro_batch_tokens))

    def _shardings(self, method: str) -> list[str]:
        """Return the values of `fit.sharding` that the search may choose from."""
        fit = self.recipe.fit
        if self.target.count == 1:
            return ["replicate"]
        if fit.offload_optimizer:
            return ["shard"]
        if fit.sharding != "auto":
            return [fit.sharding]
        is_refused = conflict(self.recipe.replace({"tuning.method": method, "fit.sharding": "shard"}))
        return ["replicate"] if is_refused else ["replicate", "shard"]

    def _ways_to_sample(self, start: Settings) -> list[Settings]:
        """Return variants of the settings `start`, fastest first, that differ in how a sharded model is sampled from.

        Each process can gather the whole model once, or fetch every layer again for each token.
        """
        recipe, fit = self.recipe, self.recipe.fit
        if not start.sharded or not (recipe.objective.samples or recipe.eval.tasks):
            return [start]
        ways = self._choices(ladder.FETCHING_TO_SAMPLE, start)
        # Fetching every layer for each token is slower than a leaner method would be. If the recipe leaves the method
        # and the sharding open, the search therefore goes on to that method instead.
        is_open = recipe.tuning.method == fit.sharding == "auto" and not fit.offload_optimizer
        return ways[:1] if is_open and start.tuning_method.leaner and recipe.objective.samples else ways

    def _with_budget(self, settings: Settings, budget: int) -> Settings:
        settings = replace(settings, micro_batch_tokens=budget)
        # Shorter passes may recompute fewer layers only with fused layers and an adapter. Other layers may save cast
        # copies of their weights, whose memory does not shrink with the pass.
        is_fused = not self.model.why_plain and LAYERS.is_on(settings.plain_kernels)
        scales = settings.tuning_method.has_adapter and is_fused
        if scales and not settings.sharded and self.recipe.fit.recompute_layers == "auto":
            return replace(settings, planned_tokens=len(self.workload.worst_packs(settings)[0]))
        return settings

    def _fitting(self, start: Settings) -> Iterator[Settings]:
        """Yield variants of the settings `start` that fit, with larger micro-batches until no speed is gained.

        Each uses gradient checkpointing on as few layers as memory allows. Trying a size means tracing a pass, which is
        slow, so sizes that could not be the fastest are skipped.
        """
        settings, budgets = self._least_recomputation(start), self.limits.pass_sizes
        # On a CPU, a longer pass gains only if weights are streamed. Otherwise its tensors just fall out of the cache.
        if not (self.target.device.is_accelerator or start.stream_layers):
            budgets = [size for size in budgets if size <= _USUAL_PASS]
        while settings:
            yield (settings := self._with_store(settings))
            # A larger pass recomputes at least as many layers, so these speeds are upper bounds.
            speed, now = self._speed(settings), settings.micro_batch_tokens
            hopes = {size: self._speed(self._with_budget(settings, size)) for size in budgets if size > now}
            if speed * _WORTHWHILE >= max(hopes.values(), default=0):
                return
            enough = next(size for size, hope in hopes.items() if hope * _WORTHWHILE >= max(hopes.values()))
            leap = self._with_budget(settings, enough)
            if self._seems_to_fit(settings, enough) and self.fits(leap):
                yield self._with_store(leap)
                return
            settings = self._least_recomputation(self._with_budget(start, min(hopes)))
            if settings and self._speed(self._with_store(settings)) * _WORTHWHILE < speed:
                return

    def _seems_to_fit(self, settings: Settings, budget: int) -> bool:
        memory = self.memory.of(settings)
        growth = memory.parts["activations"] * (budget / settings.micro_batch_tokens - 1)
        return memory.needed + growth <= self.target.available

    def _least_recomputation(self, start: Settings) -> Settings | None:
        """Return the variant of `start` that fits with the fewest recomputed layers, or None if none fits.

        The saved inputs of those layers stay on the device if they can. Otherwise they are offloaded, and as a last
        resort several layers share one.
        """
        kept, *offloaded = self._choices(ladder.OFFLOADING, self._leanest_by(ladder.RECOMPUTING, start))
        shortest_span, *longer_spans = self._choices(ladder.SPANNING, kept)
        for way in (shortest_span, *offloaded, *longer_spans):
            options = self._choices(ladder.RECOMPUTING, way)
            if way.offload or way.recompute_span > 1:
                options = [settings for settings in options if settings.recompute_layers]
            elif self.fits(options[0]):
                return options[0]
            if found := self._first_that_fits(options):
                return found
        return None

    def _budgets(self) -> list[int]:
        if self.model.why_plain:
            return [1]
        if self.recipe.fit.micro_batch_tokens != "auto":
            return [self.recipe.fit.micro_batch_tokens]
        return pass_sizes(self.workload, self.target.count)

    def _speed(self, settings: Settings) -> float:
        """Return a rough tokens per second, for ranking settings. It reuses one trace, unlike `tokens_per_second`."""
        rates = table_rates(self.target, settings.precision)
        speed = self.time.tokens_per_second(settings, rates, traced_at=self.limits.pass_sizes[0])
        if not self.memory.sampling:
            return speed
        # Of the time spent sampling, only the wait for weights that are not on the device depends on these settings.
        fetching = self.memory.sampling.seconds_fetching(settings, rates)
        fetching += self.memory.sampling.episode.written * self.memory.streaming.copy_seconds(settings)
        fetching *= self.memory.sampling.rounds
        return speed / (1 + speed * fetching * self.workload.batches.steps / self.workload.tokens)
