"""LoRA freezes the model, and trains a low-rank adapter beside each of its linear layers."""

import math
from collections.abc import Sequence
from typing import Any

from snugfit.recipe.methods import Method
from snugfit.recipe.schema import Tuning


class Lora(Method):
    title = "LoRA"
    keys: tuple[str, ...] = ("rank", "alpha", "dropout", "targets", "expert_rank")
    has_adapter = True
    usual_rates = 2e-5, 2e-3
    leaner: str | None = "qlora"

    def prepare(self, model: Any, tuning: Tuning) -> Any:
        from snugfit.model.adapters import new_adapter

        return new_adapter(model, tuning)

    def with_int8_base(self) -> Method:
        return _ON_AN_INT8_BASE


class _LoraOnAnInt8Base(Lora):
    stores_int8 = True

    def matrix_bytes(self, shape: Sequence[int], element_bytes: int, tuning: Tuning) -> int:
        return math.prod(shape[:-1]) * (shape[-1] + 4)  # Each row has a scale in fp32.

    def traffic(self, element_bytes: int) -> float:
        return 1


_ON_AN_INT8_BASE = _LoraOnAnInt8Base()
