"""A task's `split` says whether it is held out: such a task is for scoring a model, and never for training one."""

from typing import Any, Literal

from snugfit.console import note
from snugfit.errors import InputError
from snugfit.tasks.task import Task

SplitChoice = Literal["test", "train", "all"]
_HELD_OUT = ("test", "validation", "valid", "val", "dev", "eval")


def is_held_out(row: Any) -> bool:
    return isinstance(row, dict) and "task_id" in row and str(row.get("split")).strip().lower() in _HELD_OUT


def is_for_training(row: Any) -> bool:
    return isinstance(row, dict) and "task_id" in row and str(row.get("split")).strip().lower() == "train"


def for_training(tasks: list[Task], source: str) -> list[Task]:
    """Return the tasks of the file `source` that are not held out."""
    kept = [task for task in tasks if not is_held_out(task.row)]
    if tasks and not kept:
        raise InputError(f"Every task of {source} is held out. Give tasks whose `split` is train, or that have none.")
    if len(kept) < len(tasks):
        note(f"{len(tasks) - len(kept)} of the {len(tasks)} tasks of {source} are held out, and are not used.")
    return kept


def for_scoring(tasks: list[Task]) -> list[Task]:
    """Return the tasks that are held out, or all of them if none is."""
    return [task for task in tasks if is_held_out(task.row)] or tasks


def in_split(tasks: list[Task], source: str, split: SplitChoice | None, *, is_tuned: bool) -> list[Task]:
    """Return the tasks that `eval --split` asks for. By default, a model that snugfit has tuned gets held-out ones."""
    if split not in (None, "test", "train", "all"):
        raise InputError(f"`split` is {split!r}. Give test, train or all.")
    if split == "train":
        return for_training(tasks, source)
    held_out = [task for task in tasks if is_held_out(task.row)]
    if split == "test" and not held_out:
        raise InputError(f"No task of {source} has the `split` test. Leave out --split to score them all.")
    if split is None and 0 < len(held_out) < len(tasks):
        if is_tuned:
            note(f"Only the held-out tasks of {source} are scored. For all {len(tasks)}, add `--split all`.")
            return held_out
        note(f"All tasks of {source} are scored. For only the {len(held_out)} held-out ones, add `--split test`.")
    return held_out if split == "test" else tasks
