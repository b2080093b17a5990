"""The values that QLoRA computes with in place of a weight's own."""

from typing import Any

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from snugfit.extras import require
from snugfit.model.quantizing import dequantize, four_bit_experts


def values_in_nf4(weight: Tensor, module: Any, double_quant: bool) -> Tensor:
    """Quantize `weight`, which belongs to a linear layer or a stack of experts, and return it dequantized again."""
    if weight.ndim == 3:
        stand_in: Any = four_bit_experts(weight, module, double_quant)
        values = dequantize(stand_in.packed, stand_in.quant_state).unflatten(0, (len(weight), -1))
        return values.mT if module.is_transposed else values
    quantize, flip = require("bitsandbytes", purpose="QLoRA").functional.quantize_4bit, isinstance(module, Conv1D)
    matrix = weight.T.contiguous() if flip else weight
    values = dequantize(*quantize(matrix, quant_type="nf4", compress_statistics=double_quant))
    return values.T if flip else values
