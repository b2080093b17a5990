"""The Gated DeltaNet layer of Qwen3.5 and Qwen3-Next over a pack: projections, a short convolution and the delta rule.

transformers' own layer would treat the pack as one sequence, so its convolution and its recurrent state would carry
information from one sample into the next.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from snugfit.model.attention.layout import CachedLayout, Layout
from snugfit.model.kernel_choice import Kernels
from snugfit.model.recurrence.across_passes import convolve_with_prefix, recur_with_prefix
from snugfit.model.recurrence.chunked import chunked_delta_rule
from snugfit.model.recurrence.convolution import convolve
from snugfit.model.recurrence.fla_kernel import fla_delta_rule, fla_is_sound_on
from snugfit.model.survey import is_delta_net


def pack_recurrent_layers(model: Any, kernels: Kernels) -> None:
    for module in model.modules():
        if is_delta_net(module):
            module.forward = partial(_forward, module, kernels)


def _forward(
    layer: Any,
    kernels: Kernels,
    hidden_states: Tensor,
    *others: Any,
    layout: Layout | CachedLayout | None = None,
    **options: Any,
) -> Tensor:
    """Run a Gated DeltaNet layer on a row of tokens [1, T, D]. Without a `layout`, run the original layer."""
    if layout is None:
        return type(layer).forward(layer, hidden_states, *others, **options)
    mixed, gate, strength, decay = _project(layer, hidden_states)
    if kernels.guards_overflow:  # The rule's outputs can be tiny, so the gradient of their norm can overflow fp16.
        mixed = mixed.float()
    with torch.autocast(mixed.device.type, enabled=False):
        taps = layer.conv1d.weight[:, 0].T.to(mixed.dtype).contiguous()
        if isinstance(layout, Layout):
            mixed = convolve_with_prefix(partial(convolve, kernels), layer.conv1d, mixed, taps, layout)
        else:
            mixed = functional.silu(layout.convolve(layer, mixed, taps))
        query, key, value = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
        query, key = (tensor.unflatten(-1, (-1, layer.head_k_dim)) for tensor in (query, key))
        log_decay = -layer.A_log.float().exp() * functional.softplus(decay.float() + layer.dt_bias)
        rule = fla_delta_rule if kernels.uses_fla and fla_is_sound_on(kernels.device) else chunked_delta_rule
        inputs = [query, key, value.unflatten(-1, (-1, layer.head_v_dim)), log_decay, strength.sigmoid()]
        output = (
            recur_with_prefix(rule, layer, inputs, layout)
            if isinstance(layout, Layout)
            else layout.recur(layer, inputs)
        )
    return layer.out_proj(layer.norm(output, gate.reshape(output.shape)).flatten(1)[None])


def _project(layer: Any, hidden: Tensor) -> list[Tensor]:
    """Apply a Gated DeltaNet layer's input projections to `hidden` [1, tokens, width], and return four tensors.

    They hold each token's concatenated query, key and value, its output gate, its write strength (beta) and its decay.
    All are raw: the caller applies the convolution and the activations.
    """
    if hasattr(layer, "in_proj_qkv"):
        linears = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
        return [linear(hidden).squeeze(0) for linear in linears]
    # Qwen3-Next has two projections, in which the heads are interleaved.
    parts = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden))
    query, key, value, *others = (part.squeeze(0).flatten(1) for part in parts)
    return [torch.cat([query, key, value], dim=-1), *others]
