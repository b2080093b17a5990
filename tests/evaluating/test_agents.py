"""`eval`, `collect` and training with an environment that the user wrote, and with agents behind a server."""

import json
from pathlib import Path

import pytest
from stand_in_server import serving
from tiny import read_jsonl, write_jsonl

import snugfit

ENVIRONMENT = '''
import threading
import time
from pathlib import Path

all_at_once = threading.Barrier(32, timeout=60)

class Counter:
    def start(self, row):
        self.total, self.row = 0, row
        if row.get("fault") == "start":
            raise OSError("no counter is free")

    def add(self, number: int) -> int:
        """Add a number to the counter.

        Args:
            number: Any.
        """
        if self.row.get("fault") == "hangs":
            time.sleep(30)
        if self.row.get("waits"):
            all_at_once.wait()
        self.total += number
        return self.total

    def judge(self, answer):
        if self.row.get("fault") == "judge":
            raise KeyError("lost")
        return self.total / self.row["goal"], f"The counter is at {self.total}."

    def close(self):
        with open(Path(__file__).with_name("closed"), "a") as file:
            file.write("x")

class NeedsArguments(Counter):
    def __init__(self, size): ...

class WrongStart(Counter):
    def start(self): ...

class NoTools:
    def judge(self, answer): ...
'''


@pytest.fixture(autouse=True)
def _environment(_own_folders):
    Path("own.py").write_text(ENVIRONMENT)


def counting(body):
    """Add 1 twice, and then say so."""
    results = [message for message in body["messages"] if message["role"] == "tool"]
    return {"name": "add", "arguments": {"number": 1}} if len(results) < 2 else f"It is at {results[-1]['content']}."


def rows(*more):
    return str(write_jsonl("rows.jsonl", [{"prompt": f"Count, {at}.", "goal": 2} | one for at, one in enumerate(more)]))


def evaluate(tasks, agent=counting, kind="openai", **options):
    with serving(agent) as server:
        found = snugfit.evaluate(f"{kind}:m", base_url=server.url, tasks=tasks, tools="own.py:Counter", **options)
    return found, server.requests


@pytest.mark.parametrize("kind", ["openai", "ollama"])
def test_each_episode_has_its_own_instance_which_judges_it(kind):
    found, requests = evaluate(rows({}, {"goal": 4}), kind=kind)
    assert [(one.status, one.reward, one.turns) for one in found.results] == [("passed", 1, 3), ("failed", 0.5, 3)]
    assert found.results[1].feedback == "The counter is at 2." and Path("closed").read_text() == "xx"
    *_, call, result = requests[-1]["messages"]
    assert [tool["function"]["name"] for tool in requests[-1]["tools"]] == ["add"]
    assert call["tool_calls"][0]["function"]["arguments"] == ('{"number": 1}' if kind == "openai" else {"number": 1})
    assert result["content"] == "2" and result["tool_call_id"] == call["tool_calls"][0].get(
        "id", result["tool_call_id"]
    )
    again = snugfit.evaluate(tasks="rows.jsonl", samples=found.samples, tools="own.py:Counter")
    assert again.results == found.results


def test_calls_that_a_server_leaves_in_the_text_are_run():
    def in_text(body):
        return f"<tool_call>{json.dumps(turn)}</tool_call>" if isinstance(turn := counting(body), dict) else turn

    assert evaluate(rows({}), in_text)[0].pass_at["1"] == 1


def test_an_episode_at_a_limit_is_judged_on_what_it_has_done():
    (at_last_turn,) = evaluate(rows({}), max_turns=2)[0].results
    assert (at_last_turn.status, at_last_turn.finish_reason, at_last_turn.turns) == ("passed", "turns", 2)

    def small_context(body):
        return (400, "This exceeds the context length.") if len(body["messages"]) > 1 else counting(body)

    (too_long,) = evaluate(rows({}), small_context)[0].results
    assert (too_long.reward, too_long.finish_reason) == (0.5, "length")


def test_a_dead_environment_ends_its_episode_alone_and_is_not_the_models_failure(capsys):
    found, _ = evaluate(rows({"fault": "start"}, {"fault": "hangs"}, {"fault": "judge"}, {}), timeout=2)
    assert [one.status for one in found.results] == ["grader_error"] * 3 + ["passed"] and found.pass_at["1"] == 1
    assert Path("closed").read_text() == "xxxx" and len(read_jsonl(found.samples)) == 1
    assert "Counter.start raised OSError: no counter is free (line 12)" in capsys.readouterr().err


def test_32_episodes_run_at_once():
    assert evaluate(rows(*[{"waits": True}] * 32), batch_size=32)[0].pass_at["1"] == 1


def test_collected_episodes_are_trained_on_after_the_prompt_that_grpo_gives(tiny_model, cli):
    tasks = rows({}, {"goal": 4})
    with serving(counting) as server:
        words = "--base-url", server.url, "--tasks", tasks, "--tools", "own.py:Counter", "--out", "sft.jsonl"
        assert cli("collect", "openai:m", *words, "--json").json["dropped"] == {"failed": 1}
    common = {"model": tiny_model, "data.split": [1, 0, 0]}
    taught = snugfit.prepare(snugfit.load_recipe(None, common | {"data.train": "sft.jsonl"}))
    keys = {"data.train": tasks, "objective.name": "grpo", "objective.tools": "own.py:Counter"}
    asked = snugfit.prepare(snugfit.load_recipe(None, common | keys))
    (sample,) = taught.train[0]
    assert sample.input_ids[: sample.loss_mask.argmax()].tolist() in [row[0].input_ids.tolist() for row in asked.train]
    learnt = taught.renderer.codec.decode(sample.input_ids[sample.loss_mask])
    assert learnt.count("<tool_call>") == 2 and learnt.endswith("It is at 2.<|im_end|>") and "response" not in learnt


def test_a_local_model_is_scored_and_its_episodes_are_reused_until_the_environment_changes(tiny_model):
    options = {"tasks": rows({}, {}), "tools": ["own.py:Counter"], "max_new_tokens": 8}
    first = snugfit.evaluate(tiny_model, **options)
    assert [one.feedback for one in first.results] == ["The counter is at 0."] * 2
    assert snugfit.evaluate(tiny_model, **options).results == first.results and Path("closed").read_text() == "xx"
    Path("own.py").write_text(ENVIRONMENT.replace("is at", "shows"))
    assert snugfit.evaluate(tiny_model, **options).results[0].feedback == "The counter shows 0."


@pytest.mark.usefixtures("unplanned")
def test_a_run_is_rewarded_by_its_environment_and_refuses_one_that_cannot_start(tiny_model, cli):
    keys = f"model={tiny_model}", "objective.name=grpo", "objective.tools=own.py:Counter", "objective.max_new_tokens=4"
    assert "no counter is free" in cli("train", *keys, f"data.train={rows({'fault': 'start'})}", "output=a").err
    assert cli("train", *keys, f"data.train={rows({})}", "train.steps=1", "train.batch_size=1", "output=b").code == 0
    assert read_jsonl("b/rollouts.jsonl")[0]["responses"][0]["feedback"] == "The counter is at 0."


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        (["--tools", "own.py:NeedsArguments"], "created without arguments"),
        (["--tools", "own.py:WrongStart"], "def start(self, row)"),
        (["--tools", "own.py:NoTools"], "no public method"),
        (["--tools", "shell"], "Give `bash`, `python`"),
        (["--tools", "python", "--max-turns", "0"], "Give 1 or more"),
        (["--tools", "python", "--raw"], "could call no tool"),
        (["--max-turns", "3"], "has --tools"),
    ],
)
def test_options_that_cannot_work_are_refused_with_a_remedy(words, remedy, cli):
    write_jsonl("tasks.jsonl", [{"task_id": 1, "prompt": "Set x.", "tests": "assert x == 1"}])
    with serving(counting) as server:
        result = cli("eval", "openai:m", "--base-url", server.url, "--tasks", "tasks.jsonl", *words)
    assert remedy in result.err and not server.requests
