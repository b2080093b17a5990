"""The attention function that snugfit registers with transformers. It picks a kernel for each call."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from snugfit.model.attention.batches import BatchedAttention
from snugfit.model.attention.blocks import BlockAttention, attention_scores
from snugfit.model.attention.layout import CachedLayout, KeptCalls, Layout
from snugfit.model.attention.sinks import attend_with_sinks
from snugfit.model.attention.strips import StripAttention
from snugfit.model.attention.varlen import VarlenAttention, suits_varlen
from snugfit.model.families import family_of
from snugfit.model.library_internals import uses_sdpa
from snugfit.model.wrappers import is_wrapper

IMPLEMENTATION = "snugfit"


def use_own_attention(model: Any) -> None:
    """Make the model use snugfit's attention function, if the fast path supports its family or it uses torch's SDPA."""
    if family_of(model.config).packs or (uses_sdpa(model) and model.is_backend_compatible()):
        set_attention(model, IMPLEMENTATION)


def set_attention(model: Any, implementation: str) -> None:
    # Called on a whole multimodal model, this method would warn that the towers are missing.
    (model.get_decoder() if is_wrapper(model.config) else model).set_attn_implementation(implementation)


def attend(
    layer: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout | CachedLayout,
    scale: float | None,
    dropout: float,
    window: int | None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Let each token of a pack attend to the earlier tokens of its own sample. Tensors are [tokens, heads, size]."""
    if not isinstance(layout, Layout):
        options = {"scaling": scale, "sliding_window": window, "softcap": softcap, "s_aux": sinks}
        return layout.attend(layer, query, key, value, **options)
    window = window if window and window < layout.longest else None
    way = "blocks" if dropout or softcap or sinks is not None else layout.attention
    # Skipping a kernel with dropout would change the random numbers that the rest of the layer draws.
    kept = _kept_calls(layer, query, layout) if layout.reuse.keeps_attention and not dropout else None
    with torch.autocast(value.device.type, enabled=False):
        inputs = _with_prefix(layer, query, key, value, layout)
        if way == "batches":
            output = BatchedAttention(layout, scale, window, kept)(*inputs)
        elif way == "strips" and not window:
            output = StripAttention.apply(*inputs, layout, scale, kept)
        elif way == "varlen" and suits_varlen(value.dtype, value.shape[-1], layout.device.capability):
            output = VarlenAttention(layout, value.dtype, scale, window, kept)(*inputs)
        else:
            output = BlockAttention(layout, value.dtype, scale, window, kept, dropout, softcap, sinks)(*inputs)
    return output[-len(query) :] if len(output) > len(query) else output


def _with_prefix(layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, layout: Layout) -> list[Tensor]:
    """Return the query, key and value for attention in a pass that shares a prefix with other passes.

    A pass that computes the prefix stores its keys and values. A pass that skips it gets them put before its own.
    """
    if (prefix := layout.reuse.prefix) is None:
        return [query, key, value]
    if not layout.reuse.skipped:
        return [prefix.offer(layer, query, key[: prefix.length], value[: prefix.length]), key, value]
    # The prefix's queries are zeros, which only keep the indices aligned.
    joined = map(torch.cat, zip(prefix.recorded(layer), (key, value), strict=True))
    return [functional.pad(query, (0, 0, 0, 0, prefix.length, 0)), *joined]


def _kept_calls(layer: torch.nn.Module, query: Tensor, layout: Layout) -> KeptCalls | None:
    """Return the dict that keeps this layer's attention outputs until its backward pass, or None without a gradient."""
    if not query.requires_grad:
        return None
    kept = layout.kept.setdefault(layer, {})
    query.register_hook(lambda _: kept.clear())
    return kept


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    layout: Layout | CachedLayout | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    # The fused kernels need keys and values of one size. With latent attention they may differ, so they are padded.
    if key.shape[-1] != (size := value.shape[-1]):
        options["scaling"] = options.get("scaling") or key.shape[-1] ** -0.5
        widest = max(size, key.shape[-1])
        query, key, value = (functional.pad(tensor, (0, widest - tensor.shape[-1])) for tensor in (query, key, value))
        return _attention(module, query, key, value, attention_mask, layout, **options)[0][..., :size], None
    if layout is None:
        return batched_attention(module, query, key, value, attention_mask, **options)
    # This turns [1, heads, tokens, size] into [tokens, heads, size]. Under autocast, RoPE leaves the query and the key
    # in fp32, so they are cast to the value's type.
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    scale, window, softcap, sinks = map(options.get, ("scaling", "sliding_window", "softcap", "s_aux"))
    output = attend(module, query, key, value, layout, scale, options.get("dropout", 0), window, softcap, sinks)
    return output[None], None


def batched_attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Compute attention for an ordinary batch of [rows, heads, tokens, size], as sampling and the plain path need."""
    _, heads, tokens, _ = query.shape
    scale, softcap = options.get("scaling"), options.get("softcap")
    if softcap:  # transformers' SDPA function would ignore the soft cap.
        key, value = (tensor.repeat_interleave(heads // key.shape[1], dim=1) for tensor in (key, value))
        if mask is None:
            mask = query.new_ones(tokens, key.shape[2], dtype=torch.bool).tril(key.shape[2] - tokens)
        # Minus infinity would give NaN for padding, which sees no token at all.
        scores = attention_scores(query, key, scale, softcap).masked_fill(~mask, torch.finfo(torch.float32).min)
        return (scores.softmax(-1).to(value.dtype) @ value).transpose(1, 2), None
    if (sinks := options.get("s_aux")) is not None:
        return _batched_with_sinks(query, key, value, mask, sinks, options["scaling"], options.get("dropout", 0)), None
    is_simple = (
        options.get("position_bias") is None and not options.get("dropout") and (mask is None or mask.shape[1] == 1)
    )
    if tokens > 1 or not is_simple:
        # transformers would pass `enable_gqa`, with which torch uses its quadratic-memory kernel on a T4 or in fp32.
        if (groups := heads // key.shape[1]) > 1:
            key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
        ungrouped = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
        return sdpa_attention_forward(ungrouped, query, key, value, mask, **options)
    return attend_one_token(query.squeeze(2), key, value, mask, scale).unsqueeze(1), None


def attend_one_token(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """Compute attention for the newest token of each row. `query` and the result are [rows, heads, size]."""
    rows, heads, size = query.shape
    # The query heads that share a key head are passed as several tokens, so the KV cache is read once and never copied.
    grouped = query.reshape(rows, key.shape[1], -1, size)
    return functional.scaled_dot_product_attention(grouped, key, value, mask, scale=scale).reshape(rows, heads, -1)


def _batched_with_sinks(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, sinks: Tensor, scale: float, dropout: float
) -> Tensor:
    def kernel(query: Tensor, key: Tensor, value: Tensor, seen: Tensor | None) -> Tensor:
        return functional.scaled_dot_product_attention(query, key, value, seen, dropout, seen is None, scale=scale)

    rows, heads, tokens, size = query.shape
    if tokens == 1:  # As above, the query heads that share a key head are passed as several tokens.
        query = query.reshape(rows, key.shape[1], -1, size)
        mask = query.new_ones(1, key.shape[2], dtype=torch.bool) if mask is None else mask
    else:
        key, value = (tensor.repeat_interleave(heads // key.shape[1], dim=1) for tensor in (key, value))
    answer = attend_with_sinks(kernel, query, key, value, mask, sinks, scale)
    return answer.reshape(rows, heads, tokens, size).transpose(1, 2)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
