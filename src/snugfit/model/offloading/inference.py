"""Making room for a model that is too large for its card when it is only sampled, as by `generate` and `eval`."""

import math

import psutil
import torch
from torch import nn
from transformers import PreTrainedConfig

from snugfit.console import note
from snugfit.model.devices import Device
from snugfit.model.gradient_checkpointing import decoder_layers
from snugfit.model.int8.layers import int8_weights
from snugfit.model.offloading.buses import bus_of
from snugfit.model.offloading.weight_stream import SLOTS, WeightStream
from snugfit.model.quantizing import quantizable_experts, quantizable_linears
from snugfit.model.weights.dequantizing import stored_format
from snugfit.model.wrappers import empty_model
from snugfit.runs import ModelSource

# Weights that take up to the first share of a card's free memory stay on it. Otherwise they are streamed until they
# take the second, which leaves room for many answers at once, and so for more tokens from each copy.
_MOST_SHARE, _SHARE_WHEN_STREAMED = 0.95, 0.7
_SHARE_OF_HOST = 0.8
_FOUR_BIT_BYTES = 9 / 16  # for each weight, with its share of the scales


def make_room(
    config: PreTrainedConfig, source: ModelSource, device: Device, dtype: torch.dtype
) -> tuple[bool, WeightStream | None]:
    """Return whether to keep the model's base in int8, and a `WeightStream` if some layers must wait off the card.

    A model that fits gets neither. Only an adapter that was trained on an int8 base is given one.
    """
    if not device.has_own_memory:
        return False, None
    model = empty_model(config, trust_remote_code=source.trust_remote_code)
    names = {*quantizable_linears(model)} if source.quantized or stored_format(config) == "bnb4" else set()
    names |= {*quantizable_experts(model)} if source.quantized and source.quantized_experts else set()
    value_bytes = {id(model.get_parameter(name)): _FOUR_BIT_BYTES for name in names}

    def size(module: nn.Module) -> float:
        return sum(weight.numel() * value_bytes.get(id(weight), dtype.itemsize) for weight in module.parameters())

    device.backend.empty_cache()
    layers, free = decoder_layers(model), device.backend.mem_get_info(device.place)[0]
    in_int8 = source.trained_on_int8 and device.has_fast_int8 and size(model) > _MOST_SHARE * free
    if in_int8:
        note("The base does not fit the card in 16 bits, so it is kept in int8, as it was in training.")
        weights = int8_weights(model, source.quantized_experts)
        value_bytes = {id(getattr(module, name)): 1 for module, name in weights}
    if size(model) <= _MOST_SHARE * free or not layers:
        return in_int8, None
    layer_bytes = size(layers) / len(layers)
    count = min(len(layers), SLOTS + math.ceil((size(model) - _SHARE_WHEN_STREAMED * free) / layer_bytes))
    on_disk = count * layer_bytes > _SHARE_OF_HOST * psutil.virtual_memory().available
    note(
        f"The model is larger than the card's free memory, so {count} of its {len(layers)} layers are streamed from "
        f"{'disk' if on_disk else 'host memory'} for every token. That is slow; a server such as llama.cpp is faster."
    )
    return in_int8, WeightStream(device, bus_of(device), count, on_disk, embeddings=not source.adapter)
