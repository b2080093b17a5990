"""What a tuning method is, and the table of the values of `tuning.method`."""

import math
import pkgutil
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any


class Method:
    """A tuning method decides which weights are trained, and how the others are stored.

    A recipe is read without importing torch, so a method's module imports it only inside its functions.
    """

    title: str  # Plans and reports show this name.
    keys: tuple[str, ...] = ()  # These keys of the recipe's `tuning` section have an effect with this method.
    # With an adapter, the base stays frozen and the result is the adapter. Without one, the result is a whole model.
    has_adapter = False
    is_quantized = False  # Whether the base's matrices are loaded in bitsandbytes' 4 bits.
    stores_int8 = False  # Whether they are kept in int8 alone, as `train.int8=all` does for LoRA.
    usual_rates: tuple[float, float]  # A plan remarks on a learning rate outside this range.
    leaner: str | None = None  # The method to try if this one does not fit in memory.

    def prepare(self, model: Any, tuning: Any) -> Any:
        """Return the model to train, in which exactly the trained weights require a gradient.

        `tuning` is the recipe's section. The planner calls this too, with a model whose weights have no values.
        """
        raise NotImplementedError

    def with_int8_base(self) -> "Method":
        """Return the form that this method takes if both passes multiply by the frozen weights in int8."""
        return self

    def matrix_bytes(self, shape: Sequence[int], element_bytes: int, tuning: Any) -> int:
        """Return the bytes of a weight [..., outputs, inputs], whose values take `element_bytes` unless quantized."""
        return math.prod(shape) * element_bytes

    def traffic(self, element_bytes: int) -> float:
        """Return the memory traffic of a matmul, in bytes for each element of the weight.

        The planner predicts time by it.
        """
        return element_bytes


# A built-in method is named as `module:Class`, because its module builds on this package.
METHODS: dict[str, Method | str] = {
    "lora": "snugfit.model.tuning.lora:Lora",
    "qlora": "snugfit.model.tuning.qlora:Qlora",
    "full": "snugfit.model.tuning.full:FullTuning",
}
_FIRST_CHOICE = "lora"


def method_named(name: str) -> Method:
    """Return the method that a value of `tuning.method` names. For `auto`, that is the one which is tried first."""
    entry = METHODS[_FIRST_CHOICE if name == "auto" else name]
    return _built_in(entry) if isinstance(entry, str) else entry


@cache  # The planner asks for a method for each of the many settings that it tries.
def _built_in(location: str) -> Method:
    return pkgutil.resolve_name(location)()


def and_leaner(name: str) -> Iterator[str]:
    """Yield the method `name`, and then each method that needs less memory. For `auto`, yield every choice."""
    method: str | None = _FIRST_CHOICE if name == "auto" else name
    while method:
        yield method
        method = method_named(method).leaner
