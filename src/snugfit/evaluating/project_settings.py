"""Read how a Python project is laid out and tested, to build the shell command that runs its tests in a copy of it."""

import argparse
import ast
import configparser
import re
import shlex
import sysconfig
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from snugfit.errors import InputError
from snugfit.files import read_text
from snugfit.tasks.python_source import parse

METADATA_FOLDER = "snugfit-metadata"
_PROJECT_FILES = ("pyproject.toml", "setup.cfg", "setup.py")
_NOT_PACKAGES = {"test", "tests", "testing", "examples", "docs"}
# pytest takes its settings from the first of these files that has the section.
_PYTEST_SECTIONS = (
    ("pytest.toml", "pytest"),
    (".pytest.toml", "pytest"),
    ("pytest.ini", "pytest"),
    (".pytest.ini", "pytest"),
    ("pyproject.toml", "tool.pytest.ini_options"),
    ("pyproject.toml", "tool.pytest"),
    ("tox.ini", "pytest"),
    ("setup.cfg", "tool:pytest"),
)
# These measure coverage, which can fail a run of a few tests, start workers, stop early or wait for a person.
_DROPPED_FLAGS = (
    "--cov-append",
    "--cov-branch",
    "--no-cov-on-fail",
    "-x",
    "--exitfirst",
    "--pdb",
    "--sw",
    "--stepwise",
)
_DROPPED_WITH_VALUE = ("--cov", "--cov-config", "--cov-context", "--cov-fail-under", "--cov-report", "--maxfail")
_DROPPED_WITH_VALUE += ("-n", "--numprocesses", "--maxprocesses", "--dist")  # type: ignore[assignment]
_TAKING_A_PATH = ("-c", "-p", "-k", "-m", "--ignore", "--ignore-glob", "--deselect", "--rootdir", "--confcutdir")


@dataclass(frozen=True)
class Pytest:
    """The way in which a project's tests are run."""

    python: Path | None  # None for snugfit's own
    import_roots: tuple[str, ...]
    options: tuple[str, ...]  # those of the project's `addopts` that are kept
    paths: tuple[str, ...]  # the tests that `addopts` names

    def command(self, *arguments: str) -> str:
        words = [str(self.python or "python"), "-m", "pytest", "-q", "--tb=short", "--rootdir=.", "-o", "addopts="]
        line = shlex.join([*words, *self.options, *arguments])
        return f"PYTHONPATH={shlex.quote(':'.join(self.import_roots))} {line}" if self.import_roots else line

    def without(self, options: list[str]) -> Self:
        return replace(self, options=tuple(word for word in self.options if word not in options))


def pytest_of(project: Path, python: Path | None, arguments: Sequence[str] = ()) -> Pytest:
    """Return how to run the tests of the project in the folder `project`, with its own settings and `arguments`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(*_DROPPED_FLAGS, action="store_true")
    parser.add_argument(*_DROPPED_WITH_VALUE, nargs="?")
    words = parser.parse_known_args([*_added_options(project), *arguments])[1]
    paths = [
        word
        for before, word in zip(["", *words], words, strict=False)
        if before not in _TAKING_A_PATH and not word.startswith("-") and (project / word).exists()
    ]
    options = [
        word for before, word in zip(["", *words], words, strict=False) if before in _TAKING_A_PATH or word not in paths
    ]
    return Pytest(python, _import_roots(project), tuple(options), tuple(paths))


def own_python(repository: Path, named: Path | None) -> Path | None:
    """Return the interpreter for the project's tests: the `named` one, or that of a virtual environment in it.

    The result is None if there is neither, or if the environment has no pytest. snugfit's own is then used.
    """
    if named is None:
        found = [repository / folder / "bin" / "python" for folder in (".venv", "venv")]
        return next((python for python in found if python.exists() and "pytest" in _installed(python)), None)
    python = named.expanduser().absolute()
    python = python / "bin" / "python" if python.is_dir() else python
    if not (python.is_file() and python.name.startswith("python")):
        raise InputError(f"--python is {named}, which is no Python. Give its path, such as .venv/bin/python.")
    return python


def missing_metadata(files: dict[str, Path], python: Path | None) -> dict[str, str]:
    """Return files that stand in for installing the project's packages, many of which ask for their own version."""
    installed, metadata = _installed(python), {}
    for folder in _package_folders(list(files)):
        name, version = _name_and_version({file: files.get((folder / file).as_posix()) for file in _PROJECT_FILES})
        if name and _normalized(name) not in installed:
            text = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            metadata[f"{_normalized(name)}-0.dist-info/METADATA"] = text
    return metadata


def _added_options(project: Path) -> list[str]:
    for name, section in _PYTEST_SECTIONS:
        if settings := _section(project / name, section):
            options = settings.get("addopts", [])
            try:
                return shlex.split(options) if isinstance(options, str) else [str(word) for word in options]
            except ValueError as error:
                raise InputError(f"`addopts` in the project's {name} cannot be read: {error}. Correct it.") from None
    return []


def _import_roots(project: Path) -> tuple[str, ...]:
    """Return the folders, besides the project's root, from which its packages are imported."""
    names = [path.relative_to(project).as_posix() for file in _PROJECT_FILES for path in project.rglob(file)]
    roots = []
    for folder in _package_folders(names):
        inner = [folder / name for name in ("src", "lib") if (project / folder / name).is_dir()]
        roots += [root for root in inner if not (project / root / "__init__.py").exists()] or [folder]
    roots += [Path(METADATA_FOLDER)] if (project / METADATA_FOLDER).is_dir() else []
    return tuple(root.as_posix() for root in roots if root != Path())


def _package_folders(names: list[str]) -> list[Path]:
    """Return the root, and each folder with a package of its own, given the names of the project's files."""
    folders = {Path(name).parent for name in names if Path(name).name in _PROJECT_FILES}
    return sorted(folder for folder in folders | {Path()} if not _NOT_PACKAGES & set(folder.parts))


def _name_and_version(files: dict[str, Path | None]) -> tuple[str, str]:
    """Return a package's name, or "", and its version, which is 0.0.0 if it is computed at build time."""
    tables = [_section(files["pyproject.toml"], section) for section in ("project", "tool.poetry")]
    tables.append(_section(files["setup.cfg"], "metadata"))
    if files["setup.py"] and (tree := parse(read_text(files["setup.py"]))):
        calls = [
            node for node in ast.walk(tree) if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("setup")
        ]
        words = [word for call in calls for word in call.keywords]
        tables.append({str(word.arg): word.value.value for word in words if isinstance(word.value, ast.Constant)})
    table = next((table for table in tables if table.get("name")), {})
    version = str(table.get("version", ""))
    return str(table.get("name", "")), version if version[:1].isdigit() else "0.0.0"


def _section(file: Path | None, section: str) -> dict[str, Any]:
    """Return a section of a TOML or INI file, which is empty if either is missing."""
    if file is None or not file.is_file():
        return {}
    try:
        if file.suffix != ".toml":
            parser = configparser.ConfigParser(interpolation=None, strict=False)
            parser.read_string(read_text(file))
            return dict(parser[section]) if section in parser else {}
        table = tomllib.loads(read_text(file))
    except (configparser.Error, tomllib.TOMLDecodeError) as error:
        raise InputError(f"The project's {file.name} cannot be read: {error}. Correct it.") from None
    for key in section.split("."):
        table = table.get(key, {})
    return table


def _installed(python: Path | None) -> set[str]:
    """Return the names of the packages that an interpreter has. It is not started, since it may be a stranger's."""
    folders = python.parents[1].glob("lib/python*/site-packages") if python else [Path(sysconfig.get_path("purelib"))]
    return {_normalized(info.name.partition("-")[0]) for folder in folders for info in folder.glob("*.dist-info")}


def _normalized(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", name.lower())
