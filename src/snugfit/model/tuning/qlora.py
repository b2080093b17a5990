"""QLoRA is LoRA on a base whose matrices are stored in 4 bits, in bitsandbytes' NF4 format."""

import math
from collections.abc import Sequence

from snugfit.model.tuning.lora import Lora
from snugfit.recipe.methods import Method
from snugfit.recipe.schema import Tuning

_VALUES_WITH_ONE_SCALE, _SCALES_WITH_ONE_SCALE = 64, 256


class Qlora(Lora):
    title = "QLoRA"
    keys = (*Lora.keys, "double_quant", "quantize_experts")
    is_quantized = True
    leaner = None

    def with_int8_base(self) -> Method:
        return self  # The 4 bits are converted for each use.

    def matrix_bytes(self, shape: Sequence[int], element_bytes: int, tuning: Tuning) -> int:
        elements = math.prod(shape)
        scales = math.ceil(elements / _VALUES_WITH_ONE_SCALE)
        values = math.ceil(elements / 2) + 4 * 16  # Each matrix has its own table of the 16 NF4 values.
        if not tuning.double_quant:
            return values + 4 * scales
        # The scales take a byte each. They have scales of their own, a table of 256 values and an offset.
        return values + scales + 4 * math.ceil(scales / _SCALES_WITH_ONE_SCALE) + 4 * 257

    def traffic(self, element_bytes: int) -> float:
        # The 4 bits are read, written out in the run's precision, and then read again.
        return 0.5 + 2 * element_bytes
