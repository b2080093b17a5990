"""The kernels for sampling. Linear layers and their adapters are prepared once for all the tokens of a batch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snugfit.model.devices import Device
from snugfit.model.fused.projections import AdaptedLinear
from snugfit.model.int8 import matrices as int8
from snugfit.model.int8.layers import stored_in_int8
from snugfit.model.kernel_choice import Kernels
from snugfit.model.library_internals import onednn_linear
from snugfit.model.quantizing import dequantize

# On an x86 CPU, a matrix of at least this many weights is multiplied by a few rows two or three times as fast if it is
# the left operand. The ranges give the numbers of rows for which that holds.
_FEWEST_WEIGHTS = 2**16
_ROWS_FOR_MKL, _ROWS_FOR_SLOW_MKL, _ROWS_FOR_ONEDNN = range(4, 65), range(2, 5), range(5, 129)
_MOST_ROWS_TO_STACK = 256


class DecodingOperations:
    """The projections, norms and RoPE of the fused layers, for sampling, where the number of calls decides the speed.

    Each prepares its weights when it first sees them, so they must not change afterwards.
    """

    def __init__(self, dtype: torch.dtype, device: Device, plain: tuple[str, ...] = ()) -> None:
        self._dtype, self._device, self._plain = dtype, device, plain
        self._projections: dict[tuple[Any, ...], Projection] = {}
        self._gains: dict[int, tuple[Tensor, Tensor]] = {}
        self._tables: tuple[Tensor, ...] = ()

    def project(self, layers: Sequence[Any], x: Tensor) -> Sequence[Tensor]:
        if (key := tuple(layers)) not in self._projections:
            self._projections[key] = Projection(layers, self._dtype, self._device, self._plain)
        x = x if x.dtype == self._dtype else x.to(self._dtype)
        if x.ndim == 2:
            return self._projections[key](x)
        return [output.unflatten(0, x.shape[:-1]) for output in self._projections[key](x.flatten(0, -2))]

    def norm(self, x: Tensor, weight: Tensor, offset: float, epsilon: float, dtype: torch.dtype) -> Tensor:
        if id(weight) not in self._gains:
            gain = (weight.float() + offset) * math.sqrt(len(weight))
            self._gains[id(weight)] = gain, gain.new_full((), math.sqrt(epsilon * len(weight)))
        gain, floor = self._gains[id(weight)]
        scaled = x / torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).hypot_(floor)
        return torch.mul(scaled, gain, out=scaled if dtype == torch.float32 else torch.empty_like(x, dtype=dtype))

    def rotate(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Sequence[Tensor]:
        """Apply RoPE to `query` and `key` [tokens, heads, size]."""
        if query.untyped_storage() is not key.untyped_storage():
            return self._rotated(query, cos, sin), self._rotated(key, cos, sin)
        # They are the first two outputs of a `Projection`, and lie side by side. So they can be rotated together.
        (tokens, heads, size), key_heads = query.shape, key.shape[1]
        both = query.as_strided((tokens, heads + key_heads, size), query.stride())
        return self._rotated(both, cos, sin).split_with_sizes([heads, key_heads], dim=1)

    def _rotated(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if not self._tables or self._tables[0] is not cos:  # All the layers of a pass are given the same tables.
            first, second = sin[0, :, None].chunk(2, dim=-1)
            self._tables = cos, cos[0, :, None], torch.cat([-first, second], dim=-1)
        _, cos, signed_sin = self._tables
        return (x * cos).addcmul_(x.roll(x.shape[-1] // 2, -1), signed_sin)


class Projection:
    """Applies several linear layers to the same input during sampling, with two matmuls for all their LoRA adapters.

    It holds the adapters' values as they were when it was made, so it must be made again after they change.
    """

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype, device: Device, plain: tuple[str, ...] = ()) -> None:
        linears = [AdaptedLinear.of(layer) for layer in layers]
        self._widths = [linear.outputs for linear in linears]
        self._weights = [
            linear.base.weight if hasattr(linear.base.weight, "quant_state") else linear.matrix(dtype, merged=False)
            for linear in linears
        ]
        self._matrices = [None if hasattr(weight, "quant_state") else weight.T for weight in self._weights]
        self._in_int8 = [stored_in_int8(weight) for weight in self._weights]
        self._kernels = Kernels(device, dtype, plain)
        self._has_fused_4_bits = device.kind == "cuda"
        uses_mkl = device.kind == "cpu" and dtype == torch.float32 and torch.backends.mkl.is_available()
        # oneDNN needs contiguous weights, and GPT-2 stores them transposed.
        are_contiguous = all(weight.is_contiguous() for weight in self._weights)
        self._prefers_onednn = uses_mkl and device.cpu_matmuls.onednn_for_few_rows and are_contiguous
        self._rows_for_mkl = _ROWS_FOR_SLOW_MKL if self._prefers_onednn else _ROWS_FOR_MKL if uses_mkl else ()

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device.place)

        pairs = list(zip(linears, self._widths, strict=True))
        biases = [zeros(width) if linear.base.bias is None else linear.base.bias for linear, width in pairs]
        self._bias = torch.cat(biases).to(dtype) if any(linear.base.bias is not None for linear in linears) else None
        self._adapter: tuple[Tensor, Tensor] | None = None
        if firsts := [linear.a * linear.scale for linear in linears if linear.a is not None]:
            seconds = [zeros(width, 0) if linear.b is None else linear.b.to(dtype) for linear, width in pairs]
            self._adapter = torch.cat(firsts).to(dtype).T.contiguous(), torch.block_diag(*seconds).T.contiguous()

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        """Apply the linear layers to `x` [rows, inputs], and return each one's output. They are views of one tensor."""
        rows, write = x.shape[0], Tensor.add_ if self._adapter else Tensor.copy_
        whole = x.mm(self._adapter[0]).mm(self._adapter[1]) if self._adapter else x.new_empty(rows, sum(self._widths))
        parts = whole.split_with_sizes(self._widths, dim=1) if len(self._widths) > 1 else [whole]
        rounded = self._rounded(x) if any(self._in_int8) else []
        for weight, matrix, in_int8, part in zip(self._weights, self._matrices, self._in_int8, parts, strict=True):
            if in_int8:
                product = int8.output_of(rounded, in_int8, self._kernels)
                write(part, product if len(product) == rows else product[:rows].add_(product[rows:]))
            elif matrix is None:
                write(part, self._in_4_bits(x, weight))
            elif rows in self._rows_for_mkl and weight.numel() >= _FEWEST_WEIGHTS:
                write(part.T, weight @ x.T)
            elif self._prefers_onednn and rows in _ROWS_FOR_ONEDNN and weight.numel() >= _FEWEST_WEIGHTS:
                write(part.T, onednn_linear(weight, x.contiguous(), None))
            elif self._prefers_onednn and rows >= _ROWS_FOR_ONEDNN.stop:
                write(part, onednn_linear(x, weight, None))
            else:
                part.addmm_(x, matrix, beta=1 if self._adapter else 0)
        if self._bias is not None:
            whole.add_(self._bias)
        return parts

    def _rounded(self, x: Tensor) -> list[int8.Rounded]:
        """Return the two int8 terms of `x`. A few rows' terms are stacked as one, so that a weight is read once."""
        terms = int8.rounded_inputs(x, self._kernels)
        if len(x) > _MOST_ROWS_TO_STACK:
            return terms
        return [int8.Rounded(torch.cat([term.levels for term in terms]), torch.cat([term.scales for term in terms]))]

    def _in_4_bits(self, x: Tensor, weight: Any) -> Tensor:
        if not self._has_fused_4_bits:
            return x @ dequantize(weight.data, weight.quant_state).T
        from bitsandbytes import matmul_4bit

        # For a few rows, it never dequantizes the matrix.
        return matmul_4bit(x, weight.data, weight.quant_state)
