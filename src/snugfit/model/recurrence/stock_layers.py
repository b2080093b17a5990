"""Keeping transformers' own recurrent layers away from the kernels of flash-linear-attention (FLA).

transformers uses FLA whenever it is installed, on any card and in any precision, and in its older versions on a CPU
too. Those calls would bypass the comparison of kernels, so snugfit calls FLA only by itself, in fla_kernel.py.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from snugfit.model.library_internals import torch_versions_of_fla, using_functions


def keep_stock_layers_in_torch(layers: nn.Module) -> None:
    """Make the recurrent modules of these decoder `layers` run in plain torch whenever transformers' code runs them."""
    for layer in layers.children():
        for module in layer.children():
            # Each kind of recurrent module has a short convolution.
            is_recurrent = any(isinstance(part, nn.Conv1d) for part in module.modules())
            if is_recurrent and (functions := torch_versions_of_fla(module)):
                module.forward = partial(_in_torch, type(module), functions, module.forward)


def _in_torch(
    kind: type, functions: dict[str, Any], forward: Callable[..., Any], /, *inputs: Any, **options: Any
) -> Any:
    with using_functions(kind, functions):
        return forward(*inputs, **options)


@contextmanager
def hiding_fla_without_a_card() -> Iterator[None]:
    """On a machine without a CUDA card, make FLA look as if it were not installed within this context.

    transformers imports FLA along with a recurrent model's code. That loads hundreds of modules, and warns that Triton
    finds no card.
    """
    if "fla" in sys.modules or torch.cuda.is_available():
        yield
        return
    sys.modules["fla"] = None  # type: ignore[assignment]  # Python then refuses to import it.
    try:
        yield
    finally:
        del sys.modules["fla"]
