"""Judge an answer's code in the way that its task specifies: with tests, a shell command, an SQL query and so on."""

import os
import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from rapidfuzz.distance import Levenshtein

from snugfit.console import warn
from snugfit.errors import InputError
from snugfit.tasks.check_functions import check_function
from snugfit.tasks.commands import COMMAND_LIMITS, run_command
from snugfit.tasks.compiling import built, run_with_tests
from snugfit.tasks.isolation import Access, gpu_devices
from snugfit.tasks.languages import LANGUAGES
from snugfit.tasks.outcomes import clip, describe_exit, lines_of, reported_verdict, sandbox_failure
from snugfit.tasks.printed_output import is_expected_output
from snugfit.tasks.programs import whole_program
from snugfit.tasks.project_tests import judge_change, limits_for
from snugfit.tasks.sandbox import MIB, Limits, Outcome, Sandbox
from snugfit.tasks.task import (
    Command,
    Exact,
    HarborTask,
    Kernel,
    Kind,
    ProgramTests,
    ProjectTests,
    Query,
    Stdio,
    Task,
    Tests,
    UserCheck,
    Verdict,
)

_FAILURES_SHOWN = 2
_DATABASE_LIMITS = Limits(seconds=30)
_KERNEL_LIMITS = Limits(seconds=180, memory=8192 * MIB, output=64 * MIB)
_GPU_MEMORY = 65536 * MIB  # the limit on host memory, where kernel tasks build inputs of many gigabytes


def kind_of(task: Task) -> Kind:
    """Return how answers to `task` are judged: in another process than the tests, in the same one, or as text only."""
    if isinstance(task.check, Exact | UserCheck):
        return "text"
    is_apart = isinstance(task.check, Stdio | Query) or (
        isinstance(task.check, Tests) and not task.check.shares_process
    )
    return "separate_process" if is_apart else "same_process"


class Judge:
    """Checks code against a task and returns a verdict.

    Several threads may use one judge at once. If `timeout` is given, it is the time limit in seconds for every kind of
    task, in place of their defaults.
    """

    def __init__(self, sandbox: Sandbox, timeout: float | None) -> None:
        self._sandbox, self.timeout = sandbox, timeout
        self._gpu_turn, self._user_turn = threading.Lock(), threading.Lock()

    @property
    def isolation(self) -> str:
        return self._sandbox.isolation

    def limits(self, limits: Limits) -> Limits:
        return replace(limits, seconds=self.timeout or limits.seconds)

    def verdict(self, task: Task, code: str) -> Verdict:
        try:
            verdict = self._check(task, code)
        except OSError as error:
            verdict = Verdict("grader_error", f"The sandbox could not run: {error}")
        return replace(verdict, kind=verdict.kind or kind_of(task))

    def _check(self, task: Task, code: str) -> Verdict:
        match check := task.check:
            case Tests():
                return self._python_tests(task, check, code)
            case ProgramTests():
                return run_with_tests(self._sandbox, task, check.source, check.preamble + code, self.limits(Limits()))
            case Stdio():
                return self._program(task, check, code)
            case Kernel():
                return self._kernel(task, check, code)
            case Query():
                return self._query(task, check, code)
            case Command():
                return run_command(self._sandbox, task, check, code, self.limits(COMMAND_LIMITS))
            case ProjectTests():
                return judge_change(self._sandbox, check, code, task.reference, self.limits(limits_for(check)))
            case HarborTask():
                return Verdict("grader_error", "Harbor's tasks judge an agent's environment. Add `--tools bash`.")
            case Exact():
                return compare_text(code, task.reference or "")
            case UserCheck():
                return self._ask_user_function(task, check, code)

    def _python_tests(self, task: Task, tests: Tests, code: str) -> Verdict:
        limits = self.limits(Limits(tests.seconds or Limits.seconds, tests.memory or Limits.memory))
        job = {
            key: getattr(tests, key) for key in ("statements", "setup", "modules", "lent", "test_names", "uses_pytest")
        }
        job |= {
            "code": code,
            "files": task.files,
            "from_answer": sorted(tests.names),
            "from_setup": sorted(tests.from_setup),
            "shares_module": tests.shares_module,
        }
        if calls := tests.calls:
            job["calls"] = vars(calls) | {"cases": list(calls.cases), "seconds": self.timeout or calls.seconds}
        outcome = self._sandbox.run(job | {"kind": "tests" if tests.shares_process else "separate_tests"}, limits)
        if outcome.report == {"needs_one_process": True}:
            return self.verdict(replace(task, check=replace(tests, shares_process=True)), code)
        return reported_verdict(outcome, limits)

    def _kernel(self, task: Task, kernel: Kernel, code: str) -> Verdict:
        gpu = bool(gpu_devices())
        limits = self.limits(replace(_KERNEL_LIMITS, memory=_GPU_MEMORY) if gpu else _KERNEL_LIMITS)
        job = vars(kernel) | {"kind": "kernel", "code": code, "files": task.files}
        # Kernels run one at a time, because sharing the GPU would distort their timings.
        with self._gpu_turn if gpu else nullcontext():
            return reported_verdict(self._sandbox.run(job, limits, access=Access(gpu=gpu)), limits)

    def _query(self, task: Task, query: Query, code: str) -> Verdict:
        limits = self.limits(_DATABASE_LIMITS if query.database else Limits())
        reference = task.reference or ""
        if task.suffix is not None:
            reference = task.prompt + reference + task.suffix
        database = query.database and os.path.realpath(query.database)
        job = vars(query) | {"kind": "query", "database": database, "reference": reference, "code": code}
        access = Access(readable=(database,) if database else ())
        return reported_verdict(self._sandbox.run(job, limits, access=access), limits)

    def _program(self, task: Task, stdio: Stdio, code: str) -> Verdict:
        limits = self.limits(Limits())
        if task.language == "python":
            job = {"kind": "program", "setup": stdio.setup, "code": code, "files": task.files}
            return _run_cases(partial(self._sandbox.run, job, limits), stdio, limits)
        language = LANGUAGES[task.language]
        language = language if language.has_main else language.for_source(code)
        with built(self._sandbox, whole_program(code, language), language, task.files) as program:
            return program.failure or _run_cases(partial(program.run, limits), stdio, limits)

    def _ask_user_function(self, task: Task, check: UserCheck, answer: str) -> Verdict:
        """Judge `answer` with the user's own function, which the task names in its `check` field.

        The function gets the same arguments as a reward function. The answer passes if it returns True, or a number
        that is at least 1.
        """
        reminder = threading.Timer(60, warn, [f"{check.location} has been judging task {task.task_id} for a minute."])
        with self._user_turn if self._sandbox.trust.remote_code else nullcontext():  # It may not be thread-safe.
            reminder.start()
            try:
                function = check_function(check.location, self._sandbox, self.limits(COMMAND_LIMITS))
                score, feedback = function(answer, answer, user_question(task, check))
            except InputError as error:
                return Verdict("error", str(error))
            finally:
                reminder.cancel()
        return Verdict("passed" if score is not None and score >= 1 else "failed", feedback)


def user_question(task: Task, check: UserCheck) -> dict:
    return {"row": check.row, "messages": task.messages}


def _run_cases(run: Callable[..., Outcome], stdio: Stdio, limits: Limits) -> Verdict:
    """Run a program on each test case's standard input, and compare what it prints with the expected output.

    The comparison happens outside the sandbox, so the answer cannot read the expected output.
    """
    failures: list[Verdict] = []
    for given, expected in stdio.cases:
        outcome = run(stdin=given)
        failure = sandbox_failure(outcome, limits)
        if not failure and outcome.exit_code != 0:
            failure = Verdict(
                "error", f"The program {describe_exit(outcome)}.\n{outcome.stderr.strip()[-600:]}".strip()
            )
        if not failure and not is_expected_output(outcome.stdout, expected, stdio):
            failure = Verdict("failed", f"Expected:\n{clip(expected)}\nPrinted:\n{clip(outcome.stdout)}")
        if failure:
            failures.append(replace(failure, feedback=f"Input:\n{clip(given)}\n{failure.feedback}"))
            if failure.status != "failed" or len(failures) == _FAILURES_SHOWN:
                break
    if failures:
        return Verdict(failures[0].status, "\n\n".join(failure.feedback for failure in failures))
    return Verdict("passed")


def compare_text(answer: str, reference: str) -> Verdict:
    """Pass `answer` if it equals the correct text `reference`, ignoring whitespace around it and at line ends."""
    given, expected = ("\n".join(lines_of(text.strip())) for text in (answer, reference))
    if given == expected:
        return Verdict("passed", similarity=1.0)
    feedback = f"Expected:\n{clip(expected, 900)}\nWritten:\n{clip(given, 900)}"
    return Verdict("failed", feedback, similarity=Levenshtein.normalized_similarity(given, expected))
