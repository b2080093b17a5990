"""Trading time for memory: layers that drop their activations, and inputs that wait in host memory."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from snugfit.model.mlp import GatedMlp


def decoder_layers(model: Any) -> nn.ModuleList:
    """The model's stack of blocks: the list that holds most of its weights."""
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()), default=nn.ModuleList())


def set_recomputed(layer: nn.Module, recomputed: bool, offload: bool) -> None:
    own_forward = vars(layer).setdefault("own_forward", layer.forward)
    layer.forward = partial(_recompute, own_forward, offload) if recomputed else own_forward
    mlp = getattr(getattr(layer, "mlp", None), "forward", None)
    # Gemma 2 and 3 norm the MLP's output, and so need it again.
    if isinstance(mlp, GatedMlp) and not hasattr(layer, "post_feedforward_layernorm"):
        mlp.is_recomputed = recomputed


def _recompute(forward: Callable[..., Any], offload: bool, *inputs: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    with saved_tensors_hooks(_to_host, _to_device) if offload else nullcontext():
        return checkpoint(partial(forward, **options), *inputs, use_reentrant=False)


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
    # Not pinned: that pool rounds sizes up and never shrinks, and host memory is what free notebooks lack.
    return tensor.detach().to("cpu"), tensor.device


def _to_device(stored: tuple[Tensor, torch.device]) -> Tensor:
    return stored[0].to(stored[1])
