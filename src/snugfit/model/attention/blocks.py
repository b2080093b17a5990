"""Attention for any device. It takes the queries in blocks, so its memory is not quadratic in the pack's length."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from snugfit.model.attention.kept_results import KeptResults
from snugfit.model.attention.layout import KeptCalls, Layout, Part
from snugfit.model.attention.sinks import attend_with_sinks
from snugfit.model.devices import SameRandomDraws
from snugfit.model.packing import Pack

# A block's mask has queries x keys elements, so the number of its queries is limited.
_MOST_MASKED_QUERIES = 512
# A branch with fewer queries shares a block with its neighbours, as masked-out work is cheaper than another call.
_FEWEST_QUERIES = 96


@dataclass(frozen=True, eq=False)
class Block(Part):
    """A block is a run of consecutive tokens of a pack, whose attention is computed in one kernel call.

    Its tokens are the queries. The keys are the earlier tokens of their samples, followed by the block's own tokens.
    """

    # A causal block is one whole sample, and needs no mask. The kernels skip the masked half of the score matrix only
    # if it is square, so such a block also computes the queries of its shared prefix, and discards their outputs.
    causal: bool

    def sizes(self) -> tuple[int, ...]:
        return self.keys.shape[0], 0 if self.causal else (self.end - self.start) * self.keys.shape[0]


@dataclass(frozen=True)
class BlockAttention:
    """Computes attention over a pack, with one kernel call for each block of consecutive queries.

    Tensors are [tokens, heads, head size].
    """

    layout: Layout
    dtype: torch.dtype
    scale: float | None
    window: int | None
    kept: KeptCalls | None = None
    dropout: float = 0.0
    softcap: float | None = None
    sinks: Tensor | None = None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        first, *others = self.parts()
        if first.causal and not others:  # A single sample needs no gathered copies, so plain autograd will do.
            return self.attend(first, query, key, value)
        return PartByPart.apply(query, key, value, self, self.sinks)

    @property
    def is_fused(self) -> bool:
        return not self.softcap and self.layout.device.has_fused_attention(self.dtype, self.dropout)

    def parts(self) -> list[Any]:
        return self.layout.once(blocks, self.window, self.is_fused)

    def gather(self, block: Any, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        asked = query.index_select(0, block.keys) if block.causal else query[block.start : block.end]
        return asked, key.index_select(0, block.keys), value.index_select(0, block.keys)

    def attend(self, part: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        with nullcontext() if self.kept is None else KeptResults(self.kept.setdefault(part, [])):
            return self._attend(part, query, key, value)

    def _attend(self, block: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        groups = query.shape[1] // key.shape[1]
        if groups > 1:
            # With `enable_gqa` instead, torch would use its quadratic-memory kernel on a T4, in fp32 or with a mask.
            key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
        query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
        seen = None if block.causal else mask(self.layout, block, self.window)
        if self.sinks is None:
            answer = self._kernel(query, key, value, seen)
        else:
            answer = attend_with_sinks(self._kernel, query, key, value, seen, self.sinks, self.scale or 1.0)
        return answer[0].transpose(0, 1)

    def _kernel(self, query: Tensor, key: Tensor, value: Tensor, seen: Tensor | None) -> Tensor:
        # Apple's kernel refuses dropout where no gradient is being recorded, as in `PartByPart.forward`.
        if seen is None or self.is_fused:
            return self.layout.sdpa(query, key, value, seen, self.dropout, is_causal=seen is None, scale=self.scale)
        weights = attention_scores(query, key, self.scale, self.softcap).masked_fill(~seen, -torch.inf).softmax(-1)
        return functional.dropout(weights, self.dropout).to(value.dtype) @ value


class PartByPart(torch.autograd.Function):
    """Computes attention over a pack in several kernel calls, one for each range of queries (a `Part`).

    Each part is recomputed in the backward pass, apart from any kernel results that were kept. Plain autograd would
    instead keep every part's mask, and a copy of the shared prefix for every part.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, way: BlockAttention, _sinks: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.way = way
        ctx.same_dropout = SameRandomDraws(query.device) if way.dropout else nullcontext()
        output = query.new_empty(query.shape)
        for part in way.layout.in_turn(way.parts()):
            # A card's kernel returns what its backward kernel needs only if a gradient is being recorded.
            leaves = [one.detach().requires_grad_(way.kept is not None) for one in way.gather(part, query, key, value)]
            with torch.set_grad_enabled(way.kept is not None):
                answer = way.attend(part, *leaves).detach()
            del leaves
            output[part.start : part.end] = answer[part.start - part.end :]
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        way: BlockAttention = ctx.way
        inputs = ctx.saved_tensors
        grads = [tensor.new_zeros(tensor.shape) for tensor in inputs]
        # The sinks are detached, so that each part's gradient does not trigger the hooks on the real weight.
        learnt = [way.sinks.detach().requires_grad_()] if way.sinks is not None and ctx.needs_input_grad[4] else []
        way = replace(way, sinks=learnt[0]) if learnt else way
        grad_sinks = [torch.zeros_like(sinks) for sinks in learnt]
        with ctx.same_dropout:
            for part in way.layout.in_turn(way.parts()):
                leaves = [tensor.detach().requires_grad_() for tensor in way.gather(part, *inputs)]
                with torch.enable_grad():
                    answer = way.attend(part, *leaves)[part.start - part.end :]
                _add(
                    grads + grad_sinks,
                    part,
                    *torch.autograd.grad(answer, leaves + learnt, grad_output[part.start : part.end]),
                )
        return *grads, None, grad_sinks[0] if learnt else None


def _add(
    grads: list[Tensor], part: Part, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None
) -> None:
    grads[0][part.start : part.end] = query[part.start - part.end :]
    grads[1].index_add_(0, part.keys, key)
    grads[2].index_add_(0, part.keys, value)
    if sinks is not None:
        grads[3] += sinks


def attention_scores(query: Tensor, key: Tensor, scale: float | None, cap: float | None) -> Tensor:
    """Return the attention scores before the softmax, in fp32. With a `cap`, tanh keeps them between -cap and cap."""
    scale = scale or query.shape[-1] ** -0.5
    if cap:
        return ((query @ key.mT).float() * (scale / cap)).tanh() * cap
    return (query.float() * scale) @ key.float().mT  # The scores may overflow fp16 before they are scaled.


def mask(layout: Layout, block: Block, window: int | None) -> Tensor:
    """Return the attention mask [queries, keys] for a `block` of consecutive tokens, true where a query may see a key.

    `window` is the size of the sliding window, if the layer has one.
    """
    queries = block.keys[block.start - block.end :, None]
    seen = (block.keys <= queries) & (queries < layout.subtree_ends[block.keys])
    if window:
        seen &= layout.positions[queries] - window < layout.positions[block.keys]
    return seen


def blocks(layout: Layout, window: int | None, fused: bool) -> Iterator[Block]:
    """Divide a pack's tokens into blocks of consecutive queries, each of which takes one call of the attention kernel.

    `fused` says that the kernel never holds the whole score matrix. A block that needs no mask may then have any size.
    """
    for start, end, ancestors, causal in _cut(layout.pack, window, fused):
        if window:
            ancestors = ancestors[max(0, layout.pack.positions[start:end].min() - window + 1) :]
        yield Block(start, end, layout.tensor(np.concatenate([ancestors, np.arange(start, end)])), causal)


def _cut(pack: Pack, window: int | None, fused: bool) -> list[tuple[int, int, NDArray[np.int64], bool]]:
    cuts: list[tuple[int, int, NDArray[np.int64], bool]] = []
    for branch in pack.branches:
        length = len(branch.path)
        worth_a_call = branch.own >= _FEWEST_QUERIES or len(pack.branches) == 1
        if fused and worth_a_call and branch.own >= branch.shared and length <= (window or length):
            end = int(branch.path[-1]) + 1
            cuts.append((end - branch.own, end, branch.path[: branch.shared], True))
            continue
        for first in range(branch.shared, length, _MOST_MASKED_QUERIES):
            start = int(branch.path[first])
            end = start + min(_MOST_MASKED_QUERIES, length - first)
            if cuts and _can_join(cuts[-1], end):
                # The block needs no more ancestors: in depth-first order, each ancestor of a later token is either an
                # ancestor of the block's first token or inside the block.
                cuts[-1] = (cuts[-1][0], end, cuts[-1][2], False)
            else:
                cuts.append((start, end, branch.path[:first], False))
    return cuts


def _can_join(previous: tuple[int, int, NDArray[np.int64], bool], end: int) -> bool:
    start, _, ancestors, causal = previous
    # A block may be larger below a long shared prefix, beside which the masked-out work is small.
    return not causal and end - start <= min(_MOST_MASKED_QUERIES, max(2 * _FEWEST_QUERIES, len(ancestors) // 3))
