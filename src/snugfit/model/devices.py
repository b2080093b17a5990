"""The device in this machine, and the number types that it is fast in."""

import re
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Precision:
    weights: torch.dtype  # of the model's own weights; an adapter's are always fp32
    compute: torch.dtype

    @classmethod
    def named(cls, name: str, method: str) -> "Precision":
        compute = DTYPES[name]
        # Small updates vanish in 16 bits, so weights that are trained stay in fp32.
        return cls(torch.float32 if method == "full" and name != "bf16-pure" else compute, compute)

    def autocast(self, device: torch.device) -> torch.autocast:
        mixed = self.weights != self.compute
        # The cache would keep a 16-bit copy of every weight alive for the whole pass.
        return torch.autocast(device.type, self.compute if mixed else None, enabled=mixed, cache_enabled=False)


DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "bf16-pure": torch.bfloat16}


def to_device(array: Any, device: torch.device) -> torch.Tensor:
    tensor = torch.as_tensor(array)
    # From memory that is not pinned, the copy would first wait for all that the card has still to do.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        # Not torch.cuda.is_bf16_supported(): that is true on a T4, where bf16 is emulated and 20 times slower.
        return fastest_cuda_precision(torch.cuda.get_device_capability(device))
    if device.type == "mps":
        return "bf16" if torch.backends.mps.is_macos_or_newer(14, 0) else "fp16"
    # A CPU without matrix units for bf16 is several times slower in it than in fp32.
    return "bf16" if torch.cpu.get_capabilities().get("amx_bf16") and torch.cpu._init_amx() else "fp32"


def fastest_cuda_precision(capability: tuple[int, int]) -> str:
    return "bf16" if capability >= (8, 0) else "fp16"


def is_out_of_memory(error: BaseException) -> bool:
    # It also arrives as an AcceleratorError from the driver, and as a plain RuntimeError from cuBLAS, MPS or the CPU.
    words = "out of memory|can't allocate memory|ALLOC_FAILED"
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(re.search(words, str(error)))
