"""Attention for a CPU with bf16 instructions, which torch's own attention kernels leave mostly unused.

The pack is cut into blocks of consecutive queries. Blocks with about as many keys form a batch, whose scores are few
enough to stay in the CPU's cache, and each batch takes a few batched matmuls.

A bf16 matmul adds up in fp32, but rounds its result. A score of 20 would be off by up to 0.06, and its weight by 6%. So
each query's largest score is subtracted inside the matmul, and the scores that matter are rounded when they are near 0.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit.model.attention.layout import KeptCalls, Layout, Part

_MOST_SCORES = 2**21  # in one batch, unless a single block has more
_FEWEST_PADDED_KEYS = 64
_LONGEST_ROW_WITH_KEPT_MASKS = 4096


@dataclass(frozen=True, eq=False)
class Batch(Part):
    """Several blocks of equal size. `start` and `end` are the place of their queries among those of all the batches."""

    queries: Tensor  # [blocks, queries]. This and `keys` [blocks, keys] hold indices in the row.
    key_ends: Tensor  # [blocks, keys]. Only the queries before its end see a key, so padding has an end of 0.

    def sizes(self) -> tuple[int, ...]:
        return (self.queries.numel() * self.keys.shape[1],)


def batches(layout: Layout, heads: int, window: int | None) -> Iterator[Batch]:
    ends, positions = layout.pack.subtree_ends, layout.pack.positions
    # Small blocks compute fewer masked scores, and large ones copy the keys less often.
    size = 64 if layout.longest <= 1024 else 128 if layout.longest <= 8192 else 256
    by_shape = defaultdict(list)
    for start in range(layout.reuse.skipped, len(ends), size):
        queries = np.arange(start, min(start + size, len(ends)))
        # In depth-first order, each ancestor of a query is an ancestor of the block's first token, or is in the block.
        ancestors = np.flatnonzero(ends[:start] > start)
        if window:
            ancestors = ancestors[max(0, positions[queries].min() - window + 1) :]
        keys = np.concatenate([ancestors, queries])
        padding = 0, _padded(len(keys)) - len(keys)
        by_shape[len(queries), _padded(len(keys))].append((queries, np.pad(keys, padding), np.pad(ends[keys], padding)))
    done = 0
    for (query_count, key_count), blocks in by_shape.items():
        together = max(1, _MOST_SCORES // (heads * query_count * key_count))
        for first in range(0, len(blocks), together):
            columns = zip(*blocks[first : first + together], strict=True)
            own, seen, seen_ends = (layout.tensor(np.stack(column).astype(np.int32)) for column in columns)
            yield Batch(done, done := done + own.numel(), seen, own, seen_ends)


def _padded(count: int) -> int:
    """Round a number of keys up to one of four sizes in each doubling, since oneDNN generates code for every shape."""
    step = max(_FEWEST_PADDED_KEYS, 2 ** (count.bit_length() - 3))
    return -(-count // step) * step


def _places(layout: Layout, heads: int, window: int | None) -> Tensor:
    """Return the place of each of the row's tokens among the queries of all the batches. Skipped tokens come last."""
    order = [batch.queries.flatten() for batch in layout.once(batches, heads, window)]
    return torch.cat([*order, layout.tensor(np.arange(layout.reuse.skipped, dtype=np.int32))]).argsort()


def _masks(layout: Layout, heads: int, window: int | None, dtype: torch.dtype) -> dict[Batch, Tensor]:
    return {batch: _mask(layout, batch, window, dtype) for batch in layout.once(batches, heads, window)}


def _mask(layout: Layout, batch: Batch, window: int | None, dtype: torch.dtype) -> Tensor:
    """Return [blocks, 1, queries, 1, keys], with 0 where a query sees a key and the lowest number elsewhere."""
    queries, keys = batch.queries[:, :, None], batch.keys[:, None]
    is_hidden = (keys > queries).logical_or_(queries >= batch.key_ends[:, None])
    if window:
        is_hidden |= layout.positions[queries] - window >= layout.positions[keys]
    return is_hidden.to(dtype).mul_(torch.finfo(dtype).min)[:, None, :, None]


@dataclass(frozen=True)
class BatchedAttention:
    """Computes attention over a pack. It takes and returns tensors of the shape [tokens, heads, head size]."""

    layout: Layout
    scale: float | None
    window: int | None
    kept: KeptCalls | None = None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _Function.apply(query, key, value, self)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Return the output, and each query's largest score and its softmax denominator, both in the batches' order."""
        heads, key_heads = query.shape[1], key.shape[1]
        output = query.new_empty(query.shape)
        output[len(query) - self.layout.reuse.skipped :] = 0
        largest, sums = (query.new_empty(len(query), heads, 1) for _ in range(2))
        for batch in self.layout.in_turn(self.layout.once(batches, heads, self.window)):
            asked, mask = _gathered(query, batch.queries, key_heads), self._mask(batch, query)
            keys, values = (_gathered(tensor, batch.keys, key_heads) for tensor in (key, value))
            tops = self._scores(asked, keys, mask, asked.new_zeros(*asked.shape[:2], 1)).amax(-1, keepdim=True)
            weights = self._scores(asked, keys, mask, tops).exp_()
            own_sums = weights.sum(-1, keepdim=True)
            for whole, part in ((output, weights.bmm(values).div_(own_sums)), (largest, tops), (sums, own_sums)):
                _by_key_head(whole, batch, key_heads).copy_(_in_blocks(part, batch))
            del weights
        return [output.index_select(0, self.layout.once(_places, heads, self.window)), largest, sums]

    def backward(self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *results: Tensor) -> list[Tensor]:
        output, largest, sums = results
        heads, key_heads, scale = query.shape[1], key.shape[1], self._scale(query)
        grad_query = query.new_empty(query.shape)
        grad_query[len(query) - self.layout.reuse.skipped :] = 0
        grad_key, grad_value = (key.new_zeros(key.shape, dtype=torch.float32) for _ in range(2))
        for batch in self.layout.in_turn(self.layout.once(batches, heads, self.window)):
            asked, given, answers = (_gathered(tensor, batch.queries, key_heads) for tensor in (query, grad, output))
            keys, values = (_gathered(tensor, batch.keys, key_heads) for tensor in (key, value))
            tops, own_sums = (_by_key_head(one, batch, key_heads).reshape(len(asked), -1, 1) for one in (largest, sums))
            weights = self._scores(asked, keys, self._mask(batch, query), tops).exp_()
            given.div_(own_sums)  # The weights are left as they are, since they are many more.
            _add(grad_value, batch, weights.mT.bmm(given))
            means = answers.mul_(given).sum(-1, keepdim=True).mul_(-scale)
            grad_scores = weights.mul_(torch.baddbmm(means, given, values.mT, alpha=scale))
            _add(grad_key, batch, grad_scores.mT.bmm(asked))
            _by_key_head(grad_query, batch, key_heads).copy_(_in_blocks(grad_scores.bmm(keys), batch))
            del weights, grad_scores
        grad_query = grad_query.index_select(0, self.layout.once(_places, heads, self.window))
        return [grad_query, grad_key.to(key.dtype), grad_value.to(key.dtype)]

    def _scale(self, query: Tensor) -> float:
        return self.scale or query.shape[-1] ** -0.5

    def _mask(self, batch: Batch, query: Tensor) -> Tensor:
        if self.layout.longest > _LONGEST_ROW_WITH_KEPT_MASKS:  # Their memory is quadratic in a row's length.
            return _mask(self.layout, batch, self.window, query.dtype)
        return self.layout.once(_masks, query.shape[1], self.window, query.dtype)[batch]

    def _scores(self, asked: Tensor, keys: Tensor, mask: Tensor, tops: Tensor) -> Tensor:
        """Return the masked attention scores of a batch, less `tops`, which holds one number for each query."""
        blocks, _, queries, *_ = mask.shape
        scores = mask - tops.view(blocks, len(asked) // blocks, queries, -1, 1)
        return scores.view(*asked.shape[:2], -1).baddbmm_(asked, keys.mT, alpha=self._scale(asked))


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, way: BatchedAttention) -> Tensor:
        results = way.kept[None] if way.kept else way.forward(query, key, value)
        if way.kept is not None:
            way.kept[None] = results
        output, *others = (tensor.detach() for tensor in results)
        ctx.save_for_backward(query, key, value, output, *others)
        ctx.way = way
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.way.backward(grad, *ctx.saved_tensors), None


# The matmuls take [blocks * key heads, tokens * group, size]. A group is the query heads that share one key head.


def _gathered(tensor: Tensor, tokens: Tensor, key_heads: int) -> Tensor:
    picked = tensor.index_select(0, tokens.flatten()).view(*tokens.shape, key_heads, -1)
    return picked.transpose(1, 2).contiguous().view(len(tokens) * key_heads, -1, tensor.shape[-1])


def _by_key_head(whole: Tensor, batch: Batch, key_heads: int) -> Tensor:
    """View the batch's part of a tensor in the batches' order as [blocks, key heads, queries, group * size]."""
    return whole[batch.start : batch.end].view(*batch.queries.shape, key_heads, -1).transpose(1, 2)


def _in_blocks(part: Tensor, batch: Batch) -> Tensor:
    blocks, queries = batch.queries.shape
    return part.view(blocks, len(part) // blocks, queries, -1)


def _add(total: Tensor, batch: Batch, part: Tensor) -> None:
    by_token = part.unflatten(0, (len(batch.keys), -1)).transpose(1, 2)
    widened = by_token.to(total.dtype, memory_format=torch.contiguous_format)
    total.index_add_(0, batch.keys.flatten(), widened.reshape(-1, *total.shape[1:]))
