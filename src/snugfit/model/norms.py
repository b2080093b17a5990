"""RMS norms that save only their input, where autograd keeps two more copies of it, one of them in fp32."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snugfit.model.kernels import Kernels
from snugfit.model.pointwise import rms_norm, rms_norm_backward


@dataclass(frozen=True)
class RmsNorm:
    """A forward pass for one of transformers' own, and a prelude to the projections that follow it."""

    module: Any
    offset: float  # what is added to the stored weight to give the gain
    kernels: Kernels

    def __call__(self, x: Tensor) -> Tensor:
        return _RmsNorm.apply(x.flatten(0, -2), self.module.weight, self).view(x.shape)

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.kernels.pointwise(rms_norm)(x, self._gain(weight), self._epsilon, self.kernels.dtype)

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        grads = self.gradients(grad, x, weight)
        return self.forward(x, weight), *grads

    def gradients(self, grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        backward = self.kernels.pointwise(rms_norm_backward)
        return backward(grad, x.detach(), self._gain(weight), self._epsilon, weight.requires_grad)

    def _gain(self, weight: Tensor) -> Tensor:
        gain = weight.detach().float()
        return gain + self.offset if self.offset else gain

    @property
    def _epsilon(self) -> float:
        return self.module.eps if self.offset else self.module.variance_epsilon


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, norm: RmsNorm) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.norm = norm
        return norm.forward(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.norm.gradients(grad, *ctx.saved_tensors), None
