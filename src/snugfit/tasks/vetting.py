"""Check that a task can tell right answers from wrong ones, before it is used.

An empty answer and an answer that does nothing must fail, and the task's reference solution must pass.
"""

import ast
import hashlib
import json
import re
import sys
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from snugfit.files.writing import cache_folder
from snugfit.syntax.blanking import code_only
from snugfit.syntax.outlines import outline_of
from snugfit.tasks.databases import database_digest
from snugfit.tasks.extraction import code_from, extract_code
from snugfit.tasks.judging import Judge
from snugfit.tasks.languages import LANGUAGES
from snugfit.tasks.outcomes import DOES_NOT_COMPILE, TESTS_BROKE
from snugfit.tasks.project_runtime import library_folders
from snugfit.tasks.python_source import hollowed
from snugfit.tasks.task import (
    Command,
    Exact,
    HarborTask,
    Kernel,
    ProgramTests,
    ProjectTests,
    Query,
    Task,
    Tests,
    UserCheck,
    Verdict,
)

_PYTHON_STUB = """\
def {name}(*arguments, **keywords):
    pass
"""
_PYTHON_CLASS_STUB = """\
class {name}:
    def __init__(self, *arguments, **keywords):
        pass

    def __getattr__(self, name):
        return lambda *arguments, **keywords: None
"""


class Vetted(NamedTuple):
    """The result of checking that a task can tell right answers from wrong ones.

    `task` is the task as it is to be run. `fault` says why it is unusable, and is empty if all is well.
    """

    task: Task
    fault: str = ""


def vet(task: Task, judge: Judge) -> Vetted:
    """Check that `task` can tell right answers from wrong ones, by judging its own solution and some empty answers.

    A task that passes is recorded in the cache folder, and is not checked again.
    """
    if isinstance(task.check, Exact | HarborTask):
        return Vetted(task)
    record = cache_folder() / "vetted" / _digest(task, judge)
    with suppress(OSError):
        return Vetted(_in_one_process(task) if record.read_text(encoding="utf-8") == "same_process" else task)

    if flaw := _flaw_in_text(task):
        return Vetted(task, flaw)
    task, reference_failure = _try_reference(task, judge)
    for description, answer in _wrong_answers(task).items():
        verdict = judge.verdict(task, code_from(answer, task))
        if _blames_the_task(task, verdict):
            return Vetted(task, verdict.feedback)
        if verdict.passed and isinstance(task.check, Query):
            return Vetted(task, "Its reference returns no rows, so any query that finds none would pass. Add rows.")
        if verdict.passed:
            return Vetted(task, f"{description} passes it. Add a test that such an answer fails.")
    if reference_failure:
        return Vetted(task, f"Its reference does not pass. Correct the reference or the check.\n{reference_failure}")
    # A user's function can change while the task stays the same.
    if not isinstance(task.check, UserCheck):
        with suppress(OSError):  # Without a cache, the task is vetted again next time.
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text("same_process" if getattr(task.check, "shares_process", False) else "", encoding="utf-8")
    return Vetted(task)


def _try_reference(task: Task, judge: Judge) -> tuple[Task, str]:
    """Run the task's reference solution. Return the task to use, and why the reference fails ("" if it passes).

    If the reference passes only in the same process as the tests, the returned task is set to run all answers that way.
    """
    if not task.reference or isinstance(task.check, Kernel | Query):  # There, answers are compared with the original.
        return task, ""
    code = extract_code(task.reference, task)
    verdict = judge.verdict(task, code)
    if verdict.passed:
        return _in_one_process(task) if verdict.kind == "same_process" else task, ""
    if (together := _in_one_process(task)) != task and judge.verdict(together, code).passed:
        return together, ""
    return task, verdict.feedback or verdict.status


def _in_one_process(task: Task) -> Task:
    return replace(task, check=replace(task.check, shares_process=True)) if isinstance(task.check, Tests) else task


def _flaw_in_text(task: Task) -> str:
    if not isinstance(task.check, ProgramTests):
        return task.check.flaw if isinstance(task.check, Tests) else ""
    code = code_only(task.check.source, task.language)
    if not re.search(LANGUAGES[task.language].failing, code):
        return "Nothing in its tests can make the program fail. Use assertions, or exit with a status other than 0."
    if task.language.endswith("script") and "expect" in outline_of(task.check.source, task.language).needs:
        return "Its tests need a framework such as Jest. Write them with node:assert, or run them with a `command`."
    return ""


def _blames_the_task(task: Task, verdict: Verdict) -> bool:
    """Return whether `verdict`, given to an answer that does nothing, shows that the task itself is broken."""
    is_only_parsed = task.language in ("javascript", "bash") and not task.stub and task.suffix is None
    if is_only_parsed and verdict.feedback.startswith(DOES_NOT_COMPILE):
        return True
    lacks_tests = "ERROR: file or directory not found" in verdict.feedback  # These are pytest's words.
    return lacks_tests or verdict.status == "grader_error" or verdict.feedback.startswith(TESTS_BROKE)


def _wrong_answers(task: Task) -> dict[str, str]:
    """Return answers that any working task must reject, such as an empty one, keyed by a description of each."""
    if isinstance(task.check, Kernel):
        return {}
    answers = {"An empty answer": ""}
    if stub := _stub(task):
        answers["A stub that does nothing"] = stub
        if task.suffix is not None and stub.startswith("\n"):  # In a gap of whole lines, `pass` is the empty answer.
            del answers["An empty answer"]
    return answers


def _stub(task: Task) -> str:
    """Return an answer that defines the names that `task` asks for but does nothing, or "" if none can be made."""
    check, language = task.check, LANGUAGES.get(task.language)
    if task.suffix is not None:
        indent = re.match(r"\s*", task.reference or "")
        return f"{indent[0]}pass\n" if indent and task.language == "python" else ""
    if isinstance(check, Tests):
        return "\n".join(_python_stub(name, check) for name in sorted(check.names))
    if isinstance(check, Command) and check.answer_file and task.language == "python":
        return hollowed(task.reference or task.files.get(check.answer_file, ""))
    if not (language and isinstance(check, ProgramTests)):
        return ""
    if task.stub:
        return f"{language.stub_body}\n}}"
    if language.name == "bash":
        return "command_not_found_handle() { :; }"
    if language.name in ("javascript", "typescript"):
        names = sorted(outline_of(check.source, language.name).needs)
        return "".join(f'globalThis["{name}"] ??= function () {{}};\n' for name in names)
    return ""


def _python_stub(name: str, tests: Tests) -> str:
    if not (tests.calls or any(name in _called_or_passed(text) for text in tests.statements if name in text)):
        return f"{name} = None"
    return (_PYTHON_CLASS_STUB if name[0].isupper() else _PYTHON_STUB).format(name=name)


def _called_or_passed(statement: str) -> set[str]:
    """Return the names that a statement calls, passes to a call or assigns, as it would a function and not a value."""
    used: list[ast.expr] = []
    for node in ast.walk(ast.parse(statement)):
        if isinstance(node, ast.Call):
            used += [node.func, *node.args[:1]]
        elif isinstance(node, ast.Assign | ast.keyword):
            used.append(node.value)
    return {getattr(node, "id", None) or getattr(node, "attr", "") for node in used}


def _digest(task: Task, judge: Judge) -> str:
    """Return a hash of everything that decides a task's verdicts, including snugfit's own code for them."""
    causes: list[object] = [asdict(replace(task, row={})), type(task.check).__name__, judge.timeout, judge.isolation]
    causes += [sys.prefix, sys.version, _grader_digest()]
    if isinstance(task.check, Command) and task.check.repository:
        files = sorted(file for file in Path(task.check.repository).rglob("*") if file.is_file())
        causes.append([(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files])
    if isinstance(task.check, ProjectTests):  # Installing or removing a package changes the time of its folder.
        folders = [*library_folders(task.check.project), *map(Path, task.check.project.dependencies)]
        causes.append([folder.stat().st_mtime_ns for folder in folders if folder.exists()])
    if isinstance(task.check, Query) and task.check.database:
        causes.append(database_digest(task.check.database))
    return hashlib.sha256(json.dumps(causes, default=_as_json).encode()).hexdigest()[:32]


def _as_json(value: object) -> object:
    return sorted(value) if isinstance(value, frozenset) else str(value)


@cache
def _grader_digest() -> str:
    folders = [Path(__file__).parent.with_name(name) for name in ("tasks", "syntax")]
    files = sorted(file for folder in folders for file in folder.rglob("*") if file.suffix in (".py", ".cjs"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
