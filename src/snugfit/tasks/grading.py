"""Grade answers in background threads. Each task is checked for faults before its first answer is graded."""

import importlib.util
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Self

from snugfit.console import warn
from snugfit.errors import InputError
from snugfit.tasks.check_functions import check_function
from snugfit.tasks.commands import COMMAND_LIMITS, check_command
from snugfit.tasks.compiling import check_toolchain
from snugfit.tasks.environments.harbor_process import check_harbor
from snugfit.tasks.extraction import extract_code
from snugfit.tasks.formats import task_from
from snugfit.tasks.gaps import cut_to_gap
from snugfit.tasks.judging import Judge, kind_of, user_question
from snugfit.tasks.languages import LANGUAGES
from snugfit.tasks.project_tests import check_project
from snugfit.tasks.rewards import Check, Score
from snugfit.tasks.sandbox import Sandbox
from snugfit.tasks.task import (
    MOST_FEEDBACK,
    Calls,
    Command,
    Exact,
    HarborTask,
    Kernel,
    ProgramTests,
    ProjectTests,
    Stdio,
    Task,
    Tests,
    UserCheck,
    Verdict,
)
from snugfit.tasks.trust import NO_TRUST, Trust
from snugfit.tasks.vetting import Vetted, vet
from snugfit.text import without_surrogates


def check_gradable(tasks: Iterable[Task], trust: Trust = NO_TRUST) -> None:
    """Raise an `InputError` if this machine cannot grade the tasks, for lack of isolation or of anything they need."""
    sandbox = Sandbox(trust)
    for task in tasks:
        if not (
            isinstance(task.check, Exact | HarborTask) or (isinstance(task.check, UserCheck) and trust.remote_code)
        ):
            sandbox.require()
        check_needs(task, trust)


def check_needs(task: Task, trust: Trust) -> None:
    """Raise an `InputError` if grading `task` needs a library, a program or a file that is missing."""
    if isinstance(listed := task.check.calls if isinstance(task.check, Tests) else task.check, Calls | Stdio):
        list(listed.cases)  # Cases that are stored packed are checked as they are unpacked.
    if isinstance(task.check, Kernel) and importlib.util.find_spec("triton") is None:
        raise InputError("Kernel tasks need triton, which is not installed. Run: pip install triton")
    if isinstance(task.check, ProgramTests | Stdio) and task.language in LANGUAGES:
        check_toolchain(task.language, os.environ.get("PATH"), trust)
    elif isinstance(task.check, Command):
        check_command(task.check, trust)
    elif isinstance(task.check, HarborTask):
        check_harbor(task.check, trust)
    elif isinstance(task.check, ProjectTests):
        check_project(task.check.project, trust)
    elif isinstance(task.check, UserCheck):
        function = check_function(task.check.location, Sandbox(trust), COMMAND_LIMITS)
        function.arguments("", "", user_question(task, task.check))


def usable_cores() -> int:
    """Return how many sandboxed programs are worth running at once."""
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 16)


class Grader:
    """Grades a model's answers in background threads, so that the caller can go on sampling.

    Use it in a `with` statement, which stops any unfinished grading when it ends.
    """

    def __init__(self, timeout: float | None = None, trust: Trust = NO_TRUST) -> None:
        self._sandbox = Sandbox(trust)
        self._judge = Judge(self._sandbox, timeout)
        self._pool = ThreadPoolExecutor(usable_cores())
        self._vetted: dict[int, Vetted] = {}
        self._vetting: dict[int, threading.Lock] = defaultdict(threading.Lock)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._sandbox.close()
        self._pool.shutdown(cancel_futures=True)

    @property
    def isolation(self) -> str:
        return self._sandbox.isolation

    def submit(self, task: Task, answer: str) -> Future[Verdict]:
        """Start grading a model's answer to `task`, and return a future for the verdict."""
        return self._pool.submit(self._grade, task, answer)

    def _grade(self, task: Task, answer: str) -> Verdict:
        key = hash(repr(task))  # Tasks from different files may have the same id.
        with self._vetting[key]:
            if key not in self._vetted:
                self._vetted[key] = vet(task, self._judge)
        task, fault = self._vetted[key]
        if fault:  # This is for the user and not for a model, so it is not shortened.
            feedback = without_surrogates(f"Task {task.task_id} cannot judge answers. {fault}")
            return Verdict("grader_error", feedback, kind=kind_of(task))
        if (code := extract_code(answer, task)).strip() or kind_of(task) == "text":
            verdict = self._judge.verdict(task, code)
        else:
            lack = "No file was changed." if isinstance(task.check, ProjectTests) else "The answer holds no code."
            verdict = Verdict("failed", lack, kind=kind_of(task))
        return replace(verdict, feedback=without_surrogates(verdict.feedback[:MOST_FEEDBACK]))


def tests_check(grader: Grader, *, can_infill: bool) -> Check:
    """Return a reward function that gives 1 if an answer passes its task, and 0 if it does not.

    `can_infill` says whether the model supports fill-in-the-middle prompts. If it does not, it sees only the code
    before the gap in such a task, so its answer is trimmed to the part that fills the gap.
    """
    reported: set[tuple[str, str]] = set()

    def begin(answer: str, _response: str, question: dict[str, Any]) -> Callable[[float], Score]:
        task = task_from(question["row"], "The task")
        pending = grader.submit(task, cut_to_gap(answer, task) if "gap" in question and not can_infill else answer)

        def score(seconds: float) -> Score:
            verdict = pending.result(seconds)
            if verdict.status == "grader_error":
                if (task.task_id, verdict.feedback) not in reported:
                    reported.add((task.task_id, verdict.feedback))
                    warn(f"An answer to task {task.task_id} could not be graded, and is left out. {verdict.feedback}")
                return None, ""
            return float(verdict.passed), verdict.feedback

        return score

    return begin
