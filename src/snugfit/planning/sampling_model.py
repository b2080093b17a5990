"""Predicting the memory and time of sampling, on the assumption that every response reaches its length limit."""

import math

import numpy as np

from snugfit.data.sample import Sample
from snugfit.model.expert_kernels import four_bit_reading
from snugfit.model.families import family_of
from snugfit.model.kernel_choice import Kernels
from snugfit.model.packing import make_packs
from snugfit.planning.episode_model import Episode
from snugfit.planning.hardware import Target
from snugfit.planning.savings.sharding import ShardingModel
from snugfit.planning.time_model import SECONDS_PER_CALL, Rates
from snugfit.planning.tracing import Stage, Tracer, peak_of
from snugfit.planning.workload import Workload
from snugfit.recipe.schema import ObjectiveKeys
from snugfit.sampling.decoding.caches import slot_bytes
from snugfit.sampling.decoding.decoder import Way, fastest_way
from snugfit.sampling.decoding.growing_cache import HEADROOM
from snugfit.sampling.decoding.padded import PREFILL_TOKENS
from snugfit.sampling.decoding.slots import cache_length
from snugfit.step.selection import ROUNDS, half_group
from snugfit.step.settings import Settings

# Sampling holds five tensors of this size: the previous and the current logits, the log-probabilities, the
# probabilities and their running sums.
_COPIES_OF_LOGITS = 5
# The fast decoder makes this many calls in a fused layer, and this many around a step that it replays as a graph.
_CALLS_IN_A_LAYER, _CALLS_AROUND_A_GRAPH = 33, 30
_FOUR_BITS = 0.5  # in bytes


class SamplingModel:
    def __init__(self, objective: ObjectiveKeys, tracer: Tracer, workload: Workload) -> None:
        self._objective, self._tracer, self._workload = objective, tracer, workload
        self._model, self._config = tracer.model, tracer.model.text_config
        layers, self._sharding = self._model.layer_shapes, ShardingModel(tracer.model)
        self._query_width = max(layer.heads * layer.head_size for layer in layers)
        self.episode = Episode.of(objective, workload.train)
        self.rounds = ROUNDS if objective.selects_prompts else 1  # how often a step samples

    def responses(self, settings: Settings) -> int:
        """Return the number of responses that one device samples in a round."""
        return math.ceil(self._workload.sampled.prompts / settings.count) * self._objective.group_size

    def forward_passes(self, settings: Settings) -> int:
        """Return how many forward passes a step's sampling takes: one for each new token of each batch."""
        batches = math.ceil(self.responses(settings) / (settings.sampling_batch or 1))
        return self.rounds * batches * self.episode.written

    def memory(self, settings: Settings) -> dict[str, int]:
        rows, size = settings.sampling_batch or 1, self._tracer.precision(settings).compute.itemsize
        prompt, new = self._workload.sampled.longest_prompt, self._objective.max_new_tokens
        caches = self._caches(rows, prompt + new + HEADROOM, size)
        # Each further turn reads every response so far as a prompt of its own.
        distinct, read = (rows, prompt + new) if self._objective.tools else (self._distinct(rows), prompt)
        tokens = min(PREFILL_TOKENS, distinct * read)
        # While prompts are read there is a mask, and a key and a value for each head.
        attention = tokens * read * (1 + size) + 2 * distinct * read * self._query_width * size
        peak = peak_of(self._forward(settings, tokens))
        head = _COPIES_OF_LOGITS * 4 * rows * self._config.vocab_size
        if self._way(settings) == "plain":
            # While a layer's cache grows, its old and new buffers both exist.
            return {"cache": sum(caches) + max(caches), "activations": peak + attention, "head": head}
        slots = rows + 1 if self._objective.tools else rows
        capacity = cache_length(prompt + new, self._tracer.device)
        cache = slots * slot_bytes(self._model.layer_shapes, capacity, size)
        # The fast decoder computes one prompt's attention at a time, and joins copies of the adapters.
        attention = min(tokens, read) * read * (1 + size) + 2 * read * self._query_width * size
        adapters = 2 * size * self._model.trained_parameters if settings.tuning_method.has_adapter else 0
        return {"cache": cache, "activations": peak + attention + adapters, "head": head}

    def _way(self, settings: Settings) -> Way:
        precision = self._tracer.precision(settings)
        is_whole = not (settings.sharded or settings.stream_layers) and precision.weights == precision.compute
        return "plain" if self._model.why_plain else fastest_way(self._model.config, self._kernels(settings), is_whole)

    def _kernels(self, settings: Settings) -> Kernels:
        return Kernels(self._tracer.device, self._tracer.precision(settings).compute, settings.plain_kernels)

    def _weight_bytes(self, settings: Settings, rows: float, is_fast: bool) -> float:
        """Return the bytes of memory traffic that the layers' matrices cause in a step for `rows` sequences."""
        kernels, method = self._kernels(settings), settings.tuning_method
        size = kernels.dtype.itemsize
        usual = method.traffic(size)
        # On a card, the fast decoder multiplies by 4-bit weights directly.
        dense = _FOUR_BITS if is_fast and method.is_quantized and kernels.device.kind == "cuda" else usual
        total = 0.0
        for weight in self._model.weights:
            if weight.used_share == 1:
                total += weight.size * dense if weight.quantizable else 0
                continue
            chosen = 1 - (1 - weight.used_share) ** rows  # The share of experts that any row chooses, if all are alike.
            if not (method.is_quantized and weight.quantizable):
                total += weight.size * chosen * (usual if weight.quantizable else size)
                continue
            traffic = {"directly": chosen * _FOUR_BITS, "chosen": chosen * usual, "all": usual - (1 - chosen) * size}
            total += weight.size * traffic[four_bit_reading(kernels, rows * weight.used_share, is_fast)]
        return total

    def seconds(self, settings: Settings, rates: Rates, target: Target) -> float:
        """Return the predicted seconds that a step spends sampling, and waiting for a shell and a project's tests."""
        on_cpu = not target.device.is_accelerator
        sampling = self._seconds_of_a_round(settings, rates, on_cpu)
        episodes = self._workload.sampled.prompts * self._objective.group_size
        waiting = self.episode.waiting(episodes, target.count, target.device.is_present)
        # A card samples while commands run, but the last episode's still have to be waited for.
        return self.rounds * (sampling + waiting if on_cpu else max(sampling + self.episode.seconds, waiting))

    def _seconds_of_a_round(self, settings: Settings, rates: Rates, on_cpu: bool) -> float:
        model, size = self._model, self._tracer.precision(settings).compute.itemsize
        prompt, new = self._workload.sampled.usual_prompt, self._objective.max_new_tokens
        responses = self.responses(settings)
        batches = math.ceil(responses / (settings.sampling_batch or 1))
        rows = responses / batches
        flops = 2 * sum(weight.size * weight.used_share for weight in model.weights if weight.layer is not None)
        head = self._config.vocab_size * self._config.hidden_size
        cache = sum(self._caches(round(rows), round(prompt + new / 2), size))
        way = self._way(settings)
        is_fast = way != "plain"
        moved = self._weight_bytes(settings, rows, is_fast) + head * size + cache
        busy = rows * (flops + 2 * head) / rates.flops + moved / rates.bytes
        tokens = min(PREFILL_TOKENS, self._workload.sampled.longest_prompt)
        if way == "graphs":
            calls: float = _CALLS_AROUND_A_GRAPH
        elif is_fast and family_of(model.config).has_llama_layers and not model.has_experts:
            calls = _CALLS_IN_A_LAYER * model.layer_count
        else:
            calls = sum(stage.usage.host_calls for stage in self._forward(settings, tokens))
        waiting, read = SECONDS_PER_CALL * calls, self._distinct(math.ceil(rows)) * prompt
        further_turns = self.episode.turns - 1
        # The fast decoder continues from its cache. The model's own code reads the whole episode again in each turn.
        read += rows * (self.episode.read if is_fast else further_turns * (prompt + new / 2))
        passes = self.episode.written + further_turns
        computing = read * flops / rates.flops + passes * (busy + waiting if on_cpu else max(busy, waiting))
        return batches * computing + self.seconds_fetching(settings, rates, batches)

    def seconds_fetching(self, settings: Settings, rates: Rates, batches: int = 1) -> float:
        """Return the seconds that a round of sampling spends fetching a sharded model's weights from other devices."""
        return self._sharding.traffic_of_sampling(settings, batches * self.episode.written) / rates.link

    def _caches(self, rows: int, tokens: int, size: int) -> list[int]:
        """Return the bytes of each layer's KV cache or recurrent state, for `rows` sequences of `tokens` tokens each.

        `size` is the bytes in one cached element. A layer with a sliding window caches only its window, plus the part
        of the prompt that is being prefilled.
        """
        kept = [min(tokens, (layer.window or tokens) + PREFILL_TOKENS) for layer in self._model.layer_shapes]
        layers = zip(self._model.layer_shapes, kept, strict=True)
        return [rows * (layer.cached * length * size + 4 * layer.state) for layer, length in layers]

    def _distinct(self, rows: int) -> int:
        """Return the most different prompts that a batch of `rows` responses can have.

        The responses to one prompt are consecutive, and a batch may start in the middle of them.
        """
        size = half_group(self._objective) if self._objective.selects_prompts else self._objective.group_size
        return min(rows, math.ceil(rows / size) + 1)

    def _forward(self, settings: Settings, tokens: int) -> list[Stage]:
        length = 2 ** math.ceil(math.log2(max(2, tokens)))  # Rounding up lets a search reuse a few traces.
        prompt = Sample(np.zeros(length, dtype=np.int32), np.arange(length) == length - 1)
        return self._tracer.timeline(settings, make_packs([prompt], length, share_prefixes=False)[0], learning=False)
