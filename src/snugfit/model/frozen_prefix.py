"""Computing a prefix once for several passes without a gradient, as a reference, a teacher and validation make them.

No gradient has to flow back through the prefix, so this is simpler than in kept_prefix.py: the first pass records the
prefix while it does its own work, and all later passes skip it.
"""

from collections.abc import Iterable

import numpy as np

from snugfit.data.sample import Sample
from snugfit.model.attention.layout import NO_REUSE, Reuse
from snugfit.model.kept_prefix import KeptPrefix

# Fewer tokens save next to nothing, and a recurrent layer's convolution needs several.
_SHORTEST = 16


class FrozenPrefix:
    """The first `length` tokens of several passes through the same weights. By default the passes share nothing."""

    def __init__(self, length: int = 0) -> None:
        self._length = length
        self._kept: KeptPrefix | None = None

    @classmethod
    def common_to(cls, samples: Iterable[Sample], most: int) -> "FrozenPrefix":
        """Return the prefix of up to `most` tokens that all `samples` have, and that predicts no supervised token."""
        supervised = [sample for sample in samples if sample.supervised_tokens]
        length = min([most, *(int(sample.loss_mask[1:].argmax()) for sample in supervised)]) if supervised else 0
        for sample in supervised[1:]:
            differences = np.flatnonzero(sample.input_ids[:length] != supervised[0].input_ids[:length])
            length = int(differences.min(initial=length))
        return cls(length if length >= _SHORTEST else 0)

    def next_pass(self) -> Reuse:
        """Return the `Reuse` of the next pass, which the caller must run before it asks again."""
        if not self._length:
            return NO_REUSE
        if self._kept:
            return Reuse(prefix=self._kept, skipped=self._length)
        self._kept = KeptPrefix(self._length, collects_gradients=False)
        return Reuse(prefix=self._kept)
