"""A Gated DeltaNet layer's short causal convolution and its SiLU, over a pack whose samples must stay apart.

The tokens before the start of a branch in the packed row may belong to another sample. So each token's inputs are
looked up in a table, which lets `torch.compile` make one kernel of the whole convolution.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from snugfit.model.attention.layout import Layout
from snugfit.model.kernel_choice import Kernels


def convolve(kernels: Kernels, x: Tensor, taps: Tensor, layout: Layout) -> Tensor:
    """Convolve each channel of `x` [T, channels] with the weights `taps` [width, channels], and apply SiLU."""
    return _Convolution.apply(x, taps, layout.once(_tables, len(taps)), kernels)


@dataclass(frozen=True)
class _Tables:
    """Says which tokens of a pack read which others. A table is a pair: indices [T, width], and whether each counts."""

    inputs: tuple[Tensor, Tensor]  # For each token and tap, the token that it reads.
    readers: tuple[Tensor, Tensor]  # For each token and tap, the token close behind it in the row that reads it.
    # The other reads, where a branch reaches back to its prefix: the readers, the taps, and the tokens that are read.
    jumps: tuple[Tensor, ...]


def _tables(layout: Layout, width: int) -> _Tables:
    def table(indices: np.ndarray) -> tuple[Tensor, Tensor]:
        return layout.tensor(indices.clip(min=0)), layout.tensor(indices >= 0)

    inputs, readers = np.full((2, len(layout.pack), width), -1)
    for branch in layout.pack.branches:
        path = np.concatenate([np.full(width - 1, -1), branch.path])
        inputs[branch.path[branch.shared :]] = np.lib.stride_tricks.sliding_window_view(path, width)[branch.shared :]
    tokens, taps = np.nonzero(inputs >= 0)
    read = inputs[tokens, taps]
    is_near = tokens - read == width - 1 - taps
    readers[read[is_near], taps[is_near]] = tokens[is_near]
    jumps = () if is_near.all() else tuple(layout.tensor(indices[~is_near]) for indices in (tokens, taps, read))
    return _Tables(table(inputs), table(readers), jumps)


class _Convolution(torch.autograd.Function):
    """Saves only its input. The backward pass computes the convolution again, for the slope of the SiLU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, tables: _Tables, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(x, taps)
        ctx.tables, ctx.kernels = tables, kernels
        return kernels.pointwise(activated_sum)(x, taps, *tables.inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, taps), tables, pointwise = ctx.saved_tensors, ctx.tables, ctx.kernels.pointwise
        grad = pointwise(activated_sum_backward)(grad, x, taps, *tables.inputs)
        grad_taps = pointwise(gradient_of_taps)(grad, x, *tables.inputs) if ctx.needs_input_grad[1] else None
        grad_x = pointwise(weighted_sum)(grad, taps, *tables.readers)
        if tables.jumps:
            readers, tap_numbers, read = tables.jumps
            grad_x.index_add_(0, read, grad.index_select(0, readers).mul_(taps.index_select(0, tap_numbers)))
        return grad_x, grad_taps, None, None


# The functions below are the pointwise work, as in fused/layers.py. `indices` and `counts` are one of the `_Tables`.


def weighted_sum(x: Tensor, taps: Tensor, indices: Tensor, counts: Tensor) -> Tensor:
    """For each token, add up the rows of `x` that the table names, each multiplied by its tap."""
    total = _looked_up(x, indices, counts, 0).mul_(taps[0])
    for tap in range(1, indices.shape[1]):
        total.addcmul_(_looked_up(x, indices, counts, tap), taps[tap])
    return total


def activated_sum(x: Tensor, taps: Tensor, indices: Tensor, counts: Tensor) -> Tensor:
    return functional.silu(weighted_sum(x, taps, indices, counts), inplace=True)


def activated_sum_backward(grad: Tensor, x: Tensor, taps: Tensor, indices: Tensor, counts: Tensor) -> Tensor:
    """Return the gradient of the sum inside `activated_sum`, given the gradient `grad` of its result."""
    return torch.ops.aten.silu_backward(grad, weighted_sum(x, taps, indices, counts))


def gradient_of_taps(grad: Tensor, x: Tensor, indices: Tensor, counts: Tensor) -> Tensor:
    return torch.stack([_looked_up(x, indices, counts, tap).mul_(grad).sum(0) for tap in range(indices.shape[1])])


def _looked_up(x: Tensor, indices: Tensor, counts: Tensor, tap: int) -> Tensor:
    return x.index_select(0, indices[:, tap]).mul_(counts[:, tap, None])
