"""Choosing how a MoE's experts are multiplied on a device. The experts, the sampler and the planner all ask here."""

from typing import Literal

import torch

from snugfit.model.fast_kernels import EXPERTS
from snugfit.model.kernel_choice import Kernels
from snugfit.model.triton_matmul import SIXTEEN_BITS, runs_triton_matmuls

# One kernel for all experts, which is torch's or the one in triton_matmul.py, or a matmul for each expert.
GroupedKernel = Literal["torch", "triton", "loop"]
# How 4-bit experts are read: by the matmul itself, or by dequantizing the chosen ones or all of them.
Reading = Literal["directly", "chosen", "all"]
# With more rows for each expert than this, decoding a matrix for every 16 rows is expected to be the slower way.
_MOST_ROWS_TO_READ_DIRECTLY = 32


def grouped_kernel(kernels: Kernels, *widths: int) -> GroupedKernel:
    """Return the kernel for experts whose matrices have these `widths`. Only the loop makes the host wait."""
    if kernels.dtype not in SIXTEEN_BITS or not EXPERTS.is_on(kernels.plain):
        return "loop"
    if kernels.device.has_grouped_matmul and kernels.dtype == torch.bfloat16 and not any(size % 8 for size in widths):
        return "torch"
    return "triton" if runs_triton_matmuls(kernels.device) else "loop"


def four_bit_reading(kernels: Kernels, rows_for_each_expert: float, is_decoder: bool) -> Reading:
    """Return how 4-bit experts are read. `is_decoder` says whether it is the fast decoder that reads them.

    Only the decoder reads them directly, so that comparing it with the model itself tests that kernel.
    """
    if grouped_kernel(kernels) == "loop":
        return "chosen" if rows_for_each_expert <= 1 else "all"
    suits = is_decoder and rows_for_each_expert <= _MOST_ROWS_TO_READ_DIRECTLY
    return "directly" if suits and runs_triton_matmuls(kernels.device) else "all"
