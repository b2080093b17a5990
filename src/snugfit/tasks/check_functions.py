"""Call the function that a task names in `check`. A task is data, so the function runs in the sandbox by default."""

import inspect
import json
from contextlib import suppress
from functools import lru_cache
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

from snugfit.errors import InputError
from snugfit.files import read_text
from snugfit.tasks.commands import COMMAND_LIMITS
from snugfit.tasks.function_calls import CallOutcome
from snugfit.tasks.outcomes import describe_exit, sandbox_failure
from snugfit.tasks.rewards import RewardFunction
from snugfit.tasks.sandbox import Limits, Sandbox
from snugfit.tasks.trust import Trust

_IN_SANDBOX = "It runs in the sandbox, without your files or the network, unless you pass --trust-remote-code"


def check_function(location: str, sandbox: Sandbox, limits: Limits) -> RewardFunction:
    """Return the function at `location`, which is file.py:name. It is imported here only if the user trusts it."""
    if sandbox.trust.remote_code:
        return RewardFunction(location, "check")
    return RewardFunction(location, "check", _SandboxedFunction(location, sandbox, limits))


class _SandboxedFunction:
    """Imports a function anew in the sandbox for each call. Its arguments and its result travel as JSON."""

    def __init__(self, location: str, sandbox: Sandbox, limits: Limits) -> None:
        file, _, name = location.rpartition(":")
        if not Path(file).is_file():
            raise InputError(f"`check`: there is no file {file}. Check the path.")
        self._sandbox, self._limits = sandbox, limits
        self._job, self.signature = _inspected(Path(file), Path(file).read_bytes(), name, sandbox.trust)

    def __call__(self, arguments: dict[str, Any]) -> CallOutcome:
        job = self._job | {"arguments": json.loads(json.dumps(arguments, default=str))}
        report = _report_of(job, self._sandbox, self._limits)
        return CallOutcome(report.get("value"), _error_in(report))


@lru_cache(maxsize=64)
def _inspected(file: Path, _content: bytes, name: str, trust: Trust) -> tuple[dict[str, Any], inspect.Signature]:
    """Return the job that imports the function `name` of `file` in the sandbox, and the function's signature."""
    job = {"kind": "function", "file": file.name, "name": name, "files": _with_its_modules(file)}
    report = _report_of(job, Sandbox(trust), COMMAND_LIMITS)
    if error := _error_in(report):
        raise InputError(f"`check`: {file} cannot be imported: {error}. Correct it.")
    if "parameters" not in report:
        raise InputError(f"`check`: {file} has no function `{name}`. It has: {', '.join(report['names']) or 'none'}.")
    parameters = [
        inspect.Parameter(word, kind, default=None if is_optional else inspect.Parameter.empty)
        for word, kind, is_optional in report["parameters"]
    ]
    return job, inspect.Signature(parameters)


def _with_its_modules(file: Path) -> dict[str, str]:
    """Return the text of `file` and of the modules beside it that it imports, by their paths. None of them is run."""
    finder = ModuleFinder([str(file.parent)])
    with suppress(SyntaxError, ValueError, ImportError, AttributeError):  # Importing it reports what is wrong.
        finder.run_script(str(file))
    found = [Path(path) for module in finder.modules.values() if (path := getattr(module, "__file__", None))]
    return {str(path.relative_to(file.parent)): read_text(path) for path in [file, *found] if path.suffix == ".py"}


def _report_of(job: dict[str, Any], sandbox: Sandbox, limits: Limits) -> dict[str, Any]:
    outcome = sandbox.run(job, limits)
    if outcome.report:
        return outcome.report
    failure = sandbox_failure(outcome, limits, "It")
    return {"error": failure.feedback.rstrip(".") if failure else f"SystemExit: its process {describe_exit(outcome)}"}


def _error_in(report: dict[str, Any]) -> str | None:
    return f"{report['error']} ({_IN_SANDBOX})" if report.get("may_be_isolation") else report.get("error")
