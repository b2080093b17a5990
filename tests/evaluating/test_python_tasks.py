"""Tasks that are given as Python objects. The key here is made up."""

from pathlib import Path

from tiny import write_jsonl

import snugfit


def test_they_are_scored_as_they_are_and_leave_no_copy():
    key = "ghp" + "_" + "a1B2c3D4e5" * 4
    task = {"task_id": 1, "prompt": "Count.", "tests": f"assert '{key}'.count('a') == n"}
    answers = write_jsonl("answers.jsonl", [{"task_id": 1, "completion": "n = 4"}])
    assert snugfit.evaluate(tasks=[task], samples=answers).pass_at == {"1": 1.0}
    assert not any(key.encode() in path.read_bytes() for path in Path().rglob("*") if path.is_file())
