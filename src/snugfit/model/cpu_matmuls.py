"""Choosing a CPU's precision and matmul library by timing them, since neither follows from the CPU's maker.

The choice is stored in the cache folder. A resumed run therefore rounds as it did before, even where two timings are so
close that they could come out in either order.
"""

import math
import os
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path

import torch

from snugfit.files import cache_folder, write_json
from snugfit.model.library_internals import int8_matmul, onednn_linear, onednn_multiplies
from snugfit.runs.stored_json import json_object_or_empty

_TOKENS, _FEW_TOKENS, _WIDTH, _TURNS = 512, 16, 1024, 9
# How much faster each alternative must be. oneDNN has to copy the weights for a backward pass. bf16 and int8 round
# more, and speed up only the matmuls of a step.
_WORTH_ONEDNN, _WORTH_FEWER_BITS = 1.08, 1.5
# oneDNN generates code for each shape, and each pack's length is a new shape. At their default sizes, its two caches
# would grow to 600 MiB. They must hold all the shapes of a layer, or each matmul waits for its code again. In bf16
# those are many more, because every matmul then goes through oneDNN.
_KEPT_SHAPES, _KEPT_SHAPES_WITH_BF16 = 32, 128


@dataclass(frozen=True)
class CpuMatmuls:
    """Which alternatives are faster on a CPU than torch's default library in fp32."""

    bf16: bool = False
    onednn: bool = False  # in fp32, for the hundreds of tokens of a training pass
    onednn_for_few_rows: bool = False  # in fp32, for the few tokens of a step of sampling
    int8: bool = False  # This is true only if int8 is faster than bf16 too.


@cache
def fastest_matmuls() -> CpuMatmuls:
    """Return this machine's stored choice. If there is none, measure it, which takes about a third of a second."""
    # These must outlive the call: the libraries read them once, when the process first multiplies.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(kept_shapes()))
    if os.environ.get("SNUGFIT_MEASURE_CPU") == "0" or not torch.backends.mkldnn.is_available():
        return CpuMatmuls()
    file, names = _file(), asdict(CpuMatmuls()).keys()
    stored = {name: value for name, value in json_object_or_empty(file).items() if name in names}
    if stored.keys() == names:
        return CpuMatmuls(**stored)
    found = replace(_measure(), **stored)  # The choices that were made before stay.
    with suppress(OSError):  # Without a writable cache, each process measures for itself.
        file.parent.mkdir(parents=True, exist_ok=True)
        write_json(file, asdict(found))
    return found


def kept_shapes() -> int:
    """Return the size for oneDNN's caches of generated code, as a number of matmul shapes."""
    return _KEPT_SHAPES_WITH_BF16 if onednn_multiplies(torch.bfloat16) else _KEPT_SHAPES


def _file() -> Path:
    # Machines may share the cache folder, and a virtual CPU's name may say no more than its maker.
    features = torch.cpu.get_capabilities()
    words = [features.get("cpu_name"), torch.backends.cpu.get_cpu_capability(), *_bf16_instructions()]
    name = re.sub(r"[^\w.]+", "-", f"{' '.join(map(str, words))} torch {torch.__version__}")
    return cache_folder() / "devices" / f"{name}-matmuls.json"


def _bf16_instructions() -> list[str]:
    return sorted(name for name, is_present in torch.cpu.get_capabilities().items() if "bf16" in name and is_present)


def _measure() -> CpuMatmuls:
    weight = torch.linspace(-1, 1, _WIDTH**2, device="cpu", dtype=torch.float32).view(_WIDTH, _WIDTH)
    many, few = weight[:_TOKENS].clone(), weight[:_FEW_TOKENS].clone()
    matmuls: dict[str, Callable[[], object]] = {
        "default": partial(torch.mm, many, weight.T),
        "onednn": partial(onednn_linear, many, weight, None),
        "default, few rows": partial(torch.mm, weight, few.T),
        "onednn, few rows": partial(onednn_linear, weight, few, None),
    }
    if _bf16_instructions():  # Without them, even one matmul in bf16 can take seconds.
        matmuls["bf16"] = partial(torch.mm, many.bfloat16(), weight.bfloat16().T)
    # Without these instructions, torch multiplies int8 in a plain loop.
    if torch.cpu.get_capabilities().get("avx512_vnni"):
        matmuls["int8"] = partial(int8_matmul, (127 * many).to(torch.int8), (127 * weight).to(torch.int8).T)
    seconds = _least_seconds(matmuls)
    in_fp32 = min(seconds["default"], seconds["onednn"])
    in_bf16, in_int8 = (seconds.get(name, math.inf) for name in ("bf16", "int8"))
    return CpuMatmuls(
        bf16=in_bf16 * _WORTH_FEWER_BITS < in_fp32,
        onednn=seconds["onednn"] * _WORTH_ONEDNN < seconds["default"],
        onednn_for_few_rows=seconds["onednn, few rows"] * _WORTH_ONEDNN < seconds["default, few rows"],
        int8=in_int8 * _WORTH_FEWER_BITS < min(in_fp32, in_bf16),
    )


def _least_seconds(matmuls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Time the matmuls in turns, and return the best time of each, which other programs disturb the least."""
    least = dict.fromkeys(matmuls, float("inf"))
    with torch.autocast("cpu", enabled=False):
        for _ in range(_TURNS):
            for name, matmul in matmuls.items():
                started = time.perf_counter()
                matmul()
                least[name] = min(least[name], time.perf_counter() - started)
    return least
