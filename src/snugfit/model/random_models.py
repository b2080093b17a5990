"""Models with random weights, on which kernels and plans are tested without any download."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from snugfit.model.devices import Device
from snugfit.model.dimensions import layer_shapes
from snugfit.model.families import Family, family_of
from snugfit.model.survey import survey
from snugfit.model.wrappers import empty_model, is_wrapper

SMALL_VOCABULARY = 512
_MOST_HEADS_PER_KEY = 8
_LAYERS_IN_A_PATTERN = 8  # Some models treat every fourth or sixth layer differently, going only by its number.
_MOST_ELEMENTS_DRAWN = 2**22  # a larger tensor repeats its values, as drawing billions would take minutes


@dataclass(frozen=True)
class MadeUpModel:
    """A model with random weights, which is loaded in place of a model's files. Its weights are the same each time."""

    config: PreTrainedConfig
    spread: float = 1  # This scales the matrices. At 1, each keeps the size of its input.

    def tensors(self, device: Device) -> dict[str, Tensor]:
        """Return the random weights in host memory, as a checkpoint in bf16 would hold them.

        Their values are large enough to make attention far from uniform, so that a wrong mask changes the result.
        """
        model = empty_model(self.config)
        generator, width = torch.Generator().manual_seed(0), self.config.get_text_config().hidden_size
        tensors: dict[str, Tensor] = {}
        # An accelerator makes its own copy of each weight, so large weights of one shape can share a tensor on the
        # host.
        large: dict[torch.Size, Tensor] = {}
        for name, meta in model.state_dict().items():
            if meta.shape in large:
                tensors[name] = large[meta.shape]
                continue
            values = torch.randn(min(meta.numel(), _MOST_ELEMENTS_DRAWN - 1), generator=generator)
            if meta.ndim > 1:
                values *= self.spread * max(width, meta.shape[-1]) ** -0.5
            else:  # A norm's gain is near 1, and a bias is near 0.
                values = 0.1 * values + _usual_value(name, family_of(self.config))
            if name.endswith("q_norm.weight") and model.get_submodule(name.rsplit(".", 2)[0]).scaling == 1:
                values *= len(values) ** -0.5  # Gemma 4 leaves the scaling of attention's scores to this gain.
            values = values.bfloat16().repeat(-(-meta.numel() // len(values)))
            tensors[name] = values[: meta.numel()].view(meta.shape)
            if device.is_accelerator and meta.numel() >= _MOST_ELEMENTS_DRAWN:
                large[meta.shape] = tensors[name]
        return {name: tensor for name, tensor in tensors.items() if name not in model.all_tied_weights_keys}


def _usual_value(name: str, family: Family) -> float:
    if name.endswith(("linear_attn.norm.weight", "scale", "scalar")):
        return 1
    return 1 - family.norm_offset if name.endswith("weight") else 0


def small_model_like(config: PreTrainedConfig) -> MadeUpModel:
    """Return a tiny random model that runs the same kernels as the model that `config` describes.

    It keeps the properties that decide which kernels run: the family, the attention head size, the number of query
    heads per key head, the layer types, and whether there is dropout.
    """
    kept, changes = _one_layer_of_each_kind(config)
    return MadeUpModel(_narrowed(config, kept, _MOST_HEADS_PER_KEY, changes | {"sliding_window": 150}))


def shallow_model_like(config: PreTrainedConfig) -> MadeUpModel:
    """Return a random model with a small vocabulary and a few layers, which are as wide as those of `config`."""
    return MadeUpModel(_shortened(config, *_one_layer_of_each_kind(config)))


def _one_layer_of_each_kind(config: PreTrainedConfig) -> tuple[list[int], dict[str, Any]]:
    """Return the indices of the layers to keep, and the changes to the config that go with them."""
    text, shapes = config.get_text_config(), layer_shapes(config)
    layer_types = getattr(text, "layer_types", None) or ()
    # One layer of each kind is kept, with full attention last. If some layers reuse other layers' keys, there are twice
    # as many.
    kinds = (sorted(set(layer_types), reverse=True) * 2)[: max(2, len(set(layer_types)))]
    if getattr(text, "num_kv_shared_layers", 0):
        kinds *= 2
    kept = [layer_types.index(kind) for kind in kinds] or [0, len(shapes) - 1]
    changes = {
        "num_kv_shared_layers": len(kept) // 2,
        "mlp_layer_types": ["dense", *["sparse"] * (len(kept) - 1)],
        "first_k_dense_replace": 1,
    }
    return kept, changes


def narrow_model_like(config: PreTrainedConfig) -> MadeUpModel:
    """Return a narrow random model that is deep enough to have every kind of layer that the model of `config` has."""
    found = survey(config)
    depth = min(len(found.shapes), max(found.layers_with_every_kind, _LAYERS_IN_A_PATTERN))
    # With larger weights, many random layers would amplify rounding errors until they look like mistakes.
    return MadeUpModel(_narrowed(config, range(depth), 2, {}), spread=0.3)


def _narrowed(
    config: PreTrainedConfig, kept: Sequence[int], most_heads_per_key: int, more_changes: dict[str, Any]
) -> PreTrainedConfig:
    """Return `config` with only the `kept` layers, and with smaller widths."""
    text, shapes = config.get_text_config(), layer_shapes(config)
    first = next(shape for shape in shapes if shape.heads)
    groups = min(first.heads // first.key_heads, most_heads_per_key)
    key_heads = 2 if 2 * groups <= min(most_heads_per_key, 4) else 1
    values = text.to_dict()
    is_head_size_free = values.get("head_dim") or values.get("qk_rope_head_dim")
    changes = {
        **{key: 128 for key in values if key.endswith(("intermediate_size", "intermediate_size_mlp", "ffn_dim"))},
        "hidden_size": key_heads * groups * (min(32, first.head_size) if is_head_size_free else first.head_size),
        "num_attention_heads": key_heads * groups,
        "num_key_value_heads": key_heads,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "n_inner": 128,
        **dict.fromkeys(
            ("moe_intermediate_size", "shared_expert_intermediate_size", "q_lora_rank", "kv_lora_rank"), 64
        ),
        **dict.fromkeys(("n_group", "topk_group"), 1),
        # Every token takes every expert, since a near tie between two could otherwise go either way.
        **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 2),
        **dict.fromkeys(("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k"), 2),
    }
    return _shortened(config, kept, changes | more_changes)


def _shortened(config: PreTrainedConfig, kept: Sequence[int], more_changes: dict[str, Any]) -> PreTrainedConfig:
    """Return `config` with only the `kept` layers, and a small vocabulary. Keys that it lacks are not added."""
    text, shapes = config.get_text_config(), layer_shapes(config)
    values = text.to_dict()
    by_layer = {key: value for key, value in values.items() if isinstance(value, list) and len(value) == len(shapes)}
    changes = {
        **{key: [value[index] for index in kept] for key, value in by_layer.items()},
        "num_hidden_layers": len(kept),
        "per_layer_config": {index: {"head_dim": shapes[like].head_size} for index, like in enumerate(kept)},
        **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), SMALL_VOCABULARY),
    }
    for key, value in (changes | more_changes).items():
        if values.get(stored := text.attribute_map.get(key, key)):
            values[stored] = value
    for key, value in values.items():
        if key.endswith("_token_id"):
            values[key] = None
        elif "drop" in key and isinstance(value, float) and value:
            values[key] = 1e-9  # This runs the code for dropout but drops nothing, so that results can be compared.
    values.pop("quantization_config", None)
    narrow = type(text).from_dict(values)
    if is_wrapper(config) and not family_of(config).packs:  # An unfamiliar wrapper may change what its model computes.
        wrapper = copy.deepcopy(config)
        wrapper.text_config, narrow = narrow, wrapper
        vars(wrapper).pop("quantization_config", None)
    return narrow
