"""Computing a prefix once for several passes, when the rows that share it do not fit in one.

Later tokens see a prefix only through its keys and values. So a pass without a gradient records those for each layer.
The following passes skip the prefix, attend to the recorded tensors, and add up their gradients. The last pass computes
the prefix like any other tokens, and sends those gradients back through it along with its own.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from snugfit.model.attention.layout import AttentionInputs


class KeptPrefix:
    """The keys and values of a prefix of `length` tokens, and their gradients, in each attention layer.

    Each method is for one kind of pass. It takes a layer's query, key and value, and returns those to attend with.
    """

    def __init__(self, length: int) -> None:
        self._length = length
        self._tensors: dict[nn.Module, list[Tensor]] = {}

    def record(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor) -> AttentionInputs:
        # These may be views of a wider projection, which must not be kept with them.
        self._tensors[layer] = [tensor.clone().requires_grad_() for tensor in (key, value)]
        return query, key, value

    def prepend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor) -> AttentionInputs:
        """Put the prefix before the pass's own tokens. Its queries are zeros, which only keep the indices aligned."""
        keys, values = self._tensors[layer]
        return functional.pad(query, (0, 0, 0, 0, self._length, 0)), torch.cat([keys, key]), torch.cat([values, value])

    def add_gradients(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor) -> AttentionInputs:
        for tensor, kept in zip((key, value), self._tensors[layer], strict=True):
            if tensor.requires_grad and kept.grad is not None:
                tensor.register_hook(partial(_with_start_added, kept.grad))
        return query, key, value


def _with_start_added(start: Tensor, grad: Tensor) -> Tensor:
    total = grad.clone()  # A hook must not change the tensor that it is given.
    total[: len(start)] += start
    return total
