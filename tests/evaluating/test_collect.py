"""`snugfit collect`."""

import json
from pathlib import Path

import pytest
from runs import job
from stand_in_server import serving
from tiny import read_jsonl, write_jsonl

import snugfit
from snugfit.sampling import connection

TASKS = [{"task_id": f"t{n}", "prompt": f"Set x to {n}.", "tests": f"assert x == {n}"} for n in range(3)]
COLLECT = "collect", "--tasks", "tasks.jsonl", "--out", "rows.jsonl", "--json"


@pytest.fixture(autouse=True)
def _tasks(_own_folders, monkeypatch):
    write_jsonl("tasks.jsonl", TASKS)
    monkeypatch.setattr(connection, "RETRIES", 0)


def test_passing_answers_become_rows_that_train_reads_with_their_reasoning(cli, tiny_model):
    answers = [
        {"task_id": "t1", "completion": "<think>\nIt is one.\n</think>\n\nx = 1"},
        {"task_id": "t0", "completion": "x = 0", "reasoning_content": "It is zero."},
        {"task_id": "t0", "completion": "x = 0", "reasoning_content": "It is zero."},
        {"task_id": "t0", "completion": "x = 0  # and so", "finish_reason": "length"},
        {"task_id": "t2", "completion": "x = 3"},
    ]
    done = cli(*COLLECT, "--samples", write_jsonl("answers.jsonl", answers), "--system", "Be brief.").json
    assert (done["rows"], done["answers"], done["tasks_with_rows"]) == (2, 5, 2)
    assert done["dropped"] == {"repeated": 1, "cut_off": 1, "failed": 1}
    assert read_jsonl("rows.jsonl")[1]["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Set x to 1."},
        {"role": "assistant", "content": "x = 1", "reasoning_content": "It is one."},
    ]
    data = snugfit.prepare(snugfit.load_recipe(overrides=job(tiny_model, "data.split=[1,0,0]")))
    learnt = sorted(data.renderer.decode(row[0].input_ids[row[0].loss_mask]) for row in data.train)
    assert "It is one." in learnt[0] and learnt[0].endswith("x = 1") and "It is zero." in learnt[1]


def test_rows_are_added_through_a_link(cli):
    Path("rows.jsonl").symlink_to("kept.jsonl")
    for n in (0, 1):
        cli(*COLLECT, "--samples", write_jsonl("answers.jsonl", [{"task_id": f"t{n}", "completion": f"x = {n}"}]))
    assert Path("rows.jsonl").is_symlink() and len(read_jsonl("kept.jsonl")) == 2


def test_it_resumes_where_a_server_failed_and_keeps_the_reasoning_that_the_server_sent(cli):
    failing = {"Set x to 2."}

    def answer(body):
        prompt = body["messages"][-1]["content"]
        message = {"content": f"x = {prompt[-2]}", "reasoning": f"So: {prompt}"}
        return 500 if prompt in failing else json.dumps({"choices": [{"message": message}]}).encode()

    with serving(answer) as server:
        words = *COLLECT, "openai:big", "--base-url", server.url, "--batch-size", 1
        assert cli(*words).code == 1 and not Path("rows.jsonl").exists()
        failing.clear()
        server.requests.clear()
        assert cli(*words).json["rows"] == 3 and len(server.requests) == 1
        assert cli(*words).json["rows"] == 3 and len(server.requests) == 4  # The model behind the name may be new.
    assert [row["messages"][-1]["reasoning_content"] for row in read_jsonl("rows.jsonl")] == [
        f"So: {task['prompt']}" for task in TASKS
    ]


def test_no_paid_answer_is_lost_to_a_smaller_or_another_job(cli):
    paid = []

    def answer(body):
        paid.append(f"x = {body['messages'][-1]['content'][-2]}  # answer {len(paid)}")
        return paid[-1]

    other = write_jsonl("other.jsonl", [{"task_id": "t0", "prompt": "Set x to 7.", "tests": "assert x == 7"}])
    with serving(answer) as server:
        words = *COLLECT, "openai:big", "--base-url", server.url, "--batch-size", 1
        assert cli(*words, "-n", 2).json["rows"] == 6
        assert cli(*words, "-n", 2, "--limit", 1).json["earlier_rows"] == 6
        assert cli(*words, "--temperature", 0.8).code == cli(*words, "--tasks", other).code == 0
    assert [row["messages"][-1]["content"] for row in read_jsonl("rows.jsonl")] == paid
    saved = [row["completion"] for file in Path("evals").rglob("*.jsonl") for row in read_jsonl(file)]
    assert sorted(saved) == sorted(paid) and len(paid) == 12


def test_a_small_job_leaves_a_stopped_larger_one_to_be_finished(cli):
    failing = {"Set x to 2."}
    with serving(lambda body: 500 if body["messages"][-1]["content"] in failing else "x = 0") as server:
        words = *COLLECT, "openai:big", "--base-url", server.url, "--batch-size", 1
        assert cli(*words).code == 1
        failing.clear()
        server.requests.clear()
        assert cli(*words, "--limit", 1).code == cli(*words).code == 0
    assert len(server.requests) == 1


def test_a_row_is_removed_only_when_its_answer_fails_the_corrected_tests(cli):
    answers = write_jsonl("answers.jsonl", [{"task_id": f"t{n}", "completion": f"x = {n}"} for n in range(3)])
    cli(*COLLECT, "--samples", answers)
    write_jsonl("tasks.jsonl", [TASKS[0], TASKS[1] | {"tests": "assert x == 10"}, TASKS[2]])
    cli(*COLLECT, "--samples", answers, "--limit", 2)
    assert [row["task_id"] for row in read_jsonl("rows.jsonl")] == ["t0", "t2"]


def test_prompts_without_tests_need_keep_all(cli):
    chat = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "An old answer."}]
    write_jsonl("tasks.jsonl", [{"instruction": "Sing.", "system": "Loudly."}, {"messages": chat}, TASKS[0]])
    with serving(lambda _: "New.") as server:
        words = *COLLECT, "ollama:big", "--base-url", server.url
        assert "--keep-all" in cli(*words).err
        assert cli(*words, "--keep-all").json["rows"] == 3
    turns = [[turn["content"] for turn in row["messages"]] for row in read_jsonl("rows.jsonl")]
    assert turns == [["Loudly.", "Sing.", "New."], ["Hi.", "New."], ["Set x to 0.", "New."]]


def test_the_timeout_limits_a_command_also_when_no_test_is_run(cli):
    def agent(request):
        last = request["messages"][-1]
        return last["content"] if last["role"] == "tool" else {"name": "bash", "arguments": {"command": "sleep 30"}}

    write_jsonl("tasks.jsonl", [{"prompt": "Wait."}])
    with serving(agent) as server:
        cli(*COLLECT, "openai:m", "--base-url", server.url, "--keep-all", "--tools", "bash", "--timeout", 1)
    assert read_jsonl("rows.jsonl")[0]["messages"][-1]["content"] == "[killed after 1 s]"


def test_a_model_that_passes_nothing_writes_nothing(cli, tiny_model):
    done = cli(*COLLECT, tiny_model, "--max-new-tokens", 4, "--limit", 1, "-n", 2)
    assert (done.code, done.json["rows"]) == (1, 0) and "2 cut_off" in done.err and not Path("rows.jsonl").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "either a MODEL"),
        (["--samples", "mine.jsonl", "--out", "mine.jsonl"], "is also an input"),
        (["openai:big", "--out", "mine.jsonl"], "did not write it"),
        (["--samples", "mine.jsonl", "--out", "rows.csv"], "JSONL"),
        (["--samples", "mine.jsonl", "-n", 4], "do not apply to --samples"),
        (["--samples", "mine.jsonl", "--keep-all", "--timeout", 1], "no effect"),
        (["openai:big", "--tasks", "gaps.jsonl"], "gap to fill"),
    ],
)
def test_refusals(cli, words, message):
    write_jsonl("mine.jsonl", [{"task_id": "t0", "completion": "x = 0"}])
    write_jsonl("gaps.jsonl", [{"task_id": 1, "prompt": "x = ", "suffix": "\n", "tests": "assert x"}])
    done = cli(*COLLECT, *words)
    assert done.code == 2 and message in done.err
    assert len(read_jsonl("mine.jsonl")) == 1
