"""A MoE's experts are adapted, and stored in 4 bits, as the recipe says."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from bitsandbytes import functional
from bitsandbytes.functional import quantize_4bit
from oracle import gap, gradients, make_learner, plain_gradients, related_samples, stock_twin
from runs import job, record, train, weights
from sweeps import slow
from tiny import save_tiny_model

import snugfit
from snugfit.errors import InputError
from snugfit.model import experts, quantizing
from snugfit.model.adapters import expert_rank_of
from snugfit.model.quantizing import dequantize, dequantize_span, four_bit_experts


def expert_rank(run="run"):
    ranks = {len(weight) // 4 for name, weight in weights(run).items() if ".experts." in name and "lora_A" in name}
    return ranks.pop() if ranks else 0


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss", slow("gemma4-moe"), slow("mixtral")])
def test_4_bit_experts_give_the_gradient_of_the_rounded_weights(family):
    changes = {"num_local_experts": 4, "intermediate_size": 64, "num_key_value_heads": 2} if family == "mixtral" else {}
    folder = save_tiny_model("model", family, initializer_range=0.1, **changes)
    learner, samples = make_learner(folder, "qlora", recompute_layers=1), related_samples()
    twin = stock_twin(learner, folder, "adapter")
    rounded = {name for name, weight in learner.policy.model.named_parameters() if hasattr(weight, "quant_state")}
    assert sum(".experts." in name for name in rounded) == 4 and not any("router" in name for name in rounded)
    for name, weight in twin.named_parameters():
        if name in rounded:
            matrices = weight.data.mT if family == "gpt_oss" and weight.ndim == 3 else weight.data
            packed = quantize_4bit(matrices.contiguous(), quant_type="nf4", compress_statistics=True)
            matrices.copy_(dequantize(*packed))
    learner.compute_gradients(samples)
    assert gap(gradients(learner.policy.model), plain_gradients(twin, samples)[1]) < 1e-4
    assert not any("router" in name or ".gate." in name for name in learner.weights)


@pytest.mark.parametrize("double_quant", [False, True])
def test_a_stack_with_more_values_than_bitsandbytes_can_count_is_handled_in_pieces(double_quant, monkeypatch):
    given = torch.randn(5, 101, 72), SimpleNamespace(is_transposed=False), double_quant
    whole = four_bit_experts(*given)
    expected = dequantize(whole.packed, whole.quant_state)

    def limited(function, values_in_an_element):
        def call(tensor, *others, **named):
            assert tensor.numel() * values_in_an_element <= 2**15
            return function(tensor, *others, **named)

        return call

    monkeypatch.setattr(functional, "quantize_4bit", limited(functional.quantize_4bit, 1))
    monkeypatch.setattr(functional, "dequantize_4bit", limited(functional.dequantize_4bit, 2))
    monkeypatch.setattr(quantizing, "_MOST_VALUES", 2**15)
    monkeypatch.setattr(quantizing, "_PIECE", 2**14)
    pieces = four_bit_experts(*given)
    assert torch.equal(pieces.packed, whole.packed) and pieces.quant_state == whole.quant_state
    assert torch.equal(dequantize(pieces.packed, pieces.quant_state), expected)
    for start, stop in ((0, 1), (16001, 17001), (33333, expected.numel())):
        assert torch.equal(dequantize_span(whole.packed, whole.quant_state, start, stop), expected.view(-1)[start:stop])


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@torch.no_grad()
def test_a_single_token_dequantizes_only_the_experts_that_it_chose(family, monkeypatch):
    core = make_learner(save_tiny_model("model", family, initializer_range=0.1), "qlora").policy.core
    layer = core.get_submodule(next(name for name, _ in core.named_modules() if name.endswith(".experts")))
    given = torch.randn(3, core.config.hidden_size), torch.tensor([[3, 1], [0, 1], [2, 0]]), torch.rand(3, 2)
    expected, spans = layer(*given)[:1], []
    monkeypatch.setattr(experts, "dequantize", None)
    monkeypatch.setattr(experts, "dequantize_span", lambda *span: spans.append(span[2:]) or dequantize_span(*span))
    torch.testing.assert_close(layer(*(tensor[:1] for tensor in given)), expected)
    assert [start // (stop - start) for start, stop in spans] == [1, 3, 1, 3]


def test_a_deep_model_with_shared_experts_keeps_its_shape_in_stock_peft():
    folder = save_tiny_model("model", "glm4_moe", num_hidden_layers=5)
    usual = ["q_proj", "gate_proj", "up_proj", "down_proj"]
    for rank, targets in ((0, "all-linear"), (3, "all-linear"), (0, usual), (3, usual)):
        learner = make_learner(folder, tuning={"expert_rank": rank, "targets": targets, "dropout": 0.1})
        assert expert_rank_of(learner.policy.model) == rank
        twin = stock_twin(learner, folder, f"adapter-{rank}")
        theirs = {name: weight.shape for name, weight in twin.named_parameters() if weight.requires_grad}
        assert theirs == {name: weight.shape for name, weight in learner.weights.items()}


@pytest.mark.parametrize(
    ("keys", "rank"),
    [
        ("", 8),
        ("tuning.rank=1", 1),
        ("tuning.expert_rank=0", 0),
        ("tuning.targets=[q_proj]", 0),
        ("tuning.targets=[q_proj] tuning.expert_rank=3 tuning.dropout=0.1", 3),
    ],
)
def test_the_experts_rank(keys, rank, unplanned):
    train(save_tiny_model("model", "qwen3_moe"), "train.steps=1", *keys.split())
    assert expert_rank() == rank


def test_the_rank_follows_a_starting_adapter_and_needs_experts(tiny_model):
    model = save_tiny_model("model", "qwen3_moe")
    train(model, "train.steps=1", "tuning.expert_rank=3", output="first")
    train(model, "train.steps=1", "tuning.adapter=first")
    assert expert_rank() == 3 == snugfit.load_recipe("run/recipe.yaml").tuning.expert_rank
    with pytest.raises(InputError, match=r"but tuning\.adapter has 3"):
        train(model, "tuning.adapter=first", "tuning.expert_rank=4", output="other")
    with pytest.raises(InputError, match="this model has none"):
        train(tiny_model, "tuning.expert_rank=4", output="dense")


def test_experts_can_stay_unadapted_and_unquantized(cli):
    words = job(save_tiny_model("model", "qwen3_moe"), "train.steps=1", "tuning.method=qlora")
    assert cli("train", *words).code == 0
    stored = yaml.safe_load(Path("run/recipe.yaml").read_text())
    assert (stored["tuning"].pop("expert_rank"), stored["tuning"].pop("quantize_experts")) == (8, True)
    done = cli("train", *words, "output=again", "tuning.expert_rank=0", "tuning.quantize_experts=false")
    assert done.code == 0 and "warning" not in done.err and expert_rank("again") == 0
    now, then = (record(run)["plan"]["breakdown"] for run in ("run", "again"))
    # Its 2 layers have 4 experts, each of 3 matrices of 32 by 64, which stay in fp32.
    assert (then["weights"] - then["gradients"]) - (now["weights"] - now["gradients"]) > 3.3 * 2 * 4 * 3 * 32 * 64
    assert record("again")["plan"]["settings"]["quantize_experts"] is False
