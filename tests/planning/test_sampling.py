"""Plans for the objectives that sample."""

import itertools
from dataclasses import replace
from pathlib import Path

import pytest
from oracle import make_learner, random_ids
from tiny import save_tiny_model, tiny_tokenizer, write_jsonl
from torch.profiler import profile

import snugfit
from snugfit.data.rendering import Renderer
from snugfit.planning.sampling_model import SamplingModel
from snugfit.sampling.decoding import caches
from snugfit.sampling.local import LocalSampler
from snugfit.sampling.sampler import SamplingSettings

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def _no_hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("name", ["sdpo-tools", "sdft-kernelbook"])
@pytest.mark.slow
def test_the_examples_fit_one_card(name):
    plan = snugfit.plan(EXAMPLES / f"{name}.yaml", rows=100)
    assert plan.fits and (plan.gpu, plan.settings["count"]) == ("a100-80", 1)
    assert plan.settings["sampling_batch"] > 1 and plan.seconds.low < plan.seconds.expected / 5


@pytest.mark.slow
def test_less_memory_means_smaller_batches_and_more_time(tiny_model):
    keys = f"model={tiny_model} objective.name=grpo data.max_length=64 objective.max_new_tokens=900 hardware.gpu=t4"
    roomy = snugfit.plan(snugfit.load_recipe(overrides=keys.split()), rows=64)
    tight = snugfit.plan(snugfit.load_recipe(overrides=[*keys.split(), "hardware.memory=451MiB"]), rows=64)
    assert roomy.settings["sampling_batch"] == 128 > tight.settings["sampling_batch"] > 1
    assert tight.fits and tight.seconds.expected > 1.5 * roomy.seconds.expected


@pytest.mark.slow
def test_a_step_of_sampling_reads_only_the_chosen_experts(monkeypatch):
    keys = "model=Qwen/Qwen3-Coder-30B-A3B-Instruct objective.name=grpo tuning.method=qlora hardware.gpu=a100-80"
    counted, found = SamplingModel._weight_bytes, []
    monkeypatch.setattr(SamplingModel, "_weight_bytes", lambda *given: found.append(given) or counted(*given))
    snugfit.plan(snugfit.load_recipe(overrides=[*keys.split(), "data.max_length=256"]), rows=8)
    model, settings, *_ = found[-1]
    looping = replace(settings, plain_kernels=("experts",))
    # It has 0.9 billion weights in attention, and 29 billion in experts, of which a token chooses a sixteenth.
    for given, rows, of_experts in [
        (settings, 1, 0.5 / 16),
        (settings, 512, 0.5),
        (settings, 513, 4.5),
        (looping, 1, 4.5 / 16),
        (looping, 512, 4.5),
    ]:
        assert counted(model, given, rows, True) == pytest.approx(0.9e9 * 0.5 + 29e9 * of_experts, rel=0.01)


@pytest.mark.parametrize(
    ("family", "plain"),
    [
        ("llama", ""),
        pytest.param("gemma", "", marks=pytest.mark.slow),
        pytest.param("gemma", "layers", marks=pytest.mark.slow),
        pytest.param("qwen3_5", "", marks=pytest.mark.slow),
    ],
)
def test_the_plan_covers_the_real_cache(family, plain, tmp_path, monkeypatch):
    monkeypatch.setattr(caches, "_zeros", lambda shape, like: like.new_zeros(shape))  # The profiler misses NumPy's.
    kinds = {"layer_types": ["linear_attention", "full_attention"] * 3} if family == "qwen3_5" else {}
    model = save_tiny_model(tmp_path / "model", family, num_hidden_layers=6, num_key_value_heads=4, **kinds)
    keys = f"model={model} objective.name=grpo data.max_length=200 objective.max_new_tokens=16 hardware.gpu=cpu"
    keys += f" train.precision=fp32 fit.micro_batch_tokens=256 fit.plain_kernels=[{plain}]"
    plan = snugfit.plan(snugfit.load_recipe(overrides=keys.split()), rows=16)
    assert plan.peak_phase == "sampling"
    options = {"batch_size": 128, "plain_kernels": tuple(plain.split())}
    sampler = LocalSampler(make_learner(model).policy.model, Renderer(tiny_tokenizer()), **options)
    with profile(profile_memory=True) as profiler:
        sampler.sample([random_ids(200, seed) for seed in range(16) for _ in range(8)], SamplingSettings(16, 1.0))
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    measured = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    assert measured <= sum(plan.breakdown[part] for part in ("cache", "activations", "head")) <= 1.3 * measured


def plan_on_a_card(model, *keys, rows=64):
    usual = f"model={model} objective.name=grpo data.max_length=64 hardware.gpu=t4 train.batch_size=4"
    return snugfit.plan(snugfit.load_recipe(overrides=[*usual.split(), *keys]), rows=rows)


@pytest.mark.slow
def test_the_plan_allows_for_replacing_groups(tiny_model):
    keys = "objective.max_new_tokens=400", "fit.micro_batch_tokens=100000", "fit.recompute_layers=none"
    usual, plain = (plan_on_a_card(tiny_model, *keys, f"objective.select_prompts={on}") for on in (True, False))
    assert 1.5 < usual.seconds.expected / plain.seconds.expected <= 2  # Sampling is most of a step.
    assert usual.breakdown["activations"] > 1.8 * plain.breakdown["activations"]  # One pass holds the whole step.
    assert usual.settings["sampling_batch"] == plain.settings["sampling_batch"] == 32


@pytest.mark.slow
def test_the_plan_counts_turns_output_and_tests(tiny_model):
    def seconds_of_a_step(*keys, **fields):
        write_jsonl(
            "tasks.jsonl", [{"task_id": n, "prompt": f"Fix {n}.", "tests": "assert x"} | fields for n in range(4)]
        )
        same = "data.train=tasks.jsonl data.split=[1,0,0] data.max_length=2000 objective.select_prompts=false"
        plan = plan_on_a_card(tiny_model, *same.split(), "objective.max_new_tokens=600", *keys, rows=None)
        return plan.seconds.expected, " ".join(plan.advice)

    answer, _ = seconds_of_a_step()
    short, advice = seconds_of_a_step("objective.tools=python")
    assert short < answer and "4 turns, with 300 tokens from the model and 300 from its tools" in advice
    assert seconds_of_a_step("objective.tools=python", "objective.max_turns=100")[0] > short
    tested, advice = seconds_of_a_step("objective.tools=bash", test_seconds=50)
    # 32 episodes, each of which runs the tests twice, share 8 cores.
    assert 400 < tested < 410 and "30 turns" in advice and "tests that take 50 s" in advice
