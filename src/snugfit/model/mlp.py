"""The gated MLP, whose wide middle is most of a layer's memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from snugfit.model.kernels import Kernels
from snugfit.model.norms import RmsNorm
from snugfit.model.pointwise import gated, gated_backward
from snugfit.model.projections import dropout_of, project

# transformers' activations, each with its approximation if it is a GELU.
ACTIVATIONS = {"SiLU": None, "SiLUActivation": None, "GELUTanh": "tanh", "GELUActivation": "none"}


@dataclass(frozen=True)
class _Gate:
    gelu: str | None
    kernels: Kernels

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.kernels.pointwise(gated)(gate, up, self.gelu)

    def backward(self, grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.kernels.pointwise(gated_backward)(grad, gate, up, self.gelu)


class GatedMlp:
    """A forward pass for one of transformers' own. Where its middle need not be kept, it works in tiles of tokens."""

    def __init__(self, mlp: Any, kernels: Kernels) -> None:
        self._mlp, self._kernels = mlp, kernels
        self._gate = _Gate(ACTIVATIONS[type(mlp.act_fn).__name__], kernels)
        self.is_recomputed = False

    def __call__(self, x: Tensor, norm: RmsNorm | None = None) -> Tensor:
        whole, gain = partial(self._whole, norm=norm), [norm.module.weight] if norm else []
        if not torch.is_grad_enabled():
            return _fill(x.new_empty(x.shape, dtype=self._kernels.dtype), x, whole) if _tiles(x)[1:] else whole(x)
        # Dropout's draws would have to be made again, tile by tile.
        if not self.is_recomputed or any(map(dropout_of, self._mlp.children())):
            return whole(x)
        # The output is filled in after the last tensor is saved, which is where recomputing the layer stops.
        output = _BackwardInTiles.apply(x, whole, self._kernels.dtype, *self._mlp.parameters(), *gain)
        _fill(output.detach(), x, whole)
        return output

    def _whole(self, x: Tensor, norm: RmsNorm | None, needs_values: bool = True) -> Tensor:
        mlp, kernels = self._mlp, self._kernels
        gate, up = project([mlp.gate_proj, mlp.up_proj], kernels, x, norm, norm.module.weight if norm else None)
        return project([mlp.down_proj], kernels, gate, self._gate, up, needs_values)[0]


@torch.no_grad()
def _fill(output: Tensor, x: Tensor, mlp: Callable[[Tensor], Tensor]) -> Tensor:
    for tile in _tiles(x):
        output[..., tile, :] = mlp(x[..., tile, :])
    return output


class _BackwardInTiles(torch.autograd.Function):
    """The weights are inputs only so that the backward pass comes here. Each tile adds to their gradients itself."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mlp: Callable[..., Tensor], dtype: torch.dtype, *_weights: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.mlp = mlp
        return torch.empty_like(x, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (wants_x, *others) = ctx.saved_tensors, ctx.needs_input_grad
        grad_x = torch.empty_like(x) if wants_x else None
        for tile in _tiles(x):
            rows = x[..., tile, :].detach().requires_grad_(wants_x)
            with torch.enable_grad():
                ctx.mlp(rows, needs_values=False).backward(grad[..., tile, :])
            if grad_x is not None and rows.grad is not None:
                grad_x[..., tile, :] = rows.grad
        return grad_x, *[None] * len(others)


def _tiles(x: Tensor) -> list[slice]:
    # Large enough that reading a 4-bit weight again for each is a small part of its product.
    size = max(1024, x.shape[-1])
    return [slice(start, start + size) for start in range(0, x.shape[-2], size)]
