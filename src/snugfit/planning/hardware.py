"""Finding the hardware that a plan is for: the local device, a card in cards.py, or one that the recipe describes."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from snugfit.errors import InputError
from snugfit.files.writing import cache_folder
from snugfit.model.devices import Device, accelerator, find_device
from snugfit.planning.cards import ALL_CARDS, MEASURED_SHARE_OF_SHEET, Card, find_card
from snugfit.planning.measurements import Measurements
from snugfit.planning.onednn_memory import fill_code_cache
from snugfit.recipe.schema import Hardware, Recipe
from snugfit.recipe.units import format_size, parse_size
from snugfit.step.ranks import launched_count
from snugfit.text import suggestion

# What a training process adds on a CPU after planning: kernels' code and buffers, the autograd graph, thread pools.
_CPU_RUNTIME_GROWTH = 150 * 2**20
# The rates of a CPU and of an unknown card. Settings are chosen by these fixed rates, not by measured ones, so that the
# same recipe always gets the same settings.
_NOMINAL_CPU = Card("cpu", 0, (0, 0), 0, 0.1, 0.1, 20, link=2)
# These rates only rank settings. Much of a pass stays in the cache, so the bandwidth is above that of main memory.
_NOMINAL_CPU_WITH_BF16 = replace(_NOMINAL_CPU, half_tflops=1.0, fp32_tflops=0.4, bandwidth=160)
_NOMINAL_CARD = Card("", 0, (8, 0), 108, 100, 25, 800, has_guessed_rates=True)


@dataclass(frozen=True)
class Target:
    """The devices that a plan is for, and how much of their memory a run may use."""

    card: Card
    device: Device
    count: int
    available: int  # bytes on each device
    # The bytes that the process takes without any tensor: CUDA's context and NCCL, or on a CPU the process's own code.
    context: int
    headroom: int  # the bytes that are left free outside torch's allocator
    host_available: int | None
    price: float | None
    measurements: Measurements | None = None
    disk_available: int | None = None  # the free bytes in the cache folder, where streamed weights may wait

    @property
    def runtime(self) -> int:
        """The bytes on each device that tensors cannot use.

        They are the process's own overhead, such as its CUDA context, and the margin that is left free for libraries.
        """
        return self.context + self.headroom

    def with_count(self, count: int) -> "Target":
        nccl = self.card.nccl_bytes if self.device.kind == "cuda" and self.count == 1 < count else 0
        return replace(self, count=count, context=self.context + nccl)


def hardware_of(recipe: Recipe) -> Hardware:
    """Return the recipe's `hardware` section. If its `count` is `auto`, cards that vLLM needs are left out of it."""
    hardware, objective = recipe.hardware, recipe.objective
    cards = int(objective.sample_ahead) if objective.sampler_cards == "auto" else objective.sampler_cards
    if cards and objective.starts_server and hardware.count == hardware.gpu.lower() == "auto" and launched_count() == 1:
        return hardware.model_copy(update={"count": max(1, process_count(hardware) - cards)})
    return hardware


def find_target(hardware: Hardware) -> Target:
    if hardware.gpu.lower() in ("auto", "cpu"):
        return present_target(hardware, find_device(on_cpu=hardware.gpu.lower() == "cpu"))
    return card_target(_named_card(hardware), hardware)


def card_target(card: Card, hardware: Hardware) -> Target:
    count = 1 if hardware.count == "auto" else hardware.count
    if card.shared_gib and count > 1:
        raise InputError(f"hardware.count is {count}, but a Mac has one GPU. Leave it out.")
    host = card.shared_gib and card.shared_gib * 2**30
    context = 0 if card.shared_gib else card.context_bytes
    return Target(
        card,
        card.device,
        count=1,
        available=_available(hardware, card.memory, card.memory),
        context=context,
        headroom=card.headroom_bytes,
        host_available=host if hardware.host_memory == "auto" else parse_size(hardware.host_memory),
        price=card.price if hardware.price is None else hardware.price,
    ).with_count(count)


def present_target(hardware: Hardware, device: Device) -> Target:
    count, measurements = process_count(hardware), Measurements.of(device)
    if device.kind == "cpu" and device.has_bf16:
        fill_code_cache()
    resident = psutil.Process().memory_info().rss
    host = _free_host_memory() + resident if hardware.host_memory == "auto" else parse_size(hardware.host_memory)
    card = present_card(device)
    if device.kind == "cuda":
        context = (measurements and measurements.context_bytes) or card.context_bytes
        if count > 1:
            context += card.nccl_bytes
        # The driver does not say which program holds the memory outside our allocator. Up to `context` bytes of it are
        # taken to be ours.
        outside = memory_outside_allocator(device)
        total, free = card.memory, card.memory - max(0, outside - context)
    elif device.kind == "mps":
        context, total, free = 0, card.memory, min(card.memory, host)
    else:
        context, total, free = resident + _CPU_RUNTIME_GROWTH, host // count, host // count
    headroom = card.headroom_bytes if device.is_accelerator else 0
    available = _available(hardware, total, free)
    disk = free_disk(cache_folder())
    return Target(card, device, count, available, context, headroom, host, hardware.price, measurements, disk)


def free_disk(path: Path) -> int:
    return shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free


def memory_outside_allocator(device: Device) -> int:
    """Return the bytes in use on a CUDA card outside torch's allocator: our context, libraries and other programs."""
    free, total = device.backend.mem_get_info(device.place)
    return total - free - device.backend.memory_reserved(device.place)


def present_card(device: Device) -> Card:
    """Describe a device of this machine as a `Card`, with sizes from its driver and speeds from snugfit's table."""
    if device.kind == "cpu":
        return _NOMINAL_CPU_WITH_BF16 if device.has_bf16 else _NOMINAL_CPU
    if device.kind == "mps":
        gib = round(psutil.virtual_memory().total / 2**30)
        card = find_card(device.name, gib) or find_card("mac", gib)
        assert card
        return replace(card, usable_mib=device.backend.recommended_max_memory() // 2**20)
    mib = device.backend.mem_get_info(device.place)[1] // 2**20
    card = find_card(f"{device.name} {round(mib / 1024)}") or find_card(device.name)
    return replace(
        card or replace(_NOMINAL_CARD, name=device.name),
        usable_mib=mib,
        capability=device.capability,
        multiprocessors=device.backend.get_device_properties(device.place).multi_processor_count,
    )


def process_count(hardware: Hardware) -> int:
    """Return how many processes the run has. It avoids querying any card, since that would create a CUDA context."""
    kind, torch_name = ("cpu", "cpu") if hardware.gpu.lower() == "cpu" else accelerator()
    if (launched := launched_count()) > 1:
        if hardware.count not in ("auto", launched):
            raise InputError(
                f"hardware.count is {hardware.count}, but {launched} processes were started. Leave it out."
            )
        return launched
    present = torch.get_device_module(torch_name).device_count() if kind == "cuda" else 1
    if hardware.count == "auto":
        return present
    if kind != "cpu" and hardware.count > present:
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
    # For a Mac whose name has no size, hardware.memory is the machine's.
    card = find_card(hardware.gpu, None if hardware.memory == "auto" else _advertised_gib(parse_size(hardware.memory)))
    if card is None:
        if hardware.memory == "auto":
            names = [card.name for card in ALL_CARDS]
            hint = suggestion(hardware.gpu, names)
            raise InputError(
                f"hardware.gpu: snugfit does not know `{hardware.gpu}`.{hint} It knows {', '.join(names)}, and Macs "
                "by their chip and memory, such as m3-max-64. Describe any other card with hardware.memory, and for "
                "its speed hardware.tflops, hardware.bandwidth and hardware.capability."
            )
        card = replace(_NOMINAL_CARD, name=hardware.gpu)
        card = replace(card, usable_mib=-(-parse_size(hardware.memory) // 2**20))
    if hardware.tflops:
        rate = hardware.tflops * MEASURED_SHARE_OF_SHEET
        card = replace(
            card, half_tflops=rate, fp32_tflops=rate * card.fp32_tflops / card.half_tflops, has_guessed_rates=False
        )
    if hardware.capability:
        card = replace(card, capability=divmod(round(hardware.capability * 10), 10))
    return replace(card, bandwidth=hardware.bandwidth or card.bandwidth)


def _advertised_gib(size: int) -> int:
    """Convert a Mac's memory `size` from bytes to GiB. Apple's "32 GB" is 32 GiB, so 32GB and 32GiB both give 32."""
    return size // 10**9 if size % 10**9 == 0 else -(-size // 2**30)


def _free_host_memory() -> int:
    free = psutil.virtual_memory().available
    # In a container, which hosted notebooks are, the system's figure is that of the whole machine.
    for limit_file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        if Path(limit_file).exists() and (limit := Path(limit_file).read_text().strip()).isdigit():
            free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free
