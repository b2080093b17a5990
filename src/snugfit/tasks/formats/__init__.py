"""Recognise the format of a task from its whole row, and convert the row to a `Task`.

Each format is a module with the members of `Format`, and a place in `FORMATS`.
"""

from dataclasses import replace
from typing import Protocol

from snugfit.errors import InputError
from snugfit.files.rows import Fields
from snugfit.tasks.formats import (
    bigcodebench,
    bird,
    evalplus,
    evalplus_hub,
    harbor,
    humaneval,
    humaneval_infilling,
    humanevalpack,
    kernels,
    livecodebench,
    mbpp,
    own,
    project,
    spider,
    verl,
)
from snugfit.tasks.formats.fields import TaskFields
from snugfit.tasks.task import Task


class Format(Protocol):
    """A module that recognises and converts the tasks of one format."""

    NAME: str

    def marks(self, row: Fields) -> tuple[str, ...]:
        """Return the fields that make `row` a task of this format, or none if it is not one."""

    def task(self, fields: TaskFields) -> Task: ...


# If several formats can read a row, the first is used. One that extends another comes before it, and its marks include
# the other's.
FORMATS: tuple[Format, ...] = (
    verl,
    harbor,
    project,
    own,
    kernels,
    evalplus,
    evalplus_hub,
    mbpp,
    bigcodebench,
    humaneval_infilling,
    humanevalpack,
    humaneval,
    livecodebench,
    bird,
    spider,
)
# A table's header is recognised by having one of these.
USUAL_COLUMNS = {"task_id", "tests", "python_code", "code", "label", "question_id", "db_id", "reward_model"}


def task_from(row: Fields, place: str, number: int = 1) -> Task:
    """Convert a row of a task file to a `Task`.

    `place` is the row's location, for error messages. `number` becomes the id if the row's format has none.
    """
    row = _significant(row)
    if not (readings := _readings(row)):
        names = ", ".join(dict.fromkeys(one.NAME for one in FORMATS if one not in (own, project)))
        raise InputError(
            f"{place} is not a task: its fields are {', '.join(row) or 'none'}. A task has `task_id`, `prompt`, and "
            f"`tests`, `command` or `check`, or is a row of one of these: {names}."
        )
    return replace(readings[0][0].task(TaskFields(row, place, number)), row=row)


def format_of(row: Fields) -> Format | None:
    return next((one for one, _ in _readings(_significant(row))), None)


def is_sql_task(row: Fields) -> bool:
    """Return whether a row is a task whose answer is a query, so that its `database` is the path of a file."""
    used = format_of(row)
    return used in (spider, bird) or (used is own and own.marks(_significant(row))[0] in ("language", "database"))


def doubts_about(row: Fields) -> list[str]:
    """Describe each other way to read a task's row, and each field of it that has no effect."""
    row = _significant(row)
    if not (readings := _readings(row)):
        return []
    (used, marks), *others = readings
    doubts = [
        f"it can be read as a task of {_described(used, marks)} or of {_described(other, theirs)}. The first is used; "
        "for the second, remove the first one's fields."
        for other, theirs in others
        if not set(theirs) <= set(marks)
    ]
    explained = {name for _, theirs in others for name in theirs}
    unknown = {name: advice for name, advice in unknown_fields(row).items() if name not in explained}
    return doubts + [
        f"`{name}` is not a field of a task, and has no effect.{advice}" for name, advice in unknown.items()
    ]


def unknown_fields(row: Fields) -> dict[str, str]:
    """Map each field of a row in snugfit's own format that is not known to a hint, which may be empty."""
    if (used := format_of(row)) is project:
        return project.unknown_fields(_significant(row))
    return own.unknown_fields(_significant(row)) if used is own else {}


def _readings(row: Fields) -> list[tuple[Format, tuple[str, ...]]]:
    return [(one, marks) for one in FORMATS if (marks := one.marks(row))]


def _described(one: Format, marks: tuple[str, ...]) -> str:
    return f"{one.NAME} ({', '.join(f'`{name}`' for name in marks)})"


def _significant(row: Fields) -> Fields:
    """Drop a row's nulls, since a table gives every row the columns of all the others, and any copy of `tests`."""
    copies = ("test",) if row.get("test") == row.get("tests") else ()  # Some files of MultiPL-E have both.
    return {key: value for key, value in row.items() if value is not None and key not in copies}
