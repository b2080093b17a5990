"""Tell a project's source, which an agent's changes count for, from its tests and whatever decides how they run."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from snugfit.tasks.commands import RUNNER_FILE, TEST_FILE
from snugfit.tasks.git_trees import LINK, Files
from snugfit.tasks.isolation import INSIDE
from snugfit.tasks.languages import language_of
from snugfit.tasks.project_runtime import library_folders
from snugfit.tasks.task import Project

_NOT_SOURCE = re.compile(
    # Hidden files are settings. Runners find plugins in installed packages, and prefer compiled files to the source.
    r"(^|/)\.|(^|/)(node_modules|vendor|__pycache__|[^/]+\.(dist|egg)-info)(/|$)|\.(pth|py[cd]|so|class|jar)$"
    # Tests compare results with these.
    r"|(^|/)(test_?data|(__)?(fixtures|snapshots|mocks)(__)?|specs)/|\.(snap|golden)$"
    # These set up the build or the tests.
    r"|(^|/)(setup\.py|noxfile\.py|build\.rs|go\.(mod|sum|work)|pom\.xml|[^/]+\.(gradle(\.kts)?|cmake|mk|csproj)"
    r"|cmakelists\.txt|meson\.build|gnumakefile|justfile|rakefile|gemfile|gradlew|mvnw|[tj]sconfig[^/]*\.json"
    r"|[^/]+\.(config|conf|setup|workspace)\.[cm]?[jt]s|setuptests\.\w+|(site|user)customize(/.*)?)$",
    re.IGNORECASE,
)


class SourceRule:
    """Says which paths are source in a project that has the files `names`."""

    def __init__(self, project: Project, names: Iterable[str]) -> None:
        self._names, self._roots = set(names), (*project.import_roots, "")
        words = {word.removeprefix("./") for word in re.findall(r"[\w./+@-]+", project.command)}
        modules = {f"{module.replace('.', '/')}.py" for module in re.findall(r"-m +([\w.]+)", project.command)}
        self._scripts = (words | modules) & self._names
        installed = [path.name for folder in [*library_folders(project), INSIDE] for path in _listing(folder)]
        taken = {*sys.stdlib_module_names, "__init__", *(name.partition(".")[0] for name in installed)}
        self._taken = taken - {self._top_module(name) for name in self._names}
        self._taken |= {self._top_module(name) for name in self._scripts if "/" not in name}

    def holds_source(self, name: str) -> bool:
        """Return whether `name` is a file that the project has, and is source."""
        return name in self._names and self.is_source(name)

    def is_source(self, name: str) -> bool:
        if name in self._scripts or _NOT_SOURCE.search(name):
            return False
        # Many file systems take Conftest.py for conftest.py.
        if any(pattern.search(one) for pattern in (TEST_FILE, RUNNER_FILE) for one in (name, name.lower())):
            return False
        if "/" not in name and not language_of(name):  # Whatever is not code at the root may be a tool's settings.
            return False
        # A new module must not be imported in place of one that the test runner uses.
        return name in self._names or not name.endswith(".py") or self._top_module(name) not in self._taken

    def combined(self, source: Files, tests: Files) -> Files:
        """Return the source files of `source`, with every other file, and every link, as `tests` has it."""
        own = {name: entry for name, entry in source.items() if entry.mode != LINK and self.is_source(name)}
        return own | {name: entry for name, entry in tests.items() if entry.mode == LINK or not self.is_source(name)}

    def _top_module(self, name: str) -> str:
        """Return the first part of the name by which Python would import the file `name`."""
        root = next(root for root in self._roots if not root or name.startswith(f"{root}/"))
        return PurePosixPath(name.removeprefix(f"{root}/")).parts[0].partition(".")[0]


def _listing(folder: Path) -> list[Path]:
    return list(folder.iterdir()) if folder.is_dir() else []
