"""Reading a model's sizes from its config, where families state them in different ways or not at all."""

import math
from dataclasses import dataclass
from typing import Any


def context_length(config: Any) -> int | None:
    """Return the model's context length in tokens, or None if the config sets no limit.

    The length includes any extension by RoPE scaling, which `max_position_embeddings` often leaves out.
    """
    config = config.get_text_config()
    stated, rope = getattr(config, "max_position_embeddings", None), getattr(config, "rope_parameters", None) or {}
    if stated and rope.get("rope_type") in ("yarn", "linear", "dynamic"):
        return max(stated, int((rope.get("original_max_position_embeddings") or stated) * (rope.get("factor") or 1)))
    return stated


@dataclass(frozen=True)
class LayerShape:
    """The sizes of one attention or recurrent layer. The planner predicts the layer's work and cache from them."""

    heads: int = 0  # This is 0 in a layer without attention.
    key_heads: int = 0
    head_size: int = 0
    window: int | None = None
    cached: int = 0  # The elements that the KV cache holds for each token.
    state: int = 0  # The elements in a recurrent layer's state, which is kept in fp32.


def layer_shapes(config: Any) -> list[LayerShape]:
    config = config.get_text_config()
    count = getattr(config, "num_hidden_layers", 1)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * count
    sharing = getattr(config, "kv_sharing_modes", None) or [None] * count
    own = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config] * count
    return [
        _layer_shape(own[index], kinds[index], sharing[index] == "reuse") for index in range(min(count, len(kinds)))
    ]


def _layer_shape(config: Any, kind: str, reuses_keys: bool) -> LayerShape:
    heads = getattr(config, "num_attention_heads", 0)
    if kind == "linear_attention" or not heads:
        sizes = (getattr(config, f"linear_{name}", 0) for name in ("num_value_heads", "key_head_dim", "value_head_dim"))
        return LayerShape(state=math.prod(sizes))
    size = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or config.hidden_size // heads
    window = getattr(config, "sliding_window", None) if kind == "sliding_attention" else None
    # Latent attention caches one short vector for a token, from which it computes the keys and values again.
    latent = getattr(config, "kv_lora_rank", None)
    key_heads = heads if latent else getattr(config, "num_key_value_heads", None) or heads
    cached = latent + config.qk_rope_head_dim if latent else 2 * key_heads * size
    return LayerShape(heads, key_heads, size, window, 0 if reuses_keys else cached)


def has_dropout(config: Any) -> bool:
    """Return whether the model's own layers draw random numbers in training, so that two passes differ."""
    settings = config.get_text_config().to_dict()
    return any(value for key, value in settings.items() if key.endswith(("dropout", "pdrop", "jitter_noise")))


def active_experts(config: Any) -> int:
    """Return how many experts each token chooses in a mixture of experts."""
    names = "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k"
    counts = (getattr(config.get_text_config(), name, None) for name in names)
    return next((count for count in counts if isinstance(count, int)), 1)
