"""Make tasks by removing the bodies of a Python project's functions. The project's own tests judge the answers."""

import ast
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from snugfit.console import ProgressNotes, note, warn
from snugfit.evaluating.called_functions import Suite
from snugfit.evaluating.completion_tasks import around_gap
from snugfit.evaluating.project_copy import save_copy
from snugfit.evaluating.project_settings import own_python, pytest_of
from snugfit.tasks.commands import TEST_FILE
from snugfit.tasks.formats import task_from
from snugfit.tasks.grading import usable_cores
from snugfit.tasks.judging import Judge
from snugfit.tasks.python_source import statements_of
from snugfit.tasks.sandbox import Sandbox
from snugfit.tasks.trust import Trust
from snugfit.tasks.vetting import vet

_BODY_LINES = range(2, 41)
_CANDIDATES_PER_TASK = 3
# Without its body, a function often leaves a test in an endless loop.
_SECONDS_PER_TRY = 20


@dataclass(frozen=True)
class Testing:
    """How a project's tests may be run: with which interpreter, if the user names one, and for how long in all."""

    trust: Trust
    python: Path | None
    minutes: float
    command: str = "pytest"


def function_rows(
    repository: Path, names: list[str], out: Path, count: int, context: int, seed: int, testing: Testing
) -> list[dict[str, Any]]:
    """Return up to `count` tasks that each ask for the body of a function in the files `names`.

    A copy of `repository` is saved beside the task file `out`, and the tasks' tests run in that copy.
    """
    deadline = time.monotonic() + 60 * testing.minutes
    sandbox, python = Sandbox(testing.trust), own_python(repository, testing.python)
    sandbox.require()
    copy = save_copy(repository, out, python)
    sources = [name for name in names if name.endswith(".py") and not TEST_FILE.search(name)]
    gaps = {(name, line): row for name in sources for line, row in _gaps_in(copy, name, context)}
    with closing(sandbox):
        suite = Suite(sandbox, copy, pytest_of(copy, python), set(gaps))
        suite.run(seconds=30 * testing.minutes, enough=_CANDIDATES_PER_TASK * count)
        covering = suite.tests_by_function()
        candidates = [
            row | {"command": suite.pytest.command("-x", *tests), "repository": copy.name}
            for function, row in gaps.items()
            if (tests := covering.get(function))
        ]
        random.Random(seed).shuffle(candidates)
        note("Trying each function's tests with and without its body.")
        return _sound_rows(candidates, copy, Judge(sandbox, _SECONDS_PER_TRY), count, deadline)


def _gaps_in(copy: Path, name: str, context: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """For each function and method in the file `name`, yield its first line number and a task that asks for its body.

    The docstring stays in the prompt. Very short and very long bodies are skipped.
    """
    text = ""
    with suppress(OSError, ValueError):  # It is not in the copy, or is not UTF-8.
        text = (copy / name).read_text(encoding="utf-8-sig")
    lines = text.split("\n")
    offsets = [0, *accumulate(len(line) + 1 for line in lines)]
    for title, function in _functions(statements_of(text)):
        body = function.body if ast.get_docstring(function) is None else function.body[1:]
        if not body:
            continue
        first = min(node.lineno for node in [body[0], *getattr(body[0], "decorator_list", [])]) - 1
        if lines[first][: body[0].col_offset].strip():  # The body starts on the line of the signature.
            continue
        while not lines[first - 1].strip() or (
            lines[first - 1].lstrip().startswith("#") and '"""' not in lines[first - 1]
        ):
            first -= 1
        last = function.end_lineno or 0
        if last - first in _BODY_LINES:
            # The prompt must reach back to the signature, however long the docstring is.
            begins = min(node.lineno for node in [function, *function.decorator_list])
            reach = max(context, (offsets[first] - offsets[begins - 1]) * 4 // 3 + 4)
            gap = around_gap(text, offsets[first] - 1, offsets[last] - 1, reach)
            yield begins, {"task_id": f"{name}:{function.lineno}:{title}", "answer_file": name} | gap


def _functions(body: list[ast.stmt], owner: str = "") -> Iterator[tuple[str, ast.FunctionDef | ast.AsyncFunctionDef]]:
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from _functions(node.body, f"{owner}{node.name}.")
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield owner + node.name, node


def _sound_rows(
    candidates: list[dict[str, Any]], copy: Path, judge: Judge, count: int, deadline: float
) -> list[dict[str, Any]]:
    """Return the first `count` tasks whose tests pass with the function's original body and fail without it.

    There are fewer if the time on the monotonic clock reaches `deadline`.
    """

    def is_sound(row: dict[str, Any]) -> bool:
        return not vet(task_from(row | {"repository": str(copy)}, row["task_id"]), judge).fault

    kept, progress = [], ProgressNotes()
    pool = ThreadPoolExecutor(usable_cores())
    try:
        verdicts = pool.map(is_sound, candidates, timeout=deadline - time.monotonic())
        for tried, (row, keeps) in enumerate(zip(candidates, verdicts, strict=True), 1):
            if keeps:
                kept.append(row)
            progress.update(f"Tried {tried} functions, and kept {len(kept)}")
            if len(kept) == count:
                break
    except TimeoutError:
        warn(f"The time is up, with {len(kept)} of {count} tasks made. Raise --minutes for more.")
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return kept
