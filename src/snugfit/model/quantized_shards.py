"""Sharding weights that are stored in 4 or 8 bits, from the moment that each layer is loaded.

FSDP shards ordinary parameters, but such a weight consists of several tensors. Each layer's quantized tensors are
therefore joined into one uint8 parameter. Before the layer runs, FSDP gathers that parameter into a buffer, and the
tensors are views of this buffer. They stay valid because FSDP frees and refills the same storage.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn

from snugfit.errors import InputError
from snugfit.model.gradient_checkpointing import decoder_layers
from snugfit.model.int8.layers import quantized_tensors
from snugfit.model.quantizing import EXPERT_WEIGHTS, stacked_experts
from snugfit.model.weights.loading_in_turn import Receiver

_ALIGNMENT = 256  # Kernels expect a tensor to begin at a multiple of this many bytes.


def can_shard_quantized() -> bool:
    return torch.__version__ >= "2.12"  # Until then, FSDP takes only parameters of a floating-point type.


@dataclass(frozen=True)
class _Place:
    """Says where one tensor lies in the byte buffer that joins all of a layer's quantized tensors for sharding.

    The tensor is the attribute `name` of `owner`, and `span` is its range of bytes.
    """

    owner: Any
    name: str
    span: slice
    shape: torch.Size
    dtype: torch.dtype


class QuantizedShards(Receiver):
    """Receives each layer as it is loaded and quantized, and keeps only this process's shard of its large weights.

    `place` is the device that holds those shards until FSDP takes over, and `dtype` is the type of the model's other
    weights.
    """

    def __init__(self, place: torch.device, dtype: torch.dtype) -> None:
        if not can_shard_quantized():
            raise InputError(
                f"Sharding QLoRA or train.int8=all needs torch 2.12 or newer, and this is {torch.__version__}. "
                "Upgrade torch, set fit.sharding=replicate, or set tuning.method=lora and train.int8=backward."
            )
        self._place, self._dtype = place, dtype
        self._places: dict[nn.Module, list[_Place]] = {}
        self._own_bytes: dict[nn.Module, Tensor] = {}
        self.joined_weights: set[nn.Parameter] = set()

    def parts_of(self, model: Any) -> list[nn.Module]:
        return list(decoder_layers(model))

    def receive(self, part: nn.Module) -> None:
        stacks = {getattr(experts, name) for experts in stacked_experts(part).values() for name in EXPERT_WEIGHTS}
        attributes: list[tuple[Any, str]] = []
        for weight in part.parameters():
            if getattr(weight, "quant_state", None):
                attributes += quantized_tensors(weight)
            else:
                weight.data = weight.data.to(self._dtype)  # FSDP gathers all the others in one type.
                if weight in stacks:
                    attributes.append((weight, "data"))
        self.joined_weights |= {owner for owner, _ in attributes if isinstance(owner, nn.Parameter)}

        places, end = [], 0
        for owner, name in attributes:
            tensor = getattr(owner, name)
            places.append(_Place(owner, name, slice(end, end + tensor.nbytes), tensor.shape, tensor.dtype))
            end += math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT
        size = math.ceil(max(1, end) / (_ALIGNMENT * distributed.get_world_size())) * _ALIGNMENT
        own, first = torch.zeros(size, dtype=torch.uint8, device=self._place), size * distributed.get_rank()
        for place in places:
            tensor = getattr(place.owner, place.name)
            start, stop = max(first, place.span.start), min(first + size, place.span.stop)
            if start < stop:
                of_tensor = slice(start - place.span.start, stop - place.span.start)
                own[start - first : stop - first] = tensor.flatten().view(torch.uint8)[of_tensor]
            # peft needs only the shape, the type and the device.
            setattr(place.owner, place.name, tensor.new_zeros(()).expand(tensor.shape))
        self._places[part], self._own_bytes[part] = places, own

    def add_parameter(self, layer: nn.Module, device: torch.device) -> None:
        """Give `layer` one uint8 parameter that joins all its quantized tensors, so that FSDP can shard them.

        Only this process's shard of the parameter is filled in, since FSDP discards the rest.
        """
        own = self._own_bytes.pop(layer)
        joined = torch.empty(distributed.get_world_size(), len(own), dtype=torch.uint8, device=device)
        joined[distributed.get_rank()] = own
        layer.joined_bytes = nn.Parameter(joined.flatten(), requires_grad=False)

    def point_at_gathered_bytes(self, module: Any) -> None:
        """Make the quantized tensors of `module` views into the uint8 parameter in which they were joined.

        Call this while FSDP has that parameter gathered in full.
        """
        for place in self._places.get(module, ()):
            setattr(place.owner, place.name, module.joined_bytes.data[place.span].view(place.dtype).view(place.shape))
