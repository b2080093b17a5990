"""A run that began before a correction resumes if its tokens are the same, and otherwise says how to go on."""

import json
import re
import shutil
from pathlib import Path

import pytest
import runs
from decoded import chat
from tiny import write_jsonl

from snugfit.data import corrections, loss_keys, preparing


def set_rendering(number):
    record = runs.record()
    record["fingerprints"]["rendering"] = number
    Path("run/run.json").write_text(json.dumps(record))


@pytest.fixture
def older_run(tiny_model, cli, monkeypatch):
    """Trains one step as if snugfit knew only the key `weight`, and returns the command without its length."""

    def train(**keys_of_first_answer):
        row = chat("Double x.", "x+2", "No.", "2*x")
        row["messages"][1] |= keys_of_first_answer
        command = "train", f"model={tiny_model}", f"data.train={write_jsonl('rows.jsonl', [row])}", "output=run"
        with monkeypatch.context() as older:
            older.setattr(loss_keys, "_TURN_KEYS", {"weight": True})
            assert cli(*command, "train.steps=1").code == 0
        shutil.rmtree(".snugfit-cache/data")
        set_rendering("2")
        return command

    return train


def test_a_run_whose_tokens_are_the_same_resumes(older_run, cli):
    done = cli(*older_run(loss=True), "train.steps=2")
    assert done.code == 0 and "Resuming from step 1" in done.err


def test_a_run_whose_tokens_were_corrected_opens_and_its_advice_works(older_run, cli):
    command = older_run(loss=False)
    before = Path("run/adapter/adapter_model.safetensors").read_bytes()
    refusal = cli(*command, "train.steps=2").err
    assert "It has corrected which turns and rows are marked" in refusal and "ends of turns" not in refusal
    assert Path("run/adapter/adapter_model.safetensors").read_bytes() == before
    assert cli("generate", "run", "Hi", "--max-new-tokens", 1).code == 0
    assert cli(*command[:-1], "output=next", "train.steps=1", re.search(r"tuning\.adapter=\S+", refusal)[0]).code == 0


def test_a_run_whose_rows_are_now_refused_says_so(older_run, cli):
    refusal = cli(*older_run(weight=1, loss=False), "train.steps=2").err
    assert "which disagree" in refusal and "which rows are refused" in refusal and "tuning.adapter=" in refusal


def test_a_run_keeps_the_rows_that_it_began_with(tiny_model, cli, monkeypatch, unplanned):
    """Its rows have a key, hold a task that is scored, and are mostly too long. A new run would refuse them."""
    rows = [*runs.some_rows(4), {"prompt": "Log in.", "completion": "ghp" + "_" + "a1B2c3" * 6}]
    rows += [{"prompt": f"Say {n}.", "completion": "long " * 200} for n in range(6)]
    write_jsonl("tasks.jsonl", [{"task_id": 1, "prompt": rows[0]["prompt"], "reference": "x", "check": "exact"}])
    words = ["train", *runs.job(tiny_model, "data.max_length=96", "eval.max_new_tokens=1", rows=rows)]
    with monkeypatch.context() as older:
        older.setattr(preparing, "rules_for", lambda output: corrections._RULES_OF_4)
        assert cli(*words, "train.steps=1", "data.secrets=warn", "data.overlong=drop").code == 0
    set_rendering("4")
    for steps in (2, 3):
        done = cli(*words, "eval.tasks=tasks.jsonl", f"train.steps={steps}")
        assert f"Resuming from step {steps - 1}" in done.err and "its score proves nothing" in done.err
    assert "are longer than data.max_length" in cli(*words, "output=new").err
