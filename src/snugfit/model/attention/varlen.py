"""Attention on Ampere and later cards: FlashAttention over sequences of any lengths, with no mask and no padding.

Each branch of the pack is one sequence. Its queries are the tokens that it shares with no earlier branch, and its keys
are all the tokens of its sample. The kernel's causal mask aligns the last query with the last key.
"""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from snugfit.model.attention.blocks import BlockAttention, PartByPart
from snugfit.model.attention.layout import Layout, Part
from snugfit.model.packing import Branch, Pack

# Every branch gets its own copy of a shared prefix's keys. To bound that memory, one kernel call takes at most this
# many keys for each token of the pack.
_MOST_KEYS_PER_TOKEN = 2
# torch 2.11 has no such argument, and accepts grouped-query attention without it.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


@dataclass(frozen=True, eq=False)
class Sequences(Part):
    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int


def suits_varlen(dtype: torch.dtype, head_size: int, capability: tuple[int, int] | None = None) -> bool:
    """Return whether FlashAttention can train such heads without dropout, on a card of this compute `capability`.

    Without a `capability`, the answer holds for every card from Ampere on.
    """
    # For these sizes, torch's backward kernel needs the shared memory of an A100, an H100 or a B200.
    needs_large_card = 192 < head_size <= 224
    is_large_card = capability is not None and (capability == (8, 0) or capability[0] in (9, 10))
    return dtype.itemsize == 2 and head_size % 8 == 0 and head_size <= 256 and (is_large_card or not needs_large_card)


def groups_of(pack: Pack) -> list[list[Branch]]:
    """Divide a pack's samples (the branches of its prefix tree) into groups, each for one call of FlashAttention."""
    groups: list[list[Branch]] = []
    room = 0
    for branch in pack.branches:
        if len(branch.path) > room:
            groups.append([])
            room = _MOST_KEYS_PER_TOKEN * len(pack)
        groups[-1].append(branch)
        room -= len(branch.path)
    return groups


def _sequences(layout: Layout) -> Iterator[Sequences]:
    def starts(lengths: Sequence[int]) -> Tensor:
        return layout.tensor(np.cumsum([0, *lengths], dtype=np.int32))

    for group in groups_of(layout.pack):
        queries, keys = [branch.own for branch in group], [len(branch.path) for branch in group]
        end, paths = int(group[-1].path[-1]) + 1, layout.tensor(np.concatenate([branch.path for branch in group]))
        yield Sequences(end - sum(queries), end, paths, starts(queries), starts(keys), max(queries), max(keys))


class VarlenAttention(BlockAttention):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        first, *others = self.parts()
        if others:
            return PartByPart.apply(query, key, value, self, None)
        shares_nothing = first.keys.shape[0] == first.end - first.start
        return self.attend(first, *((query, key, value) if shares_nothing else self.gather(first, query, key, value)))

    def parts(self) -> list[Any]:
        return self.layout.once(_sequences)

    def gather(self, part: Sequences, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        asked = query if part.end - part.start == len(query) else query[part.start : part.end]
        return asked, key.index_select(0, part.keys), value.index_select(0, part.keys)

    def _attend(self, part: Sequences, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        lengths = part.query_starts, part.key_starts, part.most_queries, part.most_keys
        options: dict[str, Any] = {"scale": self.scale, "window_size": ((self.window or 0) - 1, 0), **_GROUPED}
        answer: Any = varlen_attn(query, key, value, *lengths, **options)
        return answer
