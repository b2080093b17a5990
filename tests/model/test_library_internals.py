"""A failure here means that torch or transformers has changed an internal that model/library_internals.py uses."""

import importlib
import inspect

import pytest
import torch
from tiny import tiny_config
from torch.nn import functional
from transformers import AutoModelForCausalLM

from snugfit.model import library_internals as internals
from snugfit.model.quantizing import stacked_experts
from snugfit.model.wrappers import empty_model

CHANGED = "a library has changed an internal: update snugfit/model/library_internals.py"


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, msg=lambda detail: f"{CHANGED}\n{detail}")


def test_functions_that_act_on_lists_of_tensors():
    tensors, ends = [torch.tensor([3.0, 4.0]), torch.tensor([-2.0])], [torch.tensor([5.0, 4.0]), torch.tensor([0.0])]
    assert [float(norm) for norm in internals.norm_of_each(tensors, dtype=torch.float32)] == [5, 2], CHANGED
    internals.move_all_towards(tensors, ends, 0.5)
    internals.multiply_all(tensors, 2.0)
    assert [tensor.tolist() for tensor in tensors] == [[8, 8], [-2]], CHANGED
    internals.copy_all(halves := [tensor.new_empty(len(tensor), dtype=torch.float16) for tensor in tensors], tensors)
    assert [tensor.tolist() for tensor in halves] == [[8, 8], [-2]], CHANGED
    internals.zero_all(tensors)
    assert not torch.cat(tensors).any(), CHANGED


def test_the_int8_matmul_gives_exact_sums_for_either_layout():
    left, right = torch.randint(-127, 128, (2, 64, 64), dtype=torch.int8, generator=torch.Generator().manual_seed(0))
    left[0] = right[0] = right[:, 0] = 127  # A kernel that adds in 16 bits would saturate here.
    for matrix in (right, right.T):
        assert torch.equal(internals.int8_matmul(left, matrix), left.int() @ matrix.int()), CHANGED


def test_the_cpus_flash_attention_returns_and_takes_the_logarithm_of_each_sum():
    torch.manual_seed(0)
    query, key, value = inputs = [torch.randn(1, 2, 5, 8, requires_grad=True) for _ in range(3)]
    scores, grad = query @ key.mT / 8**0.5, torch.randn(1, 2, 5, 8)
    expected = scores.softmax(-1) @ value
    with torch.no_grad():
        output, log_sums = internals.cpu_flash_attention(query, key, value)
        grads = internals.cpu_flash_attention_backward(grad, query, key, value, output, log_sums, 0.0, False)
    assert_close((output, log_sums), (expected, scores.logsumexp(-1)))
    assert_close(grads, torch.autograd.grad(expected, inputs, grad))


def test_the_fused_attention_kernels_have_these_names_and_return_tuples():
    importlib.import_module("torch.nn.attention.varlen")
    for name in internals.FUSED_ATTENTION_KERNELS:
        operation = getattr(torch.ops.torch_attn if "varlen" in name else torch.ops.aten, name)
        assert len(operation.default._schema.returns) > 1, CHANGED


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
def test_onednns_linear_layer():
    arguments = torch.randn(3, 4), torch.randn(5, 4), torch.randn(5)
    assert_close(internals.onednn_linear(*arguments), functional.linear(*arguments))


def test_a_marked_tensor_is_compiled_once_for_all_lengths():
    graphs = []
    double = torch.compile(lambda x: 2 * x, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph)
    for length in (3, 7):
        internals.compile_for_any_length(tensor := torch.ones(length, 2))
        double(tensor)
    assert len(graphs) == 1, CHANGED


def test_a_function_can_be_compiled_for_many_shapes():
    graphs = []
    triple = torch.compile(lambda x: 3 * x, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph)
    with internals.allowing_many_compilations():
        for width in range(2, 14):
            triple(torch.ones(width))
    assert len(graphs) == 12, CHANGED


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_model_says_which_attention_it_uses(implementation):
    model = AutoModelForCausalLM.from_config(tiny_config(), attn_implementation=implementation)
    assert internals.uses_sdpa(model) == (implementation == "sdpa"), CHANGED


def test_a_model_names_the_modules_that_stay_in_fp32():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(tiny_config("gpt_oss", num_local_experts=2, num_key_value_heads=2))
    assert "input_layernorm" in internals.modules_kept_in_fp32(model, torch.float16), CHANGED
    assert not internals.modules_kept_in_fp32(model, torch.bfloat16), CHANGED


def test_stacked_experts_are_found_and_have_their_gate():
    (experts, _) = stacked_experts(AutoModelForCausalLM.from_config(tiny_config("qwen3_moe"))).values()
    gate, up = torch.randn(2, 3, 4)
    assert_close(internals.apply_experts_gate(experts, torch.cat([gate, up], dim=1)), functional.silu(gate) * up)
    assert (experts.is_transposed, experts.has_bias) == (False, False), CHANGED


def test_the_optional_recurrence_kernel_can_be_left_out():
    model = AutoModelForCausalLM.from_config(tiny_config("qwen3_next"))
    with internals.without_optional_recurrence_kernel(model):
        function = inspect.getmodule(model).torch_chunk_gated_delta_rule
        assert function.__code__.co_filename.endswith("modeling_qwen3_next.py"), CHANGED


def test_both_forms_of_the_delta_rule_are_found_and_put_back():
    model = AutoModelForCausalLM.from_config(tiny_config("qwen3_next"))
    names, before = vars(inspect.getmodule(model)), vars(inspect.getmodule(model)).copy()
    with internals.without_optional_recurrence_kernel(model):
        changed = {name for name in before if names[name] is not before[name]}
    assert changed == {"torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"}, CHANGED
    assert all(names[name] is before[name] for name in changed)


def test_expandable_segments_can_be_switched_at_any_time():
    if not (settings := getattr(torch._C, "_accelerator_getAllocatorSettings", None)):
        pytest.skip("this torch does not show its allocator's settings")
    for is_on in (True, False):
        internals.set_expandable_segments(is_on)
        assert settings() == f"expandable_segments:{is_on}", CHANGED


def test_edited_stop_tokens_survive_saving_and_loading():
    model = AutoModelForCausalLM.from_config(tiny_config())
    assert model.generation_config._from_model_config, CHANGED
    model.generation_config.eos_token_id = [2, 7]
    internals.mark_as_edited(model.generation_config)
    model.save_pretrained("model")
    loaded = AutoModelForCausalLM.from_pretrained("model").generation_config
    assert (loaded.eos_token_id, loaded._from_model_config) == ([2, 7], False), CHANGED


def test_the_allocators_peak_is_measured_in_silence(capfd):
    assert internals.peak_bytes_of(lambda: [len(torch.empty(size)) for size in (100, 300, 200)]) == 1200, CHANGED
    assert capfd.readouterr() == ("", "") and internals.onednn_multiplies(torch.bfloat16) in (True, False), CHANGED


def test_transformers_says_whose_attention_can_be_replaced():
    answers = [internals.takes_attention_interface(empty_model(tiny_config(name))) for name in ("llama", "bloom")]
    assert answers == [True, False]


def test_peft_says_which_modules_it_refuses():
    mamba, llama = (empty_model(tiny_config(name)) for name in ("mamba2", "llama"))
    assert internals.peft_refuses(mamba, "out_proj")
    assert not internals.peft_refuses(mamba, "in_proj") and not internals.peft_refuses(llama, "out_proj")
