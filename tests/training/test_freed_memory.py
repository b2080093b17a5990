"""A run on a CPU keeps freed memory for reuse only where its cap leaves room, and only while it trains."""

import platform

import psutil
import pytest
from oracle import make_learner, related_samples
from runs import job

import snugfit
from snugfit.model.devices import find_device
from snugfit.training.memory_cap import MemoryCap

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is set up")


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_run_reuses_freed_memory_until_it_ends(dry_run, tiny_model, monkeypatch):
    sizes, reuse = [], MemoryCap.reuse_freed_memory
    monkeypatch.setattr(MemoryCap, "reuse_freed_memory", lambda cap, below: reuse(cap, below) or sizes.append(below))
    plan = snugfit.train(snugfit.load_recipe(overrides=job(tiny_model, "train.steps=1")), dry_run=dry_run).plan
    assert sizes == [0, plan["reuse_below_bytes"], 0]
    assert 0 < plan["reuse_below_bytes"] < plan["needed_bytes"] < plan["available_bytes"]


def test_a_plan_that_fills_its_cap_with_one_layer_reuses_nothing(tiny_model, monkeypatch):
    # A plan for the CPU counts the process's present size, which may shrink between the two plans.
    size = psutil.Process().memory_info()
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: size)
    keys = f"model={tiny_model} hardware.gpu=cpu data.max_length=1024 train.batch_size=1 fit.recompute_layers=all"
    keys += " model_overrides.intermediate_size=8192"
    roomy = snugfit.plan(snugfit.load_recipe(overrides=keys.split()), rows=1)
    room = roomy.needed_bytes - roomy.reuse_below_bytes  # This is what two layers need.
    cap = f"hardware.memory={roomy.peak_bytes + roomy.context_bytes + room - 20 * 2**20}"
    tight = snugfit.plan(snugfit.load_recipe(overrides=[*keys.split(), cap]), rows=1)
    assert roomy.reuse_below_bytes > 0 and tight.reuse_below_bytes == 0


@pytest.mark.parametrize(("below", "times"), [(1, 4), (2**50, 0)])
def test_freed_blocks_are_returned_between_layers_once_the_process_is_too_large(below, times, tiny_model, monkeypatch):
    learner, cap, releases = make_learner(tiny_model), MemoryCap(find_device(on_cpu=True), 2**50), []
    monkeypatch.setattr(cap, "release", lambda: releases.append(True))
    cap.reuse_freed_memory(below)
    try:
        cap.trim_between(learner.policy.layers)
        learner.compute_gradients(related_samples())
    finally:
        cap.reuse_freed_memory(below=0)
    assert len(releases) == times  # Each of the two layers has a forward and a backward pass.
