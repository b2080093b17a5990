"""Make next-edit tasks from a repository's newest commits, or from those that a run held out."""

import json
import random
from collections import defaultdict
from itertools import zip_longest
from pathlib import Path
from typing import Any

from snugfit.data.git_history import COMMIT_DIGITS, history_file
from snugfit.errors import InputError
from snugfit.recipe.schema import Data
from snugfit.runs import RunFolder, read_json_object

_TEST_SHARE = 0.2
_TASK_FIELDS = ("task_id", "language", "check", "prompt", "current", "reference")


def edit_rows(repository: Path, run: RunFolder | None, count: int, seed: int) -> list[dict[str, Any]]:
    """Return up to `count` tasks, taking from each commit in turn. Each has a `split`, which is train or test."""
    held_out = held_out_commits(run) if run else None
    data = Data(rows="next_edit", exclude=run.recipe().data.exclude if run else ())
    by_commit = defaultdict(list)
    with history_file(str(repository), data).open(encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            is_wanted = held_out is None or row["commit"][:COMMIT_DIGITS] in held_out
            # A task whose secret was redacted has an answer that nobody would write.
            if is_wanted and row.keys() == {*_TASK_FIELDS, "commit", "author"}:
                by_commit[row["commit"]].append({name: row[name] for name in _TASK_FIELDS})
    if not by_commit:
        which = f"commit that {run.path} held out" if run else "commit"
        raise InputError(f"{repository} has no {which} with a small edit to code. Give a clone with the whole history.")

    newest, generator = list(by_commit.values())[::-1][:count], random.Random(seed)
    for age, rows in enumerate(newest):
        generator.shuffle(rows)
        for row in rows:
            row["split"] = "test" if run or age < _TEST_SHARE * len(newest) else "train"
    return [row for turn in zip_longest(*newest) for row in turn if row][:count]


def held_out_commits(run: RunFolder) -> set[str]:
    if commits := read_json_object(run.manifest_file, missing_ok=True).get("held_out_commits"):
        return set(commits)
    raise InputError(f"The run {run.path} held out no commit. Give --run one that has data.rows=next_edit.")
