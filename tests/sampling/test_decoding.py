"""The fast decoder gives a model's own logits, in few operations, however its sequences begin, fork and end."""

import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from oracle import make_learner
from sampled_models import adapted, count_tokens
from tiny import (
    CURRENT_FAMILIES,
    NEW_FAMILIES,
    save_tiny_model,
    stock_model,
    tiny_config,
    tiny_tokenizer,
)
from torch.utils._python_dispatch import TorchDispatchMode

from snugfit.data.rendering import Renderer
from snugfit.model.cpu_matmuls import CpuMatmuls
from snugfit.model.devices import Device, find_device
from snugfit.model.kernel_choice import Kernels
from snugfit.model.loading import load_for_inference
from snugfit.runs import find_model
from snugfit.sampling.decoding import operations, slots
from snugfit.sampling.decoding.decoder import Decoder, fastest_way
from snugfit.sampling.decoding.slots import SlotBatch
from snugfit.sampling.decoding.trusting import decoding_gap, trusted_way
from snugfit.sampling.local import LocalSampler
from snugfit.sampling.sampler import SamplingSettings

CPU = find_device(on_cpu=True)


@pytest.mark.parametrize("keeps_finished", [False, True])
@pytest.mark.parametrize(
    ("seed", "family"), list(enumerate(["qwen3", "qwen2-window", "mistral", "qwen3_5", "qwen3_5"]))
)
@torch.no_grad()
def test_sequences_that_begin_fork_and_end_at_random_keep_their_own_logits(seed, family, keeps_finished, monkeypatch):
    monkeypatch.setattr(slots, "_WORTH_SHARING", 3)
    monkeypatch.setattr(slots, "PREFILL_TOKENS", 7)
    model, draw = adapted(family), random.Random(seed)
    batch, running, seen = SlotBatch(model, CPU, 5, 80, False, keeps_finished), {}, [()]
    if seed % 2 == 0:  # Steps are padded with idle rows, as for a CUDA graph.
        batch._graphs = SimpleNamespace(replaying=lambda run: run)
    for _ in range(15):
        branches = [(row, token) for row in running for token in draw.sample(range(9), draw.choice([0, 1, 1, 2]))][:5]
        starts = [
            draw.choice(seen)[: draw.choice([4, 60])] for _ in range(draw.randint(not branches, 5 - len(branches)))
        ]
        prompts = list({(*start, *draw.choices(range(9), k=draw.randint(not start, 6))) for start in starts})
        if keeps_finished:
            batch.paused |= {draw.randrange(4): row for row in running if draw.random() < 0.5}
        logits, rows = batch.step(branches, prompts, dict(zip(draw.sample(range(5), 5), prompts, strict=False)))
        running = dict(zip(rows, [*((*running[row], token) for row, token in branches), *prompts], strict=True))
        assert sorted(rows) == list(range(len(rows)))
        seen += running.values()
        for row, ids in running.items():
            torch.testing.assert_close(logits[row], model(torch.tensor([ids])).logits[0, -1], atol=2e-4, rtol=1e-4)


@torch.no_grad()
def test_no_paused_episode_loses_its_cache_however_the_others_come_and_go():
    model, draw = adapted("qwen3_5"), random.Random(0)
    counts, batch = count_tokens(model), SlotBatch(model, CPU, 4, 200, False, keeps_finished=True)
    read, running = {episode: (10 + episode,) for episode in range(4)}, {}
    for _ in range(80):
        for episode in [episode for episode in running if draw.random() < 0.5]:
            batch.paused[episode] = running.pop(episode)
        away = [episode for episode in read if episode not in running]
        back = draw.sample(away, draw.randint(not running, len(away)))
        read |= {episode: (*read[episode], 5) for episode in [*running, *back]}
        resumed = {episode: read[episode] for episode in back}
        rows = batch.step([(row, 5) for row in running.values()], list(resumed.values()), resumed)[1]
        running = dict(zip([*running, *back], rows, strict=True))
    assert sum(counts) == sum(map(len, read.values()))


QUICK = "qwen3_5", "qwen3_moe", "gpt_oss", "gemma4-shared-keys", "granite"


@pytest.mark.parametrize(
    "family",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CURRENT_FAMILIES | NEW_FAMILIES],
)
def test_greedy_tokens_and_their_log_probabilities_are_those_of_generate(family, monkeypatch):
    monkeypatch.setattr(slots, "PREFILL_TOKENS", 50)
    folder = save_tiny_model("model", family, initializer_range=0.2)
    model, stock = load_for_inference(find_model(str(folder)), dtype=torch.float32), stock_model(folder)
    # Latent attention is left to its own cache, which is far smaller.
    assert trusted_way(model, CPU, ()) == ("plain" if family == "glm4_moe_lite" else "decoder")
    prompts = [list(range(10, 90)), [40, 41, 42], [50]]
    answers = LocalSampler(model, Renderer(tiny_tokenizer())).sample(prompts, SamplingSettings(10))
    for prompt, answer in zip(prompts, answers, strict=True):
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        expected = stock.generate(torch.tensor([prompt]), max_new_tokens=10, **options)
        assert answer.ids == expected.sequences[0, len(prompt) :].tolist()
        log_probs = torch.cat(expected.logits).log_softmax(-1).max(-1).values
        assert answer.logprobs == pytest.approx(log_probs.tolist(), abs=2e-4)


@pytest.mark.parametrize(
    ("family", "card", "plain", "way"),
    [
        ("qwen3_5", (7, 5), (), "graphs"),
        ("qwen3_moe", (9, 0), (), "graphs"),
        ("qwen3_moe", (8, 0), (), "graphs"),
        ("qwen3_5_moe", (12, 0), (), "graphs"),
        ("qwen3_moe", (7, 5), (), "decoder"),
        ("qwen3_moe", (9, 0), ("experts",), "decoder"),
        ("llama", (9, 0), ("graphs",), "decoder"),
        ("llama", (9, 0), ("packing",), "plain"),
        ("mamba2", (9, 0), (), "plain"),
    ],
)
def test_a_graph_is_used_only_where_no_step_waits_for_the_card(family, card, plain, way):
    assert fastest_way(tiny_config(family), Kernels(Device.cuda("a card", card), torch.bfloat16, plain), True) == way


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
@pytest.mark.parametrize("targets", [["v_proj", "up_proj"], ["embed_tokens", "lm_head", "o_proj"]])
def test_any_layers_may_have_adapters(targets):
    assert decoding_gap(adapted("qwen2", targets), CPU, graphs=False) < 1e-5


@pytest.mark.parametrize(
    ("family", "method", "precision", "gap"),
    [
        ("llama", "qlora", "fp32", 1e-5),
        ("llama", "lora", "bf16", 0.03),
        ("gpt2", "qlora", "fp32", 1e-5),
        ("qwen3_moe", "qlora", "fp32", 1e-5),
        ("qwen3_moe", "lora", "fp16", 0.01),
        ("qwen3_5", "lora", "bf16", 0.05),
        ("qwen3_next", "lora", "fp16", 0.01),
        ("gemma4-moe", "lora", "fp16", 0.01),
        ("gpt_oss", "lora", "fp16", 0.01),
    ],
)
def test_a_learner_is_decoded_in_its_own_types(family, method, precision, gap, tmp_path):
    learner = make_learner(save_tiny_model(tmp_path, family, initializer_range=0.1), method, precision=precision)
    assert decoding_gap(learner.policy.core, CPU, graphs=False) < gap


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
@pytest.mark.parametrize("rows", [(range(2, 129), range(129)), ((), range(2, 129)), ((), range(2, 3))])
def test_each_matmul_for_an_x86_cpu_gives_the_same_logits(rows, monkeypatch):
    for name, value in zip(("_FEWEST_WEIGHTS", "_ROWS_FOR_SLOW_MKL", "_ROWS_FOR_ONEDNN"), (0, *rows), strict=True):
        monkeypatch.setattr(operations, name, value)
    assert decoding_gap(adapted(), replace(CPU, cpu_matmuls=CpuMatmuls(onednn_for_few_rows=True)), graphs=False) < 1e-5


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
@torch.no_grad()
def test_a_step_of_28_adapted_layers_takes_at_most_50_kernels_each_and_reads_nothing_back(family):
    counts = Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
            if not operation.is_view:
                counts[operation.overloadpacket.__name__] += 1
            return operation(*args, **(kwargs or {}))

    feed, run = Decoder(adapted(family, num_hidden_layers=28), CPU, 8, 16).prepare_step(8, 16)
    run()  # The first step prepares the weights.
    with Counting():
        feed([5] * 8, [3] * 8)
        run()
    assert 28 * 20 < counts.total() <= 28 * 50
    assert not {"_local_scalar_dense", "nonzero", "equal"} & set(counts) and counts["cat"] < 28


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
