"""What a plan is for: this machine, a card from the table, or one that the recipe describes."""

import difflib
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from snugfit.errors import InputError
from snugfit.model.devices import best_device, fastest_cuda_precision, fastest_precision
from snugfit.model.kernels import card_attention
from snugfit.model.layout import Attention
from snugfit.planning.cards import CARDS, MEASURED_SHARE_OF_SHEET, Card, find_card
from snugfit.recipe.schema import Hardware
from snugfit.recipe.units import format_size, parse_size
from snugfit.training.memory import CUDA_CONTEXT_BYTES
from snugfit.training.ranks import launched_count

# What a training process adds on a CPU after planning: kernels' code and buffers, the autograd graph, thread pools.
_CPU_RUNTIME_GROWTH = 150 * 2**20
# Settings are chosen by these nominal rates, not by measured ones, so that the same recipe always gets the same.
_NOMINAL = {
    "cpu": Card("cpu", 0, (0, 0), 0.1, 0.1, 20, link=2),
    "mps": Card("mps", 0, (0, 0), 5, 5, 200),
    "cuda": Card("", 0, (0, 0), 100, 25, 800),
}


@dataclass(frozen=True)
class Target:
    card: Card
    kind: str  # cuda, cpu or mps
    count: int
    available: int  # bytes on each device
    runtime: int  # bytes of those that no tensor can have
    host_available: int | None
    precision: str  # its fastest
    price: float | None
    device: torch.device | None = None  # if it is in this machine

    @property
    def attention(self) -> Attention:
        return "strips" if self.kind == "cpu" else card_attention(self.card.capability)


def find_target(hardware: Hardware) -> Target:
    if hardware.gpu.lower() in ("auto", "cpu"):
        return present_target(hardware)
    return card_target(_named_card(hardware), hardware)


def card_target(card: Card, hardware: Hardware) -> Target:
    return Target(
        card,
        "cuda",
        count=1 if hardware.count == "auto" else hardware.count,
        available=_available(hardware, card.memory, card.memory),
        runtime=CUDA_CONTEXT_BYTES,
        host_available=None if hardware.host_memory == "auto" else parse_size(hardware.host_memory),
        precision=fastest_cuda_precision(card.capability),
        price=card.price if hardware.price is None else hardware.price,
    )


def present_target(hardware: Hardware) -> Target:
    device, count = _device(hardware), process_count(hardware)
    resident = psutil.Process().memory_info().rss
    host = _free_host_memory() + resident if hardware.host_memory == "auto" else parse_size(hardware.host_memory)
    card = _NOMINAL[device.type]
    if device.type == "cuda":
        name, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
        free, total = torch.cuda.mem_get_info(device)
        card = replace(find_card(name) or replace(card, name=name), capability=capability, usable_mib=total // 2**20)
        free, runtime = free + torch.cuda.memory_reserved(device) + CUDA_CONTEXT_BYTES, CUDA_CONTEXT_BYTES
    elif device.type == "mps":
        free, runtime = min(torch.mps.recommended_max_memory(), host), 0
        total = torch.mps.recommended_max_memory()
    else:
        free, runtime = host // count, resident + _CPU_RUNTIME_GROWTH
        total = free
    available = _available(hardware, total, free)
    return Target(card, device.type, count, available, runtime, host, fastest_precision(device), hardware.price, device)


def _device(hardware: Hardware) -> torch.device:
    return torch.device("cpu") if hardware.gpu.lower() == "cpu" else best_device()


def process_count(hardware: Hardware) -> int:
    """This asks no card for its memory, which would leave a context on it."""
    device = _device(hardware)
    if (launched := launched_count()) > 1:
        if hardware.count not in ("auto", launched):
            raise InputError(
                f"hardware.count is {hardware.count}, but {launched} processes were started. Leave it out."
            )
        return launched
    present = torch.cuda.device_count() if device.type == "cuda" else 1
    if hardware.count == "auto":
        return present
    if device.type != "cpu" and hardware.count > present:
        raise InputError(
            f"hardware.count is {hardware.count}, but this machine has {present}. "
            "Lower it, or name a card in hardware.gpu to plan for another machine."
        )
    return hardware.count


def _available(hardware: Hardware, total: int, free: int) -> int:
    cap = total if hardware.memory == "auto" else parse_size(hardware.memory)
    reserved = parse_size(hardware.reserved)
    if reserved >= min(cap, total):
        raise InputError(f"hardware.reserved leaves nothing of the device's {format_size(min(cap, total))}. Lower it.")
    # What is reserved may be in use already, and is then missing from `free` too.
    return min(min(cap, total) - reserved, free)


def _named_card(hardware: Hardware) -> Card:
    card = find_card(hardware.gpu)
    if card is None:
        if hardware.memory == "auto":
            nearest = difflib.get_close_matches(hardware.gpu.lower(), [card.name for card in CARDS], n=1, cutoff=0)[0]
            raise InputError(
                f"hardware.gpu: snugfit does not know `{hardware.gpu}`. The nearest is `{nearest}`; it knows "
                f"{', '.join(card.name for card in CARDS)}. Describe any other card with hardware.memory, and for "
                "its speed hardware.tflops, hardware.bandwidth and hardware.capability."
            )
        card = replace(_NOMINAL["cuda"], name=hardware.gpu, capability=(8, 0))
        card = replace(card, usable_mib=-(-parse_size(hardware.memory) // 2**20))
    if hardware.tflops:
        rate = hardware.tflops * MEASURED_SHARE_OF_SHEET
        card = replace(card, half_tflops=rate, fp32_tflops=rate * card.fp32_tflops / card.half_tflops)
    if hardware.capability:
        card = replace(card, capability=divmod(round(hardware.capability * 10), 10))
    return replace(card, bandwidth=hardware.bandwidth or card.bandwidth)


def _free_host_memory() -> int:
    free = psutil.virtual_memory().available
    # In a container, which hosted notebooks are, the system's figure is that of the whole machine.
    for limit_file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        if Path(limit_file).exists() and (limit := Path(limit_file).read_text().strip()).isdigit():
            free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free
