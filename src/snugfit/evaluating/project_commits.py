"""Make tasks from the commits of a project that made a test go from failing to passing."""

import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from snugfit.console import note
from snugfit.data.git import Git, top_folder
from snugfit.data.git_history import COMMIT_DIGITS, MOST_COMMITS, MOST_FILES, TRAILER
from snugfit.data.own_output import TASK_COPY
from snugfit.data.repository import has_secret_name
from snugfit.errors import InputError
from snugfit.evaluating.called_functions import unknown_options
from snugfit.evaluating.project_command import ProjectCommand
from snugfit.evaluating.project_copy import files_for_tests, metadata_files
from snugfit.evaluating.project_settings import Pytest
from snugfit.evaluating.project_trials import (
    HELD_OUT_ONE_IN,
    RUNS_WHEN_BROKEN,
    RUNS_WHEN_FIXED,
    Draft,
    Runs,
    Trials,
    changed_lines,
)
from snugfit.tasks.commands import TEST_FILE, added_lines
from snugfit.tasks.git_trees import FILE, Entry, Files, files_in_listing
from snugfit.tasks.languages import language_of
from snugfit.tasks.outcomes import clip, printed
from snugfit.tasks.project_source import SourceRule
from snugfit.tasks.project_tests import SuiteRun

_MOST_CHANGED_LINES, _MOST_MESSAGE = 400, 1000
_TELLING_LINE = 12  # A line of code with fewer characters than this gives nothing away.
_PYTEST_FILE = re.compile(r"(^|/)(tests?(_\w*)?|\w+_test)\.py$")
_GENERATED_VERSION = re.compile(r"(^|/)_*version_*\.py$")
_CODE_BLOCK = re.compile(r"(?ms)^\s*```.*?(^\s*```|\Z)|^(diff --git |@@ -\d).*")


@dataclass(frozen=True)
class _Commit:
    name: str
    parent: str
    message: str
    changed: list[str]


class CommitMiner:
    """Tries the commits of `repository`, newest first. `out` is the task file."""

    def __init__(self, trials: Trials, command: ProjectCommand, repository: Path, out: Path) -> None:
        if not top_folder(repository):
            raise InputError(f"{repository} is not in a git repository. Give a clone, or use --kind bug.")
        self._trials, self._command, self._git = trials, command, Git(repository)
        self._blobs: dict[str, str] = {}  # from the ids in the user's repository to those of the redacted files
        self._reading = threading.Lock()
        self._last_failure: SuiteRun | None = None
        paths = files_for_tests(repository, out)
        # Installing the project makes these files, so no commit has them.
        tracked = files_in_listing(self._git.run("ls-tree", "-r", "-z", "HEAD"))
        made = {name: text.encode() for name, text in metadata_files(paths, command.python).items()}
        made |= {name: paths[name].read_bytes() for name in paths.keys() - tracked if _GENERATED_VERSION.search(name)}
        self._installed = {name: Entry(FILE, trials.add_content(content)) for name, content in made.items()}

    def drafts(self, count: int, only: set[str] | None) -> list[Draft]:
        """Return up to `count` tasks, newest first. If `only` names some commits, they are used, and all held out."""
        commits = [one for one in self._commits() if only is None or one.name[:COMMIT_DIGITS] in only]
        if not commits:
            hint = " For another language than Python, give --test-command." if self._command.is_pytest else ""
            raise InputError(f"No commit changes both source and tests. Give a clone with the whole history.{hint}")
        note(f"{len(commits)} commits change both source and tests. Running their tests before and after.")
        drafts = self._trials.keep(commits, self._try, count, "commits")
        if not drafts:
            last = self._last_failure
            raise InputError(
                "No commit has a test that goes from failing to passing in the sandbox, which has no network. Check "
                "that --python has what the tests import, or give --test-command."
                + (f" At one commit, the tests printed:\n{printed(last.outcome)}" if last else "")
            )
        held_out = len(drafts) if only else max(len(drafts) // HELD_OUT_ONE_IN, len(drafts) > 1)
        return [replace(draft, split="test" if age < held_out else "train") for age, draft in enumerate(drafts)]

    def _commits(self) -> Iterator[_Commit]:
        """Yield the commits whose files suggest a change to the source with a test for it."""
        options = ("--date-order", "--no-merges", f"--max-count={MOST_COMMITS}", "--encoding=UTF-8")
        form = "--format=%x00%P%x00%B%x00"
        values = self._git.run("rev-list", *options, form, "HEAD", "--").decode(errors="replace").split("\0")
        commits = {values[at].split()[-1]: values[at + 1 : at + 3] for at in range(0, len(values) - 1, 3)}
        words = ("diff-tree", "--stdin", "-r", "-z", "--raw", "--relative", "--no-renames")
        output = self._git.run(*words, given="".join(f"{name}\n" for name in commits).encode())
        changed: dict[str, list[str]] = {}
        fields = iter(output.decode(errors="surrogateescape").split("\0"))
        for field in fields:
            if field.startswith(":"):
                changed[next(reversed(changed))].append(next(fields))
            elif field:
                changed[field] = []
        for name, files in changed.items():
            code = [file for file in files if language_of(file) and not TEST_FILE.search(file)]
            pattern = _PYTEST_FILE if self._command.is_pytest else TEST_FILE
            if 0 < len(code) <= MOST_FILES and any(map(pattern.search, files)):
                parent, message = commits[name]
                yield _Commit(name, parent, message, files)

    def _try(self, commit: _Commit) -> Draft | None:
        trees, before, after = self._trials.trees, self._files_at(commit.parent), self._files_at(commit.name)
        start, tests_tree = trees.tree_of(before), trees.tree_of(after)
        if not (pytest := self._pytest_for(tests_tree)):
            return None
        tests = [name for name in commit.changed if _PYTEST_FILE.search(name) and name in after]
        tests = [name for name in tests if any(map(Path(name).is_relative_to, pytest.paths or ["."]))]
        if self._command.is_pytest and not tests:
            return None
        project = self._command.project(start, pytest, *tests)
        rule = SourceRule(project, [*before, *after])
        reference = trees.diff(start, trees.tree_of(rule.combined(after, before)))
        if not 0 < len(changed_lines(reference)) <= _MOST_CHANGED_LINES or re.search("[\ud800-\udfff]", reference):
            return None

        fixed = self._trials.run(Runs(replace(project, tree=tests_tree)))
        if self._command.is_pytest and set(unknown := unknown_options(fixed.last.outcome)) & set(pytest.options):
            self._command.left_out += unknown
            return self._try(commit)
        if not (fixed.last.passed and fixed.last.is_sound):
            self._last_failure = fixed.last
            return None
        broken = self._trials.run(fixed.without_fix(trees.tree_of(rule.combined(before, after))))
        if not (broken.last.is_sound and fixed.always_passed - broken.ever_passed):
            return None
        self._trials.run(broken, RUNS_WHEN_BROKEN)
        self._trials.run(fixed, RUNS_WHEN_FIXED)
        if not (check := self._trials.check_from(project, rule, broken, fixed, tests_tree)):
            return None
        # The judge also watches the changed lines for cheating, and an honest commit may look like that.
        if not self._trials.passes(check, reference):
            return None
        request = (
            f"Make this change to the project's source:\n\n{_without_fix(commit.message, reference)}\n\n"
            "The tests for it will be added afterwards. Without the change, they fail like this:"
        )
        language = next(filter(None, map(language_of, filter(rule.is_source, commit.changed))), "")
        task_id = commit.name[:COMMIT_DIGITS]
        return Draft(task_id, request, language, check, reference, broken.last.failures, fixed.seconds)

    def _files_at(self, commit: str) -> Files:
        """Copy a commit's files from the user's repository, apart from those that exist to hold secrets."""
        files = {
            name: entry
            for name, entry in files_in_listing(self._git.run("ls-tree", "-r", "-z", commit)).items()
            if not (has_secret_name(Path(name)) or TASK_COPY.search(name))
        }
        with self._reading, self._git.start("cat-file", "--batch") as reader:
            assert reader.stdin
            assert reader.stdout
            for blob in {entry.blob for entry in files.values()} - self._blobs.keys():
                reader.stdin.write(f"{blob}\n".encode())
                reader.stdin.flush()
                if not (size := reader.stdout.readline().rpartition(b" ")[2].strip()).isdigit():
                    raise InputError(f"The repository lacks the object {blob}. Clone it again, without --filter.")
                self._blobs[blob] = self._trials.add_content(reader.stdout.read(int(size) + 1)[:-1])
        return self._installed | {name: entry._replace(blob=self._blobs[entry.blob]) for name, entry in files.items()}

    def _pytest_for(self, tree: str) -> Pytest | None:
        """Return pytest's settings in a version of the project, or None if they cannot be read."""
        with self._trials.copy_of(tree) as copy, suppress(InputError):
            return self._command.pytest_in(copy)
        return None


def _without_fix(message: str, diff: str) -> str:
    """Return a commit's message without its trailers, its blocks of code, and any code that `diff` adds."""
    subject, _, body = message.strip().partition("\n")
    text = f"{subject}\n{_CODE_BLOCK.sub('', TRAILER.sub('', body))}"
    added = added_lines(diff)
    lines = {line.strip().removeprefix("return ").rstrip(";:") for line in added.split("\n")}
    for line in sorted(lines, key=lambda line: (-len(line), line)):
        # A line of prose, as in a docstring or a changelog, may well be the message itself.
        if len(line) >= _TELLING_LINE and re.search(r"\w[(\[]\S|\s(\S?=+|[-+*/%<>&|]+)\s", line):
            text = text.replace(line, "...")
    kept = "\n".join(re.findall(r"(?m)^[- ].*", diff))
    for quoted in re.findall(r"`([^`\n]+)`", text):
        # The name of a new function or option is part of the request.
        if quoted in added and quoted not in kept and not re.fullmatch(r"[\w.-]+(\(\))?", quoted):
            text = text.replace(f"`{quoted}`", "`...`")
    return clip(re.sub(r"\n{3,}", "\n\n", text).strip(), _MOST_MESSAGE)
