"""A score on `eval.tasks` must not come from training on them, and rows that only resemble them must stay."""

import runpy
from pathlib import Path

import pytest
from decoded import chat, texts, warned
from tiny import tiny_tokenizer, write_jsonl

import snugfit

SCHEMA = "CREATE TABLE orders (" + ", ".join(f"column_{n} INTEGER NOT NULL" for n in range(20)) + ");"
CIRCLE = "Write a function that returns the area of a circle."
SOLUTION = (
    "def area(radius):\n    if radius < 0:\n        raise ValueError(radius)\n    return math.pi * radius * radius"
)
KEY = "ghp" + "_" + "a1B2c3D4e5" * 4
TASKS = [
    {"prompt": "Set x to 1.", "reference": "x = 1"},
    {"prompt": f"{CIRCLE}\nIt must pass this test: assert area(0) == 0", "reference": SOLUTION},
    {"prompt": f"{SCHEMA}\nHow many orders are there?", "reference": "SELECT COUNT(*) FROM orders"},
    {"prompt": "Write a function f of a and b that returns a + b", "reference": "f = add"},
    {"prompt": f"Log in with {KEY} and print the user's name.", "reference": "login()"},
    {
        "prompt": "def mean(xs):\n    total = sum(xs)\n",
        "suffix": "\n    return total / n\n",
        "reference": "    n = len(xs)",
    },
]
CLEAN = chat("Say hello.", "Hello.")


@pytest.fixture
def with_tasks(model_with):
    def prepare(rows, tasks=None, **keys):
        tasks = tasks or [task | {"task_id": n, "check": "exact"} for n, task in enumerate(TASKS)]
        files = {"data.train": write_jsonl("rows.jsonl", rows), "eval.tasks": write_jsonl("tasks.jsonl", tasks)}
        return snugfit.prepare(
            snugfit.load_recipe(None, {"model": model_with(), "data.split": [1, 0, 0]} | files | keys)
        )

    return prepare


def test_rows_that_hold_a_task_are_dropped(with_tasks):
    ids = tiny_tokenizer().encode("user\nSet x to 1.<|im_end|>\nx = 1")
    rows = [
        chat("set X to 1", "x = 2 - 1"),
        chat("Hi.", "Ho.", "Set x to 1.", "x = 1"),
        chat("Task: Set x to 1.", "```\nx = 1\n```"),
        chat(CIRCLE, "area = lambda r: 3 * r * r"),
        chat("How large is a disc?", f"```python\n{SOLUTION}\n```"),
        chat(f"Answer in SQL.\n\n{TASKS[2]['prompt']}\nBe brief.", "SELECT 1"),
        chat(TASKS[4]["prompt"], "No."),
        {"text": "import os\n\ndef mean(xs):\n    total = sum(xs)\n    n = len(xs)\n    return total / n\n\nx = 2\n"},
        {"input_ids": ids, "labels": ids},
    ]
    result = with_tasks([*rows, CLEAN])
    assert len(result.train) == 1 and "Hello" in texts(result)[0]
    assert warned(result, "9 of 10 rows are dropped for holding a task of eval.tasks")


def test_rows_that_resemble_a_task_stay(with_tasks):
    rows = [
        chat("Set x to 1.5.", "x = 1.5"),
        chat("Set x to 1 and y to 2.", "x = 1\ny = 2"),
        chat("Set x to 10.", "x = 10"),
        chat(CIRCLE.replace("circle", "circle sector"), "pass"),
        chat(f"{SCHEMA}\nHow many orders are open?", "SELECT COUNT(*) FROM orders"),
        chat("Write a function f of a and b that returns a - b", "f = sub"),
        chat("Write a function f of a and b that returns a + b + 1", "f = more"),
    ]
    assert len(with_tasks(rows).train) == len(rows)


def test_a_column_is_found_inside_a_template(with_tasks):
    rows = [{"ask": "Set x to 1.", "code": "x = 3 - 2"}, {"ask": "Set x to 2.", "code": "x = 2"}]
    assert len(with_tasks(rows, **{"data.prompt": "Please {ask} Thanks.", "data.completion": "{code}"}).train) == 1


def test_tasks_to_train_on_are_checked_and_other_files_make_another_task(with_tasks):
    tasks = [
        {"task_id": n, "prompt": "Fix the bug.", "tests": "assert f()", "files": {"a.py": f"x = {n}"}} for n in (1, 2)
    ]
    result = with_tasks(tasks, [tasks[0] | {"task_id": "renamed"}], **{"objective.name": "grpo"})
    assert len(result.train) == 1 and result.train.question(0)["row"]["task_id"] == 2
    with pytest.raises(snugfit.InputError, match=r"(?s)No row.*Give eval\.tasks other tasks"):
        with_tasks(tasks, tasks, **{"objective.name": "grpo"})


def test_the_demo_keeps_its_rows(with_tasks):
    demo = runpy.run_path(str(Path(__file__).parents[2] / "examples/demo/requests_for_binkit.py"))
    counts = with_tasks(demo["training_rows"](320), demo["held_out_tasks"](30)).manifest["counts"]
    assert counts["after_decontamination"] == counts["after_dedup"] > 300


@pytest.mark.parametrize("split", ["validation", "test"])
def test_a_row_that_is_given_as_held_out_is_not_trained_on(prepared, split):
    result = prepared([chat("Hi.", "Ho."), CLEAN], **{split: write_jsonl("held.jsonl", [chat("Hi.", "Ho.")])})
    assert len(result.train) == len(getattr(result, split)) == 1 and "Hello" in texts(result)[0]


def test_a_gap_that_is_scored_is_not_sampled_in_training(with_tasks):
    scored = TASKS[-1] | {"task_id": "scored", "check": "exact"}
    other = scored | {"task_id": "other", "suffix": "\n    return total * n\n"}
    prepared = with_tasks([scored, other], [scored], **{"objective.name": "grpo"})
    assert [prepared.train.question(row)["row"]["task_id"] for row in range(len(prepared.train))] == ["other"]


def test_a_gap_that_is_scored_is_not_trained_on_with_its_solution(with_tasks):
    assert len(with_tasks([TASKS[-1] | {"completion": TASKS[-1]["reference"]}, CLEAN]).train) == 1
