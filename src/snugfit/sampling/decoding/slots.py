"""Continuous batching: giving each sequence a slot in the fast decoder's KV cache as sequences begin, fork and end."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from snugfit.model.devices import Device
from snugfit.sampling.decoding.caches import Stretch
from snugfit.sampling.decoding.decoder import Decoder
from snugfit.sampling.decoding.graphs import Graphs
from snugfit.sampling.decoding.padded import PREFILL_TOKENS

# A step reads the cache up to a multiple of this many positions, so that its shapes seldom change.
_POSITIONS_IN_A_GRAPH, _POSITIONS_OTHERWISE = 256, 16
# A prompt waits for another's prefill, and copies it, if that saves computing at least this many tokens.
_WORTH_SHARING = 32


def cache_length(tokens: int, device: Device) -> int:
    """Return the KV cache length for a sequence of `tokens`, rounded up so that tensor shapes seldom change."""
    multiple = _POSITIONS_IN_A_GRAPH if device.kind == "cuda" else _POSITIONS_OTHERWISE
    return -(-tokens // multiple) * multiple


class SlotBatch:
    """Decodes up to `size` sequences of up to `tokens` tokens each, and can take new prompts at any step.

    Each sequence has a slot in the KV cache, and the running ones fill the first slots. When a sequence forks, or moves
    into a slot that has become free, only its filled positions are copied. A new prompt copies the longest prefix that
    any slot shares with it. With `keeps_finished`, a sequence that is listed in `paused` stays in the cache, so that
    its episode's next turn can continue it. A model with a recurrent state can share only all that a slot holds.
    """

    admits_at_any_step = True

    def __init__(
        self,
        core: Any,
        device: Device,
        size: int,
        tokens: int,
        graphs: bool,
        keeps_finished: bool,
        plain: tuple[str, ...] = (),
    ) -> None:
        self.size, self._device = size, device
        # A paused sequence needs a place to go before its own is taken.
        slots = size + 1 if keeps_finished else size
        self.capacity = cache_length(tokens, device)
        self._decoder = Decoder(core, device, slots, self.capacity, plain)
        self._graphs = Graphs(device) if graphs else None
        self._ids = np.full((slots, self.capacity), -1)
        self._cached = np.zeros(slots, dtype=np.int64)  # How many of each slot's ids have their keys in the cache.
        self.paused: dict[int, int] = {}  # For each episode that is between two turns, the slot of its sequence.
        self._steps: dict[tuple[int, int], tuple[Callable[[list[int], list[int]], None], Callable[[], Tensor]]] = {}

    def step(
        self,
        branches: Sequence[tuple[int, int]],
        prompts: Sequence[tuple[int, ...]],
        resumed: Mapping[int, tuple[int, ...]] | None = None,
    ) -> tuple[Tensor, list[int]]:
        """Run one decoding step, which continues some of the running sequences and starts the new `prompts`.

        Each (row, token) in `branches` continues the sequence in that row with that token. A row that appears several
        times is forked, and one that does not appear is dropped. The result is the logits of the next tokens, and the
        row in them of each branch and then of each prompt. `resumed` gives the prompt of each episode that goes on.
        """
        count, going = len(branches) + len(prompts), {row for row, _ in branches}
        resumed = {episode: prompt for episode, prompt in (resumed or {}).items() if episode in self.paused}
        # Empty slots are taken first, so that there is always a spare one when a paused sequence has to move.
        free = sorted((slot for slot in range(count) if slot not in going), key=set(self.paused.values()).__contains__)
        own = {}  # An episode that goes on keeps its slot if it can, so that nothing is copied.
        for episode, prompt in resumed.items():
            if self.paused[episode] in free and prompt not in own:
                own[prompt] = self.paused[episode]
                free.remove(own[prompt])
        slots, staying = [], {row for row in going if row < count}
        for index, (row, _) in enumerate(branches):
            still_needed = {row for row, _ in branches[index:]} if row not in staying else going
            slots.append(row if row in staying else self._take(free, count, still_needed))
            staying.discard(row)
            self._copy(row, slots[-1], self._cached[row])
        waiting: dict[int, int] = {}  # The slots that await a prefill, each with the position at which it ends.
        for prompt in prompts:
            slots.append(own[prompt] if prompt in own else self._take(free, count, set()))
            self._begin(prompt[:-1], slots[-1], waiting)
            for episode in [episode for episode in resumed if resumed[episode] == prompt]:
                self.paused.pop(episode, None)
        self._prefill(waiting)
        last_tokens = dict(zip(slots, [*(token for _, token in branches), *(ids[-1] for ids in prompts)], strict=True))
        return self._decode([last_tokens[slot] for slot in range(count)]), slots

    def _take(self, free: list[int], count: int, going: set[int]) -> int:
        """Remove a KV cache slot from `free`, and return it for a new sequence to use.

        If it still holds a paused sequence, that is moved to a spare slot where there is one. `count` is the number
        of slots that this step uses, and `going` holds those whose sequences must not be overwritten.
        """
        slot = free.pop(0)
        spare = set(range(count, len(self._cached))) - set(self.paused.values()) - going
        if (owners := [episode for episode, held in self.paused.items() if held == slot]) and spare:
            self._copy(slot, max(spare), self._cached[slot])
            self.paused |= dict.fromkeys(owners, max(spare))
        return slot

    def _begin(self, ids: tuple[int, ...], slot: int, waiting: dict[int, int]) -> None:
        shared = self._shared_with(ids)
        after_prefill = self._cached.copy()
        after_prefill[list(waiting)] = list(waiting.values())
        if self._copyable(shared, after_prefill).max() >= self._copyable(shared, self._cached).max() + _WORTH_SHARING:
            self._prefill(waiting)
        shared = self._copyable(shared, self._cached)
        source = slot if shared[slot] == shared.max() else int(shared.argmax())
        self._copy(source, slot, shared[source])
        self._ids[slot, : len(ids)], waiting[slot] = ids, len(ids)

    def _copyable(self, shared: np.ndarray, cached: np.ndarray) -> np.ndarray:
        """Return, for each KV cache slot, how many tokens of a new prompt can be copied from it.

        `shared` is the length of each slot's common prefix with the prompt, and `cached` is how many tokens it has
        cached. A recurrent state can be copied only if the prompt shares all of those.
        """
        if self._decoder.cache.recurrence:
            return np.where(shared >= cached, cached, 0)
        return np.minimum(shared, cached)

    def _shared_with(self, ids: tuple[int, ...]) -> np.ndarray:
        """Return, for each KV cache slot, the length of the prefix that its sequence shares with the tokens `ids`."""
        return np.logical_and.accumulate(self._ids[:, : len(ids)] == np.array(ids), axis=1).sum(axis=1)

    def _copy(self, source: int, target: int, length: int) -> None:
        if source != target or not length:
            self._decoder.cache.copy(source, target, int(length))
        self._ids[target, :length], self._cached[target] = self._ids[source, :length], length
        self._ids[target, length:] = -1

    def _prefill(self, waiting: dict[int, int]) -> None:
        stretches: list[Stretch] = []
        room = PREFILL_TOKENS
        for slot, end in waiting.items():
            while (start := int(self._cached[slot])) < end:
                self._cached[slot] = stop = min(end, start + room)
                stretches.append(Stretch(slot, start, self._ids[slot, start:stop].tolist()))
                if not (room := room - (stop - start)):
                    self._decoder.prefill(stretches)
                    stretches, room = [], PREFILL_TOKENS
        if stretches:
            self._decoder.prefill(stretches)
        waiting.clear()

    def _decode(self, tokens: list[int]) -> Tensor:
        count, positions = len(tokens), self._cached[: len(tokens)].tolist()
        # Each shape needs its own graph, so graphs pad the rows to a power of two.
        rows = min(self.size, 2 ** (count - 1).bit_length()) if self._graphs else count
        shape = rows, cache_length(max(positions) + 1, self._device)
        if shape not in self._steps:
            feed, run = self._decoder.prepare_step(*shape)
            self._steps = self._steps if self._graphs else {}
            self._steps[shape] = feed, self._graphs.replaying(run) if self._graphs else run
        feed, run = self._steps[shape]
        feed(tokens, positions)
        self._ids[range(count), positions] = tokens
        self._cached[:count] += 1
        return run()
