"""A task whose `split` is test is for scoring, and nothing is trained on it."""

from pathlib import Path

import pytest
from tiny import read_jsonl, write_jsonl

import snugfit
from snugfit.evaluating import during_training

TASKS = [
    {"task_id": f"t{n}", "split": split, "prompt": f"Say {n}.", "check": "exact", "reference": f"word {n}"}
    for n, split in enumerate(["train", "test", "train", "train", "Test"])
]


@pytest.fixture(autouse=True)
def _files():
    write_jsonl("tasks.jsonl", TASKS)
    write_jsonl("answers.jsonl", [{"task_id": task["task_id"], "completion": task["reference"]} for task in TASKS])


def recipe_for(model, *words):
    return snugfit.load_recipe(overrides=[f"model={model}", "data.train=tasks.jsonl", "data.split=[1,0,0]", *words])


def numbers_in(data, split):
    texts = [data.renderer.decode(row[0].input_ids) for row in split]
    return {n for n in range(len(TASKS)) if any(f"Say {n}." in text for text in texts)}


@pytest.mark.parametrize("objective", ["sft", "grpo"])
def test_one_file_serves_for_training_for_validation_and_for_scoring(tiny_model, objective):
    recipe = recipe_for(tiny_model, f"objective.name={objective}", "data.validation=tasks.jsonl")
    data = snugfit.prepare(recipe.replace({"eval.tasks": ["tasks.jsonl"]}))
    assert (numbers_in(data, data.train), numbers_in(data, data.validation)) == ({0, 2, 3}, {1, 4})
    scored = during_training._tasks_by_name(recipe.replace({"eval.tasks": ["tasks.jsonl"]}).eval)
    assert [task.task_id for task in scored["tasks"]] == ["t1", "t4"]


def test_held_out_tasks_are_trained_on_only_when_asked_for(tiny_model):
    write_jsonl("tasks.jsonl", TASKS[1:2])
    with pytest.raises(snugfit.InputError, match="whose `split` is train"):
        snugfit.prepare(recipe_for(tiny_model))
    assert len(snugfit.prepare(recipe_for(tiny_model, "data.where.split=test")).train) == 1


def test_collect_leaves_them_out(cli):
    done = cli("collect", "--tasks", "tasks.jsonl", "--samples", "answers.jsonl", "--out", "rows.jsonl")
    assert done.code == 0, done.err
    assert [row["task_id"] for row in read_jsonl("rows.jsonl")] == ["t0", "t2", "t3"]


@pytest.mark.parametrize(("split", "count"), [(None, 5), ("all", 5), ("train", 3), ("test", 2)])
def test_eval_scores_the_split_that_is_asked_for(cli, split, count):
    words = ["--split", split] if split else []
    assert cli("eval", "--tasks", "tasks.jsonl", "--samples", "answers.jsonl", *words, "--json").json["tasks"] == count


@pytest.mark.usefixtures("unplanned")
def test_a_run_is_scored_on_the_held_out_tasks(tiny_model):
    snugfit.train(recipe_for(tiny_model, "output=run", "train.steps=1", "data.max_length=64"))
    assert snugfit.evaluate(Path("run"), tasks="tasks.jsonl", max_new_tokens=2).tasks == 2
