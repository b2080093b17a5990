"""Suggesting small changes to a run that does not fit in memory. Each change is planned first, to confirm it fits."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from snugfit.errors import InputError
from snugfit.planning.cards import CARDS
from snugfit.planning.fitting import Fitter
from snugfit.planning.hardware import Target, find_target
from snugfit.planning.int8_model import int8_choices
from snugfit.planning.meta_model import MetaModel
from snugfit.planning.savings import ladder
from snugfit.planning.workload import Rows, Workload
from snugfit.recipe import Recipe
from snugfit.recipe.methods import and_leaner
from snugfit.recipe.rules import conflict
from snugfit.recipe.schema import KEYS

_SHORTEST = 128
_DEVICE_COUNTS = (2, 3, 4, 6, 8, 16, 32, 64)


def alternatives(fitter: Fitter) -> list[str]:
    found = [*_other_settings(fitter), *_shorter_responses(fitter), *_shorter_rows(fitter), *_other_hardware(fitter)]
    # When no single change is enough, try shorter rows and other hardware with the method that needs the least memory.
    if not found and (methods := _leaner_methods(fitter.recipe)) and (leaner := _changed(fitter, methods[-1])):
        found = [f"{_words(methods[-1])} {more}" for more in (*_shorter_rows(leaner), *_other_hardware(leaner))]
    if not found:
        return ["Nothing near this job fits. Choose a smaller model."]
    return [f"It would fit with {change}." for change in found]


def _changed(
    fitter: Fitter, changes: dict[str, Any], target: Target | None = None, workload: Workload | None = None
) -> Fitter | None:
    recipe, tracer = fitter.recipe.replace(changes), fitter.tracer
    if conflict(recipe):
        return None
    try:
        if "tuning.rank" in changes or recipe.tuning_method.has_adapter != fitter.recipe.tuning_method.has_adapter:
            tracer = replace(tracer, model=MetaModel(tracer.model.config, recipe))
        if target is None and any(key.startswith("hardware.") for key in changes):
            target = find_target(recipe.hardware)
    # For example, tuning.targets is invalid for LoRA, or hardware.reserved takes all of the other card.
    except InputError:
        return None
    if target and target.device.kind != tracer.device.kind:
        tracer = replace(tracer, device=target.device)
    return type(fitter)(recipe, tracer, workload or fitter.workload, target or fitter.target)


def _fits(
    fitter: Fitter, changes: dict[str, Any], target: Target | None = None, workload: Workload | None = None
) -> bool:
    changed = _changed(fitter, changes, target, workload)
    if changed is None or not changed.has_room():
        return False
    if changed.fits(changed.leanest()):
        return True
    # Streaming takes host memory or disk, so a run that does not stream may fit where the leanest one does not.
    may_stay = changed.recipe.fit.stream_layers == "auto"
    return may_stay and _fits(changed, {"fit.stream_layers": 0})


def _words(changes: dict[str, Any]) -> str:
    return " ".join(f"{key}={str(value).lower()}" for key, value in changes.items())


def _with_method(recipe: Recipe, method: str) -> dict[str, Any]:
    return {"tuning.method": method} | ({"train.precision": "bf16"} if recipe.train.precision == "bf16-pure" else {})


def _leaner_methods(recipe: Recipe) -> list[dict[str, Any]]:
    """Return the changes that select each tuning method that needs less memory than the recipe's, the leanest last."""
    if recipe.tuning.method == "auto":  # The plan has tried them all.
        return []
    options = [_with_method(recipe, method) for method in and_leaner(recipe.tuning.method)][1:]
    return [changes for changes in options if not conflict(recipe.replace(changes))]


def _other_settings(fitter: Fitter) -> Iterator[str]:
    recipe, tuning = fitter.recipe, fitter.recipe.tuning
    keys = [f"fit.{saving.key}" for saving in (*ladder.IN_A_PASS, *ladder.IN_SAMPLING)]
    freed = {key: "auto" for key in keys if KEYS[key].default == "auto" and recipe.get(key) != "auto"}
    options: list[dict[str, Any]] = [freed] if freed else []
    possible = int8_choices(recipe.replace({"train.int8": "auto"}), fitter.model, fitter.target.device)
    if recipe.train.int8 != "auto" and "all" in possible and recipe.tuning_method.with_int8_base().stores_int8:
        options.append({"train.int8": "all"})
    if recipe.fit.sharding == "replicate" and fitter.target.count > 1:
        options.append({"fit.sharding": "auto"})
    if not recipe.tuning_method.has_adapter:
        options.append({"train.optimizer": "adamw_8bit"})
        if fitter.target.device.has_bf16:
            options.append({"train.precision": "bf16-pure"})
    for changes in (*options, *_leaner_methods(recipe)):
        if _fits(fitter, changes):
            yield _words(changes)
    if "rank" in recipe.tuning_method.keys and not tuning.adapter:
        lower = (rank for rank in (tuning.rank // 2, min(4, tuning.rank // 4)) if rank)
        if rank := next((rank for rank in lower if _fits(fitter, {"tuning.rank": rank})), None):
            yield f"tuning.rank={rank}"


def _shorter_rows(fitter: Fitter) -> Iterator[str]:
    rows = fitter.workload.train
    length = 2 ** (math.ceil(math.log2(rows.lengths.max())) - 1)
    while length >= _SHORTEST and fitter.has_room():
        changes = {"data.max_length": length}
        kept = Rows.alike(len(rows.lengths), length) if rows.split is None else Rows.of(rows.split, length)
        if not len(kept.lengths):
            return
        if _fits(fitter, changes, workload=Workload(fitter.recipe.replace(changes), kept)):
            lost = 1 - len(kept.lengths) / len(rows.lengths)
            yield f"data.max_length={length}" + ("" if rows.split is None else f", which loses {lost:.1%} of the rows")
            return
        length //= 2


def _shorter_responses(fitter: Fitter) -> Iterator[str]:
    length = fitter.recipe.objective.max_new_tokens // 2
    while fitter.recipe.objective.samples and length >= _SHORTEST and fitter.has_room():
        changes = {"objective.max_new_tokens": length}
        if _fits(fitter, changes, workload=Workload(fitter.recipe.replace(changes), fitter.workload.train)):
            yield _words(changes)
            return
        length //= 2


def _other_hardware(fitter: Fitter) -> Iterator[str]:
    target, hardware = fitter.target, fitter.recipe.hardware
    uncapped = {} if hardware.memory == "auto" else {"hardware.memory": "auto"}
    if uncapped and _fits(fitter, uncapped):
        yield _words(uncapped)
        return
    if hardware.host_memory != "auto":
        host = fitter.memory.of(fitter.leanest()).host
        if _fits(fitter, more_host := {"hardware.host_memory": f"{math.ceil(host / 2**30)}GiB"}):
            yield _words(more_host)
            return
    for card in sorted(CARDS, key=lambda card: card.memory):
        changes = {"hardware.gpu": card.name} | uncapped
        if hardware.count == "auto" and target.count > 1:
            changes["hardware.count"] = str(target.count)
        if (card.memory > target.card.memory or target.device.kind != "cuda") and _fits(fitter, changes):
            yield f"{_words(changes)}, the smallest card that it fits"
            break
    if target.device.kind != "cuda":
        return
    host_available = None if hardware.host_memory == "auto" else target.host_available
    for count in _DEVICE_COUNTS:
        if count > target.count and _fits(fitter, {}, replace(target.with_count(count), host_available=host_available)):
            yield f"hardware.count={count}"
            return
