"""Make tasks by planting bugs in a project's functions. A bug is kept if the project's own tests catch it."""

import hashlib
import os
import random
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path, PurePosixPath

from snugfit.console import note
from snugfit.errors import InputError
from snugfit.evaluating.called_functions import Suite
from snugfit.evaluating.project_command import ProjectCommand
from snugfit.evaluating.project_copy import files_for_tests, metadata_files
from snugfit.evaluating.project_trials import HELD_OUT_ONE_IN, RUNS_WHEN_BROKEN, RUNS_WHEN_FIXED, Draft, Runs, Trials
from snugfit.syntax.grammars import GRAMMARS, grammar_name
from snugfit.syntax.mutations import Function, Mutation, functions_in
from snugfit.tasks.git_trees import FILE, PROGRAM, Entry
from snugfit.tasks.languages import language_of
from snugfit.tasks.outcomes import printed, sandbox_failure
from snugfit.tasks.project_source import SourceRule
from snugfit.tasks.project_tests import PROJECT_LIMITS
from snugfit.tasks.task import Project

_REQUEST = "Fix the bug in the source that makes these tests fail:"
_MOST_TEST_FILES, _QUICK_SECONDS = 2, 5
# After this many bugs that no test caught, and none that one did, a function or a file is taken to have no tests.
_TRIES_IN_A_FUNCTION, _TRIES_IN_A_FILE = 4, 20


@dataclass(frozen=True)
class _Bug:
    file: str
    function: Function
    mutation: Mutation
    split: str


class BugPlanter:
    """Plants bugs in the files `names` of `repository`, as they are now. `out` is the task file."""

    def __init__(self, trials: Trials, command: ProjectCommand, repository: Path, names: list[str], out: Path) -> None:
        self._trials, self._command = trials, command
        paths = files_for_tests(repository, out)
        self._files = {
            name: Entry(PROGRAM if os.access(path, os.X_OK) else FILE, trials.add_content(path.read_bytes()))
            for name, path in paths.items()
        }
        for name, text in metadata_files(paths, command.python).items():
            self._files[name] = Entry(FILE, trials.trees.add(text.encode()))
        self._tree = trials.trees.tree_of(self._files)
        with trials.copy_of(self._tree) as copy:
            self._pytest = command.pytest_in(copy)
            self._rule = SourceRule(command.project(self._tree, self._pytest), self._files)
            self._sources = dict(self._read(copy, [name for name in names if self._rule.holds_source(name)]))
        self._tests: dict[tuple[str, int], list[str]] = {}  # some of pytest's tests that call each function
        self._functions: dict[str, str] = {}  # the name of the function of each task
        self._repeated: set[str] = set()  # pytest's files and tests that have run several times without a bug
        self._baselines: dict[str, Runs] = {}
        self._baseline_turns: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._tried, self._caught = Counter[object](), Counter[object]()

    def drafts(self, count: int, seed: int, *, holds_all_out: bool) -> list[Draft]:
        functions = [
            (name, function) for name, text in self._sources.items() for function in functions_in(text, _grammar(name))
        ]
        if not functions:
            hint = " For another language than Python, give --test-command." if self._command.is_pytest else ""
            raise InputError(f"The project's source has no function to plant a bug in.{hint}")
        held_out = _held_out_names({function.name for _, function in functions})
        if self._command.is_pytest:
            self._find_tests(functions, count)
            functions = [(name, function) for name, function in functions if self._tests.get((name, function.line))]
        else:
            self._check_tests_pass(self._command.project(self._tree, self._pytest))
        bugs: dict[str, list[list[_Bug]]] = {"train": [], "test": []}
        generator = random.Random(seed)
        for name, function in generator.sample(functions, len(functions)):
            split = "test" if holds_all_out or function.name in held_out else "train"
            mutations = generator.sample(function.mutations, len(function.mutations))
            bugs[split].append([_Bug(name, function, mutation, split) for mutation in mutations])
        note("Planting one bug at a time, and running the tests.")
        if not (drafts := self._trials.keep(self._worth_trying(bugs), self._try, count, "bugs", self._record)):
            raise InputError(
                "The project's tests caught no planted bug. Check that they run its source, and not an installed or "
                "compiled copy of it."
            )
        names = {self._functions[draft.task_id] for draft in drafts}
        if len(names) > 1 and all(draft.split == "train" for draft in drafts):
            # In a tiny project, the tests may catch no bug in the few functions that were held out.
            held_out = _held_out_names(names)
            return [replace(one, split="test") if self._functions[one.task_id] in held_out else one for one in drafts]
        return drafts

    def _read(self, copy: Path, names: list[str]) -> Iterator[tuple[str, str]]:
        for name in names:
            if _grammar(name) in (["python"] if self._command.is_pytest else GRAMMARS):
                with suppress(UnicodeError):
                    yield name, (copy / name).read_bytes().decode()

    def _find_tests(self, functions: list[tuple[str, Function]], count: int) -> None:
        with self._trials.copy_of(self._tree) as copy:
            suite = Suite(self._trials.sandbox, copy, self._pytest, {(name, one.line) for name, one in functions})
            suite.run(seconds=(self._trials.deadline - time.monotonic()) / 2, enough=2 * count)
        self._pytest = suite.pytest
        for function, tests in suite.tests_by_function().items():
            self._tests[function] = [test for test in tests if not self._rule.holds_source(test.partition("::")[0])]

    def _check_tests_pass(self, project: Project) -> None:
        note("Running the project's tests.")
        run = self._baseline(project, times=1).last
        if not (run.passed and run.is_sound):
            failure = sandbox_failure(run.outcome, PROJECT_LIMITS, "It")
            lack = "It wrote no JUnit XML." if run.results is None else run.cheating or "No test passed."
            raise InputError(
                f"--test-command does not work in the sandbox, which has no network. "
                f"{failure.feedback if failure else lack} "
                "It must write JUnit XML to the file {report}, or else print it. It printed:\n"
                f"{printed(run.outcome) or '(nothing)'}"
            )

    def _worth_trying(self, bugs: dict[str, list[list[_Bug]]]) -> Iterator[_Bug]:
        """Yield a bug from each function in turn, with the held-out ones spread evenly among the others."""
        trained, held_out = ((bug for turn in zip_longest(*bugs[split]) for bug in turn if bug) for split in bugs)
        split_of: dict[tuple[str, str], str] = {}
        for turn in zip_longest(trained, held_out, *[trained] * (HELD_OUT_ONE_IN - 2)):
            for bug in filter(None, turn):
                limits = {bug.file: _TRIES_IN_A_FILE, (bug.file, bug.function.line): _TRIES_IN_A_FUNCTION}
                is_untested = any(self._tried[key] >= most and not self._caught[key] for key, most in limits.items())
                # The same slip in the same line of another function would be a copy.
                if not is_untested and split_of.setdefault(self._changed_line(bug), bug.split) == bug.split:
                    yield bug

    def _changed_line(self, bug: _Bug) -> tuple[str, str]:
        """Return the line that a bug changes, before and after, without its spaces."""
        text, (start, end, new, _) = self._sources[bug.file], bug.mutation
        before, after = text[text.rfind("\n", 0, start) + 1 : start], text[end : text.find("\n", end - 1)]
        return "".join(f"{before}{text[start:end]}{after}".split()), "".join(f"{before}{new}{after}".split())

    def _record(self, bug: _Bug, is_caught: bool) -> None:
        for key in (bug.file, (bug.file, bug.function.line)):
            self._tried[key] += 1
            self._caught[key] += is_caught

    def _try(self, bug: _Bug) -> Draft | None:
        trees, text = self._trials.trees, self._sources[bug.file]
        fixed = self._tests_for(bug)
        entry = self._files[bug.file]._replace(blob=trees.add(bug.mutation.applied_to(text).encode()))
        broken = self._trials.run(fixed.without_fix(trees.tree_of(self._files | {bug.file: entry})))
        # A bug that keeps the code from compiling, or from being imported, fails no test, and would be too plain.
        if not broken.last.failures.keys() & fixed.always_passed:
            return None
        self._trials.run(broken, RUNS_WHEN_BROKEN)
        if not (check := self._trials.check_from(broken.project, self._rule, broken, fixed)):
            return None
        line = text.count("\n", 0, bug.mutation.start) + 1
        task_id = f"{bug.file}:{line}:{bug.mutation.kind}:{entry.blob[:6]}"
        self._functions[task_id] = bug.function.name
        language, reference = language_of(bug.file) or "", trees.diff(broken.project.tree, self._tree)
        return Draft(task_id, _REQUEST, language, check, reference, broken.last.failures, fixed.seconds, bug.split)

    def _tests_for(self, bug: _Bug) -> Runs:
        """Choose the files of tests that call the bug's function, or only those tests if the files are slow."""
        tests = self._tests.get((bug.file, bug.function.line), [])
        files = list(dict.fromkeys(test.partition("::")[0] for test in tests))[:_MOST_TEST_FILES]
        for chosen in (sorted(files), tests):
            project = self._command.project(self._tree, self._pytest, *chosen)
            if self._baseline(project, times=1).seconds < _QUICK_SECONDS:
                break
        # A flaky test is left out of every task, so tests that were repeated beside others need not be again.
        fixed = self._baseline(project, 1 if chosen and self._repeated.issuperset(chosen) else RUNS_WHEN_FIXED)
        self._repeated.update(chosen)
        return fixed

    def _baseline(self, project: Project, times: int) -> Runs:
        with self._baseline_turns[project.command]:
            return self._trials.run(self._baselines.setdefault(project.command, Runs(project)), times)


def _held_out_names(names: set[str]) -> set[str]:
    """Choose the functions to hold out. Those of one name are often alike, so they stay together.

    The choice does not depend on the seed or the count, so that two task files of a project agree on it.
    """
    ordered = sorted(names, key=lambda name: hashlib.sha256(name.encode()).digest())
    return set(ordered[: max(len(names) // HELD_OUT_ONE_IN, len(names) > 1)])


def _grammar(name: str) -> str:
    return grammar_name(language_of(name) or "", PurePosixPath(name).suffix)
