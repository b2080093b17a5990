"""Describing what a device can do. Code that differs between a CPU, a CUDA card and a Mac asks the `Device` record."""

import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from snugfit.model.cpu_matmuls import CpuMatmuls, fastest_matmuls

Kind = Literal["cpu", "cuda", "mps"]
_VOLTA, _TURING, _AMPERE = (7, 0), (7, 5), (8, 0)
# torch's name for each kind of device. The tests change an entry to substitute a simulated device.
_TORCH_NAMES = {"cpu": "cpu", "cuda": "cuda", "mps": "mps"}


@dataclass(frozen=True)
class Device:
    """A device and its abilities. It may be a card that is not installed, if a run is only being planned for it."""

    kind: Kind
    name: str
    has_bf16: bool  # whether it multiplies bf16 matrices in hardware, and faster than fp32 ones
    capability: tuple[int, int] = (0, 0)  # CUDA's compute capability
    place: torch.device = torch.device("cpu")  # noqa: RUF009  # an absent card's fake tensors are on the CPU
    is_present: bool = False
    cpu_matmuls: CpuMatmuls = CpuMatmuls()  # noqa: RUF009  # it is frozen

    @classmethod
    def cuda(cls, name: str, capability: tuple[int, int], **presence: Any) -> "Device":
        # torch.cuda.is_bf16_supported() is true on a T4, where bf16 is emulated and 20 times slower than fp16.
        return cls("cuda", name, capability >= _AMPERE, capability, **presence)

    @property
    def backend(self) -> Any:
        """The module of torch that controls this device, such as `torch.cuda` or `torch.mps`."""
        return torch.get_device_module(self.place)

    @property
    def is_accelerator(self) -> bool:
        return self.kind != "cpu"

    @property
    def has_own_memory(self) -> bool:
        """Whether the device's memory is separate from the host's, so that offloading tensors to the host frees it."""
        return self.kind == "cuda"

    @property
    def runs_triton(self) -> bool:
        return self.kind == "cuda" and self.capability >= _VOLTA

    @property
    def has_flash_attention(self) -> bool:
        return self.kind == "cuda" and self.capability >= _AMPERE

    @property
    def has_fast_int8(self) -> bool:
        return self.capability >= _TURING or self.cpu_matmuls.int8

    @property
    def has_triton_matmuls(self) -> bool:
        """Whether Triton's matmuls use this device's tensor cores, in 16 bits and in int8."""
        return self.kind == "cuda" and self.capability >= _AMPERE

    @property
    def has_grouped_matmul(self) -> bool:
        """Whether torch has a kernel on this device that multiplies by all of a MoE layer's experts at once.

        On other cards, torch's grouped matmul loops over the experts, and makes the host wait for the card in every
        call.
        """
        return self.kind == "cuda" and self.capability[0] in (9, 10)

    @property
    def fastest_precision(self) -> str:
        return "bf16" if self.has_bf16 else "fp16" if self.is_accelerator else "fp32"

    def has_fused_attention(self, dtype: torch.dtype, dropout: float = 0.0) -> bool:
        """Whether `scaled_dot_product_attention` can train on this device without storing all attention scores."""
        if self.kind == "cuda":
            return self.has_bf16 or dtype != torch.bfloat16
        return self.kind == "cpu" and not dropout

    def tensor(self, array: Any) -> Tensor:
        """Copy an array from the host to this device."""
        tensor = torch.as_tensor(array)
        if self.has_own_memory and self.is_present:
            # From memory that is not pinned, the copy would first wait for all the work that is queued on the card.
            return tensor.pin_memory().to(self.place, non_blocking=True)
        return tensor.to(self.place)


class SameRandomDraws:
    """A context that restores the random generators' state from when this object was created.

    A backward pass that recomputes a forward pass needs this, so that dropout draws the same masks again. torch's own
    helpers work on CUDA only: on Apple's GPU one of them crashes, and gradient checkpointing silently draws new masks.
    """

    def __init__(self, place: torch.device) -> None:
        self._place = place
        self._then = self._now = self._states()

    def __enter__(self) -> None:
        self._now = self._states()
        self._restore(self._then)

    def __exit__(self, *_: object) -> None:
        self._restore(self._now)

    def _states(self) -> tuple[Tensor, Tensor | None]:
        on_device = (
            None if self._place.type == "cpu" else torch.get_device_module(self._place).get_rng_state(self._place)
        )
        return torch.get_rng_state(), on_device

    def _restore(self, states: tuple[Tensor, Tensor | None]) -> None:
        torch.set_rng_state(states[0])
        if states[1] is not None:
            torch.get_device_module(self._place).set_rng_state(states[1], self._place)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep torch from using cuDNN's attention within this context, which surrounds every pass through a model.

    From the H100 on, torch prefers that kernel. It builds a plan for each new shape, and so for each pack and each
    sampled token, and it has returned wrong results (pytorch/pytorch#193893 and #196678).
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def accelerator() -> tuple[Kind, str]:
    """Return the kind of this machine's best device ("cuda", "mps" or "cpu"), and torch's name for that kind.

    This does not initialize the device.
    """
    kind = _best_kind()
    return kind, _TORCH_NAMES[kind]


def _best_kind() -> Kind:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def find_device(on_cpu: bool = False, index: int | None = None) -> Device:
    """Describe this machine's best device, and make it ready. `index` picks one of several CUDA cards."""
    kind, torch_name = ("cpu", "cpu") if on_cpu else accelerator()
    if kind == "cuda":
        backend = torch.get_device_module(torch_name)
        if index is not None:
            backend.set_device(index % backend.device_count())  # Slurm may show each task only its own card
        place = torch.device(torch_name, backend.current_device())
        return Device.cuda(
            backend.get_device_name(place), backend.get_device_capability(place), place=place, is_present=True
        )
    if kind == "mps":
        name, has_bf16 = torch.backends.mps.get_name(), torch.backends.mps.is_macos_or_newer(14, 0)
        return Device("mps", name, has_bf16, place=torch.device(torch_name, 0), is_present=True)
    name, matmuls = str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine()), fastest_matmuls()
    return Device("cpu", name, matmuls.bf16, is_present=True, cpu_matmuls=matmuls)


def is_out_of_memory(error: BaseException) -> bool:
    # Running out of memory can also raise the driver's AcceleratorError, or a RuntimeError from cuBLAS, cuDNN, MPS or
    # the CPU's allocator.
    words = "out of memory|can't allocate memory|ALLOC(ATION)?_FAILED"
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(re.search(words, str(error)))
