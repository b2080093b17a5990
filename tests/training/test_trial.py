"""`train.int8=auto` is measured before a run, is stored with it, and steps back where it has not earned its place."""

import json
from pathlib import Path

import pytest
import torch
from runs import job, losses, record, train, weights
from tiny import save_tiny_model, stock_model
from transformers import BitsAndBytesConfig

import snugfit
from snugfit.errors import InputError, SnugfitError
from snugfit.model import devices
from snugfit.model.cpu_matmuls import CpuMatmuls
from snugfit.model.int8 import matrices
from snugfit.planning.fitting import Fitter
from snugfit.step import closeness, int8_speed
from snugfit.training import trial

AUTO = "train.precision=auto", "train.steps=2", "data.split=[1,0,0]"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), intermediate_size=128, initializer_range=0.1)


@pytest.fixture
def seconds(monkeypatch):
    """Gives the CPU fast int8, which the planner expects to pay. The trial finds the times in the result."""
    times, speed = {"none": 1.0, "backward": 0.8, "all": 0.6}, Fitter._speed
    monkeypatch.setattr(devices, "fastest_matmuls", lambda: CpuMatmuls(int8=True))
    monkeypatch.setattr(Fitter, "_speed", lambda self, one: speed(self, one) * 10 ** list(times).index(one.int8))
    monkeypatch.setattr(int8_speed, "_least_seconds", lambda _, __, settings, ___: times[settings.int8])
    return times


def test_the_choice_and_its_figures_are_stored_and_resuming_is_exact(model, seconds, capsys):
    keys = *AUTO, "train.schedule=constant", "train.warmup=0"
    train(model, *keys)
    figures = record()["plan"]["trial"]
    assert record()["fit"]["int8"] == "all" and "int8: all" in Path("run/recipe.yaml").read_text()
    assert figures["all_speedup"] == pytest.approx(1 / 0.6) and 0 < figures["int8_divergence"] < 0.01
    assert "a layer in int8 is 1.67 times as fast" in capsys.readouterr().err

    train(model, *keys, "train.steps=4", output="whole")
    for file in Path(".snugfit-cache/devices").glob("int8-*"):
        file.unlink()
    seconds["all"] = 9.0
    train(model, *keys, "train.steps=4")
    assert losses() == losses("whole") and record()["plan"]["trial"] == figures
    torch.testing.assert_close(weights(), weights("whole"), rtol=0, atol=0)


@pytest.mark.parametrize(("times", "chosen"), [({"all": 0.98}, "backward"), ({"all": 1.2, "backward": 0.98}, "none")])
def test_it_steps_back_where_it_is_not_faster(times, chosen, model, seconds, capsys):
    seconds.update(times)
    assert train(model, *AUTO, "train.steps=1").plan["settings"]["int8"] == chosen
    assert f"times as fast here, so this run uses {chosen}." in capsys.readouterr().err


def test_it_steps_back_where_the_model_is_not_close(seconds, tmp_path, capsys):
    sensitive = save_tiny_model(tmp_path / "sensitive", intermediate_size=128, initializer_range=0.6)
    plan = train(sensitive, *AUTO, "train.steps=1").plan
    assert plan["settings"]["int8"] == "backward" and plan["trial"]["int8_divergence"] > trial.MOST_DIVERGENCE
    assert "the model's predictions move by a KL of" in capsys.readouterr().err


def test_eight_bits_that_fit_are_kept_over_four_that_do_more_damage(model, seconds, monkeypatch, capsys):
    seconds["all"], fits = 1.5, Fitter.fits
    monkeypatch.setattr(
        Fitter, "fits", lambda self, one: (one.int8 == "all" or one.method == "qlora") and fits(self, one)
    )
    plan = train(model, *AUTO, "train.steps=1").plan
    assert (plan["settings"]["method"], plan["settings"]["int8"]) == ("lora", "all")
    assert plan["trial"]["nf4_divergence"] > 10 * plan["trial"]["int8_divergence"]
    assert "but it is kept" in capsys.readouterr().err


@pytest.mark.parametrize("obstacle", ["no bitsandbytes", "no memory"])
def test_eight_bits_that_fit_are_kept_if_four_cannot_be_measured(obstacle, model, seconds, monkeypatch):
    def fail(name, *_):
        raise MemoryError if obstacle == "no memory" else AssertionError(name)

    seconds["all"], fits, measure = 1.5, Fitter.fits, trial.divergence
    monkeypatch.setattr(
        Fitter, "fits", lambda self, one: (one.int8 == "all" or one.method == "qlora") and fits(self, one)
    )
    monkeypatch.setattr(trial, "divergence", lambda name, *others: (measure if name == "int8" else fail)(name, *others))
    monkeypatch.setattr(trial, "find_spec", lambda _: obstacle != "no bitsandbytes")
    plan = train(model, *AUTO, "train.steps=1").plan
    assert (plan["settings"]["method"], plan["settings"]["int8"]) == ("lora", "all")


def test_it_steps_back_to_16_bits_where_only_they_fit_without_quantizing(model, seconds, monkeypatch):
    seconds["all"], fits = 1.5, Fitter.fits
    monkeypatch.setattr(
        Fitter, "fits", lambda self, one: (one.method, one.int8) != ("lora", "backward") and fits(self, one)
    )
    plan = train(model, *AUTO, "train.steps=1").plan
    assert (plan["settings"]["method"], plan["settings"]["int8"]) == ("lora", "none")


def test_a_run_that_moves_to_a_cpu_without_fast_int8_goes_on_without_it(model, seconds, monkeypatch, capsys):
    assert train(model, *AUTO, "train.steps=1").plan["settings"]["int8"] == "all"
    monkeypatch.setattr(devices, "fastest_matmuls", CpuMatmuls)
    assert train(model, *AUTO).plan["settings"]["int8"] == "none" and len(losses()) == 2
    assert "so the run goes on with train.int8=none" in capsys.readouterr().err


def test_wrong_kernels_are_not_used(model, seconds, monkeypatch, capsys):
    monkeypatch.setattr(matrices, "int8_matmul", lambda left, right: torch._int_mm(left, right).clamp(max=2**13))
    assert train(model, *AUTO, "train.steps=1").plan["settings"]["int8"] == "none"
    assert "the int8 kernels differ from the plain path" in capsys.readouterr().err
    with pytest.raises(SnugfitError, match=r"Set train\.int8=none"):
        train(model, "train.int8=all", output="explicit")


@pytest.mark.parametrize(
    ("keys", "chosen"),
    [
        ("", "all"),
        ("train.precision=fp32", "none"),
        ("train.precision=fp32 train.int8=backward", "backward"),
        ("objective.name=dpo", "backward"),
        ("tuning.method=full", "none"),
        ("fit.plain_kernels=layers", "none"),
    ],
)
def test_what_a_plan_chooses(keys, chosen, model, seconds):
    recipe = snugfit.load_recipe(overrides=[f"model={model}", "hardware.gpu=cpu", "data.max_length=32", *keys.split()])
    assert snugfit.plan(recipe, rows=4).settings["int8"] == chosen


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("tuning.method=full", "full tuning has none"),
        ("hardware.gpu=v100", "v100-16 has no int8 matmul"),
        ("fit.plain_kernels=packing", "packing is among fit.plain_kernels"),
    ],
)
def test_int8_that_cannot_work_is_refused_with_the_reason(keys, words, model):
    with pytest.raises(InputError, match=words):
        snugfit.plan(snugfit.load_recipe(overrides=[f"model={model}", "train.int8=all", *keys.split()]), rows=4)


@pytest.mark.parametrize("change", [{"use_dora": True}, {"init_lora_weights": "olora"}])
def test_an_adapter_that_reads_the_base_keeps_it_in_16_bits(change, model, seconds):
    from peft import LoraConfig, get_peft_model

    get_peft_model(stock_model(model), LoraConfig(target_modules=["q_proj"], **change)).save_pretrained("adapter")
    recipe = snugfit.load_recipe(overrides=job(model, *AUTO, "tuning.adapter=adapter"))
    assert snugfit.plan(recipe).settings["int8"] == "none"


def test_a_qlora_run_reports_the_divergence_that_transformers_own_4_bits_have(model, capsys):
    found = train(model, "tuning.method=qlora", "train.steps=1", "data.split=[1,0,0]", "fit.share_prefixes=false")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    exact, in_4_bits = stock_model(model), stock_model(model, quantization_config=config, device_map="cpu").train()
    by_context = {}
    for row in closeness._beginnings(snugfit.prepare(snugfit.load_recipe(overrides=job(model, *AUTO))).train):
        ids = row.input_ids.tolist()
        first, second = (one(torch.tensor([ids])).logits[0].log_softmax(-1) for one in (exact, in_4_bits))
        divergences = (first.exp() * (first - second)).sum(-1).tolist()
        by_context |= {tuple(ids[: at + 2]): divergences[at] for at in range(len(ids) - 1)}
    expected = sum(by_context.values()) / len(by_context)
    assert found.plan["trial"] == {"nf4_divergence": pytest.approx(expected, rel=0.02)}
    assert "NF4 moves the predictions by a KL of" in capsys.readouterr().err


def test_the_timing_runs_real_layers_once_for_each_machine(model, monkeypatch):
    recipe = snugfit.load_recipe(overrides=job(model, "train.int8=all"))
    arguments = recipe, stock_model(model).config, snugfit.plan(recipe).run_settings(), devices.find_device(on_cpu=True)
    monkeypatch.setattr(int8_speed, "_SECONDS_FOR_TURNS", 0)
    speedup = int8_speed.int8_speedup(*arguments)
    (file,) = Path(".snugfit-cache/devices").glob("int8-*")
    times = json.loads(file.read_text())
    assert speedup == times["none"] / times["all"] == int8_speed.int8_speedup(*arguments)
