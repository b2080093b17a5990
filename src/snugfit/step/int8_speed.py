"""Timing a few random layers of the model's real width, to see whether int8 is faster on this device.

The timings are stored in the cache folder. Later runs start sooner, and make the same choice where it is a close one.
"""

import gc
import hashlib
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedConfig

from snugfit.data.sample import Sample
from snugfit.files import cache_folder, write_json
from snugfit.model.devices import Device
from snugfit.model.random_models import SMALL_VOCABULARY, MadeUpModel, shallow_model_like
from snugfit.recipe import Recipe
from snugfit.runs.stored_json import json_object_or_empty
from snugfit.step.building import load_learner
from snugfit.step.ranks import Ranks
from snugfit.step.settings import Settings

# The timed pass is as long as the run's, up to a limit. On a CPU, that is lower for a wide model, to save time.
_MOST_TOKENS, _TOKENS_OF_A_WIDE_MODEL, _WIDE, _ROW_TOKENS = 4096, 1024, 1024, 256
_FEWEST_TURNS, _SECONDS_FOR_TURNS = 2, 0.5


def int8_speedup(recipe: Recipe, config: PreTrainedConfig, settings: Settings, device: Device) -> float:
    """Return how many times as fast a pass is with `settings` as it is without int8."""
    is_slow = not device.is_accelerator and config.get_text_config().hidden_size > _WIDE
    tokens = min(settings.micro_batch_tokens, _TOKENS_OF_A_WIDE_MODEL if is_slow else _MOST_TOKENS)
    model = shallow_model_like(config)
    timed = Settings(settings.method, settings.precision, tokens, 0, compile=settings.compile)
    timed = replace(timed, plain_kernels=settings.plain_kernels)
    plain_recipe = Recipe(model="a random model", output="nowhere").replace({"tuning.rank": recipe.tuning.rank})

    file = _file(device, model, timed, recipe.tuning.rank)
    seconds = json_object_or_empty(file)
    for choice in ("none", settings.int8):
        if not isinstance(seconds.get(choice), float):
            seconds[choice] = _least_seconds(plain_recipe, model, replace(timed, int8=choice), device)
            gc.collect()
    with suppress(OSError):  # Without a writable cache, each run measures for itself.
        file.parent.mkdir(parents=True, exist_ok=True)
        write_json(file, seconds)
    return float(seconds["none"] / seconds[settings.int8])


def _file(device: Device, model: MadeUpModel, settings: Settings, rank: int) -> Path:
    machine = device.name, device.cpu_matmuls, torch.get_num_threads(), torch.__version__
    case = repr((machine, model.config.to_json_string(), settings, rank))
    return cache_folder() / "devices" / f"int8-{hashlib.sha256(case.encode()).hexdigest()[:16]}.json"


def _least_seconds(recipe: Recipe, model: MadeUpModel, settings: Settings, device: Device) -> float:
    """Return the best time of a few steps of one pass, which other programs disturb the least."""
    learner, length = (
        load_learner(recipe, settings, Ranks(device), model),
        min(_ROW_TOKENS, settings.micro_batch_tokens),
    )
    ids = np.random.RandomState(0).randint(SMALL_VOCABULARY, size=(settings.micro_batch_tokens // length, length))
    samples = [Sample(row.astype(np.int32), np.arange(length) > 0) for row in ids]
    learner.compute_gradients(samples)  # The first step compiles.
    times: list[float] = []
    while len(times) < _FEWEST_TURNS or sum(times) < _SECONDS_FOR_TURNS:
        started = time.perf_counter()
        learner.compute_gradients(samples)  # It waits for the device.
        times.append(time.perf_counter() - started)
    return min(times)
