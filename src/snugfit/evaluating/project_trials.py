"""Try out possible tasks on a project's tests, and keep those that are fair. Bugs and commits share this."""

import hashlib
import math
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from snugfit.console import ProgressNotes, note, warn
from snugfit.errors import InputError
from snugfit.evaluating.project_copy import new_copy
from snugfit.files.redacting import redact, redact_text
from snugfit.signals import interrupted_by, termination_signals
from snugfit.tasks.environments.workspace import workspace_of
from snugfit.tasks.git_trees import Trees, scratch_trees
from snugfit.tasks.grading import usable_cores
from snugfit.tasks.junit import Result
from snugfit.tasks.project_runtime import project_access
from snugfit.tasks.project_source import SourceRule
from snugfit.tasks.project_tests import PROJECT_LIMITS, SuiteRun, describe_failures, judge_change, run_suite
from snugfit.tasks.sandbox import Outcome, Sandbox
from snugfit.tasks.task import Project, ProjectTests

HELD_OUT_ONE_IN = 5
RUNS_WHEN_FIXED, RUNS_WHEN_BROKEN = 4, 2  # These notice most flaky tests.
# This does not depend on the number of cores, so that every machine tries the same candidates.
_TRIED_AHEAD = 32
Candidate = TypeVar("Candidate")


@dataclass
class Runs:
    """The outcomes so far of running the same tests on the same files."""

    project: Project
    limit: float = PROJECT_LIMITS.seconds  # for each run
    passes: list[set[str]] = field(default_factory=list)
    last: SuiteRun = field(default_factory=lambda: SuiteRun(Outcome(), None))
    seconds: float = math.inf  # of the quickest run, without any wait for a core

    @property
    def always_passed(self) -> set[str]:
        return set.intersection(*self.passes)

    @property
    def ever_passed(self) -> set[str]:
        return set.union(*self.passes)

    def without_fix(self, tree: str) -> "Runs":
        """Return no runs yet of the same tests on `tree`, where they get little more time, since many bugs loop."""
        return Runs(replace(self.project, tree=tree), limit=2 + 3 * self.seconds)


@dataclass(frozen=True)
class Draft:
    """A task that has passed its trial. Its tests may yet turn out to be flaky."""

    task_id: str
    request: str  # the prompt, up to the list of failing tests
    language: str
    check: ProjectTests
    reference: str
    failures: dict[str, Result]
    seconds: float
    split: str = "train"


class Trials:
    """Runs versions of a project's tests until the time on the monotonic clock reaches `deadline`."""

    def __init__(self, sandbox: Sandbox, trees: Trees, deadline: float) -> None:
        self.sandbox, self.trees, self.deadline = sandbox, trees, deadline
        self._flaky: set[str] = set()

    def add_content(self, content: bytes) -> str:
        """Store a file without its secrets, since agents on other people's servers will read it. Return its id."""
        return self.trees.add(content if b"\0" in content else redact(content, keep_shape=True))

    @contextmanager
    def copy_of(self, tree: str) -> Iterator[Path]:
        with workspace_of(Project(str(self.trees.folder), tree, "")) as workspace:
            yield workspace.files

    def passes(self, check: ProjectTests, reference: str) -> bool:
        """Return whether the judge itself accepts a task's reference."""
        check = replace(check, project=replace(check.project, store=str(self.trees.folder)))
        return judge_change(self.sandbox, check, reference, reference, PROJECT_LIMITS).passed

    def run(self, runs: Runs, times: int = 1) -> Runs:
        """Run the tests until `runs` has that many, or one of them has gone wrong. Return `runs`."""
        while not runs.passes or (len(runs.passes) < times and runs.last.is_sound):
            with self.copy_of(runs.project.tree) as copy:
                limits = replace(PROJECT_LIMITS, seconds=runs.limit)
                runs.last = run_suite(self.sandbox, runs.project, project_access(runs.project, copy), limits, {})
            runs.seconds = min(runs.seconds, runs.last.outcome.seconds)
            if not runs.last.outcome.started:
                raise InputError(f"The sandbox cannot run the tests: {runs.last.outcome.stderr.strip()[-600:]}")
            runs.passes.append(runs.last.passed)
        if runs.last.is_sound and runs.last.results is not None:
            self._flaky.update(runs.ever_passed - runs.always_passed)
        return runs

    def check_from(
        self, project: Project, rule: SourceRule, broken: Runs, fixed: Runs, tests_tree: str = ""
    ) -> ProjectTests | None:
        """Return the check that these runs call for, or None if no test goes from failing to passing."""
        if not (broken.last.is_sound and fixed.last.is_sound):
            return None
        # A test inside a source file, such as a doctest, could be rewritten by the agent.
        names = [
            name
            for name in fixed.last.results or ()
            if name in fixed.always_passed and not rule.holds_source(name.partition("::")[0])
        ]
        fail_to_pass = tuple(name for name in names if name not in broken.ever_passed)
        pass_to_pass = tuple(name for name in names if name in broken.always_passed)
        return ProjectTests(project, fail_to_pass, pass_to_pass, tests_tree) if fail_to_pass else None

    def keep(
        self,
        candidates: Iterable[Candidate],
        trial: Callable[[Candidate], Draft | None],
        count: int,
        noun: str,
        on_result: Callable[[Candidate, bool], None] = lambda *_: None,
    ) -> list[Draft]:
        """Try the candidates on all cores, and return the first `count` that make a task. This ends the trials."""
        kept, changes = list[Draft](), set[tuple[str, ...]]()
        pool, progress, tried, known_flaky = ThreadPoolExecutor(usable_cores()), ProgressNotes(), 0, 0
        started = ((candidate, pool.submit(trial, candidate)) for candidate in candidates)
        try:
            pending = deque(islice(started, _TRIED_AHEAD))
            while pending and len(kept) < count:
                candidate, future = pending.popleft()
                draft, tried = future.result(max(self.deadline - time.monotonic(), 0)), tried + 1
                on_result(candidate, draft is not None)
                # A change that was picked onto another branch, or reverted and made again, is one task.
                if draft and (change := changed_lines(draft.reference)) not in changes:
                    changes.add(change)
                    kept += self._steady([draft])
                if known_flaky != len(self._flaky):
                    known_flaky, kept = len(self._flaky), self._steady(kept)
                progress.update(f"Tried {tried} {noun}, and kept {len(kept)}")
                pending += islice(started, 1)
        except TimeoutError:
            warn(f"The time is up, with {len(kept)} of {count} tasks made. Raise --minutes for more.")
        finally:
            self.sandbox.close()
            pool.shutdown(cancel_futures=True)
        note(f"Tried {tried} {noun}, and kept {len(kept)}.")
        if self._flaky:
            note(f"Tests that pass only sometimes judge no task: {len(self._flaky)}, such as {min(self._flaky)}.")
        return kept

    def rows(self, drafts: list[Draft], out: Path) -> list[dict[str, Any]]:
        """Save the store that the tasks share beside the task file `out`, and return the tasks' rows."""
        trees = sorted({tree for one in drafts for tree in (one.check.project.tree, one.check.tests_tree) if tree})
        digest = hashlib.sha256("".join(trees).encode()).hexdigest()
        store = new_copy(out, digest, lambda folder: self.trees.write_store(trees, folder))
        return [_row(draft, store.name) for draft in drafts]

    def _steady(self, drafts: list[Draft]) -> list[Draft]:
        """Take the tests that were flaky in any trial out of the tasks, and drop those left with nothing to fix."""
        steady = []
        for draft in drafts:
            fail_to_pass, pass_to_pass = (
                tuple(name for name in names if name not in self._flaky)
                for names in (draft.check.fail_to_pass, draft.check.pass_to_pass)
            )
            if fail_to_pass:
                check = replace(draft.check, fail_to_pass=fail_to_pass, pass_to_pass=pass_to_pass)
                steady.append(replace(draft, check=check))
        return steady


@contextmanager
def trials_in(sandbox: Sandbox, minutes: float) -> Iterator[Trials]:
    """Yield trials whose processes are stopped when the block ends."""
    with interrupted_by(termination_signals()), scratch_trees() as trees, closing(sandbox):
        yield Trials(sandbox, trees, time.monotonic() + 60 * minutes)


def changed_lines(diff: str) -> tuple[str, ...]:
    """Return the lines that a diff adds and removes, with the names of their files."""
    return tuple(re.findall(r"(?m)^[-+].*", diff))


def _row(draft: Draft, store: str) -> dict[str, Any]:
    check, project = draft.check, draft.check.project
    # If a file of tests cannot be imported, its tests have no results, and the file's own says why.
    reported = [name for name in check.fail_to_pass if name in draft.failures]
    unexpected = [name for name in draft.failures if "::" not in name]
    failures = describe_failures(reported or unexpected or check.fail_to_pass, draft.failures)
    row = {
        "task_id": draft.task_id,
        "split": draft.split,
        "prompt": redact_text(f"{draft.request}\n\n{failures}"),
        "language": draft.language,
        "repository": store,
        "tree": project.tree,
        "tests_tree": check.tests_tree,
        "command": project.command,
        "python": project.python,
        "import_roots": list(project.import_roots),
        "dependencies": list(project.dependencies),
        "test_seconds": max(math.ceil(draft.seconds), 1),
        "reference": draft.reference,
        "fail_to_pass": list(check.fail_to_pass),
        "pass_to_pass": list(check.pass_to_pass),
    }
    return {key: value for key, value in row.items() if value}
