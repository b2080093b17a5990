"""Read rows that may have only a prompt as tasks, for jobs in which no test is to judge the answers."""

from collections import Counter
from typing import Any

from snugfit.data.formats import RowFormats
from snugfit.errors import InputError
from snugfit.files.bad_rows import BadRowError
from snugfit.recipe.schema import Data
from snugfit.tasks.formats import task_from
from snugfit.tasks.formats.fields import id_text
from snugfit.tasks.task import Exact, Task
from snugfit.tasks.task_files import task_rows


def load_tasks_or_prompts(source: str, split: str = "validation") -> list[Task]:
    """Load the rows of `source` as `load_tasks` does. One that has only a prompt gets a placeholder for a check."""
    tasks = [_task_or_prompt(row, place, number) for number, (place, row) in enumerate(task_rows(source, split), 1)]
    if repeated := [name for name, count in Counter(task.task_id for task in tasks).items() if count > 1]:
        raise InputError(f"{source}: several rows have the id {repeated[0]}. Give each row its own, or none.")
    return tasks


def _task_or_prompt(row: dict[str, Any], place: str, number: int) -> Task:
    try:
        return task_from(row, place, number)
    except InputError:
        formats = RowFormats(Data(), vocabulary=0)
    try:
        messages = formats.with_system(row, formats.prompt(row, Counter()) or [])
    except BadRowError as error:
        raise InputError(f"{place}: {error}. Correct the row.") from None
    while messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    if not messages or messages[-1]["role"] == "system" or not messages[-1]["content"].strip():
        raise InputError(f"{place} has no prompt. Give it `prompt` or `messages`.")
    name = row.get("task_id")
    task_id = id_text(number if name in (None, "") else name, place)
    return Task(task_id, messages[-1]["content"], messages, Exact(), row=row)
