"""Work out how the tasks of a user's project are to run its tests, from `--test-command` and `--python`."""

import re
import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from snugfit.errors import InputError
from snugfit.evaluating.project_settings import Pytest, own_python, pytest_of
from snugfit.tasks.formats.project import REPORT
from snugfit.tasks.project_runtime import library_folders
from snugfit.tasks.project_tests import check_programs_of
from snugfit.tasks.task import Project
from snugfit.tasks.trust import Trust

_PLAIN_PYTEST = re.compile(
    r"\s*(?:(?P<python>/\S+/python[\d.]*) +-m +|python[\d.]* +-m +)?pytest(?P<rest>\s[^;&|<>$`]*)?"
)
# xunit1 has each test's file, from which its usual id is made.
_PYTEST_REPORT = ("-p", "no:cacheprovider", "--continue-on-collection-errors", "-o", "junit_family=xunit1")


class ProjectCommand:
    """The way to run the tests of `repository`. snugfit can choose among the tests only if they are pytest's."""

    def __init__(self, repository: Path, given: str, python: Path | None, trust: Trust) -> None:
        plain = _PLAIN_PYTEST.fullmatch(given) if REPORT not in given else None
        try:
            words = shlex.split(plain["rest"] or "") if plain else shlex.split(given)
        except ValueError as error:
            raise InputError(f"--test-command cannot be read: {error}. Correct its quotes.") from None
        if not (plain or words):
            raise InputError("--test-command is empty. Leave it out to use pytest.")
        self.is_pytest, self._repository, self._arguments = bool(plain), repository, words if plain else []
        self.python = own_python(repository, python or (Path(plain["python"]) if plain and plain["python"] else None))
        self.left_out: list[str] = []  # pytest's options whose plugin is not installed
        modules = repository / "node_modules"
        command = "" if plain else _reporting(given)
        self._project = Project(
            "", "", command, str(self.python or ""), (), (str(modules),) if modules.is_dir() else ()
        )
        check_programs_of(self._project, trust)
        if f"{repository}/" in command.replace(str(self.python), ""):
            raise InputError(f"--test-command runs in a copy of {repository}. Write its paths relative to that folder.")

    def pytest_in(self, copy: Path) -> Pytest:
        """Return pytest's settings, and the folders to import from, for the version of the project in `copy`."""
        pytest = pytest_of(copy, self.python, self._arguments).without(self.left_out)
        installed = [root for root in self._editable_roots() if (copy / root).is_dir()]
        return replace(pytest, import_roots=tuple(dict.fromkeys([*pytest.import_roots, *installed])))

    def project(self, tree: str, pytest: Pytest, *tests: str) -> Project:
        """Return the project with the files `tree`. With pytest, its command runs only `tests`."""
        # The project's interpreter is first on the PATH, where it may have only a name such as python3.
        is_plain = not self.python or self.python.with_name("python").resolve() == self.python.resolve()
        short = replace(pytest, python=None if is_plain or not self.python else Path(self.python.name), import_roots=())
        command = self._project.command or f"{short.command(*_PYTEST_REPORT, *tests)} --junitxml={REPORT}"
        return replace(self._project, tree=tree, command=command, import_roots=pytest.import_roots)

    def _editable_roots(self) -> list[str]:
        """Return the project's folders that an editable install has put on the interpreter's import path."""
        roots = []
        for file in (file for folder in library_folders(self._project) for file in sorted(folder.glob("*.pth"))):
            with suppress(OSError, ValueError):
                paths = [Path(line) for line in file.read_text(encoding="utf-8").splitlines() if line.startswith("/")]
                roots += [path.relative_to(self._repository) for path in paths if self._repository in path.parents]
        return [root.as_posix() for root in roots]


def _reporting(command: str) -> str:
    """Return a form of the user's command that writes JUnit XML to the file `REPORT`."""
    if REPORT in command:
        return command
    if re.search(r"\bpytest\b[^;&|]*$", command):
        return f"{command} -o junit_family=xunit1 --junitxml={REPORT}"
    if "--test-reporter" not in command:
        command = re.sub(r"\bnode(?= (.* )?--test\b)", "node --test-reporter=junit", command)
    return f"( {command} ) > {REPORT}"
