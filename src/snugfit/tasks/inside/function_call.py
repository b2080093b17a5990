"""Import the function that a task names in `check`, and call it or describe its parameters."""

import inspect
import json
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from answer_module import frames_of


def call_function(job: dict[str, Any], start: Callable[[], None]) -> dict[str, Any]:
    """Return the function's `value` for `job["arguments"]`, or its `parameters` if the job has no arguments."""
    start()
    try:
        module = sys.modules["task_check"] = ModuleType("task_check")
        module.__file__ = job["file"]
        exec(compile(Path(job["file"]).read_text(), job["file"], "exec"), vars(module))
        if not callable(function := getattr(module, job["name"], None)):
            own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == "task_check"]
            return {"names": own}
        if "arguments" not in job:
            parameters = inspect.signature(function).parameters.values()
            return {"parameters": [[one.name, one.kind, one.default is not one.empty] for one in parameters]}
        if inspect.iscoroutine(value := function(**job["arguments"])):
            import asyncio

            value = asyncio.run(value)
        return {"value": json.loads(json.dumps(value, default=_plain))}
    except BaseException as error:
        lines = [line for file, line in frames_of(error) if file == job["file"]]
        text = f"{type(error).__name__}: {str(error)[:600]}" + (f" (line {lines[-1]})" if lines else "")
        return {"error": text, "may_be_isolation": isinstance(error, OSError | ImportError | KeyError)}


def _plain(value: Any) -> Any:
    """Convert a NumPy or torch value, or another kind of number, to one that JSON can hold."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return float(value) if hasattr(value, "__float__") else str(value)
