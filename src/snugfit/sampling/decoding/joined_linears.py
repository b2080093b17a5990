"""Linear layers and their adapters, prepared once for all the tokens that a batch will sample."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snugfit.model.devices import Device
from snugfit.model.fused.projections import AdaptedLinear
from snugfit.model.library_internals import onednn_linear
from snugfit.model.quantizing import dequantize

# On an x86 CPU, a matrix of at least this many weights is multiplied by a few rows two or three times as fast if it is
# the left operand. The ranges give the numbers of rows for which that holds.
_FEWEST_WEIGHTS = 2**16
_ROWS_FOR_MKL, _ROWS_FOR_SLOW_MKL, _ROWS_FOR_ONEDNN = range(4, 65), range(2, 5), range(5, 129)


class Output:
    """A preallocated tensor [rows, outputs] that holds the outputs of several linear layers side by side.

    `parts` holds a view of each layer's columns.
    """

    def __init__(self, whole: Tensor, widths: Sequence[int]) -> None:
        self.whole, self.parts = whole, whole.split(list(widths), dim=1)
        self.transposed = [part.T for part in self.parts]


class Projection:
    """Applies several linear layers to the same input during sampling, with two matmuls for all their LoRA adapters.

    It holds the adapters' values as they were when it was made, so it must be made again after they change.
    """

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype, device: Device) -> None:
        linears = [AdaptedLinear.of(layer) for layer in layers]
        self.widths = [linear.base.out_features for linear in linears]
        self._weights = [linear.base.weight for linear in linears]
        self._matrices = [None if hasattr(weight, "quant_state") else weight.T for weight in self._weights]
        self._has_fused_4_bits = device.kind == "cuda"
        uses_mkl = device.kind == "cpu" and dtype == torch.float32 and torch.backends.mkl.is_available()
        self._prefers_onednn = uses_mkl and device.cpu_matmuls.onednn_for_few_rows
        self._rows_for_mkl = _ROWS_FOR_SLOW_MKL if self._prefers_onednn else _ROWS_FOR_MKL if uses_mkl else ()

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device.place)

        pairs = list(zip(linears, self.widths, strict=True))
        biases = [zeros(width) if linear.base.bias is None else linear.base.bias for linear, width in pairs]
        self._bias = torch.cat(biases).to(dtype) if any(linear.base.bias is not None for linear in linears) else None
        self._adapter: tuple[Tensor, Tensor] | None = None
        if firsts := [linear.a * linear.scale for linear in linears if linear.a is not None]:
            seconds = [zeros(width, 0) if linear.b is None else linear.b.to(dtype) for linear, width in pairs]
            self._adapter = torch.cat(firsts).to(dtype).T.contiguous(), torch.block_diag(*seconds).T.contiguous()

    def __call__(self, x: Tensor, output: Output, add: bool = False) -> None:
        """Apply the linear layers to `x` [rows, inputs], and store the results in `output`, or `add` them to it."""
        write = Tensor.add_ if add else Tensor.copy_
        for weight, matrix, part, transposed in zip(
            self._weights, self._matrices, output.parts, output.transposed, strict=True
        ):
            if matrix is None:
                write(part, self._in_4_bits(x, weight))
            elif len(x) in self._rows_for_mkl and weight.numel() >= _FEWEST_WEIGHTS:
                write(transposed, weight @ x.T)
            elif self._prefers_onednn and len(x) in _ROWS_FOR_ONEDNN and weight.numel() >= _FEWEST_WEIGHTS:
                write(transposed, onednn_linear(weight, x, None))
            elif self._prefers_onednn and len(x) >= _ROWS_FOR_ONEDNN.stop:
                write(part, onednn_linear(x, weight, None))
            else:
                part.addmm_(x, matrix, beta=int(add))
        if self._bias is not None:
            output.whole.add_(self._bias)
        if self._adapter:
            output.whole.addmm_(torch.mm(x, self._adapter[0]), self._adapter[1])

    def _in_4_bits(self, x: Tensor, weight: Any) -> Tensor:
        if not self._has_fused_4_bits:
            return x @ dequantize(weight.data, weight.quant_state).T
        from bitsandbytes import matmul_4bit

        # For a few rows, it never dequantizes the matrix. Before 0.50, bitsandbytes needs the packed bytes transposed.
        return matmul_4bit(x, weight.data.t(), weight.quant_state)
