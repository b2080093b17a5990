"""What a shell in the sandbox needs in order to run a project's code. The agent and the judge get the same."""

import shlex
from pathlib import Path

from snugfit.tasks.commands import toolchain_for
from snugfit.tasks.compiling import GO_VARIABLES
from snugfit.tasks.isolation import Access
from snugfit.tasks.task import Project
from snugfit.tasks.toolchains import python_folders


def project_access(project: Project, workspace: Path) -> Access:
    """Return what the sandbox must show to run the copy of `project` in the folder `workspace`."""
    interpreter = python_folders(Path(project.python)) if project.python else []
    readable = (*interpreter, *project.dependencies)
    return Access(toolchain_for(f"git; {project.command}", ""), workspace=str(workspace), readable=readable)


def project_preamble(project: Project) -> str:
    """Return shell commands to run first, at the root of the copy.

    After them, `python` is the project's interpreter. It imports the copy, even if the project is also installed.
    """
    roots = ":".join(f'"$PWD"/{shlex.quote(root)}' for root in project.import_roots)
    lines = [f"export {name}={shlex.quote(value)}" for name, value in GO_VARIABLES.items()]
    lines += ["export PYTHONDONTWRITEBYTECODE=1", f'export PYTHONPATH={roots}{":" if roots else ""}"$PWD"']
    if project.python:
        lines.append(f'export PATH={shlex.quote(str(Path(project.python).parent))}:"$PATH"')
    return "".join(f"{line}\n" for line in lines)
