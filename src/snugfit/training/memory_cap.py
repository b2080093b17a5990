"""Holding the process to the memory that the plan allows it, and measuring its peak."""

import ctypes
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from torch import nn

from snugfit.model.devices import Device
from snugfit.model.library_internals import set_expandable_segments
from snugfit.recipe.units import format_size

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_MPS_DEFAULT_FRACTION = 1.7  # This is the default of PYTORCH_MPS_HIGH_WATERMARK_RATIO.


@contextmanager
def expandable_segments() -> Iterator[None]:
    """Turn on the CUDA allocator's expandable segments, so that micro-batches of varying size do not fragment memory.

    This works even if the process has used CUDA already. Nothing changes if the user has configured the allocator.
    """
    if sys.platform != "linux" or {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        yield
        return
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"  # The processes that a run starts read this.
    set_expandable_segments(True)
    try:
        yield
    finally:
        os.environ.pop("PYTORCH_ALLOC_CONF", None)
        set_expandable_segments(False)


class MemoryCap:
    """Limits this process to `limit` bytes of the device's memory, and measures its peak use.

    On a CUDA card, torch's allocator gets `limit - context - headroom` bytes. `context` is the memory that CUDA and
    NCCL hold already. `headroom` is kept free for what libraries allocate later outside torch's allocator.
    """

    def __init__(self, device: Device, limit: int, context: int = 0, headroom: int = 0) -> None:
        self._device, self._limit, self._context = device, limit, context
        self._process, self._reuse_below = psutil.Process(), 0
        self._libc = ctypes.CDLL(None) if sys.platform == "linux" else None
        if device.kind == "cuda":
            total = device.backend.get_device_properties(device.place).total_memory
            device.backend.set_per_process_memory_fraction(min(1.0, (limit - context - headroom) / total), device.place)
            self.reset_peak()
        elif device.kind == "mps":
            device.backend.set_per_process_memory_fraction(min(1.0, limit / device.backend.recommended_max_memory()))

    def reuse_freed_memory(self, below: int) -> None:
        """Tell glibc's allocator to keep freed blocks for reuse while the process holds fewer bytes than `below`.

        With 0, it returns each large block to the system at once. Every new tensor then has to be paged in, which can
        take a third of a step's time. This affects only runs on the CPU.
        """
        if self._device.kind == "cpu" and self._libc and hasattr(self._libc, "mallopt"):
            self._reuse_below = below
            self._libc.mallopt(_M_MMAP_THRESHOLD, 2**20)
            self._libc.mallopt(_M_MMAP_MAX, 0 if below else 2**16)
            self._libc.mallopt(_M_TRIM_THRESHOLD, -1 if below else 2**24)  # -1 means never.

    def stop_reusing_freed_memory(self) -> None:
        """Return all freed blocks to the system, now and from now on."""
        self.reuse_freed_memory(below=0)
        self.release()

    def lift(self) -> None:
        """Give the process all of the device's memory again, since it may go on to other work after the run."""
        self.stop_reusing_freed_memory()
        if self._device.kind == "cuda":
            self._device.backend.set_per_process_memory_fraction(1.0, self._device.place)
        elif self._device.kind == "mps":
            self._device.backend.set_per_process_memory_fraction(_MPS_DEFAULT_FRACTION)

    def trim_between(self, layers: Iterable[nn.Module]) -> None:
        """Add hooks to `layers` that return freed memory to the system whenever the process has grown too large.

        The size is checked after each layer's forward pass, and before its backward pass.
        """

        def trim(*_: object) -> None:
            if self._reuse_below and self._process.memory_info().rss > self._reuse_below:
                self.release()

        def after_forward(_layer: nn.Module, _inputs: Any, output: Any) -> None:
            trim()
            hidden = output[0] if isinstance(output, tuple) else output
            if hidden.requires_grad:
                hidden.register_hook(trim)

        if self._reuse_below:
            for layer in layers:
                layer.register_forward_hook(after_forward)

    def check(self) -> None:
        """Raise a `MemoryError` if a run on the CPU uses more memory than its limit.

        On a GPU, torch's allocator does that.
        """
        if self._device.kind == "cpu" and self._process.memory_info().rss > self._limit:
            self.release()
            if self._process.memory_info().rss > self._limit:
                raise MemoryError(f"the process is over its cap of {format_size(self._limit)}")

    def release(self) -> None:
        if self._device.kind != "cpu":
            self._device.backend.empty_cache()
        elif self._libc and hasattr(self._libc, "malloc_trim"):
            self._libc.malloc_trim(0)

    def reset_peak(self) -> None:
        if self._device.kind == "cuda":
            self._device.backend.reset_peak_memory_stats(self._device.place)
        elif sys.platform == "linux":
            with suppress(OSError):  # Some containers do not allow it.
                Path("/proc/self/clear_refs").write_text("5")

    def peak(self) -> int:
        if self._device.kind == "cuda":
            return self._device.backend.max_memory_reserved(self._device.place) + self._context
        if self._device.kind == "mps":  # MPS records no peak, but its allocator never gives blocks back.
            return self._device.backend.driver_allocated_memory()
        if sys.platform == "linux":  # getrusage would include the peak of whoever started this process
            return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
        if sys.platform == "win32":
            return self._process.memory_info().peak_wset
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
