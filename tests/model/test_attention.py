"""Each way through attention against the formula, and which device gets which."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import gap, gradients, make_learner, plain_gradients, random_ids, related_samples, sample, stock_twin
from tiny import save_tiny_model
from torch.nn.attention import SDPBackend, sdpa_kernel

from snugfit.model import attention_strips, attention_varlen, kernels, policy
from snugfit.model.attention import attend
from snugfit.model.layout import Layout
from snugfit.model.packing import make_packs
from snugfit.objectives.sft import token_loss

CPU = torch.device("cpu")


def by_formula(query, key, value, seen, scale):
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key.double()) * scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), value.double())


class FlashStandIn:
    """What FlashAttention documents: sequences apart, each with its last query at its last key."""

    def __init__(self, from_the_end=True):
        self.calls, self.from_the_end = [], from_the_end

    def __call__(self, query, key, value, query_starts, key_starts, most_queries, most_keys, **options):
        assert query.itemsize == 2 and query.dtype == key.dtype == value.dtype
        assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
        assert query_starts.dtype == key_starts.dtype == torch.int32
        assert (query_starts[0], query_starts[-1], key_starts[0], key_starts[-1]) == (0, len(query), 0, len(key))
        assert (query_starts.diff().max(), key_starts.diff().max()) == (most_queries, most_keys)
        self.calls.append(len(key))
        (left, right), seen = options["window_size"], torch.zeros(len(query), len(key), dtype=torch.bool)
        for (q0, q1), (k0, k1) in zip(itertools.pairwise(query_starts), itertools.pairwise(key_starts), strict=True):
            behind = torch.arange(q1 - q0)[:, None] - torch.arange(k1 - k0) + self.from_the_end * (k1 - k0 - q1 + q0)
            seen[q0:q1, k0:k1] = (behind >= -right) & ((behind <= left) | (left < 0))
        return by_formula(query, key, value, seen, options["scale"]).to(query.dtype)


@pytest.fixture
def flash(monkeypatch):
    monkeypatch.setattr(attention_varlen, "varlen_attn", FlashStandIn())
    return attention_varlen.varlen_attn


def assert_follows_formula(pack, way, window, dtype, tolerance, device=CPU, head_size=8):
    seen = torch.zeros(len(pack), len(pack), dtype=torch.bool)
    for branch in pack.branches:
        for depth, token in enumerate(branch.path):
            seen[token, branch.path[max(0, depth + 1 - (window or 10**9)) : depth + 1]] = True
    torch.manual_seed(0)
    *inputs, grad = (torch.randn(len(pack), heads, head_size).to(dtype) for heads in (4, 2, 2, 4))
    leaves = [tensor.requires_grad_() for tensor in inputs]
    found = attend(*(leaf.to(device) for leaf in leaves), Layout(pack, device, way), 0.2, 0.0, window).cpu()
    expected = by_formula(*leaves, seen, 0.2).to(dtype)
    results = ([output, *torch.autograd.grad(output, leaves, grad)] for output in (found, expected))
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


# Few different ids, so that prefixes are shared by chance at every depth.
trees = st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=12), min_size=1, max_size=8)


@pytest.mark.parametrize("way", ["strips", "varlen", "blocks"])
@settings(derandomize=True, max_examples=40, deadline=None)
@given(trees, st.none() | st.integers(1, 6), st.integers(1, 4), st.integers(2, 12))
def test_any_tree_gets_the_formula_and_its_gradient(way, rows, window, fewest, most):
    (pack,) = make_packs([sample(ids, 1) for ids in rows], 999, share_prefixes=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention_strips, "_FEWEST_KEYS", fewest)
        patch.setattr(attention_strips, "_MOST_KEYS", max(most, 2 * fewest))
        patch.setattr(attention_varlen, "varlen_attn", FlashStandIn())
        if way == "varlen":
            assert_follows_formula(pack, way, window, torch.float16, 1e-2)
        else:
            assert_follows_formula(pack, way, window if way == "blocks" else None, torch.float32, 1e-5)


def under_one_prefix(prefix, own, rows):
    samples = [sample(random_ids(prefix) + [row] * own, own) for row in range(rows)]
    return make_packs(samples, 10**6, share_prefixes=True)[0]


def test_strips_read_a_long_shared_prefix_once():
    pack = under_one_prefix(1000, 40, 16)
    assert sum(len(strip.keys) for strip in attention_strips.strips(Layout(pack, CPU, "strips"))) == len(pack)


@pytest.mark.parametrize(("prefix", "calls"), [(0, [160]), (10, [240]), (100, [480, 480] * 2)])
def test_varlen_takes_a_pack_in_one_call_unless_the_copies_of_a_prefix_are_many(prefix, calls, flash):
    assert_follows_formula(under_one_prefix(prefix, 20, 8), "varlen", None, torch.float16, 1e-2)
    assert flash.calls == calls


@pytest.mark.parametrize(
    ("family", "precision", "changes", "is_used"),
    [
        ("qwen3", "fp16", {}, True),
        ("mistral", "fp16", {}, True),
        ("gpt_neox", "fp16", {}, True),
        ("qwen3", "fp32", {}, False),
        ("gemma2", "fp16", {}, False),
        ("qwen3", "fp16", {"head_dim": 12}, False),
    ],
)
def test_a_model_takes_varlen_where_that_suits_it(family, precision, changes, is_used, flash, monkeypatch, tmp_path):
    monkeypatch.setattr(policy, "attention_for", lambda _: "varlen")
    folder = save_tiny_model(tmp_path / "model", family, **changes)
    learner = make_learner(folder, precision=precision, recompute_layers=1)
    learner.compute_gradients(related_samples())
    expected = plain_gradients(stock_twin(learner, folder, tmp_path / "adapter"), related_samples())[1]
    assert gap(gradients(learner.policy.model), expected) < 0.02
    assert bool(flash.calls) == is_used


@pytest.mark.parametrize(("capability", "way"), [((6, 0), "blocks"), ((7, 5), "blocks"), ((8, 6), "varlen")])
def test_a_card_gets_varlen_from_ampere_on(capability, way, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(kernels, "varlen_works", lambda _: True)
    assert kernels.attention_for(torch.device("cuda")) == way
    monkeypatch.setattr(kernels, "varlen_works", lambda _: False)
    assert kernels.attention_for(torch.device("cuda")) == "blocks"


def test_a_kernel_that_is_missing_or_disagrees_is_not_trusted(monkeypatch, capsys):
    works = attention_varlen.varlen_works.__wrapped__
    assert not works(CPU)  # torch has none for a CPU
    monkeypatch.setattr(attention_varlen, "varlen_attn", FlashStandIn(from_the_end=False))
    assert not works(CPU)
    assert capsys.readouterr().err.count("variable-length attention does not work") == 2
    monkeypatch.setattr(attention_varlen, "varlen_attn", FlashStandIn())
    assert works(CPU)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 150])
@pytest.mark.parametrize("prefix", [0, 20, 600])
def test_the_card_s_own_kernels_follow_the_formula(prefix, window):
    device, pack = torch.device("cuda", 0), under_one_prefix(prefix, 130, 6)
    if torch.cuda.get_device_capability(device) >= (8, 0):
        assert kernels.attention_for(device) == "varlen"
        assert_follows_formula(pack, "varlen", window, torch.float16, 2e-2, device, head_size=128)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):  # a T4's, which this makes the only one
        assert_follows_formula(pack, "blocks", window, torch.float16, 2e-2, device, head_size=128)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_a_pass_never_waits_for_the_card(method, tiny_model):
    trained = make_learner(tiny_model, method, precision="fp16", device="cuda").policy
    trained.recompute(1)
    (pack,) = make_packs(related_samples(), 4096, share_prefixes=True)
    trained.accumulate(pack, token_loss(trained, pack), 1.0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = trained.accumulate(pack, token_loss(trained, pack), 1.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
