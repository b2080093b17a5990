"""Whole runs that sample with vLLM. `make test-vllm` runs them against the real one, with SmolLM2."""

import json
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import peft
import psutil
import pytest
import runs
from oracle import random_ids
from runs import job, steps, train
from servers import REAL, log_probs, vllm_program, vllm_server
from tiny import read_jsonl, save_tiny_model, stock_model, write_jsonl

import snugfit
from snugfit.sampling.vllm_client import ServedWeights, VllmClient
from snugfit.training import loop

PROMPTS = [{"prompt": f"Count to {n}."} for n in range(12)]
SAMPLING = ["objective.max_new_tokens=8", "data.split=[1,0,0]", "train.batch_size=2", "train.steps=5"]
SAMPLING += ["train.eval_every=9", "train.learning_rate=2e-4", "data.system=Answer."]
GRPO = ["objective.name=grpo", "objective.reward=rewards.py:letters", "objective.group_size=4", *SAMPLING]
unplanned, slow = pytest.mark.usefixtures("unplanned"), pytest.mark.slow


def served(url):
    return ["objective.sampler=vllm", f"objective.sampler_url={url}"]


def assert_agrees(count=5, run="run"):
    gaps = [line["rollout_probs_diff_mean"] for line in steps(run)]
    print(f"rollout_probs_diff_mean: {max(gaps):.1e}")
    assert len(gaps) == count and max(gaps) < 1e-3
    assert any(line["grad_norm"] > 0 for line in steps(run))


@unplanned
def test_grpo_with_lora_validates_and_scores_tasks(model, url):
    tasks = write_jsonl("tasks.jsonl", [{"task_id": 1, "prompt": "Set x to 1.", "tests": "assert x == 1"}])
    more = "objective.temperature=0.7", f"eval.tasks={tasks}", "eval.max_new_tokens=6", "data.split=[0.8,0.2,0]"
    trained = train(model, *GRPO, *served(url), *more, rows=PROMPTS)
    assert_agrees()
    assert trained.validation_reward is not None
    locally = snugfit.evaluate("run", tasks=tasks, max_new_tokens=6)
    assert read_jsonl("run/samples/tasks-step-5.jsonl") == read_jsonl(locally.samples)
    assert len(VllmClient(url).models()) == 1 and not Path("run/.sampler").exists()


@slow
@unplanned
@pytest.mark.usefixtures("base_restored")
def test_grpo_with_full_tuning(model, url):
    train(model, *GRPO, *served(url), "tuning.method=full", "train.learning_rate=2e-5", rows=PROMPTS)
    assert_agrees()


@slow
@unplanned
def test_sdpo_with_parallel_tool_calls(model, url):
    tool = 'def add(n: int) -> int:\n    """Add.\n\n    Args:\n        n: A number.\n    """\n'
    Path("tools.py").write_text(
        tool + f'    open({str(Path("calls").absolute())!r}, "a").write(str(n))\n    return n\n'
    )
    schemas = snugfit.tasks.environments.toolbox.Toolbox((f"{Path('tools.py').absolute()}:add",)).schemas
    calls = [{"type": "function", "function": {"name": "add", "arguments": {"n": n}}} for n in (1, 2)]
    turns = [{"role": "user", "content": "Add."}, {"role": "assistant", "content": "", "tool_calls": calls}]
    turns += [{"role": "tool", "content": n} for n in "12"] + [{"role": "assistant", "content": "Done."}]
    learn = [f"train.steps={12 if REAL else 120}", f"train.learning_rate={1.5e-3 if REAL else 1e-2}"]
    common = "train.batch_size=1", "train.schedule=constant", "data.split=[1,0,0]", "data.system=Answer."
    train(model, *learn, *common, rows=[{"messages": turns, "tools": schemas}], output="sft")

    more = ["objective.name=sdpo", "objective.tools=tools.py:add", "objective.max_parallel_calls=2"]
    more += ["objective.group_size=2", "objective.max_new_tokens=250", "objective.max_turns=2", "tuning.adapter=sft"]
    more += ["objective.temperature=0.6", "train.learning_rate=1e-5"]
    train(model, *GRPO, *served(url), *common, *more, rows=[{"prompt": "Add."}])
    assert_agrees()
    assert min(map(Path("calls").read_text().count, "12")) >= 5
    assert any("Done" in one["text"] for line in read_jsonl("run/rollouts.jsonl") for one in line["responses"])


@slow
@pytest.mark.parametrize("from_teacher", [False, True])
@unplanned
def test_sdft(model, url, from_teacher):
    more = "objective.name=sdft", f"objective.generate_from_teacher={from_teacher}", "train.steps=3"
    train(model, *SAMPLING, *served(url), *more, rows=runs.some_rows())
    assert_agrees(3)


@unplanned
def test_distill_with_a_remote_teacher(model, url):
    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(stock_model(model), config).save_pretrained("teacher")
    client = VllmClient(url)
    client.post("/v1/load_lora_adapter", lora_name="teacher", lora_path=str(Path("teacher").absolute()))
    try:
        more = "objective.name=distill", "objective.teacher=openai:teacher", f"objective.teacher_url={url}/v1"
        train(model, *SAMPLING, *served(url), *more, "objective.temperature=0.8", rows=PROMPTS)
    finally:
        client.post("/v1/unload_lora_adapter", lora_name="teacher")
    assert_agrees()


@unplanned
def test_a_remote_teacher_with_another_vocabulary_is_refused(model, url, cli):
    student = save_tiny_model(Path("student"))
    text = json.loads((student / "tokenizer.json").read_text())
    vocabulary = text["model"]["vocab"]
    vocabulary |= dict(zip("abcd", map(vocabulary.get, "dcba"), strict=True))
    (student / "tokenizer.json").write_text(json.dumps(text))
    more = "objective.name=distill", f"objective.teacher=openai:{model}", f"objective.teacher_url={url}"
    done = cli("train", *job(student, *SAMPLING, *more, rows=PROMPTS))
    assert done.code == 2 and "another vocabulary" in done.err and "snugfit collect" in done.err


@pytest.mark.parametrize("method", ["lora", "full"])
@unplanned
@pytest.mark.usefixtures("base_restored")
def test_stale_weights_are_caught_after_one_small_update(model, url, method, cli, monkeypatch):
    post = VllmClient.post

    def post_the_first_weights(client, path, **body):
        given = body.get("kwargs", body)
        for key in {"lora_path", "weights_path"} & given.keys():
            if not Path("first").exists():
                shutil.copytree(given[key], "first")
            given[key] = str(Path("first").absolute())
        post(client, path, **body)

    with monkeypatch.context() as patch:
        patch.setattr(VllmClient, "post", post_the_first_weights)
        more = f"tuning.method={method}", "train.learning_rate=2e-6", "train.warmup=0"
        done = cli("train", *job(model, *GRPO, *served(url), *more, rows=PROMPTS))
    assert done.code == 2 and "stale weights" in done.err
    assert runs.checkpoints() == [1]


@slow
@unplanned
def test_an_unquantized_base_is_accepted_for_qlora(model, url, cli):
    done = cli("train", *job(model, *GRPO, *served(url), "tuning.method=qlora", "train.steps=2", rows=PROMPTS))
    assert done.code == 0 and done.err.count("does not have the trainer's 4-bit base") == 1
    assert "biases the gradient" not in done.err and steps()[0]["rollout_probs_diff_mean"] > 1e-3


@slow
@unplanned
def test_sampling_ahead_is_one_step_stale(model, url):
    same = [*GRPO, *served(url), "train.steps=3", "train.learning_rate=1e-3", "train.schedule=constant"]
    train(model, *same, "objective.sample_ahead=true", rows=PROMPTS)
    first, *later = (line["rollout_probs_diff_mean"] for line in steps())
    assert first < 1e-4 < min(later)
    # The second batch comes from the first weights, as every batch does in a run that learns nothing.
    train(model, *same, "train.learning_rate=0", output="still")
    ahead, still = ([line["entropy"] for line in steps(run)] for run in ("run", "still"))
    assert ahead[:2] == pytest.approx(still[:2], abs=1e-3) and ahead[2] != pytest.approx(still[2], abs=1e-3)


@slow
@unplanned
def test_two_processes_share_one_server(model, url):
    train(model, *GRPO, *served(url), "train.steps=2", "hardware.count=2", "data.split=[0.8,0.2,0]", rows=PROMPTS)
    assert_agrees(2)


def words_of(process):
    """A process's command line, or None once it has ended. Nobody may reap an orphan, which then stays a zombie."""
    with suppress(psutil.NoSuchProcess):
        return process.cmdline() if process.status() != psutil.STATUS_ZOMBIE else None


def servers_of(process):
    return [child for child in process.children(recursive=True) if "--port" in (words_of(child) or ())]


def survivors(processes):
    return [one for one in psutil.wait_procs(processes, timeout=15)[1] if words_of(one) is not None]


@slow
def test_a_killed_server_leaves_a_run_that_resumes(model, url, cli, monkeypatch):
    others, take_step, started = set(psutil.Process().children(recursive=True)), loop.take_step, []

    def kill_before_the_third(run, *given):
        if run.progress.step == 2 and not started:
            started.extend(set(psutil.Process().children(recursive=True)) - others)
            next(one for one in servers_of(psutil.Process()) if one in started and "-IS" not in one.cmdline()).kill()
        return take_step(run, *given)

    monkeypatch.setattr(loop, "take_step", kill_before_the_third)
    more = "objective.sampler=vllm", f"objective.sampler_command={vllm_program()}", "objective.temperature=0.7"
    done = cli("train", *job(model, *GRPO, *more, rows=PROMPTS))
    assert done.code == 1 and "The run is saved at step 2." in done.err and "objective.sampler=local" in done.err
    assert survivors(started) == []
    planned = runs.record()["plan"]["server"]
    assert f"--kv-cache-memory-bytes={planned['cache_bytes']}" in Path("run/vllm.log").read_text()

    assert cli("train", "run/recipe.yaml", f"objective.sampler_url={url}", "train.steps=4").code == 0
    assert cli("train", "run/recipe.yaml", "objective.sampler=local", "train.steps=5").code == 0
    assert_agrees()


@slow
def test_a_server_does_not_outlive_a_killed_trainer(model):
    Path("rewards.py").write_text(
        "import os, time\ndef letters(completion):\n    os.mkdir('sampled')\n    time.sleep(99)\n"
    )
    more = "objective.sampler=vllm", f"objective.sampler_command={vllm_program()}", "objective.group_size=2"
    trainer = runs.start_process(["train", *job(model, *GRPO, *more, rows=PROMPTS)], {}, "log", None)
    while not Path("sampled").exists():
        trainer.join(0.2)
        assert trainer.is_alive(), Path("log").read_text()
    family = psutil.Process(trainer.pid).children(recursive=True)
    assert len(servers_of(psutil.Process(trainer.pid))) == 2  # the server and its keeper
    psutil.Process(trainer.pid).send_signal(signal.SIGKILL)
    assert survivors(family) == []


@slow
@unplanned
def test_a_merged_export_loads_and_untempered_log_probs_are_caught(model, cli):
    train(model, "train.steps=2", "data.split=[1,0,0]", output="sft")
    assert cli("export", "sft", "--out", "merged", "--dtype", "fp32").code == 0
    merged, ids = Path("merged").absolute(), random_ids(20, 1)
    with vllm_server(merged, ".") as url:
        trained = peft.PeftModel.from_pretrained(stock_model(model), "sft/adapter")
        found = VllmClient(url).score(ServedWeights(str(merged)), ids, 1)
        assert found == pytest.approx(log_probs(trained, ids, 1), abs=2e-3)

        done = cli("train", *job(merged, *GRPO, *served(url), "objective.temperature=0.9", rows=PROMPTS))
        assert done.code == 2 and "--logprobs-mode processed_logprobs" in done.err
        done = cli("train", *job(model, *GRPO, *served(url), rows=PROMPTS))
        assert done.code == 2 and "does not have the weights that are being trained" in done.err


@slow
@pytest.mark.parametrize(
    ("family", "option"), [("mistral3", "--language-model-only"), ("qwen3_moe", "--enable-mixed-moe-lora-format")]
)
@unplanned
def test_a_wrapper_and_a_moe_load_merged_and_as_adapters(family, option, cli):
    # vLLM does not read `llama_4_scaling_beta`, which the tiny Mistral usually has.
    rope = {"rope_type": "default", "rope_theta": 1e4}
    rope |= {"llama_4_scaling_beta": 0.0, "original_max_position_embeddings": 1024} if family == "mistral3" else {}
    shape = {"head_dim": 32, "initializer_range": 0.1, "rope_parameters": rope}
    model, ids = save_tiny_model(Path("model").absolute(), family, **shape), random_ids(20, 1)
    train(model, "train.steps=2", "train.learning_rate=1e-2", "data.split=[1,0,0]", output="sft")
    snugfit.export("sft", out=(merged := Path("merged").absolute()))
    trained = log_probs(peft.PeftModel.from_pretrained(stock_model(model), "sft/adapter"), ids, 1)
    assert trained != pytest.approx(log_probs(stock_model(model), ids, 1), abs=0.05)
    # With adapters switched on, vLLM runs a MoE's experts in Triton, which its CPU build lacks.
    has_adapters = not (REAL and family == "qwen3_moe")
    with vllm_server(merged, ".", *[option] * has_adapters, adapters=has_adapters) as url:
        client = VllmClient(url)
        assert client.score(ServedWeights(str(merged)), ids, 1) == pytest.approx(trained, abs=2e-3)
        if not has_adapters:
            pytest.skip("the merged MoE is right, but vLLM's CPU build cannot give it an adapter")
        client.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(model)})
        same = [*GRPO, *served(url), "train.steps=2", "tuning.adapter=sft"]
        done = cli("train", *job(model, *same, "objective.temperature=0.9", rows=PROMPTS, output="refused"))
        assert done.code == 2 and "--logprobs-mode processed_logprobs" in done.err
        train(model, *same)
    assert_agrees(2)
