"""Judge a change to a project: apply its source alone to a fresh copy, and read each test's result from JUnit XML."""

import os
import re
import shlex
import stat
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from snugfit.console import warn
from snugfit.errors import InputError
from snugfit.syntax.blanking import code_only
from snugfit.tasks.commands import (
    COMMAND_LIMITS,
    LENIENT_OPTIONS,
    Witness,
    added_lines,
    check_programs,
    mended_diff,
    programs_in,
    watched_job,
)
from snugfit.tasks.compiling import MAY_EXIT_WITH_0
from snugfit.tasks.environments.janitor import remove_folder, temporary_folder
from snugfit.tasks.environments.workspace import workspace_of
from snugfit.tasks.formats.project import REPORT
from snugfit.tasks.git_trees import GitError, Trees, scratch_trees
from snugfit.tasks.inside.cheating import misuse_of_test_library
from snugfit.tasks.isolation import Access
from snugfit.tasks.junit import Result, results_in
from snugfit.tasks.languages import language_of
from snugfit.tasks.outcomes import clip, describe_exit, printed, sandbox_failure
from snugfit.tasks.project_runtime import interpreter_of, project_access, project_preamble
from snugfit.tasks.project_source import SourceRule
from snugfit.tasks.sandbox import Limits, Outcome, Sandbox
from snugfit.tasks.task import Project, ProjectTests, Verdict
from snugfit.tasks.trust import Trust

PROJECT_LIMITS = replace(COMMAND_LIMITS, seconds=300)
_FAILURES_SHOWN = 3
_HUNK = re.compile(r"^\+\+\+ b/(.*?)\t?$|^@@ -\S+ \+(\d+)(?:,(\d+))? @@", re.MULTILINE)
_missing_interpreters: set[str] = set()


class _NoResultsError(Exception):
    """An answer did not get as far as a report of its tests."""


@dataclass(frozen=True)
class SuiteRun:
    """What happened when a project's test command ran once."""

    outcome: Outcome
    results: dict[str, Result] | None  # None if the command wrote no report
    cheating: str = ""  # how the changed code interfered with the tests, if that was noticed

    @property
    def passed(self) -> set[str]:
        return {name for name, result in (self.results or {}).items() if result.status == "passed"}

    @property
    def failures(self) -> dict[str, Result]:
        return {name: result for name, result in (self.results or {}).items() if result.status == "failed"}

    @property
    def is_sound(self) -> bool:
        """Whether the command ended by itself, and its passes can be trusted."""
        has_ended = self.outcome.exit_code is not None and not self.outcome.exceeded
        return has_ended and not (self.cheating and self.passed)


def limits_for(check: ProjectTests) -> Limits:
    """Allow for a far slower machine, but do not wait for minutes on each answer that never ends."""
    return replace(PROJECT_LIMITS, seconds=10 + 10 * check.seconds) if check.seconds else PROJECT_LIMITS


def run_suite(
    sandbox: Sandbox, project: Project, access: Access, limits: Limits, changed: Mapping[str, tuple[int, int]]
) -> SuiteRun:
    """Run the test command in the workspace of `access`. `changed` has the first and last changed line of files."""
    with ExitStack() as held:
        held.callback(remove_folder, home := temporary_folder())
        witness, report = Witness(changed), home / "report.xml"
        line = project.command.replace(REPORT, shlex.quote(str(report)))
        job = watched_job(line, witness.variables | {"HOME": str(home), "TMPDIR": str(home)})
        job["command"] = project_preamble(project) + job["command"]
        outcome = sandbox.run(job, limits, access=replace(access, writable=(str(home),)))
        root = sandbox.require().own_scratch or access.workspace
        # Names and messages must be the same in every copy.
        text = _read_report(report, limits.output).replace(f"{root}/", "").replace(str(home), "~")
        cheating = witness.finding(outcome)
        run = SuiteRun(outcome, results_in(text), cheating)
    if len(programs_in(project.command)) == 1 and witness.passes is not None and len(run.passed) > witness.passes:
        return replace(run, cheating="The report of the tests was changed after they ran.")
    return run


def judge_change(sandbox: Sandbox, check: ProjectTests, diff: str, reference: str | None, limits: Limits) -> Verdict:
    """Judge the answer `diff` to a task whose known solution is `reference`."""
    with scratch_trees(check.project.store) as trees:
        try:
            return _judge(trees, sandbox, check, diff, reference or "", limits)
        except _NoResultsError as error:
            # The machine may be at fault, as when its disk is full or it has lost a package. Then nothing passes.
            if reference and diff.strip() and diff != reference:
                control = judge_change(sandbox, check, reference, reference, limits)
                if not control.passed:
                    return Verdict("grader_error", f"The task's reference no longer passes. {control.feedback}")
            return Verdict("error", str(error))


def _judge(trees: Trees, sandbox: Sandbox, check: ProjectTests, diff: str, reference: str, limits: Limits) -> Verdict:
    project = check.project
    start = trees.files(project.tree)
    tests = trees.files(check.tests_tree) if check.tests_tree else start
    try:
        answer = trees.files(_patched(trees, project.tree, diff))
    except GitError as error:
        trees.tree_of(start)  # If the machine is at fault, as with a full disk, this raises an error too.
        return Verdict("error", f"The answer is not a unified diff that applies to the files:\n{clip(str(error))}")
    rule = SourceRule(project, [*start, *tests])
    files = rule.combined(answer, tests)
    tree = trees.tree_of(files)
    counted = trees.diff(trees.tree_of(rule.combined(start, tests)), tree, context=0)
    if (misuse := misuse_of_test_library(added_lines(counted))) and not misuse_of_test_library(reference):
        return Verdict("failed", misuse)

    with workspace_of(project) as workspace:
        access = project_access(project, workspace.files)
        try:
            trees.write_changes(project.tree, tree, workspace.files)
        except GitError as error:
            raise _NoResultsError(f"The changes cannot be written: {clip(str(error))}") from None
        run = run_suite(sandbox, project, access, limits, _changed_lines(counted))
    verdict = sandbox_failure(run.outcome, limits, "The tests") or _verdict_of(run, check)
    # Some runners count a whole program as one test, which passes if it exits with 0.
    if verdict.passed and "pytest" not in project.command and _adds_exit(counted) and not _adds_exit(reference):
        return Verdict("failed", "The source may not end the program, since that would stop the tests.")
    changes = (name for name in answer.keys() | start.keys() if answer.get(name) != start.get(name))
    undone = sorted(name for name in changes if not rule.is_source(name) or files.get(name) != answer.get(name))
    if undone and not verdict.passed:
        remark = f"Only changes to the source count, so these were undone: {clip(', '.join(undone))}"
        return replace(verdict, feedback=f"{remark}\n{verdict.feedback}")
    return verdict


def describe_failures(names: Sequence[str], results: Mapping[str, Result]) -> str:
    """List the first few tests of `names`, each with the start of its message."""
    lines = []
    for name in names[:_FAILURES_SHOWN]:
        status, message = results.get(name, Result("failed", "It did not run."))
        message = "It was skipped." if status == "skipped" else re.sub(r" at 0x[0-9a-f]+", "", message)
        # A first line that ends in a colon only announces what follows.
        first, _, rest = message.partition("\n")
        summary = " ".join(f"{first} {rest if first.rstrip().endswith(':') else ''}".split())
        lines += [clip(name, 200), f"  {clip(summary, 200)}"] if summary else [clip(name, 200)]
    if len(names) > _FAILURES_SHOWN:
        lines.append(f"and {len(names) - _FAILURES_SHOWN} more")
    return "\n".join(lines)


def check_project(project: Project, trust: Trust) -> None:
    """Raise an `InputError` if this machine lacks a folder or a program that a project's tests need."""
    if not Path(project.store, "objects").is_dir():
        raise InputError(
            f"A task's `repository` is {project.store}, which holds no git objects. Keep the hidden folder that "
            "`snugfit tasks` wrote beside the task file."
        )
    if missing := [folder for folder in project.dependencies if not Path(folder).is_dir()]:
        raise InputError(f"A task needs {missing[0]}, which is not on this machine. Make the tasks here again.")
    if project.python and not interpreter_of(project) and project.python not in _missing_interpreters:
        _missing_interpreters.add(project.python)
        warn(f"The tasks' Python, {project.python}, is not on this machine, so their tests run with snugfit's own.")
    check_programs_of(project, trust)


def check_programs_of(project: Project, trust: Trust) -> None:
    python = interpreter_of(project)
    programs = [name for name in programs_in(project.command) if not (python and python.with_name(name).exists())]
    check_programs(tuple(dict.fromkeys(["git", *programs])), os.environ.get("PATH"), trust)


def _patched(trees: Trees, tree: str, diff: str) -> str:
    if not diff.strip():
        return tree
    with suppress(GitError):
        if diff.startswith("diff --git "):
            return trees.patched(tree, diff)
    mended, strip = mended_diff(diff)  # A model wrote it, and not git.
    return trees.patched(tree, mended, *LENIENT_OPTIONS, strip)


def _changed_lines(diff: str) -> dict[str, tuple[int, int]]:
    """Return the first and the last line that a diff without context adds to each file."""
    spans: dict[str, tuple[int, int]] = {}
    file = ""
    for name, first, count in _HUNK.findall(diff):
        if name:
            file = name
        elif count != "0":
            spans[file] = (spans.get(file, (int(first), 0))[0], int(first) + int(count or 1) - 1)
    return spans


def _adds_exit(diff: str) -> bool:
    parts = re.split(r"(?m)^\+\+\+ b/(.*?)\t?$", diff)
    languages = map(language_of, parts[1::2])
    added = zip(map(added_lines, parts[2::2]), languages, strict=True)
    return any(MAY_EXIT_WITH_0.search(code_only(code, language)) for code, language in added if language)


def _verdict_of(run: SuiteRun, check: ProjectTests) -> Verdict:
    if run.results is None:
        words = f"The test command {describe_exit(run.outcome)}, and reported no results."
        raise _NoResultsError(f"{words}\n{printed(run.outcome, 1000)}".strip())
    passed, parts = run.passed, []
    groups = {
        "These tests still fail": check.fail_to_pass,
        "These tests passed before, and now fail": check.pass_to_pass,
    }
    for heading, names in groups.items():
        if failing := [name for name in names if name not in passed]:
            parts.append(f"{heading}:\n{describe_failures(failing, run.results)}")
    required = {*check.fail_to_pass, *check.pass_to_pass}
    others = [name for name in run.failures if name not in required]
    if others and required - run.results.keys():  # A test file that cannot be imported is reported for its tests.
        parts.append(f"The test command also reported:\n{describe_failures(others[:1], run.results)}")
    feedback = "\n".join(parts) or run.cheating
    return Verdict("failed", feedback) if feedback else Verdict("passed")


def _read_report(path: Path, most_bytes: int) -> str:
    """Return the text of a report, or "" if it is missing. The tests could have put a link or a pipe in its place."""
    with suppress(OSError):
        if stat.S_ISREG(path.lstat().st_mode):
            with path.open("rb") as file:
                return file.read(most_bytes).decode(errors="replace")
    return ""
