"""The tools that keep nothing between calls: Python in the sandbox, and the user's own functions."""

import json
from typing import Any

from snugfit.tasks.environments.environment import Environment, EnvironmentEndedError, Scene
from snugfit.tasks.function_calls import CallOutcome, UserFunction
from snugfit.tasks.outcomes import describe_exit, sandbox_failure
from snugfit.tasks.sandbox import Limits

_MOST_OUTPUT = 4000  # characters


# The model is shown this signature and docstring, so changing them changes the training tokens.
def python(code: str) -> None:
    """Run a Python program, and return what it prints.

    Args:
        code: The program.
    """


class PythonEnvironment(Environment):
    """Runs each program in a fresh sandbox, beside the task's files."""

    def step(self, tool: str, arguments: dict[str, Any]) -> str:
        if arguments.keys() != {"code"}:
            return "Error: `python` takes one argument, `code`."
        limits, job = Limits(), {"kind": "program", "code": str(arguments["code"]), "files": self.scene.files}
        outcome = self.scene.sandbox.run(job, limits)
        parts = [outcome.stdout.rstrip(), outcome.stderr.strip()]
        if failure := sandbox_failure(outcome, limits):
            if failure.status == "grader_error":
                raise EnvironmentEndedError(failure.feedback, is_models_fault=False)
            parts.append(failure.feedback)
        elif outcome.exit_code != 0:
            parts.append(f"The program {describe_exit(outcome)}.")
        return shown(CallOutcome("\n".join(filter(None, parts)) or "(no output)"))


class FunctionEnvironment(Environment):
    """Calls one of the user's functions."""

    def __init__(self, function: UserFunction, scene: Scene) -> None:
        super().__init__(scene)
        self._function = function

    def step(self, tool: str, arguments: dict[str, Any]) -> str:
        return shown(self._function(arguments))


def shown(outcome: CallOutcome) -> str:
    """Return what the model is shown of a call: its result or its error, with the middle of a long one cut out."""
    text = f"Error: {outcome.error}" if outcome.error else _as_text(outcome.value)
    return text if len(text) <= _MOST_OUTPUT else f"{text[: _MOST_OUTPUT // 2]}\n[...]\n{text[-_MOST_OUTPUT // 2 :]}"


def _as_text(result: Any) -> str:
    try:
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    except Exception as error:  # `default` runs the user's own `__str__`.
        return f"Error: {type(error).__name__}: {error}"
