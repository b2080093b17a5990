"""Plans and steps on a CPU with bf16 instructions, whose kernels are imitated."""

import time

import pytest
import torch
from peaks import real_peak
from stand_in_bf16 import cpu_with_bf16
from tiny import save_tiny_model

import snugfit
from snugfit.model import devices
from snugfit.model.attention import strips
from snugfit.model.cpu_matmuls import CpuMatmuls, kept_shapes
from snugfit.model.devices import find_device
from snugfit.model.library_internals import TorchDispatchMode, peak_bytes_of
from snugfit.planning import timing
from snugfit.planning.onednn_memory import matmul_buffer_bytes
from snugfit.planning.workload import Rows
from snugfit.step.building import load_learner
from snugfit.step.ranks import Ranks


@pytest.fixture(autouse=True)
def _with_bf16():
    with cpu_with_bf16():
        yield


def recipe_of(model, *keys):
    usual = f"model={model} hardware.gpu=cpu train.precision=bf16 data.max_length=256 train.batch_size=1"
    return snugfit.load_recipe(overrides=[*usual.split(), *keys])


def test_a_plan_counts_the_buffers_of_matmuls(tmp_path):
    recipe = recipe_of(save_tiny_model(tmp_path / "model", hidden_size=128, vocab_size=2048))
    plan = snugfit.plan(recipe, rows=1)
    assert plan.peak_bytes == pytest.approx(real_peak(recipe, plan.run_settings()), rel=0.02)


def test_the_buffers_of_a_large_matmul_follow_from_small_ones():
    left, right = torch.zeros(700, 300).bfloat16(), torch.zeros(300, 1500).bfloat16()
    result = left @ right
    real = peak_bytes_of(lambda: result.addmm_(left, right))
    assert real > 0 and matmul_buffer_bytes((700, 300, 1500), torch.bfloat16, (False, False), adds=True) == real


def test_a_slow_attention_kernel_shows_in_the_planned_time(tiny_model, monkeypatch):
    usual, kernel = snugfit.plan(recipe_of(tiny_model), rows=1), strips.cpu_flash_attention_backward

    def slow(grad, *others, **options):
        time.sleep(0.1 * (type(grad) is torch.Tensor))  # A trace has fake tensors.
        return kernel(grad, *others, **options)

    monkeypatch.setattr(strips, "cpu_flash_attention_backward", slow)
    timing.rates_in_16_bits.cache_clear()
    assert snugfit.plan(recipe_of(tiny_model), rows=1).seconds.expected > usual.seconds.expected + 0.05


@pytest.mark.parametrize("keys", ["fit.recompute_layers=none", "fit.recompute_layers=all train.int8=all"])
def test_a_plan_counts_attention_in_batches(keys, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "fastest_matmuls", lambda: CpuMatmuls(bf16=True))
    folder = save_tiny_model(tmp_path / "model", hidden_size=128)
    recipe = recipe_of(folder, "data.max_length=700", *keys.split())
    plan = snugfit.plan(recipe, rows=1)
    assert plan.peak_bytes == pytest.approx(real_peak(recipe, plan.run_settings()), rel=0.02)


def test_onednn_keeps_the_code_for_all_the_matmuls_of_a_pass(tmp_path, monkeypatch):
    shapes = set()

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
                shapes.add((func, *((one.shape, one.stride()) for one in args), str(kwargs)))
            return func(*args, **(kwargs or {}))

    recipe = recipe_of(save_tiny_model(tmp_path / "model", "qwen2", intermediate_size=160), "fit.recompute_layers=all")
    learner = load_learner(recipe, snugfit.plan(recipe, rows=1).run_settings(), Ranks(find_device(on_cpu=True)))
    with Recording():
        learner.compute_gradients(Rows.alike(1, 256)[0])
    monkeypatch.setattr("snugfit.model.cpu_matmuls.onednn_multiplies", lambda _: True)
    assert 32 < len(shapes) < kept_shapes()
