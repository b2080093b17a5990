"""`snugfit tasks` makes a task file from a source tree."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from snugfit.cli.arguments import JsonFlag, Result, SandboxOption
from snugfit.tasks.trust import Trust

_KIND_HELP = (
    "Gaps that are compared as text, bodies of Python functions that the project's tests judge, or next edits. "
    "For agents: planted bugs, or commits that made a test pass."
)
_COUNT_HELP = "The most tasks to make. By default 500 gaps, 100 functions or commits, or 200 edits or bugs."
_COMMAND_HELP = "For bugs and commits: runs the tests, and writes JUnit XML to the file {report} or prints it."
_PYTHON_HELP = "The interpreter for the project's tests. By default that of its .venv or venv, or else snugfit's."


def tasks(
    repository: Annotated[Path, typer.Argument(metavar="REPO", help="The root of a source tree.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The task file to write, as JSONL.")],
    kind: Annotated[
        Literal["completion", "function", "edit", "bug", "commit"], typer.Option(help=_KIND_HELP)
    ] = "completion",
    run: Annotated[
        Path | None, typer.Option("--run", metavar="RUN", help="Use only the files or commits that this run held out.")
    ] = None,
    count: Annotated[int | None, typer.Option(min=1, help=_COUNT_HELP)] = None,
    context: Annotated[int, typer.Option(min=100, help="About how many characters to show around a gap.")] = 3000,
    seed: Annotated[int, typer.Option(help="The random seed for choosing the tasks.")] = 0,
    python: Annotated[Path | None, typer.Option(metavar="PATH", help=_PYTHON_HELP)] = None,
    test_command: Annotated[str, typer.Option(metavar="COMMAND", help=_COMMAND_HELP)] = "pytest",
    minutes: Annotated[
        float, typer.Option(min=0.1, help="The most time to spend on running the project's tests.")
    ] = 10,
    sandbox: SandboxOption = "auto",
    as_json: JsonFlag = False,
) -> Result:
    """Make tasks from your own code, to train and score a model on."""
    from snugfit.evaluating.function_tasks import Testing
    from snugfit.evaluating.repository_tasks import write_tasks

    testing = Testing(Trust(sandbox), python, minutes, test_command)
    made = write_tasks(repository, out, kind=kind, run=run, count=count, context=context, seed=seed, testing=testing)
    print(f"Wrote {made} {kind} tasks to {out}.")
    return {"tasks": made, "kind": kind, "out": str(out)}
