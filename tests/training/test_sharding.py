"""Every objective learns on two sharded processes what it learns on one, and they run out of memory together."""

import pickle
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from oracle import gap
from runs import flat, job, record, run_on_two, some_rows, steps, train, weights
from tiny import read_jsonl, save_tiny_model, write_jsonl

from snugfit.planning.savings.saving import Limits
from snugfit.recipe.schema import Fit
from snugfit.sampling.decoding import trusting
from snugfit.step.settings import Settings
from snugfit.training.sharded_work import ending_error

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface"),
    pytest.mark.slow,
]

REWARDS = """
def letters(completion):
    return sum(map(str.isalpha, completion)) / max(1, len(completion)), "Write more letters."

def fragile(completion, prompt):
    return len(completion) / ("task 1" not in prompt)
"""
PROMPTS = [{"prompt": "add " * (7 * (n % 3)) + f"task {n}"} for n in range(7)]
PAIRS = [row | {"chosen": f"return {n}\n" * (1 + n), "rejected": f"print({n})"} for n, row in enumerate(PROMPTS)]
ROWS = {"sft": some_rows(7), "sdft": some_rows(7), "dpo": PAIRS, "grpo": PROMPTS, "sdpo": PROMPTS}
REWARDED = "objective.reward=rewards.py:letters objective.group_size=3 objective.max_new_tokens=8"
KEYS = {
    "sft": "",
    "dpo": "",
    "grpo": f"{REWARDED} objective.beta=0.5",
    "sdpo": f"{REWARDED} objective.teacher_rate=0.5",
    "sdft": "objective.max_new_tokens=8 objective.teacher_rate=0.5",
}
# The steps have three rows, three and one, so the processes' shares are never equal.
USUAL = "train.batch_size=3 train.steps=4 train.eval_every=2 data.validation=held-out.jsonl fit.micro_batch_tokens=96"
SHARDED = "fit.sharding=shard"
# One token in eight ends a response, so responses end at different times. Tokens are drawn by the Gumbel-max trick. The
# sampler's own draw from cumulative probabilities is hundreds of times likelier to be changed by a rounding error.
SAME_SAMPLES = """
import torch
from snugfit.data.rendering import Renderer
from snugfit.sampling import local
patch(Renderer, "stop_ids", property(lambda _: list(range(2, 384, 8)), lambda *_: None))

def draw(logits, answers, settings):
    for log_probs, answer in zip(local.log_softmax(logits, settings.temperature or 1.0), answers):
        noise = torch.empty_like(log_probs).exponential_(generator=answer.generator).log()
        answer.ids.append(int((log_probs - noise * bool(settings.temperature)).argmax()))
        answer.logprobs.append(float(log_probs[answer.ids[-1]]))
patch(local, "_draw", draw)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), initializer_range=0.2)


@pytest.fixture
def on_two(some_plan, unplanned, monkeypatch):
    # A sharded model is sampled with its own code. One process does the same here, so that both get the same samples.
    monkeypatch.setattr(trusting, "fastest_way", lambda *_, **__: "plain")
    Path("rewards.py").write_text(REWARDS)
    exec(SAME_SAMPLES, {"patch": partial(monkeypatch.setattr, raising=False)})

    def run(words, first="", second=""):
        return run_on_two(some_plan, words, before=[f"patch = setattr{SAME_SAMPLES}{code}" for code in (first, second)])

    return run


def keys_of(name, *more):
    write_jsonl("rows.jsonl", ROWS[name])
    write_jsonl("held-out.jsonl", [row | {"prompt": "held out"} for row in ROWS[name][:1]])
    return " ".join([f"objective.name={name}", KEYS[name], USUAL, *more]).split()


def assert_same_as_alone(tolerance=1e-4):
    lines = [read_jsonl(f"{run}/metrics.jsonl") for run in ("run", "alone")]
    for key in ["loss", "grad_norm", "tokens", "reward", "kl", "margin", "validation_loss", "validation_reward"]:
        found, expected = ([line[key] for line in run if line.get(key) is not None] for run in lines)
        assert found == pytest.approx(expected, rel=tolerance, abs=1e-6), key
    assert any(line["grad_norm"] for line in steps())
    assert gap(flat(weights()), flat(weights("alone"))) < tolerance


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("name", ["dpo", "grpo", "sdpo", "sdft"])
def test_a_sharded_run_learns_what_one_process_does_and_resumes_on_one(name, method, model, on_two, cli):
    keys = keys_of(name, f"tuning.method={method}")
    train(model, *keys, output="alone")
    stopping = """
from snugfit.training.stopping import Stopping
calls = iter(range(1, 99))
Stopping.out_of_time = lambda _, seconds: seconds > 0 and next(calls) == 3
"""
    assert on_two(job(model, *keys, SHARDED, "train.time_limit=1h"), stopping)[0] == [4, 4]
    assert record()["fit"]["sharding"] == "shard"
    assert "Resuming from step 3" in cli("train", *job(model, *keys)).err
    assert_same_as_alone()
    assert name == "dpo" or any(0 < line["truncated_share"] < 1 for line in steps())


@pytest.mark.parametrize(
    ("family", "name", "learning", "fit"),
    [
        ("llama", "grpo", "tuning.method=qlora", "fit.sampling_batch=2 fit.recompute_layers=1"),
        ("qwen3_moe", "sdft", "tuning.method=qlora", "fit.gather_to_sample=true"),
        ("qwen2", "sdft", "tuning.method=full objective.generate_from_teacher=true", "fit.gather_to_sample=true"),
        ("llama", "sdpo", "tuning.method=full", "fit.offload_optimizer=true fit.recompute_layers=2"),
        ("llama", "dpo", "tuning.targets=[q_proj,lm_head]", ""),
        # On the plain path, each pair takes two forward passes.
        ("olmo", "dpo", "tuning.method=full fit.plain_kernels=packing", ""),
        ("olmo", "sdft", "tuning.method=full", ""),
    ],
)
def test_other_models_and_settings(family, name, learning, fit, on_two):
    model = save_tiny_model(Path("model").absolute(), family, intermediate_size=96, initializer_range=0.2)
    train(model, *keys_of(name, learning), output="alone")
    assert on_two(job(model, *keys_of(name, learning, fit, SHARDED)))[0] == [0, 0]
    assert_same_as_alone()


@pytest.mark.parametrize(
    ("family", "name", "int8"), [("qwen3_moe", "sft", "all"), ("llama", "sdft", "all"), ("llama", "dpo", "backward")]
)
def test_a_sharded_run_in_int8_learns_what_one_process_does(family, name, int8, on_two):
    shape = {"intermediate_size": 128, "moe_intermediate_size": 64, "initializer_range": 0.1}
    model, keys = save_tiny_model(Path("model").absolute(), family, **shape), keys_of(name, f"train.int8={int8}")
    train(model, *keys, output="alone")
    assert on_two(job(model, *keys, SHARDED, "fit.recompute_layers=1"))[0] == [0, 0]
    assert_same_as_alone(tolerance=0.02)  # A shared prefix's gradient is rounded apart in each process.


def test_sharded_qlora_starts_from_an_adapter_which_is_its_reference(model, on_two):
    train(model, *keys_of("sft", "train.learning_rate=1e-2"), output="start")
    keys = keys_of("dpo", "tuning.method=qlora tuning.adapter=start")
    train(model, *keys, output="alone")
    assert on_two(job(model, *keys, SHARDED))[0] == [0, 0]
    assert_same_as_alone()


def test_no_process_holds_the_whole_of_a_4_bit_model_while_it_loads(on_two):
    shape = {"num_hidden_layers": 16, "num_experts": 8, "moe_intermediate_size": 128}
    model = save_tiny_model(Path("model").absolute(), "qwen3_moe", **shape)
    # On a CPU, quantizing needs temporaries as large as this small model, so only the 4-bit bytes are counted.
    measuring = """
import gc, os, torch
from snugfit.model.quantized_shards import QuantizedShards
def measured(method):
    def call(*given):
        tensors = [one for one in gc.get_objects() if type(one) in (torch.Tensor, torch.nn.Parameter)]
        storages = [one.untyped_storage() for one in tensors if one.dtype == torch.uint8 and not one.is_meta]
        with open(f"held-{os.environ['RANK']}", "a") as file:
            print(sum({one.data_ptr(): one.nbytes() for one in storages}.values()), file=file)
        return method(*given)
    return call
QuantizedShards.receive = measured(QuantizedShards.receive)
"""
    words = job(model, *keys_of("sft", "tuning.method=qlora train.steps=1", SHARDED))
    assert on_two(words, measuring, measuring)[0] == [0, 0]
    experts_in_4_bits = 16 * 8 * 3 * 64 * 128 // 2
    for rank in "01":
        assert 0.5 < max(map(int, Path(f"held-{rank}").read_text().split())) / experts_in_4_bits < 0.65


def test_a_sharded_teacher_of_16_bit_weights_resumes_exactly(model, on_two):
    keys = keys_of("sdft", "tuning.method=full train.precision=bf16-pure train.steps=2", SHARDED)
    assert on_two(job(model, *keys, output="unbroken"))[0] == [0, 0]
    assert on_two(job(model, *keys, "train.time_limit=0.001s"))[0] == [4, 4]
    assert on_two(job(model, *keys))[0] == [0, 0]
    assert torch.equal(flat(weights()), flat(weights("unbroken")))


@pytest.mark.parametrize("gather", ["true", "false"])
def test_a_sharded_run_scores_tasks_with_the_answers_of_one_process(gather, model, on_two):
    write_jsonl("tasks.jsonl", [{"task_id": n, "prompt": f"task {n}", "tests": "assert True"} for n in range(3)])
    keys = keys_of("sft", "eval.tasks=tasks.jsonl eval.max_new_tokens=6 train.learning_rate=1e-2")
    train(model, *keys, output="alone")
    assert on_two(job(model, *keys, SHARDED, f"fit.gather_to_sample={gather}"))[0] == [0, 0]
    before, after = ([read_jsonl(f"{run}/samples/tasks-step-{n}.jsonl") for run in ("run", "alone")] for n in (0, 4))
    assert before[0] == before[1] != after[0] == after[1]
    assert sum("pass_at_1" in line for line in read_jsonl("run/metrics.jsonl")) == 2


def test_a_reward_that_fails_in_one_process_ends_both_with_its_message(model, on_two):
    codes, outputs = on_two(job(model, *keys_of("grpo", "objective.reward=rewards.py:fragile", SHARDED)))
    assert codes == [2, 2] and "ZeroDivisionError" in outputs[0]


def out_of_memory(target, calls):
    """Code for a process to run first, which makes these `calls` of the function `target` run out of memory."""
    owner, _, name = target.rpartition(".")
    return f"""
import itertools, pkgutil, torch
owner, count = pkgutil.resolve_name({owner!r}), itertools.count(1)
own = getattr(owner, {name!r})
def failing(*given, **named):
    if next(count) in {calls}:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return own(*given, **named)
setattr(owner, {name!r}, failing)
"""


LAYER, BACKWARD = "snugfit.model.fused.layers.PackedLayer._attention", "snugfit.model.fused.layers.gated_backward"
SAMPLING = "transformers.models.llama.modeling_llama.LlamaAttention.forward"


@pytest.mark.parametrize(
    ("name", "method", "target", "call"),
    [
        ("sft", "full", BACKWARD, 4),  # The head and the layers above have gradients by then.
        ("sft", "qlora", "snugfit.model.lockstep._AfterAVote.allocate", 20),
        ("sdft", "full", LAYER, 13),  # The teacher's weights are swapped in at the time.
    ],
)
def test_when_one_process_runs_out_of_memory_both_repeat_the_step(name, method, target, call, model, on_two):
    keys = keys_of(name, f"tuning.method={method}")
    train(model, *keys, output="alone")
    codes, outputs = on_two(job(model, *keys, SHARDED), second=out_of_memory(target, [call]))
    assert codes == [0, 0] and "The same rows are tried again" in outputs[0]
    assert_same_as_alone()


@pytest.mark.parametrize(("gather", "calls"), [("false", [3]), ("true", [3, 4])])
def test_when_sampling_runs_out_of_memory_in_one_process_both_go_on(gather, calls, model, on_two):
    """One failure halves the sampler's batch. With a second, the sampler is down to one response and gives up."""
    train(model, *keys_of("grpo"), output="alone")
    failing = out_of_memory(SAMPLING, calls)
    codes, _ = on_two(job(model, *keys_of("grpo", SHARDED, f"fit.gather_to_sample={gather}")), second=failing)
    assert codes == [0, 0] and not record()["fit"]["gather_to_sample"]
    assert_same_as_alone()


def test_a_run_that_no_settings_help_is_saved_by_both_processes(model, on_two):
    codes, outputs = on_two(job(model, *keys_of("sft", SHARDED)), second=out_of_memory(BACKWARD, range(5, 999)))
    assert codes == [3, 3] and "no `fit` settings need less" in outputs[0]
    assert Path(f"run/checkpoints/step-{len(steps())}").is_dir()


def test_a_run_that_cannot_retry_goes_on_with_leaner_settings_when_the_command_is_repeated(model, unplanned):
    keys = keys_of("sft", "tuning.method=full")
    train(model, *keys, output="alone")
    older_torch = "from torch.distributed.fsdp import FSDPModule\ndel FSDPModule.reset_iter_state\n"
    words = job(model, *keys, SHARDED, "fit.recompute_layers=0")
    codes, outputs = run_on_two(None, words, before=[older_torch, older_torch + out_of_memory(BACKWARD, [1])])
    leaner = record()["fit"]
    assert codes == [3, 3] and "Run the same command again, which goes on with fit." in outputs[0]
    assert leaner["micro_batch_tokens"] < 96
    assert run_on_two(None, words)[0] == [0, 0] and record()["fit"] == leaner
    assert_same_as_alone()


def test_with_no_leaner_pass_left_a_run_on_cards_goes_on_with_its_shards_on_the_host():
    settings = Settings("full", "bf16", 1, 2, sharding="shard", count=2)
    limits = Limits(Fit(), layers=2, longest_row=64, is_packed=True, has_host=True)
    error = pickle.loads(pickle.dumps(ending_error("Step 3", settings, limits, None)))  # It travels between processes.
    assert error.leaner == replace(settings, offload_optimizer=True) and "fit.offload_optimizer=true" in str(error)
    assert ending_error("Step 3", error.leaner, limits, None).leaner is None
