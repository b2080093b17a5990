"""The parts of Qwen3.5 and Qwen3-Next that a Llama lacks: a gated RMS norm, and gated attention with partial RoPE.

As in layers.py, each class replaces the `forward` method of one module of one model instance.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from snugfit.model.attention.dispatch import attend
from snugfit.model.attention.layout import CachedLayout, Layout
from snugfit.model.fused.layers import Rope, rms_norm, rms_norm_backward, rotated
from snugfit.model.fused.projections import can_fuse, project
from snugfit.model.kernel_choice import Kernels

# The starts of transformers' class names for the families whose layers compute what those here do.
_CLASS_PREFIXES = ("Qwen3_5", "Qwen3_5Moe", "Qwen3Next")


def fuse_hybrid_layers(model: Any, class_prefix: str | None, kernels: Kernels) -> None:
    if class_prefix not in _CLASS_PREFIXES:
        return
    for module in model.modules():
        if type(module).__name__ == f"{class_prefix}RMSNormGated":
            module.forward = GatedNorm(module, kernels)
        elif type(module).__name__ == f"{class_prefix}Attention" and all(map(can_fuse, _qkv(module))):
            module.forward = GatedAttention(module, kernels)


@dataclass(frozen=True)
class GatedNorm:
    """Computes `rms_norm(x) * silu(gate)`, which follows the recurrence. It saves only its inputs."""

    module: Any
    kernels: Kernels

    def __call__(self, x: Tensor, gate: Tensor) -> Tensor:
        return _GatedNorm.apply(x.flatten(0, -2), gate.flatten(0, -2), self.module.weight, self).view(x.shape)


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, norm: GatedNorm) -> Tensor:
        ctx.save_for_backward(x, gate, weight)
        ctx.kernels, ctx.epsilon = norm.kernels, norm.module.variance_epsilon
        return norm.kernels.pointwise(gated_norm)(x, gate, weight, ctx.epsilon)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backward = ctx.kernels.pointwise(gated_norm_backward)
        return *backward(grad, *ctx.saved_tensors, ctx.epsilon, ctx.needs_input_grad[2]), None


@dataclass(frozen=True)
class GatedAttention:
    """Runs an attention module whose query projection also makes a gate for attention's output.

    Without a `layout`, it runs the original module.
    """

    module: Any
    kernels: Kernels

    def __call__(
        self, hidden_states: Tensor, *others: Any, layout: Layout | CachedLayout | None = None, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        module, tokens = self.module, hidden_states.shape[1]  # hidden_states is [1, T, D].
        if layout is None:
            return type(module).forward(module, hidden_states, *others, **options)
        gated_query, key, value = project(_qkv(module), self.kernels, hidden_states.squeeze(0))
        query, gate = gated_query.view(tokens, -1, 2, module.head_dim).unbind(2)  # Each is [T, heads, size].
        key, value = (one.view(tokens, -1, module.head_dim) for one in (key, value))
        query, key = self._rotate(module.q_norm(query), module.k_norm(key), *options["position_embeddings"])
        dropout = module.attention_dropout if module.training else 0.0
        attended = attend(module, query, key, value, layout, module.scaling, dropout, None)
        return module.o_proj((attended * gate.sigmoid()).flatten(1)[None]), None

    def _rotate(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
        """Apply RoPE to as many of each head's values as transformers' tables [1, T, rotated size] cover."""
        size = cos.shape[-1]
        if forward_only := self.kernels.forward_only:
            starts = forward_only.rotate(query[..., :size], key[..., :size], cos, sin)
            return [torch.cat([start, x[..., size:]], dim=-1) for start, x in zip(starts, (query, key), strict=True)]
        # The tables hold each angle twice, so half of each is enough.
        cos, sin = (table[0, :, None, : size // 2] for table in (cos, sin))
        return [Rope.apply(x, cos, sin, self.kernels.pointwise(partly_rotated)) for x in (query, key)]


def _qkv(attention: Any) -> list[Any]:
    return [attention.q_proj, attention.k_proj, attention.v_proj]


# The functions below are the pointwise work, as in layers.py.


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return rms_norm(x, weight, 0.0, epsilon, torch.float32).mul_(functional.silu(gate)).to(x.dtype)


def gated_norm_backward(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, epsilon: float, is_trained: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the gradients of `x` and `gate` in `gated_norm`, and that of `weight` if it `is_trained`."""
    scaled = rms_norm(x, weight, 0.0, epsilon, torch.float32).mul_(grad)
    grad_gate = torch.ops.aten.silu_backward(scaled, gate.float()).to(gate.dtype)
    del scaled
    grad_normed = functional.silu(gate.float()).mul_(grad)
    grad_x, grad_weight = rms_norm_backward(grad_normed, x, weight, 0.0, epsilon, is_trained, None)
    return grad_x, grad_gate, grad_weight


def partly_rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to the start of each head of `x` [tokens, heads, size], as `rotated` does, and keep the rest."""
    size = 2 * cos.shape[-1]
    output = x.clone(memory_format=torch.contiguous_format)
    output[..., :size] = rotated(x[..., :size], cos, sin)
    return output
