"""Read the rows of objectives such as GRPO, in which the model samples its own answers and a reward scores them.

Such a row is a "question": a prompt, and whatever the tests or the reward function need from the row.
"""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from snugfit.data.examples import Chat, ColumnsError
from snugfit.data.fields import with_plain_keys
from snugfit.data.formats import RowFormats, names_a_prompt
from snugfit.data.own_output import matches_of
from snugfit.data.repository import project_digest
from snugfit.data.sources import SourceFile
from snugfit.data.split_by import TIME_COLUMNS
from snugfit.errors import InputError
from snugfit.files.bad_rows import BadRowError
from snugfit.recipe import Recipe
from snugfit.tasks.databases import database_digest, databases_in
from snugfit.tasks.environments.toolbox import Toolbox, needs_shell
from snugfit.tasks.formats import harbor, is_sql_task, task_from, unknown_fields
from snugfit.tasks.grading import check_needs
from snugfit.tasks.task import Edit, Task
from snugfit.tasks.task_files import is_benchmark, task_rows
from snugfit.tasks.trust import Trust

_OTHER_ROWS = "Other rows need a function as objective.reward"
_OWN_TOOLS = "have `tools` of their own, which are not offered; objective.tools names those that can be called"


def names_tasks(names: str | tuple[str, ...], recipe: Recipe) -> bool:
    """Return whether the data that `names` gives is read as tasks, as mbpp:train and Harbor's folders are."""
    if recipe.objective.rows_are_tasks or not recipe.objective.rows_are_prompts:
        return recipe.objective.rows_are_tasks
    return isinstance(names, str) and (is_benchmark(names) or bool(harbor.task_folders(Path(names))))


def find_task_files(names: str | tuple[str, ...], split: str) -> list[SourceFile]:
    """Read the tasks to train on. Each name may be a glob, or anything that `snugfit eval --tasks` accepts."""
    given = [names] if isinstance(names, str) else names
    files = []
    for name in given:
        files += [_task_file(str(match), split) for match in matches_of(name)] or [_task_file(name, split)]
    return files


def content_digests(files: Iterable[SourceFile]) -> dict[str, str]:
    """Return a hash of the content of each repository and database that the tasks in these files name, by its path."""
    rows = [row for file in files for _, row in file.rows or () if isinstance(row, dict)]
    named = {str(row["repository"]) for row in rows if row.get("repository")}
    folders = [path for path in sorted(named) if Path(path).is_absolute() and Path(path).is_dir()]
    digests = {path: project_digest(Path(path)) for path in folders}
    return digests | {path: database_digest(path) for path in databases_in(rows)}


def without_paths(question: dict[str, Any], digests: Mapping[str, str] = MappingProxyType({})) -> dict[str, Any]:
    """Return a prompt-only row's `question` without local folders in the paths that its task names.

    The result is the same on every machine. A path that is in `digests` is replaced by that hash of its content.
    """
    row = dict(question["row"])
    key = "repository" if row.get("command") else "database"
    if isinstance(row.get(key), str) and (row.get("command") or is_sql_task(row)):
        row[key] = digests.get(row[key]) or Path(row[key]).name
    if isinstance(row.get("check"), str) and ".py:" in row["check"]:
        row["check"] = Path(row["check"]).name
    if isinstance(row.get(harbor.FOLDER), str):
        row[harbor.FOLDER] = Path(row[harbor.FOLDER]).name
    return question | {"row": row}


def _task_file(name: str, split: str) -> SourceFile:
    is_here = Path(name).expanduser().exists()
    try:
        rows = task_rows(name, split)
    except InputError as error:
        if not is_here:
            raise
        raise InputError(f"{error} It is read as tasks. {_OTHER_ROWS}.") from None
    if not is_here and ":" not in name:  # The default is the test split, which is not for training.
        raise InputError(f"{name} names no split. Write the one that you mean, as in {name}:train.")
    return SourceFile(Path(name), rows=rows)


class Questions(RowFormats):
    """Converts each row to a chat without an answer, and attaches the row itself for the reward to use."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe.data, vocabulary=0)
        toolbox = Toolbox(recipe.objective.tools)
        self._are_tasks = recipe.objective.rows_are_tasks and not toolbox.judges
        self._has_template, self._has_shell = recipe.data.prompt is not None, recipe.objective.has_shell
        self._may_be_tasks = (toolbox.judges or not recipe.objective.is_rewarded) and not self._has_template
        self._read_here = {
            "system",
            "tools",
            recipe.data.stratify,
            *(TIME_COLUMNS if recipe.data.split_by == "time" else [recipe.data.split_by.partition(".")[0]]),
            *(name.partition(".")[0] for name in recipe.data.where),
        }
        self._has_functions = bool(recipe.objective.reward_functions) or toolbox.judges  # They may read any column.
        self._tools = toolbox.schemas or None
        self._trust = Trust.of(recipe)

    def knows_columns(self, names: Iterable[str]) -> bool:
        return super().knows_columns(names) if self._has_template else names_a_prompt(names)

    def example(self, fields: dict[str, Any], notes: Counter[str]) -> Chat | None:
        of_task: dict[str, Any] = {"files": {}}
        task = self._task_in(fields)
        if task:
            of_task["files"] = task.files
            if not self._has_template:
                if task.suffix is not None:
                    of_task["gap"] = [task.prompt, task.suffix]
                if isinstance(task.check, Edit):
                    of_task["written"] = task.prompt
                if not self._has_functions:
                    for name in unknown_fields(fields).keys() - self._read_here:
                        notes[f"have `{name}`, which is not a field of a task and has no effect"] = 1
        messages = task.messages if task and not self._has_template else self.prompt(fields, notes)
        if not task and (gap := self.gap(fields, notes)):
            of_task["gap"], messages = gap, [{"role": "user", "content": gap[0] or gap[1]}]
        if messages is None:
            raise ColumnsError(
                f"none of its columns ({', '.join(fields)}) is a prompt. Name one: data.prompt='{{COLUMN}}'"
            )
        while messages and messages[-1]["role"] == "assistant":  # Only the reward may see the row's own answer.
            messages = messages[:-1]
        if not messages or not messages[-1]["content"].strip():
            return None
        if fields.get("tools"):
            notes[_OWN_TOOLS] = 1
        messages = self.with_system(with_plain_keys(fields), messages)
        question = json.loads(json.dumps({"messages": messages, "row": fields} | of_task, default=str))
        is_plain = not self._tools and all(turn["role"] in ("system", "user") for turn in messages)
        return Chat(messages, self._tools, is_pair=is_plain, question=question)

    def _task_in(self, fields: dict[str, Any]) -> Task | None:
        """Return the task that a row holds. Without a reward, a row may be either a task or any other prompt."""
        has_database = not self._has_template and databases_in([fields]) and is_sql_task(fields)
        if not (self._are_tasks or self._may_be_tasks or has_database):
            return None
        try:
            task = task_from(fields, "the row")
        except InputError as error:
            if not (self._are_tasks or has_database):
                return None
            raise BadRowError(f"{error} {_OTHER_ROWS}") from None
        if needs_shell(task) and not self._has_shell:
            raise ColumnsError("the task is solved in a shell, which the model lacks. Add objective.tools=[bash]")
        if self._are_tasks:
            check_needs(task, self._trust)
        return task


def formats_for(recipe: Recipe, vocabulary: int) -> RowFormats:
    """Return the `RowFormats` that converts rows for the recipe's objective. `vocabulary` is the vocabulary size."""
    rows = recipe.objective.record.rows
    if rows == "prompts":
        return Questions(recipe)
    return RowFormats(recipe.data, vocabulary, pairs=rows == "pairs")
