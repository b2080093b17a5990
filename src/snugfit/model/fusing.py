"""Giving the modules of one model instance leaner forward passes. Their weights and names stay as they are."""

from functools import partial
from typing import Any

from peft.tuners.lora import LoraLayer

from snugfit.model.kernels import Kernels
from snugfit.model.layer import PackedLayer
from snugfit.model.mlp import ACTIVATIONS, GatedMlp
from snugfit.model.norms import RmsNorm
from snugfit.model.projections import can_fuse, project_one

_LLAMA_LIKE = ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe")
_GEMMA_LIKE = ("Gemma", "Gemma2", "Gemma3")
_LAYERS = {f"{family}DecoderLayer" for family in _LLAMA_LIKE}
_GATED_MLPS = {f"{family}MLP" for family in _LLAMA_LIKE + _GEMMA_LIKE}
_NORM_OFFSETS = {f"{family}RMSNorm": float(family in _GEMMA_LIKE) for family in _LLAMA_LIKE + _GEMMA_LIKE}


def fuse(module: Any, kernels: Kernels, is_last: bool = True) -> None:
    """`is_last` says that the module is the last of its parent's."""
    kind = type(module).__name__
    if can_fuse(module):
        module.forward = partial(project_one, module, kernels)
    elif kind in _NORM_OFFSETS:
        module.forward = RmsNorm(module, _NORM_OFFSETS[kind], kernels)
    elif not isinstance(module, LoraLayer):
        children = list(module.children())
        for child in children:
            fuse(child, kernels, child is children[-1])
        if kind in _GATED_MLPS and type(module.act_fn).__name__ in ACTIVATIONS:
            if all(map(can_fuse, (module.gate_proj, module.up_proj, module.down_proj))):
                module.forward = GatedMlp(module, kernels)
        elif kind in _LAYERS and all(can_fuse(getattr(module.self_attn, f"{name}_proj")) for name in "qkv"):
            module.forward = PackedLayer(module, kernels, is_last)
