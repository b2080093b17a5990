"""The fused convolution, gated norm and partial RoPE of Qwen3.5 compute what transformers' own layers do."""

import numpy as np
import pytest
import torch
from oracle import gap, gradients, make_learner, plain_gradients, related_samples, stock_twin
from tiny import save_tiny_model
from torch.nn import functional
from transformers.models.qwen3_5 import modeling_qwen3_5 as stock

from snugfit.model.attention.layout import Layout
from snugfit.model.devices import find_device
from snugfit.model.fused import hybrid_layers
from snugfit.model.fused.hybrid_layers import GatedAttention, GatedNorm
from snugfit.model.kernel_choice import Kernels
from snugfit.model.packing import pack_shaped
from snugfit.model.recurrence.convolution import convolve

FAMILIES = ["qwen3_5", "qwen3_5_moe", "qwen3_next"]
TYPES = [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)]


def kernels(dtype):
    return Kernels(find_device(on_cpu=True), dtype)


def random_tensors(dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]


def assert_same_with_gradients(ours, theirs, inputs, tolerance):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    grad = torch.randn(ours.shape, generator=torch.Generator().manual_seed(1)).to(ours.dtype)
    results = ([output, *torch.autograd.grad(output, inputs, grad)] for output in (ours, theirs))
    for actual, expected in zip(*results, strict=True):
        assert gap(actual.float(), expected.float()) < tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
@pytest.mark.parametrize("width", [2, 4])
@pytest.mark.parametrize(
    "shapes",
    [[(1, 0)], [(9, 0), (2, 0), (5, 0)], [(9, 0), (12, 9), (13, 10), (8, 7), (9, 7), (3, 1), (4, 0), (6, 2)]],
    ids=["one token", "separate rows", "tree"],
)
def test_the_convolution_reads_only_each_tokens_own_sample(shapes, width, dtype, tolerance):
    pack = pack_shaped(shapes)
    x, taps = random_tensors(dtype, (len(pack), 6), (width, 6))
    ours = convolve(kernels(dtype), x, taps, Layout(pack, find_device(on_cpu=True), "blocks"))
    rows = []
    for branch in pack.branches:
        row = functional.pad(x[np.array(branch.path)].T, (width - 1, 0))
        rows.append(functional.silu(functional.conv1d(row, taps.T[:, None], groups=6)).T[branch.shared :])
    assert_same_with_gradients(ours, torch.cat(rows), [x, taps], tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
@pytest.mark.parametrize("is_trained", [False, True])
def test_the_gated_norm_is_that_of_transformers(is_trained, dtype, tolerance):
    x, gate, weight = random_tensors(dtype, (7, 3, 16), (7, 3, 16), (16,))
    module = stock.Qwen3_5RMSNormGated(16, eps=0.1)
    module.weight = torch.nn.Parameter(weight, requires_grad=is_trained)
    inputs = [x, gate, module.weight] if is_trained else [x, gate]
    assert_same_with_gradients(GatedNorm(module, kernels(dtype))(x, gate), module(x, gate), inputs, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
@pytest.mark.parametrize("rotated_size", [4, 16])
def test_partial_rope_is_that_of_transformers(rotated_size, dtype, tolerance):
    x, angles = random_tensors(dtype, (7, 3, 16), (7, 1, rotated_size // 2))
    cos, sin = angles.detach().cos(), angles.detach().sin()
    theirs, _ = stock.apply_rotary_pos_emb(x, x, cos[:, 0].repeat(1, 2), sin[:, 0].repeat(1, 2))
    ours = hybrid_layers.Rope.apply(x, cos, sin, kernels(dtype).pointwise(hybrid_layers.partly_rotated))
    assert_same_with_gradients(ours, theirs, [x], tolerance)


@pytest.mark.parametrize("plain_kernels", [(), ("layers",)], ids=["fused", "plain"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_has_them_unless_the_fused_layers_are_off(family, plain_kernels):
    folder = save_tiny_model("model", family, initializer_range=0.1)
    learner = make_learner(folder, "full", plain_kernels=plain_kernels)
    recurrent, attending = learner.policy.layers
    assert isinstance(recurrent.linear_attn.norm.forward, GatedNorm) == (not plain_kernels)
    assert isinstance(attending.self_attn.forward, GatedAttention) == (not plain_kernels)
    learner.compute_gradients(related_samples())
    expected = plain_gradients(stock_twin(learner, folder, "adapter"), related_samples())[1]
    assert gap(gradients(learner.policy.model), expected) < 1e-4


@pytest.mark.slow
def test_they_give_the_same_gradient_when_they_are_compiled():
    folder = save_tiny_model("model", "qwen3_next", initializer_range=0.1)
    learner = make_learner(folder, "full", compile=True)
    twin = stock_twin(learner, folder, "adapter")
    learner.compute_gradients(related_samples())
    assert gap(gradients(learner.policy.model), plain_gradients(twin, related_samples())[1]) < 1e-4
