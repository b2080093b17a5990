"""flash-linear-attention (FLA) comes with snugfit, is used only where it works, and does no harm elsewhere."""

import functools
import importlib.machinery
import inspect
import os
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from oracle import make_learner, random_ids, related_samples
from packaging.requirements import Requirement
from runs import train
from tiny import save_tiny_model
from transformers.models.qwen3_next import modeling_qwen3_next

import snugfit
from snugfit.model.devices import Device, find_device
from snugfit.model.kernel_choice import Kernels
from snugfit.model.loading import load_for_inference
from snugfit.model.recurrence import delta_net
from snugfit.model.recurrence.fla_kernel import fla_is_sound_on
from snugfit.runs import find_model

needs_fla = pytest.mark.skipif(not importlib.machinery.PathFinder.find_spec("fla"), reason="needs fla-core")


def run_python(code, **variables):
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


@pytest.mark.parametrize(("system", "is_installed"), [("linux", True), ("darwin", False)])
def test_it_needs_no_extra_where_torch_has_cuda(system, is_installed):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (fla,) = (one for one in map(Requirement, project["dependencies"]) if one.name == "fla-core")
    assert fla.marker.evaluate({"sys_platform": system}) == is_installed


@pytest.mark.parametrize(
    ("capability", "triton", "is_sound"),
    [
        ((8, 9), "3.6.0", True),
        ((9, 0), "3.6.0", False),
        ((9, 0), "3.7.0+git1a2b", False),
        ((9, 0), "3.7.1", True),
        ((9, 0), "3.10.0", True),
        ((12, 0), "3.6.0", False),
        ((12, 0), "3.8.0", True),
    ],
)
def test_hopper_and_blackwell_need_a_recent_triton(capability, triton, is_sound, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__=triton))
    assert fla_is_sound_on(Device.cuda("card", capability)) == is_sound


@pytest.mark.parametrize(("version", "calls"), [("3.7.0", 0), ("3.7.1", 1)])
def test_with_an_older_one_a_step_takes_the_plain_twin(version, calls, monkeypatch):
    def rule(*inputs):
        made.append(1)
        return delta_net.chunked_delta_rule(*inputs)

    made, hopper = [], replace(find_device(on_cpu=True), capability=(9, 0))
    learner = make_learner(save_tiny_model("model", "qwen3_next"), device=hopper)
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", version)
    monkeypatch.setattr(Kernels, "uses_fla", True)
    monkeypatch.setattr(delta_net, "fla_delta_rule", rule)
    assert learner.compute_gradients(related_samples()).loss > 0 and len(made) == calls


@pytest.fixture
def transformers_calls_a_broken_fla(monkeypatch):
    """transformers calls FLA without asking whether it works, as it does on any card."""

    def broken(function, package="fla"):
        @functools.wraps(inspect.unwrap(function))
        def wrapped(*_, **__):
            raise RuntimeError(f"{package} does not work here")

        return wrapped

    for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
        monkeypatch.setattr(modeling_qwen3_next, name, broken(getattr(modeling_qwen3_next, name)))


def test_the_plain_path_and_sampling_do_not_call_it(transformers_calls_a_broken_fla):
    folder, ids = save_tiny_model("model", "qwen3_next"), torch.tensor([random_ids(9)])
    learner = make_learner(folder, plain_kernels=("packing",), recompute_layers=2)
    assert learner.compute_gradients(related_samples()).loss > 0
    model = load_for_inference(find_model(folder), dtype=torch.float32)
    assert model.generate(ids, min_new_tokens=3, max_new_tokens=3).shape == (1, 12)
    with pytest.raises(RuntimeError, match="fla does not work"):  # The user's own models are left as they were.
        modeling_qwen3_next.Qwen3NextForCausalLM(model.config)(ids)


@needs_fla
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a card")
def test_without_a_card_it_can_be_hidden_from_transformers():
    code = """
import importlib.util, sys
from snugfit.model.recurrence.stock_layers import hiding_fla_without_a_card
with hiding_fla_without_a_card():
    import transformers.models.qwen3_5.modeling_qwen3_5
assert not [name for name in sys.modules if name.partition(".")[0] == "fla"] and importlib.util.find_spec("fla")
"""
    assert "Triton" not in run_python(code).stderr


INTERPRETED = """
import torch
import triton.language as tl
from fla.ops.common import chunk_delta_h
from triton.runtime.autotuner import Autotuner
from snugfit.model.attention.layout import Layout
from snugfit.model.devices import find_device
from snugfit.model.packing import pack_shaped
from snugfit.model.recurrence.chunked import chunked_delta_rule
from snugfit.model.recurrence.fla_kernel import fla_delta_rule

Autotuner.prune_configs = lambda self, _: self.configs[:1]  # Timing the others would need a card.
Autotuner._bench = lambda *_, **__: [1.0]
Autotuner.check_disk_cache = lambda self, key, configs, measure: measure()
# These kernels cast their loop counters, which are tensors when compiled and plain numbers in the interpreter.
chunk_delta_h.range = lambda *bounds: (tl.full((), number, tl.int32) for number in range(*bounds))
torch.manual_seed(0)
pack = pack_shaped([(90, 0), (85, 70), (88, 80), (5, 0)])
tokens, layout = len(pack), Layout(pack, find_device(on_cpu=True), "blocks")
query, key, value, grad = *torch.randn(2, tokens, 1, 32), *torch.randn(2, tokens, 2, 32)
inputs = [one.requires_grad_() for one in (query, key, value, -0.1 * torch.rand(tokens, 2), torch.rand(tokens, 2))]
outputs = [rule(*inputs, layout) for rule in (fla_delta_rule, chunked_delta_rule)]
for actual, expected in zip(*([output, *torch.autograd.grad(output, inputs, grad)] for output in outputs)):
    print(((actual - expected).norm() / expected.norm()).item())
"""


@needs_fla
@pytest.mark.slow
def test_its_kernel_gives_the_plain_twins_gradient_in_tritons_interpreter():
    gaps = run_python(INTERPRETED, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="").stdout.split()
    assert len(gaps) == 6 and all(float(gap) < 1e-4 for gap in gaps)


@needs_fla
@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a card")
def test_without_a_card_training_sampling_and_export_do_not_import_it():
    save_tiny_model("model", "qwen3_5")
    code = """
import sys, snugfit
from runs import train
train("model", "train.steps=1")
snugfit.Client("run").generate("task", max_new_tokens=3)
snugfit.export("run", "merged", "merged")
assert "fla" not in sys.modules
"""
    assert "Triton" not in run_python(code).stderr and Path("merged/config.json").exists()


def test_a_survey_and_an_exports_verification_do_not_call_it(transformers_calls_a_broken_fla, unplanned):
    train(save_tiny_model("model", "qwen3_next", linear_value_head_dim=16), "train.steps=1")
    assert snugfit.export("run", "merged", "merged").verification
