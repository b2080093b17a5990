"""The fast decoder gives a model's own logits, in few operations, however its sequences begin, fork and end."""

import random
from collections import Counter
from dataclasses import replace

import peft
import pytest
import torch
from oracle import make_learner
from tiny import VOCABULARY, save_tiny_model, tiny_config, tiny_tokenizer
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from snugfit.data.rendering import Renderer
from snugfit.model.cpu_matmuls import CpuMatmuls
from snugfit.model.devices import find_device
from snugfit.sampling.decoding import joined_linears, slots
from snugfit.sampling.decoding.decoder import Decoder
from snugfit.sampling.decoding.slots import SlotBatch
from snugfit.sampling.decoding.trusting import decoding_gap
from snugfit.sampling.local import LocalSampler
from snugfit.sampling.sampler import SamplingSettings

CPU = find_device(on_cpu=True)


def adapted(family="qwen3", targets="all-linear", **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(family, initializer_range=0.2, **changes))
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.data += 0.2 * torch.randn_like(weight) + 0.1 * name.endswith("bias")
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config).eval().get_base_model()


def count_tokens(model):
    counts = []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: counts.append(ids[0].numel()))
    return counts


@pytest.mark.parametrize("keeps_finished", [False, True])
@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_sequences_that_begin_fork_and_end_at_random_keep_their_own_logits(seed, keeps_finished, monkeypatch):
    monkeypatch.setattr(slots, "_WORTH_SHARING", 3)
    monkeypatch.setattr(slots, "PREFILL_TOKENS", 7)
    model, draw = adapted(["qwen3", "qwen2-window", "mistral"][seed]), random.Random(seed)
    batch, running, seen = SlotBatch(model, CPU, 5, 80, False, keeps_finished), {}, [()]
    for _ in range(15):
        branches = [(row, token) for row in running for token in draw.sample(range(9), draw.choice([0, 1, 1, 2]))][:5]
        starts = [
            draw.choice(seen)[: draw.choice([4, 60])] for _ in range(draw.randint(not branches, 5 - len(branches)))
        ]
        prompts = list({(*start, *draw.choices(range(9), k=draw.randint(not start, 6))) for start in starts})
        logits, rows = batch.step(branches, prompts)
        running = dict(zip(rows, [*((*running[row], token) for row, token in branches), *prompts], strict=True))
        assert sorted(rows) == list(range(len(rows)))
        seen += running.values()
        for row, ids in running.items():
            torch.testing.assert_close(logits[row], model(torch.tensor([ids])).logits[0, -1], atol=2e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
@pytest.mark.parametrize("targets", [["v_proj", "up_proj"], ["embed_tokens", "lm_head", "o_proj"]])
def test_any_layers_may_have_adapters(targets):
    assert decoding_gap(adapted("qwen2", targets), CPU, graphs=False) < 1e-5


@pytest.mark.parametrize(("method", "precision", "gap"), [("qlora", "fp32", 1e-5), ("lora", "bf16", 0.03)])
def test_a_learner_is_decoded_in_its_own_types(method, precision, gap, tmp_path):
    learner = make_learner(save_tiny_model(tmp_path, initializer_range=0.1), method, precision=precision)
    assert decoding_gap(learner.policy.core, CPU, graphs=False) < gap


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
@pytest.mark.parametrize("rows", [(range(2, 129), range(129)), ((), range(2, 129)), ((), range(2, 3))])
def test_each_matmul_for_an_x86_cpu_gives_the_same_logits(rows, monkeypatch):
    for name, value in zip(("_FEWEST_WEIGHTS", "_ROWS_FOR_SLOW_MKL", "_ROWS_FOR_ONEDNN"), (0, *rows), strict=True):
        monkeypatch.setattr(joined_linears, name, value)
    assert decoding_gap(adapted(), replace(CPU, cpu_matmuls=CpuMatmuls(onednn_for_few_rows=True)), graphs=False) < 1e-5


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
@torch.no_grad()
def test_a_step_of_28_adapted_layers_takes_at_most_1000_operations_and_reads_nothing_back(family):
    operations = Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
            operations[operation.overloadpacket.__name__] += 1
            return operation(*args, **(kwargs or {}))

    feed, run = Decoder(adapted(family, num_hidden_layers=28), CPU, 8, 16).prepare_step(8, 16)
    with Counting():
        feed([5] * 8, [3] * 8)
        run()
    assert 28 * 20 < operations.total() <= 1000
    assert not {"_local_scalar_dense", "nonzero", "equal", "cat"} & set(operations)


def test_a_waiting_prompt_takes_the_place_of_one_that_has_ended():
    model, renderer = adapted(), Renderer(tiny_tokenizer())
    sampler, counts, limits = LocalSampler(model, renderer, batch_size=2), count_tokens(model), [12, 3, 3, 3, 3]
    answers = dict(sampler.as_finished([[10 + row] for row in range(5)], SamplingSettings(12), limits=limits))
    assert [len(answers[row].ids) for row in range(5)] == limits and counts == [2] * 12


def test_a_shared_system_prompt_is_computed_once():
    model, system = adapted(), list(range(100, 150))
    counts = count_tokens(model)
    LocalSampler(model, Renderer(tiny_tokenizer())).sample([[*system, 5, row] for row in range(4)], SamplingSettings(1))
    assert sum(counts) == len(system) + 1 + 4


def test_a_later_turn_computes_only_its_new_tokens():
    model = adapted()
    sampler = LocalSampler(model, Renderer(tiny_tokenizer(), model_ends=range(0, VOCABULARY, 8)))
    prompts, settings, seeds = [list(range(row, row + 9)) for row in range(10, 16)], SamplingSettings(30, 1.0), range(6)
    with sampler.keeping_cache():
        first = sampler.sample(prompts, settings, seeds)
        again = [[*prompt, *answer.ids, 5, 6, 7] for prompt, answer in zip(prompts, first, strict=True)]
        limits, counts = [2] * 6, count_tokens(model)
        second = dict(sampler.as_finished(again, settings, seeds, limits))
    assert len({len(answer.ids) for answer in first}) > 2 and counts[:2] == [6 * 3, 6]
    fresh = dict(sampler.as_finished(again, settings, seeds, limits))
    assert all(second[row].logprobs == pytest.approx(fresh[row].logprobs, abs=1e-4) for row in range(6))
