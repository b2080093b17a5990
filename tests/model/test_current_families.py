"""This year's families train on packs with the gradient of the plain loop, on the class that their makers ship."""

import itertools
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from oracle import gap, gradients, make_learner, plain_gradients, random_ids, related_samples, sample, stock_twin
from peft import PeftModel
from runs import record, steps, train
from sweeps import slow
from tiny import CURRENT_FAMILIES, save_tiny_model, stock_model
from torch.utils._python_dispatch import TorchDispatchMode

from snugfit.data.rendering import load_renderer
from snugfit.model import packing
from snugfit.model.kernel_choice import Kernels
from snugfit.model.loading import load_for_inference
from snugfit.model.policy import PackedPolicy
from snugfit.model.recurrence import chunked
from snugfit.runs import find_model
from snugfit.sampling.decoding import padded
from snugfit.sampling.local import LocalSampler
from snugfit.sampling.sampler import SamplingSettings


@pytest.fixture(scope="module", params=CURRENT_FAMILIES)
def folder(request, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), request.param, initializer_range=0.1)


@pytest.mark.parametrize("method", ["lora", slow("full")])
def test_the_packed_and_shared_gradient_is_the_plain_loops(folder, method):
    learner, samples = make_learner(folder, method), related_samples()
    assert isinstance(learner.policy, PackedPolicy)
    loss, expected = plain_gradients(stock_twin(learner, folder, "adapter"), samples)
    for fit in (
        {},
        {"recompute_layers": len(learner.policy.layers), "recompute_span": 2},
        {"micro_batch_tokens": 48, "recompute_span": 1},
    ):
        learner.settings = replace(learner.settings, **fit)
        result = learner.compute_gradients(samples)
        assert result.computed_tokens < result.tokens and result.loss == pytest.approx(loss, rel=1e-5)
        assert gap(gradients(learner.policy.model), expected) < 1e-4


@pytest.mark.slow
def test_the_sampler_agrees_with_the_trainer_and_stock_peft_with_the_adapter(folder, unplanned):
    Path("reward.py").write_text("def length(completion):\n    return len(completion) / 99\n")
    rows = [{"prompt": "add " * (3 * number) + f"task {number}"} for number in range(4)]
    keys = "objective.name=grpo objective.reward=reward.py:length objective.group_size=2 objective.max_new_tokens=12"
    train(folder, *keys.split(), "train.steps=2", "train.learning_rate=1e-2", "data.split=[1,0,0]", rows=rows)
    assert all(step["grad_norm"] > 0 and step["rollout_probs_diff_mean"] < 1e-6 for step in steps())
    assert all(step["computed_tokens"] < step["tokens"] for step in steps()) and record()["status"] == "finished"

    ids, stock = torch.tensor([random_ids(30)]), stock_model(folder)
    before, ours = stock(input_ids=ids).logits, load_for_inference(find_model("run"), dtype=torch.float32)
    after = PeftModel.from_pretrained(stock, "run/adapter")(input_ids=ids).logits
    assert gap(after, before) > 0.01 and gap(ours(input_ids=ids).logits, after) < 1e-5


def test_greedy_answers_are_those_of_transformers(folder):
    """The prompts differ in length, and are read in several parts, through windowed and recurrent caches."""
    prompts = [random_ids(length, length) for length in (40, 7, 23)]
    model = load_for_inference(find_model(folder), dtype=torch.float32)
    sampler = LocalSampler(model, load_renderer(str(folder)))
    with mock.patch.object(padded, "PREFILL_TOKENS", 45):
        answers = sampler.sample(prompts, SamplingSettings(max_new_tokens=10, temperature=0))
    stock = stock_model(folder)
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = stock(input_ids=torch.tensor([prompt + answer.ids])).logits[0, len(prompt) - 1 : -1]
        best = logits.log_softmax(-1).max(-1)
        assert answer.ids == best.indices.tolist()
        assert answer.logprobs == pytest.approx(best.values.tolist(), abs=1e-4)


def branching_samples():
    """Rows of several chunks, which leave each other at the starts, the ends and the middles of chunks."""
    trunk = random_ids(150)
    return [
        sample(trunk[:shared] + random_ids(own, shared + own), own)
        for shared, own in ((150, 9), (1, 1), (2, 40), (32, 1), (33, 70), (63, 2), (64, 33), (100, 3), (100, 5))
    ]


def naive_fla_kernel(q, k, v, g, beta, initial_state, output_final_state, cu_seqlens, **options):
    """The recurrence that flash-linear-attention documents for `chunk_gated_delta_rule`, one token at a time."""
    assert options["use_qk_l2norm_in_kernel"] and len(q) == 1 and options["cu_seqlens_cpu"].equal(cu_seqlens)
    starts = [range(0, length, options["chunk_size"]) for length in cu_seqlens.diff().tolist()]
    chunks = [[sequence, chunk] for sequence, own in enumerate(starts) for chunk in range(len(own))]
    assert options["chunk_indices"].tolist() == chunks and options["chunk_indices"].is_contiguous()
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    q, k = (x[0] * (x[0].square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    outputs, last_states = [], []
    for sequence, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        state = torch.zeros(*k.shape[1:], v.shape[-1]) if initial_state is None else initial_state[sequence]
        for t in range(start, end):
            state = state * g[0, t].exp()[:, None, None]
            correction = beta[0, t, :, None] * (v[0, t] - torch.einsum("hk,hkv->hv", k[t], state))
            state = state + k[t, :, :, None] * correction[:, None]
            outputs.append(torch.einsum("hk,hkv->hv", q[t], state) / q.shape[-1] ** 0.5)
        last_states.append(state)
    return torch.stack(outputs)[None], torch.stack(last_states) if output_final_state else None


@pytest.mark.parametrize("way", ["chunks", "large chunks", "groups of heads", "fla"])
def test_each_branch_goes_on_from_its_prefixs_state_and_convolution(way, monkeypatch):
    model = save_tiny_model("model", "qwen3_next", initializer_range=0.1)
    learner, samples = make_learner(model, "full"), branching_samples()
    twin = stock_twin(learner, model, "adapter")
    for one in (learner.policy.model, twin):  # With a slow decay, a wrong state still shows many tokens later.
        one.model.layers[0].linear_attn.A_log.data.fill_(-5)
    expected = plain_gradients(twin, samples)[1]
    if way == "large chunks":
        monkeypatch.setattr(chunked, "_SHORT_BRANCH", 1)
    elif way == "groups of heads":
        monkeypatch.setattr(chunked, "_MOST_TOKENS_FOR_ALL_HEADS", 100)
    elif way == "fla":
        monkeypatch.setattr(Kernels, "uses_fla", True)
        library = SimpleNamespace(chunk_gated_delta_rule=naive_fla_kernel)
        monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", library)
    learner.compute_gradients(samples)
    assert gap(gradients(learner.policy.model), expected) < 1e-4

    monkeypatch.setattr(packing, "_SHORTEST_KEPT_PREFIX", 40)
    samples = [sample(random_ids(45) + random_ids(own, own), own - 2) for own in (5, 8, 12, 30)]
    learner.settings = replace(learner.settings, micro_batch_tokens=66, keep_prefix=True)
    assert learner.compute_gradients(samples).computed_tokens == 45 + 5 + 8 + 12 + 30
    assert gap(gradients(learner.policy.model), plain_gradients(twin, samples)[1]) < 1e-4


@pytest.mark.parametrize("family", ["qwen3_5_moe", slow("qwen3_moe"), "gemma4-moe", slow("glm4_moe_lite")])
@pytest.mark.parametrize("plain_kernels", [(), ("packing",)], ids=["fast", "plain"])
def test_activations_beyond_fp16s_range_are_kept_in_fp32(family, plain_kernels):
    # Every token takes all 4 experts, or rounding would change some choices.
    all_experts = {"top_k_experts" if "gemma" in family else "num_experts_per_tok": 4}
    stock = stock_model(folder := save_tiny_model("model", family, initializer_range=0.1, **all_experts))
    for name, weight in stock.get_decoder().layers[0].named_parameters():
        if name.endswith(("up_proj.weight", "gate_up_proj")):
            (weight.data.chunk(2, dim=1)[1] if weight.ndim == 3 else weight.data).mul_(5000)
        elif name.endswith(("down_proj.weight", "down_proj")):
            weight.data *= 50
    stock.save_pretrained(folder)
    samples = related_samples()
    ids = torch.tensor([samples[2].input_ids.tolist()])
    assert not stock.half()(input_ids=ids).logits.isfinite().all()
    assert load_for_inference(find_model(folder), dtype=torch.float16)(input_ids=ids).logits.isfinite().all()

    wide, half = (make_learner(folder, precision=name, plain_kernels=plain_kernels) for name in ("fp32", "fp16"))
    half.settings = replace(half.settings, recompute_layers=2)
    assert half.compute_gradients(samples).loss == pytest.approx(wide.compute_gradients(samples).loss, rel=2e-3)
    assert gap(gradients(half.policy.model), gradients(wide.policy.model)) < 0.03
    assert {weight.dtype for weight in half.policy.core.parameters() if weight.ndim == 3} == {torch.float16}


@pytest.mark.parametrize("method", ["lora", "full"])
def test_in_fp16_the_recurrence_and_glms_router_stay_in_fp32(method):
    class Matmuls(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.bmm.default:
                seen.add(args[0].dtype)
            return func(*args, **(kwargs or {}))

    seen, ids = set(), torch.tensor([random_ids(9)])
    hybrid = make_learner(save_tiny_model("hybrid", "qwen3_5"), method, precision="fp16", plain_kernels=("packing",))
    with Matmuls():
        hybrid.policy.core.get_decoder()(input_ids=ids)
    glm = make_learner(save_tiny_model("glm", "glm4_moe"), method, precision="fp16").policy.core
    glm.model.layers[1].mlp.gate.register_forward_hook(lambda _, __, routed: seen.add(routed[0].dtype))
    glm.model(input_ids=ids)
    assert seen == {torch.float32}
