"""A whole decoder layer of the Llama kind, over a pack."""

from typing import Any

import torch
from torch import Tensor

from snugfit.model.attention import attend
from snugfit.model.kernels import Kernels
from snugfit.model.layout import Layout
from snugfit.model.mlp import GatedMlp
from snugfit.model.pointwise import rotated
from snugfit.model.projections import project


class PackedLayer:
    """A forward pass for one of transformers' own, whose parts are fused already. Sampling still takes the original.

    The last layer returns only the tokens that predict a target: nothing reads what it would make of the others.
    """

    def __init__(self, layer: Any, kernels: Kernels, is_last: bool) -> None:
        self._layer, self._kernels = layer, kernels
        self.picks_sources = is_last and isinstance(layer.mlp.forward, GatedMlp)  # a router's loss is over all tokens

    def __call__(self, hidden: Tensor, *others: Any, layout: Layout | None = None, **options: Any) -> Tensor:
        layer = self._layer
        if layout is None:
            return type(layer).forward(layer, hidden, *others, **options)
        attended = self._attended(hidden.squeeze(0), layout, *options["position_embeddings"])[None]
        if self.picks_sources:
            hidden, attended = hidden.index_select(1, layout.sources), attended.index_select(1, layout.sources)
        hidden = hidden + layer.self_attn.o_proj(attended)
        del attended
        if isinstance(layer.mlp.forward, GatedMlp):
            return hidden + layer.mlp.forward(hidden, layer.post_attention_layernorm.forward)
        return hidden + layer.mlp(layer.post_attention_layernorm(hidden))

    def _attended(self, hidden: Tensor, layout: Layout, cos: Tensor, sin: Tensor) -> Tensor:
        attention, norm = self._layer.self_attn, self._layer.input_layernorm
        layers = attention.q_proj, attention.k_proj, attention.v_proj
        query, key, value = (
            output.unflatten(-1, (-1, attention.head_dim))
            for output in project(layers, self._kernels, hidden, norm.forward, norm.weight)
        )
        if hasattr(attention, "q_norm"):
            query, key = attention.q_norm(query), attention.k_norm(key)
        # transformers writes each angle twice.
        angles = [table[0, :, None, : attention.head_dim // 2] for table in (cos, sin)]
        query = _Rope.apply(query, *angles, self._kernels)
        key = _Rope.apply(key, *angles, self._kernels)
        dropout = attention.attention_dropout if attention.training else 0.0
        return attend(query, key, value, layout, attention.scaling, dropout, _window_of(attention)).flatten(1)


def _window_of(attention: Any) -> int | None:
    if attention.config.model_type == "mistral":
        return attention.config.sliding_window
    return getattr(attention, "sliding_window", None)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.rotate = kernels.pointwise(rotated)
        return ctx.rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        return ctx.rotate(grad, cos, -sin), None, None, None
