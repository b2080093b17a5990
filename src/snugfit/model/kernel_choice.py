"""Choosing the kernels for attention, matmuls and pointwise work that are fastest on a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from snugfit.model.attention.layout import Attention
from snugfit.model.devices import Device
from snugfit.model.fast_kernels import ATTENTION, RECURRENCE
from snugfit.model.library_internals import onednn_linear

Function = TypeVar("Function", bound=Callable[..., Any])

# The fewest rows for which oneDNN's matmul is faster. It needs a contiguous weight, so a transposed one has to be
# copied first, which takes more rows to pay off.
_FEWEST_ROWS, _FEWEST_ROWS_TO_TRANSPOSE = 128, 512


class ForwardOnly(Protocol):
    """Versions of the fused layers' operations that have no backward pass, and therefore need fewer calls."""

    def project(self, layers: Sequence[Any], x: Tensor) -> Sequence[Tensor]: ...

    def norm(self, x: Tensor, weight: Tensor, offset: float, epsilon: float, dtype: torch.dtype) -> Tensor: ...

    def rotate(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Sequence[Tensor]: ...


@dataclass(frozen=True)
class Kernels:
    """The choice of kernels for one run. The fused layers call its methods for their matmuls and pointwise work."""

    device: Device
    dtype: torch.dtype  # The type that matmuls run in.
    plain: tuple[str, ...] = ()  # The fast kernels that are turned off, as `fit.plain_kernels` names them.
    compiler: Callable[[Any], Any] | None = None  # Compiles a pointwise function. With None, they run uncompiled.
    guards_overflow: bool = False  # whether the residual stream is kept in fp32, as overflow.py describes
    forward_only: ForwardOnly | None = None  # The fast decoder gives these.
    int8: str = "none"  # The passes in which frozen layers round their inputs to int8: "all", "backward" or "none".

    @property
    def attention(self) -> Attention:
        if not ATTENTION.is_on(self.plain):
            return "blocks"
        if self.device.has_flash_attention:
            return "varlen"
        if self.device.is_accelerator:
            return "blocks"
        return "batches" if self.device.has_bf16 and self.dtype == torch.bfloat16 else "strips"

    @property
    def uses_fla(self) -> bool:
        """Whether recurrent layers use the kernel of flash-linear-attention (FLA) instead of plain torch.

        This is false while the planner traces, so a plan counts the memory of the plain torch version.
        """
        suits = self.device.is_present and self.device.has_flash_attention and self.dtype == torch.bfloat16
        return suits and RECURRENCE.is_on(self.plain) and find_spec("fla") is not None

    def adds_gradient_itself(self, weight: Tensor) -> bool:
        """Whether a fused layer adds the 16-bit gradient of an fp32 `weight` straight to its `.grad`.

        Autograd would first make an fp32 copy of the gradient. A CPU's addition makes that copy anyway.
        """
        return self.device.kind == "cuda" and weight.dtype != self.dtype and weight.grad is not None

    def pointwise(self, function: Function) -> Function:
        return self.compiler(function) if self.compiler else function

    def matmul(self, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._prefers_onednn(left, right):
            matrix = right.T[None].contiguous()[0]  # torch would transpose a 2-D tensor on only one thread.
            return onednn_linear(left, matrix, bias)
        return left @ right if bias is None else torch.addmm(bias, left, right)

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> Tensor:
        if self._prefers_onednn(left, right):
            return total.add_(self.matmul(left, right))
        return total.addmm_(left, right)

    def _prefers_onednn(self, left: Tensor, right: Tensor) -> bool:
        if self.dtype != torch.float32 or not self.device.cpu_matmuls.onednn:
            return False
        return len(left) >= (_FEWEST_ROWS if right.stride(0) == 1 else _FEWEST_ROWS_TO_TRANSPOSE)
