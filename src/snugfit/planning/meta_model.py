"""A model on torch's meta device, which has the shapes of its weights but no values. The planner works from it."""

import copy
import math
import re
import warnings
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import nn
from transformers import PreTrainedConfig

from snugfit.model.adapters import expert_rank_of, load_adapter
from snugfit.model.attention.dispatch import use_own_attention
from snugfit.model.dimensions import active_experts, layer_shapes
from snugfit.model.families import why_model_is_plain
from snugfit.model.fused.projections import can_fuse, project_one
from snugfit.model.gradient_checkpointing import decoder_layers
from snugfit.model.int8.layers import int8_stand_in, int8_weights, matrix_shape
from snugfit.model.kernel_choice import Kernels
from snugfit.model.offloading.embeddings import streamable_embeddings
from snugfit.model.quantizing import (
    has_other_experts,
    packed_stand_in,
    quantizable_experts,
    quantizable_linears,
    stacked_experts,
)
from snugfit.model.wrappers import empty_model
from snugfit.recipe import Recipe
from snugfit.recipe.methods import Method


@dataclass(frozen=True)
class Weight:
    """Describes one weight tensor of the model, for adding up memory."""

    shape: tuple[int, ...]  # If it suits int8, this is [..., outputs, inputs].
    layer: int | None
    trained: bool
    in_adapter: bool
    quantizable: bool
    streamable: bool  # Whether `fit.stream_layers` can keep it off the device.
    used_share: float = 1  # Each token uses only this share of a stack of experts.
    suits_int8: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class MetaModel:
    """The planner's description of a model, built from its config without loading any weights.

    `weights` lists the size of every weight, for adding up memory. For tracing, `fake_copy` gives a shortened model
    that has only the first layer, the last, and one of each kind between them.
    """

    def __init__(self, config: PreTrainedConfig, recipe: Recipe) -> None:
        self.config, self.text_config, self.recipe, tuning = config, config.get_text_config(), recipe, recipe.tuning
        with torch.device("meta"):
            model = empty_model(config, trust_remote_code=recipe.trust_remote_code)
            model.whole_config = config
            use_own_attention(model)
            embeddings = set() if tuning.adapter else {id(module.weight) for module in streamable_embeddings(model)}
            # peft takes seconds to adapt a deep model, so the model is shortened first. That is not possible if the
            # targets name layers by number, as those of a stored adapter may.
            is_by_number = any(re.search(r"\b\d+\b", target) for target in tuning.targets)
            adapted = _prepared(model, recipe) if is_by_number or tuning.adapter else None
            layers = decoder_layers(model)
            # For each layer of the whole model, this is the index of the layer like it in the shortened model.
            self.stands_for = _shorten(layers, model.config.get_text_config())
            self._model = adapted or _prepared(model, recipe)
        self.why_plain = why_model_is_plain(model, recipe.fit.plain_kernels)
        self.layer_count, self.layer_shapes = len(self.stands_for), layer_shapes(config)
        self.has_experts, self.expert_rank = bool(stacked_experts(model)), expert_rank_of(model)
        self.has_other_experts = has_other_experts(model)
        self.quantizes_experts = self.has_experts and tuning.quantize_experts is not False

        owners = {id(weight): index for index, layer in enumerate(layers) for weight in layer.parameters()}
        of_experts = _expert_weights(model)
        quantizable = {id(module.weight) for module in quantizable_linears(model).values()}
        quantizable |= of_experts if self.quantizes_experts else set()
        in_int8 = {id(getattr(module, name)): matrix_shape(module, name) for module, name in int8_weights(model)}
        self.has_plain_adapter = _has_plain_adapter(self._model, layers)
        streamable = {id(weight) for weight in layers.parameters() if weight.ndim > 1 and not weight.requires_grad}
        streamable |= embeddings
        short = [
            Weight(
                tuple(in_int8.get(id(weight), weight.shape)),
                owners.get(id(weight)),
                weight.requires_grad,
                in_adapter="lora_" in name or "modules_to_save" in name,
                quantizable=id(weight) in quantizable,
                streamable=id(weight) in streamable,
                used_share=active_experts(config) / len(weight) if id(weight) in of_experts else 1,
                suits_int8=id(weight) in in_int8,
            )
            for name, weight in self._model.named_parameters()
        ]
        self.weights = [weight for weight in short if weight.layer is None]
        for index, like in enumerate(self.stands_for):
            self.weights += [replace(weight, layer=index) for weight in short if weight.layer == like]
        self.parameters = sum(weight.size for weight in self.weights if not weight.in_adapter)
        self.trained_parameters = sum(weight.size for weight in self.weights if weight.trained)
        self.trained_head_parameters = sum(
            weight.numel() for weight in model.get_output_embeddings().parameters() if weight.requires_grad
        )
        self.quantizable_parameters = sum(weight.size for weight in self.weights if weight.quantizable)
        self.int8_parameters = sum(weight.size for weight in self.weights if weight.suits_int8)

    def stored_bytes(self, weight: Weight, method: Method, dtype: torch.dtype) -> int:
        """Return the size of `weight` in a run with this tuning `method`, whose unquantized weights are in `dtype`."""
        if weight.quantizable and (weight.suits_int8 or not method.stores_int8):
            return method.matrix_bytes(weight.shape, dtype.itemsize, self.recipe.tuning)
        return weight.size * (4 if weight.in_adapter else dtype.itemsize)

    def fake_copy(
        self, fakes: AbstractContextManager[Any], dtype: torch.dtype, kernels: Kernels, method: Method
    ) -> Any:
        """Return a shortened copy of the model for tracing, with fake tensors as its weights.

        It has only the first layer, the last, and one of each kind between them. The model is built on the meta device
        and converted here, because peft cannot adapt a model with fake tensors.
        """
        model = copy.deepcopy(self._model)
        with fakes:
            _give_fake_weights(model, dtype, kernels, method.is_quantized, self.quantizes_experts)
            for module, name in int8_weights(model, self.quantizes_experts) if method.stores_int8 else ():
                setattr(module, name, int8_stand_in(module, name, kernels))
        return model


def _prepared(model: Any, recipe: Recipe) -> Any:
    tuning = recipe.tuning
    if tuning.adapter:
        with warnings.catch_warnings():  # The shapes of its tensors are checked, and their values go nowhere.
            warnings.filterwarnings("ignore", message=".*to a meta parameter")
            return load_adapter(model, tuning.adapter, train_with=tuning)
    return recipe.tuning_method.prepare(model, tuning)


def _has_plain_adapter(model: Any, layers: nn.ModuleList) -> bool:
    """Return whether the model's adapter leaves the weights of its layers alone, unlike DoRA or PiSSA."""
    configs = getattr(model, "peft_config", {}).values()
    if any(config.init_lora_weights not in (True, False, "gaussian") for config in configs):
        return False
    are_fused = all(can_fuse(module) for module in layers.modules() if isinstance(module, LoraLinear))
    return are_fused and not any("modules_to_save" in name for name, _ in layers.named_parameters())


def _expert_weights(model: Any) -> set[int]:
    return {id(model.get_parameter(name)) for name in quantizable_experts(model)}


def _shorten(layers: nn.ModuleList, config: PreTrainedConfig) -> list[int]:
    """Delete all layers but the first, the last, and one of each kind between them.

    Returns, for each of the original layers, the index of the remaining layer that is like it.
    """
    kinds = getattr(config, "layer_types", None) or [None] * len(layers)
    sharing = getattr(config, "kv_sharing_modes", None) or [None] * len(layers)
    looks = [
        (kind, mode, index == 0, layer is layers[-1], [(one.shape, one.requires_grad) for one in layer.parameters()])
        for index, (layer, kind, mode) in enumerate(zip(layers, kinds, sharing, strict=False))
    ]
    kept = sorted({looks.index(look) for look in looks})
    for index in reversed(range(len(layers))):
        if index not in kept:
            del layers[index]
    if kinds[0]:  # A model looks up each layer's mask and RoPE by its place in this list.
        config.layer_types[: len(kept)] = [kinds[index] for index in kept]
    return [kept.index(looks.index(look)) for look in looks]


def _give_fake_weights(model: Any, dtype: torch.dtype, kernels: Kernels, quantized: bool, with_experts: bool) -> None:
    packed = {id(module.weight) for module in quantizable_linears(model).values()} if quantized else set()
    of_experts = _expert_weights(model) if quantized and with_experts else set()
    made: dict[int, nn.Parameter] = {}  # tied weights stay tied
    for path, module in model.named_modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if id(weight) in packed:
                shape = weight.shape if isinstance(module, nn.Linear) else weight.shape[::-1]
                fake: Any = nn.Parameter(torch.empty(weight.numel() // 2, dtype=torch.uint8), requires_grad=False)
                fake.quant_state = SimpleNamespace(shape=shape, dtype=kernels.dtype)
                module.forward = partial(_four_bit_linear, module, kernels)
            elif id(weight) in of_experts:
                outputs, inputs = (weight.mT if module.is_transposed else weight).shape[1:]
                state = SimpleNamespace(shape=(len(weight) * outputs, inputs), dtype=kernels.dtype)
                fake = packed_stand_in(torch.empty(weight.shape, dtype=dtype), torch.empty(0, dtype=torch.uint8), state)
            else:
                kind = torch.float32 if "lora_" in path else dtype
                fake = nn.Parameter(torch.empty(weight.shape, dtype=kind), weight.requires_grad)
            setattr(module, name, made.setdefault(id(weight), fake))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))


def _four_bit_linear(module: Any, kernels: Kernels, x: torch.Tensor) -> torch.Tensor:
    """Apply a 4-bit linear layer to `x` in a trace. bitsandbytes' own layer cannot run on fake tensors."""
    return project_one(module, kernels, x).to(x.dtype)
