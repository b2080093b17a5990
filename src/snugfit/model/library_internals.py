"""The private interfaces of torch and transformers that training uses.

Any release may change them, so tests/model/test_library_internals.py tests each one by itself.
"""

import inspect
import itertools
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

# These act on a list of tensors with a few kernels, instead of one kernel for each tensor.
zero_all, multiply_all = torch._foreach_zero_, torch._foreach_mul_
norm_of_each, move_all_towards = torch._foreach_norm, torch._foreach_lerp_
copy_all = torch._foreach_copy_
int8_matmul = torch._int_mm  # It multiplies two int8 matrices, and returns the exact sums in int32.
# Unlike `scaled_dot_product_attention`, these return and take the logarithm of each softmax's denominator.
cpu_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_flash_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
# The operations behind `scaled_dot_product_attention` and `varlen_attn` that never hold all the attention scores.
FUSED_ATTENTION_KERNELS = {
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_varlen_attn",
}


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def onednn_multiplies(dtype: torch.dtype) -> bool:
    """Return whether torch hands this CPU's matmuls of a 16-bit `dtype` to oneDNN."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    library = torch.ops.mkldnn
    return library._is_mkldnn_bf16_supported() if dtype == torch.bfloat16 else library._is_mkldnn_fp16_supported()


def peak_bytes_of(work: Callable[[], object]) -> int:
    """Run `work`, and return the most bytes that it held at once in torch's CPU allocator, beyond those held before."""
    # The public profiler prints to the terminal whenever it starts, and looks for cards.
    options = torch.autograd.ProfilerState.CPU, False, True, False, False, False  # The third option records memory.
    torch.autograd._enable_profiler_legacy(
        torch.autograd.ProfilerConfig(*options, torch._C._profiler._ExperimentalConfig())
    )
    try:
        work()
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    changes = (event.cpu_memory_usage() for events in threads for event in events if event.kind() == "memory_alloc")
    return max(itertools.accumulate(changes, initial=0))


def compile_for_any_length(tensor: Tensor) -> None:
    """Tell `torch.compile` that the first dimension varies, so that it does not compile again for each length."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def allowing_many_compilations() -> Any:
    """Return a context, or decorator, in which a function may be compiled for many shapes and types.

    After eight, torch would run it uncompiled, and in more memory than was planned.
    """
    return torch._dynamo.config.patch(recompile_limit=128)


def set_expandable_segments(is_on: bool) -> None:
    """Change the CUDA allocator's setting for its later allocations. It reads its environment variable only once."""
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{is_on}")


def uses_sdpa(model: Any) -> bool:
    return model.config._attn_implementation == "sdpa"


def takes_attention_interface(model: Any) -> bool:
    """Return whether the model looks its attention function up in `AttentionInterface`, so that it can be replaced."""
    return model._can_set_attn_implementation()


def modules_kept_in_fp32(model: Any, dtype: torch.dtype) -> Collection[str]:
    """Return substrings of the names of the weights that transformers keeps in fp32 when it loads in `dtype`."""
    return model._get_dtype_plan(dtype).keys()


def apply_experts_gate(experts: Any, gate_and_up: Tensor) -> Tensor:
    """Apply the activation that lies between the two projections of a MoE's experts, which differs between families."""
    return experts._apply_gate(gate_and_up)


def torch_versions_of_fla(module: Any) -> dict[str, Any]:
    """Find the functions in the file of `module`'s class that call flash-linear-attention (FLA) if it is installed.

    Return the plain torch version of each, by its name.
    """
    found = {}
    for name, function in vars(sys.modules[type(module).__module__]).items():
        if isinstance(function, torch.nn.Module):  # The `kernels` library, if it is installed, has wrapped it again.
            function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
        is_wrapped = inspect.isfunction(function) and hasattr(function, "__wrapped__")
        if is_wrapped and inspect.getclosurevars(function).nonlocals.get("package") == "fla":
            found[name] = inspect.unwrap(function)
    return found


@contextmanager
def using_functions(kind: type, functions: dict[str, Any]) -> Iterator[None]:
    """Within this context, the file that defines the class `kind` calls `functions` in place of its own."""
    names = vars(sys.modules[kind.__module__])
    own = {name: names[name] for name in functions}
    names.update(functions)
    try:
        yield
    finally:
        names.update(own)


def without_optional_recurrence_kernel(model: Any) -> AbstractContextManager[Any]:
    """Return a context in which the model's own recurrent layers run in plain torch, even if FLA is installed."""
    return using_functions(type(model), torch_versions_of_fla(model))


def peft_refuses(model: Any, name: str) -> bool:
    """Return whether peft refuses LoRA on modules of this `name`, as it does where a Mamba kernel would bypass it."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(LoraConfig(), model, name)
    except ValueError:
        return True
    return False


def mark_as_edited(generation_config: Any) -> None:
    """Mark a generation config as edited, so that transformers keeps its stop tokens when it loads the config.

    Without the mark, transformers would replace them with those of the model's config.
    """
    generation_config._from_model_config = False
