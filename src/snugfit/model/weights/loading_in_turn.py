"""Loading a model onto a device one weight at a time, for the cases that `from_pretrained` does not cover.

This leaves out a multimodal model's towers, reads FP8 and MXFP4, and quantizes a MoE's experts as they arrive.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from snugfit.errors import InputError
from snugfit.extras import require
from snugfit.model.devices import Device
from snugfit.model.gradient_checkpointing import decoder_layers
from snugfit.model.library_internals import modules_kept_in_fp32
from snugfit.model.quantizing import four_bit_experts, quantizable_experts, quantizable_linears
from snugfit.model.weights.dequantizing import bnb_statistics, dequantized, stored_format
from snugfit.model.weights.lazy_tensors import Checkpoint
from snugfit.model.weights.stored_weights import StoredWeights
from snugfit.model.wrappers import empty_model
from snugfit.runs import ModelSource


class Receiver(Protocol):
    """An object that the loader hands each layer to as soon as it is loaded, to be offloaded or sharded.

    The whole model then never has to be on the device at once.
    """

    def parts_of(self, model: Any) -> list[nn.Module]:
        """Return the modules of `model` that the loader is to pass to `receive`, each once it is loaded.

        This is called before loading, while the weights are still on the meta device.
        """

    def receive(self, part: nn.Module) -> None: ...

    def finish(self) -> None:
        """Do whatever has to wait until the last weight is loaded."""
        return


def load_in_turn(
    config: PreTrainedConfig,
    checkpoint: Checkpoint,
    source: ModelSource,
    device: Device,
    dtype: torch.dtype | None,
    receiver: Receiver | None = None,
    reads_layers: bool = True,
) -> Any:
    """Build the model, and load `checkpoint` onto `device` one weight at a time. With no `dtype`, types are kept.

    Without `reads_layers`, each matrix of a decoder layer is a placeholder, whose method `read` returns its values.
    """
    model = empty_model(config, dtype, trust_remote_code=source.trust_remote_code)
    stored, is_bnb = StoredWeights(model, dequantized(checkpoint, config)), stored_format(config) == "bnb4"
    if stored.missing:
        raise InputError(
            f"{source.base} has no tensor that fits {stored.missing[0]} of its config. "
            "Download the model again, and check that model_overrides keep its shape."
        )
    linears = quantizable_linears(model) if source.quantized or is_bnb else {}
    experts = quantizable_experts(model) if source.quantized and source.quantized_experts else {}

    def read(name: str) -> Tensor:
        is_kept = dtype and any(part in name for part in modules_kept_in_fp32(model, dtype))
        weight = stored.weights[name].stored_as(torch.float32 if is_kept else dtype or stored.weights[name].dtype)
        return weight.whole().to(device.place, weight.dtype)

    names = {id(weight): name for name, weight in model.named_parameters()}
    unread = set() if reads_layers else {names[id(one)] for one in decoder_layers(model).parameters() if one.ndim > 1}
    parts = receiver.parts_of(model) if receiver else []
    part_ending_with = {names[id(list(part.parameters())[-1])]: part for part in parts}
    for name in names.values():
        path, _, attribute = name.rpartition(".")
        module, key = model.get_submodule(path), stored.layout.keys.get(name, [""])[0]
        if name in unread:
            setattr(module, attribute, _placeholder(getattr(module, attribute), partial(read, name), device))
        elif name in experts:
            setattr(module, attribute, four_bit_experts(read(name), module, source.double_quant))
        elif name in linears and (statistics := bnb_statistics(checkpoint, key)):
            model.set_submodule(path, _stored_four_bit_layer(module, checkpoint[key].whole(), statistics, device))
        elif name in linears and not is_bnb:  # A layer that its makers left in 16 bits stays so.
            model.set_submodule(path, _four_bit_layer(module, read(name), source.double_quant))
        else:
            setattr(module, attribute, nn.Parameter(read(name)))
        if receiver and name in part_ending_with:
            receiver.receive(part_ending_with[name])
    for head, embedding in stored.layout.ties.items():
        weight = model.get_parameter(embedding) if stored.is_tied(head, embedding) else nn.Parameter(read(head))
        model.get_submodule(head.rpartition(".")[0]).weight = weight
    for name, buffer in model.named_buffers():
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, read(name) if name in stored.weights else buffer.to(device.place))

    if receiver:
        receiver.finish()
    model.is_loaded_in_4bit = bool(linears)  # peft chooses its kind of layer by this.
    return model.eval()


def _placeholder(meta: Tensor, read: Callable[[], Tensor], device: Device) -> nn.Parameter:
    no_values = torch.full((), torch.nan, dtype=meta.dtype, device=device.place).expand(meta.shape)
    placeholder: Any = nn.Parameter(no_values, requires_grad=False)
    placeholder.read = read
    return placeholder


def _empty_four_bit_layer(linear: Any, double_quant: bool) -> Any:
    layers = require("bitsandbytes", purpose="QLoRA").nn
    shape = linear.weight.shape if isinstance(linear, Conv1D) else linear.weight.shape[::-1]
    return layers.Linear4bit(*shape, linear.bias is not None, None, double_quant, "nf4", device="meta")


def _four_bit_layer(linear: Any, weight: Tensor, double_quant: bool) -> Any:
    layer = _empty_four_bit_layer(linear, double_quant)
    values = weight.T.contiguous() if isinstance(linear, Conv1D) else weight
    options = {"compress_statistics": double_quant, "quant_type": "nf4", "module": layer}
    layer.weight = type(layer.weight)(values, requires_grad=False, **options).to(weight.device)
    return layer


def _stored_four_bit_layer(linear: Any, packed: Tensor, statistics: Checkpoint, device: Device) -> Any:
    layer = _empty_four_bit_layer(linear, double_quant="nested_absmax" in statistics)
    values = {key: tensor.whole() for key, tensor in statistics.items()}
    layer.weight = type(layer.weight).from_prequantized(packed, values, device=device.place, module=layer)
    return layer
