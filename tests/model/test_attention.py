"""Each way through attention against the formula, and which device gets which."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import gap, gradients, make_learner, plain_gradients, random_ids, related_samples, sample, stock_twin
from pretend_card import varlen_attention
from tiny import save_tiny_model
from torch.nn.attention import SDPBackend, sdpa_kernel

from snugfit.model.attention import strips, varlen
from snugfit.model.attention.dispatch import attend
from snugfit.model.attention.layout import Layout
from snugfit.model.devices import Device, find_device
from snugfit.model.kernel_choice import Kernels
from snugfit.model.packing import make_packs

CPU = find_device(on_cpu=True)


def by_formula(query, key, value, seen, scale):
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key.double()) * scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), value.double())


class FlashStandIn:
    def __init__(self):
        self.calls = []

    def __call__(self, query, key, *others, **options):
        self.calls.append(len(key))
        return varlen_attention(query, key, *others, **options)


@pytest.fixture
def flash(monkeypatch):
    monkeypatch.setattr(varlen, "varlen_attn", FlashStandIn())
    return varlen.varlen_attn


def assert_follows_formula(pack, way, window, dtype, tolerance, device=CPU, head_size=8):
    seen = torch.zeros(len(pack), len(pack), dtype=torch.bool)
    for branch in pack.branches:
        for depth, token in enumerate(branch.path):
            seen[token, branch.path[max(0, depth + 1 - (window or 10**9)) : depth + 1]] = True
    torch.manual_seed(0)
    *inputs, grad = (torch.randn(len(pack), heads, head_size).to(dtype) for heads in (4, 2, 2, 4))
    leaves = [tensor.requires_grad_() for tensor in inputs]
    inputs = (leaf.to(device.place) for leaf in leaves)
    found = attend(None, *inputs, Layout(pack, device, way), 0.2, 0.0, window).cpu()
    expected = by_formula(*leaves, seen, 0.2).to(dtype)
    results = ([output, *torch.autograd.grad(output, leaves, grad)] for output in (found, expected))
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


# Few different ids, so that prefixes are shared by chance at every depth.
trees = st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=12), min_size=1, max_size=8)


@pytest.mark.parametrize("way", ["batches", "strips", "varlen", "blocks"])
@settings(derandomize=True, max_examples=40, deadline=None)
@given(trees, st.none() | st.integers(1, 6), st.integers(1, 4), st.integers(2, 12))
def test_any_tree_gets_the_formula_and_its_gradient(way, rows, window, fewest, most):
    (pack,) = make_packs([sample(ids, 1) for ids in rows], 999, share_prefixes=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(strips, "_FEWEST_KEYS", fewest)
        patch.setattr(strips, "_MOST_KEYS", max(most, 2 * fewest))
        patch.setattr(varlen, "varlen_attn", FlashStandIn())
        if way == "varlen":
            assert_follows_formula(pack, way, window, torch.float16, 1e-2)
        else:
            assert_follows_formula(pack, way, None if way == "strips" else window, torch.float32, 1e-5)


def under_one_prefix(prefix, own, rows):
    samples = [sample(random_ids(prefix) + [row] * own, own) for row in range(rows)]
    return make_packs(samples, 10**6, share_prefixes=True)[0]


@pytest.mark.parametrize("window", [None, 150])
@pytest.mark.parametrize(("prefix", "own", "rows"), [(0, 1100, 1), (30, 90, 9), (300, 7, 20)])
def test_batches_of_several_blocks_follow_the_formula(prefix, own, rows, window):
    assert_follows_formula(under_one_prefix(prefix, own, rows), "batches", window, torch.float32, 1e-5)


def test_batches_keep_large_scores_precise_in_bf16():
    """Every score is near 60, where bf16's steps are 0.25. Rounding them there would put the weights off by 7%."""
    pack, generator = under_one_prefix(0, 100, 1), torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(100, 2, 64, generator=generator).bfloat16() for _ in range(3))
    query[..., 0] = key[..., 0] = 22
    found = attend(None, query, key, value, Layout(pack, CPU, "batches"), 0.125, 0.0, None)
    assert gap(found.double(), by_formula(query, key, value, torch.ones(100, 100).tril().bool(), 0.125)) < 0.01


def test_only_a_cpu_that_is_fast_in_bf16_gets_batches():
    fast = replace(CPU, has_bf16=True)
    assert Kernels(fast, torch.bfloat16).attention == "batches"
    assert Kernels(fast, torch.float32).attention == Kernels(CPU, torch.bfloat16).attention == "strips"


def test_strips_read_a_long_shared_prefix_once():
    pack = under_one_prefix(1000, 40, 16)
    assert sum(len(strip.keys) for strip in strips.strips(Layout(pack, CPU, "strips"))) == len(pack)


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
        ("qwen3_next", "fp16", {"head_dim": 256}, True),
        ("qwen3", "fp16", {"head_dim": 264}, False),
    ],
)
def test_a_model_takes_varlen_where_that_suits_it(family, precision, changes, is_used, flash, monkeypatch, tmp_path):
    monkeypatch.setattr(Kernels, "attention", "varlen")
    folder = save_tiny_model(tmp_path / "model", family, **changes)
    learner = make_learner(folder, precision=precision, recompute_layers=1)
    learner.compute_gradients(related_samples())
    expected = plain_gradients(stock_twin(learner, folder, tmp_path / "adapter"), related_samples())[1]
    assert gap(gradients(learner.policy.model), expected) < 0.02
    assert bool(flash.calls) == is_used


@pytest.mark.parametrize("capability", [None, (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0)])
def test_only_the_large_cards_take_every_head_size_up_to_256(capability):
    refused = [size for size in range(8, 272, 8) if not varlen.suits_varlen(torch.bfloat16, size, capability)]
    assert refused == ([264] if capability in ((8, 0), (9, 0), (10, 0)) else [200, 208, 216, 224, 264])


@pytest.mark.parametrize(("capability", "way"), [((6, 0), "blocks"), ((7, 5), "blocks"), ((8, 6), "varlen")])
def test_a_card_gets_varlen_from_ampere_on(capability, way):
    card = Device.cuda("a card", capability)
    assert Kernels(card, torch.float16).attention == way
    assert Kernels(card, torch.float16, plain=("attention",)).attention == "blocks"


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 150])
@pytest.mark.parametrize("prefix", [0, 20, 600])
def test_the_card_s_own_kernels_follow_the_formula(prefix, window):
    device, pack = find_device(), under_one_prefix(prefix, 130, 6)
    if device.has_flash_attention:
        assert_follows_formula(pack, "varlen", window, torch.float16, 2e-2, device, head_size=128)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):  # a T4's, which this makes the only one
        assert_follows_formula(pack, "blocks", window, torch.float16, 2e-2, device, head_size=128)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_a_pass_never_waits_for_the_card(method, tiny_model):
    learner = make_learner(tiny_model, method, precision="fp16", device="cuda", recompute_layers=1, keep_attention=True)
    (pack,) = make_packs(related_samples(), 4096, share_prefixes=True)
    learner.accumulate(pack, 1.0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = learner.accumulate(pack, 1.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
