"""Computing a prefix once for several passes, when the rows that share it do not fit in one.

Later tokens see a prefix only through a few tensors in each layer, such as its keys and values. So a pass without a
gradient records those. The following passes skip the prefix, use the recorded tensors, and add up their gradients. The
last pass computes the prefix like any other tokens, and sends those gradients back through it along with its own.
"""

from typing import Any

import torch
from torch import Tensor, nn


class KeptPrefix:
    """Holds, for each module, the tensors through which later tokens see a prefix of `length` tokens.

    Passes without a gradient set `collects_gradients` to false, which halves the memory. See frozen_prefix.py.
    """

    def __init__(self, length: int, collects_gradients: bool = True) -> None:
        self.length, self._collects_gradients = length, collects_gradients
        self._tensors: dict[nn.Module, list[Tensor]] = {}

    def offer(self, module: nn.Module, carrier: Tensor, *tensors: Tensor) -> Tensor:
        """Exchange the prefix's `tensors`, such as its keys and values in `module`, with the passes that skip it.

        The first call records them. A later call arranges for the gradients that those passes have added up to flow
        back into `tensors`. That happens when the backward pass reaches `carrier`, so the caller must go on with the
        returned tensor in place of `carrier`.
        """
        if module in self._tensors:
            return _WithGradients.apply([kept.grad for kept in self._tensors[module]], carrier, *tensors)
        # These may be views of a wider projection, which must not be kept with them.
        self._tensors[module] = [tensor.clone() for tensor in tensors]
        if self._collects_gradients:
            for kept in self._tensors[module]:
                # Autograd would keep a view of a whole pass's gradient instead.
                kept.requires_grad_().grad = torch.zeros_like(kept)
        return carrier

    def recorded(self, module: nn.Module) -> list[Tensor]:
        """Return the prefix's recorded tensors for `module`, such as its keys and values."""
        return self._tensors[module]


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor | None], carrier: Tensor, *_tensors: Tensor) -> Tensor:
        ctx.gradients = gradients
        return carrier

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, grad, *ctx.gradients
