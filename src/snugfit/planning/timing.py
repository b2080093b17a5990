"""Timing a few kernels on a device of this machine, to find the rates that a plan's time is computed from."""

import statistics
import time
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from snugfit.model.attention.dispatch import attend
from snugfit.model.attention.layout import Layout
from snugfit.model.devices import Device
from snugfit.model.kernel_choice import Kernels
from snugfit.model.library_internals import int8_matmul
from snugfit.model.packing import pack_shaped

_CPU_TOKENS, _CPU_WIDTH, _HEAD_SIZE, _RANK = 512, 1024, 64, 16
_WEIGHTS = 8  # A step never finds a weight in the CPU's cache, so the matmuls take turns with this many.


@cache
def best_rates(device: Device, dtype: torch.dtype, width: int) -> tuple[float, float]:
    """Time a large matmul and a copy on `device`, and return their FLOPs per second and bytes per second."""
    tokens, width = _matmul_size(device, width)
    left = torch.full((tokens, width), 0.01, dtype=dtype, device=device.place)
    right = _values(2 * width, width, dtype, device)
    long = torch.ones(2**21 if device.kind == "cpu" else 2**24, device=device.place)
    out = torch.empty_like(long)
    kernels = Kernels(device, dtype)
    flops = 4 * tokens * width**2 / _seconds(lambda: kernels.matmul(left, right.T), device)
    return flops, 2 * long.nbytes / _seconds(lambda: torch.neg(long, out=out), device)


@cache
def rates_in_16_bits(device: Device, dtype: torch.dtype, width: int) -> tuple[float, float, float]:
    """Return a CPU's FLOPs per second in matmuls and in attention, and its bytes per second in all other work.

    In 16 bits, one forward matmul says little about a step. Only some of its kernels use the CPU's instructions for
    that type, so each kind of work is timed, forward and backward.
    """
    width = min(width, _CPU_WIDTH)
    return (
        _matmul_rate(device, dtype, width),
        _attention_rate(device, dtype, max(1, width // _HEAD_SIZE), _CPU_TOKENS),
        _rate_of_other_work(device, dtype, width),
    )


@cache
def int8_rate(device: Device, width: int) -> float:
    """Time a large int8 matmul on `device`, and return its operations per second."""
    tokens, width = _matmul_size(device, -(-width // 64) * 64)
    left, right = (torch.ones(rows, width, dtype=torch.int8, device=device.place) for rows in (tokens, 2 * width))
    return 4 * tokens * width**2 / _seconds(lambda: int8_matmul(left, right.T), device)


def _matmul_size(device: Device, width: int) -> tuple[int, int]:
    return (_CPU_TOKENS, min(width, _CPU_WIDTH)) if device.kind == "cpu" else (4096, min(width, 4096))


def _matmul_rate(device: Device, dtype: torch.dtype, width: int) -> float:
    narrow, wide = _values(_CPU_TOKENS, width, dtype, device), _values(_CPU_TOKENS, 2 * width, dtype, device)
    weights = [_values(2 * width, width, dtype, device) for _ in range(_WEIGHTS)]

    def forward_and_backward() -> None:
        weights.extend([first := weights.pop(0), second := weights.pop(0)])
        torch.addmm(wide, narrow, first.T)
        torch.addmm(narrow, wide, second)

    return 8 * _CPU_TOKENS * width**2 / _seconds(forward_and_backward, device)


def _attention_rate(device: Device, dtype: torch.dtype, heads: int, length: int) -> float:
    layout, layer = Layout(pack_shaped([(length, 0)]), device, Kernels(device, dtype).attention), nn.Module()
    states = _values(length, heads * _HEAD_SIZE, dtype, device).view(length, heads, -1).requires_grad_()

    def forward_and_backward() -> None:
        with torch.enable_grad():
            output = attend(layer, states, states, states, layout, None, 0.0, None)
        torch.autograd.grad(output, states, states.detach())

    pairs = length * (length + 1) / 2
    return 3.5 * 4 * heads * _HEAD_SIZE * pairs / _seconds(forward_and_backward, device)


def _rate_of_other_work(device: Device, dtype: torch.dtype, width: int) -> float:
    """Return the bytes per second of a layer's memory-bound work: the MLP's gate, type casts and LoRA's matmuls."""
    wide, thin = _values(_CPU_TOKENS, 2 * width, dtype, device), _values(_RANK, 2 * width, dtype, device)

    def work() -> None:
        gated = (functional.silu(wide) * wide).float().to(dtype)
        low_rank = gated @ thin.T
        gated.addmm_(low_rank, thin)
        gated.T @ low_rank

    # The gate reads or writes that size 5 times, the conversions 6 times, and the matmuls 4 times.
    return 15 * wide.nbytes / _seconds(work, device)


def _values(rows: int, columns: int, dtype: torch.dtype, device: Device) -> Tensor:
    return torch.linspace(-1, 1, rows * columns, device=device.place).view(rows, columns).to(dtype)


def _seconds(work: Callable[[], object], device: Device) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + 0.25
    while len(times) < 3 or time.perf_counter() < deadline:
        started = time.perf_counter()
        work()
        device.backend.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times)
