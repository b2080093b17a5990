"""What a shell in the sandbox needs in order to run a project's code. The agent and the judge get the same."""

import shlex
from pathlib import Path

from snugfit.tasks.commands import toolchain_for
from snugfit.tasks.compiling import GO_VARIABLES
from snugfit.tasks.isolation import Access, package_folders
from snugfit.tasks.task import Project
from snugfit.tasks.toolchains import python_folders


def interpreter_of(project: Project) -> Path | None:
    """Return the project's Python, or None for snugfit's own, which also serves on a machine that lacks the other."""
    return Path(project.python) if project.python and Path(project.python).exists() else None


def library_folders(project: Project) -> list[Path]:
    """Return the folders of installed Python packages that the sandbox shows to the project."""
    python = interpreter_of(project)
    return [*(python.parents[1].glob("lib/python*/site-packages") if python else ()), *map(Path, package_folders())]


def project_access(project: Project, copy: Path) -> Access:
    """Return what the sandbox must show to run the folder `copy`, which holds the project's files, still unchanged.

    An installed copy of the project is hidden, since it may hold the answers.
    """
    python = interpreter_of(project)
    readable = (*(python_folders(python) if python else ()), *project.dependencies)
    entries = [entry for root in (*project.import_roots, "") for entry in (copy / root).glob("*")]
    modules = tuple(entry.stem for entry in entries if entry.suffix == ".py" or (entry / "__init__.py").is_file())
    toolchain = toolchain_for(f"git; {project.command}", "")
    return Access(toolchain, workspace=str(copy), readable=readable, hidden_modules=modules)


def project_preamble(project: Project) -> str:
    """Return shell commands to run first, at the root of the copy.

    After them, `python` is the project's interpreter. It imports the copy, even if the project is also installed.
    """
    roots = "".join(f'"$PWD"/{shlex.quote(root)}:' for root in project.import_roots)
    lines = [f"export {name}={shlex.quote(value)}" for name, value in GO_VARIABLES.items()]
    lines += ["export PYTHONDONTWRITEBYTECODE=1", f'export PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{roots}"$PWD"']
    if python := interpreter_of(project):
        lines.append(f'export PATH={shlex.quote(str(python.parent))}:"$PATH"')
    for folder in project.dependencies:
        lines.append(f"[ -e {shlex.quote(Path(folder).name)} ] || ln -s {shlex.quote(folder)} .")
    return "".join(f"{line}\n" for line in lines)
