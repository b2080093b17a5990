"""Attention for a CPU. It takes the keys in strips, so that it needs no mask and reads a shared prefix only once.

A strip is a stretch of keys along one path of the prefix tree, together with every query that sees them. Those queries
are the keys' own tokens and all their descendants, which follow them in the pack, so a strip takes one call of the
causal kernel. A query's outputs from several strips are weighted by their softmax denominators and added, as in
FlashAttention. The total denominators are saved, so the backward pass recomputes nothing.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit.model.attention.layout import KeptCalls, Layout, Part
from snugfit.model.library_internals import cpu_flash_attention, cpu_flash_attention_backward

# A shared prefix with fewer keys is not worth a strip of its own, and is repeated in each branch below it instead.
_FEWEST_KEYS = 96
# The kernel skips masked keys only 512 at a time, so narrower strips waste less.
_MOST_KEYS = 256


@dataclass(frozen=True, eq=False)
class Strip(Part):
    lead: int  # The number of keys before `start`. The causal kernel needs a query for each, whose output is discarded.
    is_first: bool  # Whether no earlier strip has these queries.
    is_causal: bool = True  # This is false for a skipped prefix, all of whose keys come before all the queries.

    @property
    def rows(self) -> slice:
        return slice(self.start - self.lead, self.end)

    def sizes(self) -> tuple[int, ...]:
        return self.end - self.start, self.keys.shape[0]


def strips(layout: Layout) -> Iterator[Strip]:
    ends = layout.pack.subtree_ends
    closes_a_strip = np.zeros(len(ends), dtype=np.bool_)
    if skipped := layout.reuse.skipped:
        yield Strip(skipped, len(ends), layout.tensor(np.arange(skipped)), 0, is_first=True, is_causal=False)
        closes_a_strip[skipped - 1] = True
    for branch in layout.pack.branches:
        path, start = branch.path, branch.shared
        done = int(np.flatnonzero(closes_a_strip[path[:start]]).max(initial=-1)) + 1
        forks = np.flatnonzero(np.diff(ends[path])) + 1
        while start < len(path):
            stop = int(forks[forks >= max(start + 1, done + _FEWEST_KEYS)].min(initial=len(path)))
            pieces = math.ceil((stop - done) / _MOST_KEYS)
            stop = done + math.ceil((stop - done) / pieces)
            last = path[stop - 1]
            yield Strip(int(path[start]), int(ends[last]), layout.tensor(path[done:stop]), start - done, done == 0)
            closes_a_strip[last] = True
            done = start = stop


class StripAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float | None, kept: KeptCalls | None
    ) -> Tensor:
        results = kept[None] if kept else _forward(query, key, value, layout, scale)
        if kept is not None:
            kept[None] = results
        output, sums = (tensor.detach() for tensor in results)
        ctx.save_for_backward(query, key, value, output, sums)
        ctx.layout, ctx.scale = layout, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, sums = ctx.saved_tensors
        totals = [tensor.new_zeros(tensor.shape) for tensor in (query, key, value)]
        dtype = torch.promote_types(query.dtype, torch.float32)  # The kernel is slower in 16 bits.
        for strip in ctx.layout.in_turn(ctx.layout.once(strips)):
            own_sums = sums[strip.rows].clone()
            own_sums[: strip.lead] = torch.inf  # This gives the discarded queries a weight of zero on every key.
            given, answers = _heads_first(grad[strip.rows]), _heads_first(output[strip.rows])
            inputs = [tensor.to(dtype) for tensor in (given, *_inputs(strip, query, key, value), answers)]
            grads = cpu_flash_attention_backward(*inputs, _heads_first(own_sums), 0.0, strip.is_causal, scale=ctx.scale)
            del inputs
            _add(strip, totals, *(_tokens_first(part.to(query.dtype)) for part in grads))
            del grads
        return *totals, None, None, None


def _forward(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float | None) -> list[Tensor]:
    """Return attention's output, and the logarithm of each query's softmax denominator."""
    output, sums = query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)
    for strip in layout.in_turn(layout.once(strips)):
        results = cpu_flash_attention(*_inputs(strip, query, key, value), is_causal=strip.is_causal, scale=scale)
        _merge(strip, output, sums, *(_tokens_first(result)[strip.lead :] for result in results))
        del results
    return [output, sums]


def _inputs(strip: Strip, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    # The backward kernel uses one thread for each key head, so the heads are repeated to keep all threads busy.
    groups = query.shape[1] // key.shape[1]
    shared = (_heads_first(tensor.index_select(0, strip.keys)).repeat_interleave(groups, 0) for tensor in (key, value))
    return [_heads_first(query[strip.rows]), *shared]


def _merge(strip: Strip, output: Tensor, sums: Tensor, answers: Tensor, own_sums: Tensor) -> None:
    """Merge the attention outputs for one range of keys (`strip`) into the running result of the earlier ranges.

    `answers` holds the new outputs, and `own_sums` the log-sum-exp of their attention scores. `output` and `sums` hold
    the same for the earlier ranges, and are updated in place.
    """
    output, sums = output[strip.start : strip.end], sums[strip.start : strip.end]
    if strip.is_first:
        output.copy_(answers)
        sums.copy_(own_sums)
    else:
        output.lerp_(answers, (own_sums - sums).sigmoid_()[..., None].to(output.dtype))
        sums.copy_(torch.logaddexp(sums, own_sums))


def _add(strip: Strip, totals: list[Tensor], query: Tensor, key: Tensor, value: Tensor) -> None:
    totals[0][strip.rows].add_(query)
    for total, part in zip(totals[1:], (key, value), strict=True):
        total.index_add_(0, strip.keys, part.unflatten(1, (total.shape[1], -1)).sum(2))


def _heads_first(tensor: Tensor) -> Tensor:
    """Rearrange [tokens, heads, size] as [heads, 1, tokens, size], to keep each head's results in the CPU's cache."""
    return tensor.transpose(0, 1)[:, None]


def _tokens_first(tensor: Tensor) -> Tensor:
    return tensor[:, 0].transpose(0, 1)
