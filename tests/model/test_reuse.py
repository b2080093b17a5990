"""Keeping attention's output, and keeping a prefix between passes, save work and leave the plain loop's gradient."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import gap, gradients, make_learner, plain_gradients, random_ids, related_samples, sample, stock_twin
from peaks import real_peak
from pretend_card import varlen_attention
from runs import job, losses, record, steps, train
from sweeps import slow
from tiny import CURRENT_FAMILIES, FAMILIES, save_tiny_model
from torch.utils._python_dispatch import TorchDispatchMode

import snugfit
from snugfit.model import packing
from snugfit.model.attention import varlen
from snugfit.model.kernel_choice import Kernels
from snugfit.model.packing import by_common_prefix, make_packs

FORWARD_KERNEL = "_scaled_dot_product_flash_attention_for_cpu"


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


@pytest.fixture(params=["strips", "blocks", "varlen"])
def precision(request, monkeypatch):
    """Chooses one kind of attention, and gives a precision that it takes."""
    monkeypatch.setattr(Kernels, "attention", request.param)
    monkeypatch.setattr(varlen, "varlen_attn", varlen_attention)
    return "fp16" if request.param == "varlen" else "fp32"


def under_two_prompts():
    """Rows under two long prompts, one of them longer than its prompt, and a row that has neither."""
    first, second = [3, *random_ids(259, 1)], [4, *random_ids(269, 2)]
    rows = [sample(first + random_ids(length, length), length - 3) for length in (12, 20, 30, 40, 45, 300)]
    rows += [sample(second + random_ids(length, length), length - 1) for length in (35, 50, 60)]
    return [*rows, sample([5, *random_ids(30)], 9)]


def assert_is_the_plain_loops(learner, expected, samples):
    tolerance = 1e-4 if learner.settings.precision == "fp32" else 0.02
    result = learner.compute_gradients(samples)
    assert result.loss == pytest.approx(expected[0], rel=tolerance), learner.settings
    assert gap(gradients(learner.policy.model), expected[1]) < tolerance, learner.settings
    return result


@pytest.mark.parametrize(("recomputed", "rows"), [(0, "many"), slow(2, "many"), slow(0, "one"), (2, "one")])
def test_with_its_output_kept_attention_runs_as_often_as_in_one_forward_pass(recomputed, rows, precision, tiny_model):
    samples = [sample(random_ids(150), 100)] if rows == "one" else [*related_samples(), *under_two_prompts()]
    learner = make_learner(tiny_model, precision=precision, recompute_layers=recomputed, keep_attention=True)
    expected = plain_gradients(stock_twin(learner, tiny_model, "adapter"), samples)
    (pack,) = make_packs(samples, 4096, share_prefixes=True)
    with Calls() as forward:
        learner.policy.measure(pack, learner.objective.loss(pack))
    with Calls() as keeping:
        assert_is_the_plain_loops(learner, expected, samples)
    assert keeping.counts[FORWARD_KERNEL] == forward.counts[FORWARD_KERNEL] > 0
    learner.settings = replace(learner.settings, keep_attention=False)
    with Calls() as recomputing:
        learner.compute_gradients(samples)
    runs_again = recomputed or (rows == "many" and Kernels.attention != "strips")
    assert (recomputing.counts[FORWARD_KERNEL] > forward.counts[FORWARD_KERNEL]) == bool(runs_again)


@pytest.mark.parametrize("method", ["lora", slow("full")])
def test_a_kept_prefix_is_computed_once_in_a_step(method, precision, tiny_model):
    learner, samples = make_learner(tiny_model, method, precision=precision, keep_prefix=True), under_two_prompts()
    expected = plain_gradients(stock_twin(learner, tiny_model, "adapter"), samples)
    for recomputed, keeps, span in [(0, False, 1), (1, True, 1), (2, False, 2)]:
        fit = {"recompute_layers": recomputed, "keep_attention": keeps, "recompute_span": span}
        learner.settings = replace(learner.settings, micro_batch_tokens=330, **fit)
        computed = assert_is_the_plain_loops(learner, expected, samples).computed_tokens
        assert computed == len(make_packs(samples, 10**6, share_prefixes=True)[0])
    lengths = []
    learner.policy.core.get_input_embeddings().register_forward_pre_hook(lambda _, ids: lengths.append(ids[0].numel()))
    learner.compute_gradients(samples)
    assert sum(lengths) == computed + 260 + 270  # Each prompt also has a pass that records it.


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES | CURRENT_FAMILIES)
@pytest.mark.parametrize("attention", ["batches", "strips", "blocks"])
def test_every_family_can_keep_both(family, attention, tmp_path, monkeypatch):
    monkeypatch.setattr(Kernels, "attention", attention)
    folder, samples = save_tiny_model(tmp_path / "model", family, initializer_range=0.1), under_two_prompts()
    for method, recomputed in itertools.product(["lora", "full"], [0, 9]):
        fit = {"micro_batch_tokens": 330, "recompute_layers": recomputed, "offload": bool(recomputed)}
        learner = make_learner(folder, method, keep_prefix=True, keep_attention=True, **fit)
        assert_is_the_plain_loops(learner, plain_gradients(stock_twin(learner, folder, "adapter"), samples), samples)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=2, max_size=9), st.integers(1, 3)), min_size=1, max_size=9),
    st.integers(2, 14),
)
def test_a_groups_prefix_is_in_all_its_samples_and_predicts_nothing(rows, budget):
    packs = make_packs([sample([0, 0, *ids], count) for ids, count in rows], budget, share_prefixes=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "_SHORTEST_KEPT_PREFIX", 1)
        groups = by_common_prefix(packs)
    assert [pack for _, group in groups for pack in group] == packs
    for length, group in groups:
        samples = [one for pack in group for one in pack.samples]
        assert bool(length) == (len(group) > 1)
        assert len({tuple(one.input_ids[:length]) for one in samples}) == 1
        assert not np.any([one.loss_mask[1 : length + 1].any() for one in samples])


PROMPTED = [{"prompt": "#" * 600 + str(number), "completion": "?" * (40 + 9 * number)} for number in range(8)]
SMALL_PASSES = "data.split=[1,0,0] train.batch_size=8 fit.micro_batch_tokens=800"


@pytest.mark.parametrize(
    ("keys", "prefix", "attention"),
    [
        ("", True, True),
        ("fit.keep_prefix=false", False, True),
        ("fit.keep_attention=false", True, False),
        ("fit.micro_batch_tokens=4096", False, True),
        ("fit.recompute_layers=none", True, False),
        ("fit.plain_kernels=attention", True, False),
        ("tuning.targets=[lm_head]", False, True),
        ("tuning.dropout=0.1", False, True),
        ('model_overrides={"attention_dropout":0.1}', False, False),
    ],
)
def test_a_plan_keeps_what_saves_work_and_is_allowed(keys, prefix, attention, tiny_model):
    words = f"{SMALL_PASSES} fit.recompute_layers=all {keys}".split()
    chosen = snugfit.plan(snugfit.load_recipe(overrides=job(tiny_model, *words, rows=PROMPTED))).run_settings()
    assert (chosen.keep_prefix, chosen.keep_attention) == (prefix, attention)


@pytest.mark.parametrize("recomputed", [slow("none"), "all"])
@pytest.mark.parametrize("family", ["llama", slow("qwen3_next")])
def test_the_plan_has_room_for_what_is_kept(family, recomputed, tmp_path):
    kinds = {"layer_types": ["linear_attention", "full_attention"] * 3} if family == "qwen3_next" else {}
    folder = save_tiny_model(tmp_path / "model", family, num_hidden_layers=6, **kinds)
    words = f"{SMALL_PASSES} fit.recompute_layers={recomputed}".split()
    recipe = snugfit.load_recipe(overrides=job(folder, *words, rows=PROMPTED))
    plan, samples = snugfit.plan(recipe), [row[0] for row in snugfit.prepare(recipe).train]
    measured = real_peak(recipe, plan.run_settings(), samples)
    assert plan.settings["keep_prefix"] and 0.99 * measured < plan.peak_bytes < 1.15 * measured


@pytest.mark.parametrize(
    ("family", "prompt", "budget", "kept"),
    [("mistral", 0, 4096, "keep_attention"), ("llama", 400, 1500, "keep_prefix")],
)
@pytest.mark.slow
def test_so_it_has_with_many_blocks_and_with_passes_far_longer_than_the_prefix(family, prompt, budget, kept, tmp_path):
    window = {"sliding_window": 300} if family == "mistral" else {}
    folder = save_tiny_model(tmp_path / "model", family, num_hidden_layers=12, num_key_value_heads=4, **window)
    rows = [{"prompt": "#" * prompt + str(number), "completion": "?" * 330} for number in range(10)]
    words = f"data.split=[1,0,0] train.batch_size=10 fit.micro_batch_tokens={budget} fit.recompute_layers=all".split()
    recipe = snugfit.load_recipe(overrides=job(folder, *words, rows=rows))
    plan, samples = snugfit.plan(recipe), [row[0] for row in snugfit.prepare(recipe).train]
    measured = real_peak(recipe, plan.run_settings(), samples)
    assert plan.settings[kept] and 0.99 * measured < plan.peak_bytes < 1.1 * measured


@pytest.mark.parametrize("objective", ["sft", slow("dpo")])
def test_a_run_learns_the_same_with_fewer_tokens_computed(objective, tiny_model):
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in PROMPTED]
    rows, words = PROMPTED if objective == "sft" else pairs, [*SMALL_PASSES.split(), f"objective.name={objective}"]
    train(tiny_model, *words, "train.steps=2", rows=rows)
    train(tiny_model, *words, "train.steps=2", "fit.keep_prefix=false", rows=rows, output="in-each-pass")
    assert record()["fit"]["keep_prefix"] and losses() == pytest.approx(losses("in-each-pass"), rel=1e-5)
    assert steps()[0]["computed_tokens"] < 0.6 * steps("in-each-pass")[0]["computed_tokens"]


@pytest.mark.gpu
@pytest.mark.parametrize("plain", [(), ("attention",)])
def test_a_cards_own_kernels_are_run_once(plain, tiny_model):
    fit = {"micro_batch_tokens": 330, "recompute_layers": 2, "plain_kernels": plain}
    learner = make_learner(tiny_model, precision="fp16", device="cuda", keep_prefix=True, **fit)
    expected, counts = plain_gradients(stock_twin(learner, tiny_model, "adapter"), under_two_prompts()), []
    for keeps in (False, True):
        learner.settings = replace(learner.settings, keep_attention=keeps)
        with Calls() as calls:
            assert_is_the_plain_loops(learner, expected, under_two_prompts())
        counts.append(sum(count for name, count in calls.counts.items() if "att" in name and "backward" not in name))
    assert 0 < counts[1] < counts[0]
