"""A Llama-style decoder layer, from top to bottom: the block, its attention, its gated MLP and its RMS norms.

Each class here replaces the `forward` method of one module of one model instance. The weights and their names stay as
they are. Shapes are given for a pack of T tokens and a model of width D.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn import functional

from snugfit.model.attention.dispatch import attend
from snugfit.model.attention.layout import CachedLayout, Layout
from snugfit.model.families import Family
from snugfit.model.fused.projections import can_fuse, dropout_of, project, project_one
from snugfit.model.kernel_choice import Kernels

aten = torch.ops.aten
# The classes of transformers' activations that can be fused. For a GELU, the value names its approximation.
_ACTIVATIONS = {"SiLU": None, "SiLUActivation": None, "GELUTanh": "tanh", "GELUActivation": "none"}


def fuse(module: Any, family: Family, kernels: Kernels, is_last: bool = True) -> None:
    """Replace the `forward` methods of `module` and its submodules with snugfit's fused versions, where those exist.

    `is_last` says whether `module` is the last child of its parent, which is how the last decoder layer is recognized.
    """
    name = type(module).__name__.replace("Text", "")  # Gemma 4's class names have "Text" after the prefix.
    kind = name.removeprefix(family.class_prefix) if family.class_prefix and family.class_prefix in name else None
    if can_fuse(module):
        module.forward = partial(project_one, module, kernels)
    elif kind == "RMSNorm" and hasattr(module, "weight"):
        module.forward = RmsNorm(module, family.norm_offset, kernels)
    elif not isinstance(module, LoraLayer):
        children = list(module.children())
        for child in children:
            fuse(child, family, kernels, child is children[-1])
        if (
            kind == "MLP"
            and type(getattr(module, "act_fn", None)).__name__ in _ACTIVATIONS
            and not kernels.guards_overflow
        ):
            if all(map(can_fuse, (module.gate_proj, module.up_proj, module.down_proj))):
                module.forward = GatedMlp(module, kernels, can_tile_backward=not family.norms_mlp_output)
        elif kind == "DecoderLayer" and family.has_llama_layers and all(map(can_fuse, _qkv(module.self_attn))):
            module.forward = PackedLayer(module, family, kernels, is_last)


class PackedLayer:
    """Runs a whole decoder layer, in training or in the fast decoder. Without a `layout`, it runs the original layer.

    The model's last layer returns only the positions that predict a supervised token, because nothing reads the others.
    """

    def __init__(self, layer: Any, family: Family, kernels: Kernels, is_last: bool) -> None:
        self._layer, self._kernels = layer, kernels
        self._attention_module, self._qkv, self._mlp = layer.self_attn, _qkv(layer.self_attn), layer.mlp
        self._first_norm, self._second_norm = layer.input_layernorm, layer.post_attention_layernorm
        self._has_head_norms = hasattr(layer.self_attn, "q_norm")
        has_window = layer.self_attn.config if family.slides_in_every_layer else layer.self_attn
        self._window = getattr(has_window, "sliding_window", None)
        # A MoE layer keeps all positions, because its router's auxiliary loss is over all tokens.
        self.picks_sources = is_last and isinstance(layer.mlp.forward, GatedMlp)

    def __call__(
        self, hidden: Tensor, *others: Any, layout: Layout | CachedLayout | None = None, **options: Any
    ) -> Tensor:
        layer = self._layer  # hidden is [1, T, D].
        if layout is None:
            return type(layer).forward(layer, hidden, *others, **options)
        hidden, attended = self._attention(hidden.squeeze(0), layout, *options["position_embeddings"])
        if self.picks_sources:
            hidden, attended = hidden.index_select(0, layout.sources), attended.index_select(0, layout.sources)
        hidden = hidden + self._attention_module.o_proj(attended)
        del attended
        if isinstance(self._mlp.forward, GatedMlp):
            return self._mlp.forward(hidden, self._second_norm.forward).unsqueeze(0)
        hidden = hidden.unsqueeze(0)
        return hidden + self._mlp(self._second_norm(hidden))

    def _attention(
        self, hidden: Tensor, layout: Layout | CachedLayout, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Compute the layer's self-attention on `hidden` [T, D], up to but excluding the output projection.

        That is the input norm, the query, key and value projections, RoPE and attention. The results are `hidden`, for
        use as the residual, and attention's output [T, heads * head size].
        """
        attention, norm = self._attention_module, self._first_norm
        *projected, hidden = project(self._qkv, self._kernels, hidden, norm.forward, norm.weight, passes_on=True)
        query, key, value = (one.view(hidden.shape[0], -1, attention.head_dim) for one in projected)  # [T, heads, size]
        del projected
        if self._has_head_norms:
            query, key = attention.q_norm(query), attention.k_norm(key)
        if self._kernels.forward_only:
            query, key = self._kernels.forward_only.rotate(query, key, cos, sin)
        else:
            query = _rope(query, cos, sin, self._kernels)
            key = _rope(key, cos, sin, self._kernels)
        dropout = attention.attention_dropout if attention.training else 0.0
        attended = attend(attention, query, key, value, layout, attention.scaling, dropout, self._window)
        return hidden, attended.flatten(1)


def _qkv(attention: Any) -> list[Any]:
    return [attention.q_proj, attention.k_proj, attention.v_proj]


def _rope(x: Tensor, cos: Tensor, sin: Tensor, kernels: Kernels) -> Tensor:
    """Apply RoPE to `x` [T, heads, size], given transformers' tables [1, T, size]."""
    # The tables hold each angle twice, so half of each is enough.
    return Rope.apply(x, *(table[0, :, None, : x.shape[-1] // 2] for table in (cos, sin)), kernels.pointwise(rotated))


class Rope(torch.autograd.Function):
    """Applies `rotate(x, cos, sin)`. Its backward pass rotates the gradient the other way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, rotate: Callable[..., Tensor]) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.rotate = rotate
        return ctx.rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        return ctx.rotate(grad, cos, -sin), None, None, None


class GatedMlp:
    """Runs a gated MLP, `down(activation(gate(x)) * up(x))`, with fused projections.

    Its intermediate activations are most of a layer's memory. When they need not be kept for the backward pass, it
    takes the tokens in slices, called tiles, so that the activations of only one tile exist at a time.
    """

    def __init__(self, mlp: Any, kernels: Kernels, can_tile_backward: bool) -> None:
        self._mlp, self._kernels, self._can_tile_backward = mlp, kernels, can_tile_backward
        self._gate_and_up, self._down = [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]
        self._gate = _Gate(_ACTIVATIONS[type(mlp.act_fn).__name__], kernels)
        self.is_recomputed = False  # Gradient checkpointing sets this.

    def __call__(self, x: Tensor, norm: "RmsNorm | None" = None) -> Tensor:
        """Return the MLP's output for `x`. Given a `norm`, return that of the whole block, `x + mlp(norm(x))`."""
        untiled, dtype = partial(self._untiled, norm=norm), x.dtype if norm else self._kernels.dtype
        if not torch.is_grad_enabled():
            return _fill(x.new_empty(x.shape, dtype=dtype), x, untiled) if len(_tiles(x)) > 1 else untiled(x)
        # With dropout, the backward pass would have to draw the same masks again, tile by tile.
        if not (self.is_recomputed and self._can_tile_backward) or any(map(dropout_of, self._mlp.children())):
            return untiled(x)
        # Gradient checkpointing stops rerunning a layer at its last saved tensor. The output is filled in after that
        # point, so it is computed only once.
        gain = [norm.module.weight] if norm else []
        output = _BackwardInTiles.apply(x, untiled, dtype, *self._mlp.parameters(), *gain)
        _fill(output.detach(), x, untiled)
        return output

    def _untiled(self, x: Tensor, norm: "RmsNorm | None", needs_values: bool = True) -> Tensor:
        kernels, gain = self._kernels, norm.module.weight if norm else None
        gate, up, *residual = project(self._gate_and_up, kernels, x, norm, gain, passes_on=bool(norm))
        (output,) = project(self._down, kernels, gate, self._gate, up, needs_values)
        del gate, up
        return residual[0] + output if norm else output


@dataclass(frozen=True)
class _Gate:
    """Computes `activation(gate) * up`, the input of a gated MLP's down projection, together with its gradients."""

    gelu: str | None
    kernels: Kernels

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.kernels.pointwise(gated)(gate, up, self.gelu)

    def backward(self, grad: Tensor, gate: Tensor, up: Tensor, _residual: Any) -> tuple[Tensor, Tensor, Tensor]:
        return self.kernels.pointwise(gated_backward)(grad, gate, up, self.gelu)


class _BackwardInTiles(torch.autograd.Function):
    """Runs the MLP's backward pass on one slice of tokens at a time, recomputing each slice's activations first.

    `forward` only allocates the output, which the caller fills in. Each slice adds to the weights' gradients directly.
    The weights are passed as inputs only so that autograd calls `backward` when they need gradients.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, mlp: Callable[..., Tensor], dtype: torch.dtype, *_weights: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.mlp = mlp
        return torch.empty_like(x, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (wants_x, *others) = ctx.saved_tensors, ctx.needs_input_grad
        grad_x = torch.empty_like(x) if wants_x else None
        for tile in _tiles(x):
            rows = x[..., tile, :].detach().requires_grad_(wants_x)
            with torch.enable_grad():
                ctx.mlp(rows, needs_values=False).backward(grad[..., tile, :])
            if grad_x is not None and rows.grad is not None:
                grad_x[..., tile, :] = rows.grad
        return grad_x, *[None] * len(others)


@torch.no_grad()
def _fill(output: Tensor, x: Tensor, mlp: Callable[[Tensor], Tensor]) -> Tensor:
    for tile in _tiles(x):
        output[..., tile, :] = mlp(x[..., tile, :])
    return output


def _tiles(x: Tensor) -> list[slice]:
    # A tile is large enough that dequantizing a 4-bit weight again for it costs little beside its matmul.
    size = max(1024, x.shape[-1])
    return [slice(start, start + size) for start in range(0, x.shape[-2], size)]


@dataclass(frozen=True)
class RmsNorm:
    """Computes an RMS norm, either by itself or fused into the linear layers that follow it (see `project`).

    It saves only its input for the backward pass. Autograd would keep two more tensors of that size, one in fp32.
    """

    module: Any
    offset: float  # This is added to the stored weight to give the gain.
    kernels: Kernels

    def __call__(self, x: Tensor) -> Tensor:
        return _RmsNorm.apply(x.flatten(0, -2), self.module.weight, self).view(x.shape)

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.normed(x, weight, self.kernels.dtype)

    def normed(self, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        if self.kernels.forward_only:
            return self.kernels.forward_only.norm(x, weight, self.offset, self._epsilon, dtype)
        return self.kernels.pointwise(rms_norm)(x, weight.detach(), self.offset, self._epsilon, dtype)

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor, residual: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        grads = self.gradients(grad, x, weight, residual)
        return self.forward(x, weight), *grads

    def gradients(
        self, grad: Tensor, x: Tensor, weight: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        backward = self.kernels.pointwise(rms_norm_backward)
        return backward(grad, x.detach(), weight.detach(), self.offset, self._epsilon, weight.requires_grad, residual)

    @cached_property
    def _epsilon(self) -> float:
        return self.module.eps if hasattr(self.module, "eps") else self.module.variance_epsilon


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, norm: RmsNorm) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.norm = norm
        # Some families add a norm's output to the residual stream, where it may be too large for fp16.
        return norm.normed(x, weight, x.dtype if norm.kernels.guards_overflow else norm.kernels.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.norm.gradients(grad, *ctx.saved_tensors, residual=None), None


# The functions below are the pointwise work between the matmuls, which `torch.compile` can fuse. The first dimension of
# each tensor is the tokens. They also run uncompiled, so they work in place where they can.


def rms_norm(x: Tensor, weight: Tensor, offset: float, epsilon: float, dtype: torch.dtype) -> Tensor:
    return (x * _inverse_rms(x, epsilon)).mul_(_gain(weight, offset)).to(dtype)


def rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, offset: float, epsilon: float, is_trained: bool, residual: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Run the backward pass of an RMS norm of `x`, given the gradient `grad` of its output.

    Return the gradient of `x`, and that of `weight` if it `is_trained`. `residual` is None, or the gradient that
    reaches `x` through the residual connection, which is added to the first result.
    """
    inverse = _inverse_rms(x, epsilon)
    grad_gain = (grad * (x * inverse)).sum(0) if is_trained else None
    grad_x = grad * _gain(weight, offset)
    along = (grad_x * x).mean(-1, keepdim=True).mul_(inverse.square())
    grad_x.addcmul_(x, along, value=-1).mul_(inverse)
    return (grad_x if residual is None else grad_x.add_(residual)).to(x.dtype), grad_gain


def _gain(weight: Tensor, offset: float) -> Tensor:
    return weight.float() + offset if offset else weight.float()


def _inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return norms.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()


def gated(gate: Tensor, up: Tensor, gelu: str | None) -> Tensor:
    """Return `activation(gate) * up`. The activation is SiLU, unless `gelu` names an approximation of GELU."""
    return _activated(gate, gelu).mul_(up)


def gated_backward(grad: Tensor, gate: Tensor, up: Tensor, gelu: str | None) -> tuple[Tensor, Tensor, Tensor]:
    """Run the backward pass of `activation(gate) * up`, given the gradient `grad` of that product.

    Return the recomputed product, and the gradients of `gate` and `up`. This overwrites `grad`.
    """
    scaled = grad * up
    grad_gate = aten.gelu_backward(scaled, gate, approximate=gelu) if gelu else aten.silu_backward(scaled, gate)
    del scaled
    activated = _activated(gate, gelu)
    grad_up = grad.mul_(activated)
    return activated.mul_(up), grad_gate, grad_up


def _activated(gate: Tensor, gelu: str | None) -> Tensor:
    return functional.gelu(gate, approximate=gelu) if gelu else functional.silu(gate)


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to `x` [tokens, heads, size]. `cos` and `sin` are [tokens, 1, size / 2].

    Passing `-sin` rotates the other way, which is the backward pass.
    """
    halves = x.unflatten(-1, (2, -1))
    # Writing to each half by itself, or joining them, would compile to two kernels.
    signs = torch.arange(-1, 2, 2, device=x.device)[:, None]
    output = halves.flip(-2).mul_(signs * sin.unsqueeze(-2))
    return output.addcmul_(halves, cos.unsqueeze(-2)).flatten(-2)
