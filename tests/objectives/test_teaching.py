"""Whole runs that learn from another model, and runs that update several times on one batch."""

import json
from pathlib import Path

import pytest
import runs
import torch
from runs import flat, job, steps, train, weights
from tiny import read_jsonl, save_tiny_model, tiny_tokenizer, write_jsonl

import snugfit
from snugfit.data.rendering import load_renderer

PROMPTS = [{"prompt": f"task {n}"} for n in range(12)]
SAMPLING = ["objective.max_new_tokens=8", "data.split=[1,0,0]", "train.steps=2", "train.eval_every=9"]
unplanned = pytest.mark.usefixtures("unplanned")


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("teacher"), "qwen3", hidden_size=128, initializer_range=0.1)


def keys(teacher, *more):
    return ["objective.name=distill", f"objective.teacher={teacher}", *SAMPLING, *more]


@unplanned
def test_a_student_comes_closer_to_a_tuned_teacher_on_held_out_prompts(tiny_model):
    train(tiny_model, "train.steps=6", "train.learning_rate=2e-2", "data.split=[1,0,0]", output="tuned")
    more = "train.steps=8", "train.learning_rate=1e-2", "data.split=[0.7,0.3,0]"
    trained = train(tiny_model, *keys("tuned", *more), rows=PROMPTS)
    assert trained.validation_loss < 0.5 * trained.first_validation_loss
    assert all(line["rollout_probs_diff_mean"] < 1e-6 for line in steps())


@pytest.mark.slow
def test_a_planned_run_streams_or_quantizes_its_teacher(tiny_model, teacher):
    for held in ("auto", "disk", "4bit"):
        train(tiny_model, *keys(teacher, f"objective.teacher_weights={held}"), rows=PROMPTS, output=held)
    assert runs.record("auto")["fit"]["teacher_weights"] == "whole"
    assert runs.losses("disk") == pytest.approx(runs.losses("auto"), rel=1e-5)
    assert (
        pytest.approx(runs.losses("auto"), rel=1e-5)
        != runs.losses("4bit")
        == pytest.approx(runs.losses("auto"), rel=0.2)
    )
    assert snugfit.train(snugfit.load_recipe("auto/recipe.yaml"), dry_run=True).loss > 0


def test_rows_are_tasks_chats_or_prompts(tiny_model, teacher):
    mbpp = {"task_id": 1, "text": "Write f.", "code": "def f(): pass", "test_list": ["assert f() is None"]}
    chat = {"messages": [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "secret"}]}
    rows = [mbpp, chat, {"prompt": "Count.", "completion": "secret"}]
    data = snugfit.prepare(snugfit.load_recipe(overrides=job(tiny_model, *keys(teacher), rows=rows)))
    texts = sorted(load_renderer(tiny_model).decode(row[0].input_ids) for row in data.train)
    assert [text.split("\n")[1] for text in texts] == ["Count.", "Hello.", "Write f."]
    assert "assert f() is None" in texts[2] and "secret" not in "".join(texts)


def test_a_teacher_that_cannot_score_the_student_is_refused(tiny_model, cli):
    short = save_tiny_model(Path("short"), max_position_embeddings=16)
    done = cli("train", *job(tiny_model, *keys(short), rows=PROMPTS))
    assert done.code == 2 and "reads 16" in done.err

    text = json.loads(tiny_tokenizer().backend_tokenizer.to_str())
    text["model"]["vocab"] |= {"a": text["model"]["vocab"]["b"], "b": text["model"]["vocab"]["a"]}
    (short / "tokenizer.json").write_text(json.dumps(text))
    done = cli("train", *job(tiny_model, *keys(short)))
    assert done.code == 2 and "another vocabulary" in done.err and "`snugfit collect`" in done.err


@unplanned
def test_more_updates_on_a_batch_are_clipped_and_resume_exactly(tiny_model):
    Path("rewards.py").write_text("def letters(completion):\n    return sum(map(str.isalpha, completion))\n")
    same = ["objective.name=grpo", "objective.reward=rewards.py:letters", "objective.group_size=4", *SAMPLING]
    same += ["train.schedule=constant", "train.warmup=0", "train.learning_rate=1e-2"]
    train(tiny_model, *same, "train.steps=1", rows=PROMPTS, output="once")
    same.append("objective.updates_per_batch=3")
    train(tiny_model, *same, output="unbroken")
    for count in (1, 2):
        trained = train(tiny_model, *same, f"train.steps={count}")
    assert torch.equal(flat(weights()), flat(weights("unbroken")))
    assert steps("once")[0]["clipped_share"] == 0 < steps()[0]["clipped_share"]
    assert steps()[0]["rollout_probs_diff_mean"] < 1e-6 and trained.skipped_steps == 0


@pytest.mark.slow
def test_a_sharded_student_learns_what_one_process_does(tiny_model, teacher):
    held_out = write_jsonl("held.jsonl", [{"prompt": "another task"}])
    same = keys(teacher, "train.batch_size=3", f"data.validation={held_out}", "tuning.method=full")
    train(tiny_model, *same, rows=PROMPTS, output="alone")
    train(tiny_model, *same, "hardware.count=2", "fit.sharding=shard")
    assert runs.losses() == pytest.approx(runs.losses("alone"), rel=1e-4)
    assert dict(runs.validations()) == pytest.approx(dict(runs.validations("alone")), rel=1e-4)
    assert len(read_jsonl("run/rollouts.jsonl")) == 2


@pytest.mark.slow
@unplanned
def test_a_student_gains_pass_at_1_by_distill_and_by_collect(tiny_model, teacher, cli):
    tasks = [{"task_id": n, "prompt": f"Set x to {n}.", "tests": f"assert x == {n}"} for n in range(6)]
    file, rows = write_jsonl("tasks.jsonl", tasks), [task | {"completion": f"x = {task['task_id']}"} for task in tasks]
    learn = [
        "tuning.method=full",
        "train.steps=60",
        "train.learning_rate=5e-3",
        "train.batch_size=6",
        "data.split=[1,0,0]",
    ]
    learn += ["train.eval_every=99", "train.schedule=constant"]
    train(teacher, *learn, "train.learning_rate=2e-3", rows=rows, output="teacher")
    # The student has seen the form of an answer, but only one.
    train(tiny_model, *learn, "train.steps=12", rows=rows[:1], output="student")
    learn += ["train.steps=120", "train.learning_rate=3e-3", "train.schedule=linear"]
    distill = (
        "objective.name=distill",
        "objective.teacher=teacher",
        "objective.max_new_tokens=6",
        "objective.group_size=4",
    )
    train("student/model", *learn, *distill, rows=tasks, output="distilled")
    assert cli("collect", "teacher", "--tasks", file, "--out", "kept.jsonl", "--max-new-tokens", 6).code == 0
    train("student/model", *learn, "data.train=kept.jsonl", output="collected")
    names = "student", "distilled", "collected"
    before, *after = (snugfit.evaluate(name, tasks=file, max_new_tokens=6).pass_at["1"] for name in names)
    print(before, after)
    assert min(after) >= before + 0.5
