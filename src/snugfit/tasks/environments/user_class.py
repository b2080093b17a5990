"""Run an environment that the user wrote as one class. Each episode gets an instance of its own.

The methods `start(row)`, `judge(answer)` and `close()` are optional, and every other public method is a tool.
"""

import copy
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from snugfit.console import warn
from snugfit.errors import InputError
from snugfit.files.python_functions import shown_name
from snugfit.tasks.environments.environment import Environment, EnvironmentEndedError, Scene
from snugfit.tasks.environments.functions import shown
from snugfit.tasks.function_calls import CallOutcome, UserFunction
from snugfit.tasks.rewards import as_score
from snugfit.tasks.task import Verdict

_LIFE_CYCLE = {"start": "self, row", "judge": "self, answer", "close": "self"}


def tools_of(kind: type, location: str) -> dict[str, Callable[..., Any]]:
    """Return the methods of a user's class that the model may call, by name. Refuse a class that cannot work."""
    methods: dict[str, Callable[..., Any]] = dict(inspect.getmembers(kind, inspect.isfunction))
    for name, parameters in _LIFE_CYCLE.items():
        if name in methods and not _accepts(methods[name], len(parameters.split())):
            raise InputError(f"{shown_name(location)}: define `{name}` as `def {name}({parameters})`.")
    if not _accepts(kind, 0):
        raise InputError(
            f"{shown_name(location)} is created without arguments. Read what it needs from the row, in "
            "`def start(self, row)`."
        )
    tools = {name: method for name, method in methods.items() if name[0] != "_" and name not in _LIFE_CYCLE}
    if not tools:
        raise InputError(f"{shown_name(location)} has no public method for the model to call. Add one.")
    return tools


def _accepts(function: Callable[..., Any], arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * arguments)
    except TypeError:
        return False
    return True


class ClassEnvironment(Environment):
    def __init__(self, kind: type, location: str, scene: Scene) -> None:
        super().__init__(scene)
        self._kind, self._location, self._name = kind, location, shown_name(location)
        self._instance: Any = None

    def start(self) -> None:
        self._instance = self._required("__init__", self._kind)
        if hasattr(self._instance, "start"):
            self._required("start", self._instance.start, copy.deepcopy(self.scene.row))

    def step(self, tool: str, arguments: dict[str, Any]) -> str:
        return shown(self._call(tool, getattr(self._instance, tool), **arguments))

    def judge(self, answer: str) -> Verdict | str:
        if not hasattr(self._instance, "judge"):
            return answer
        reward, feedback = as_score(self._required("judge", self._instance.judge, answer), f"{self._name}.judge")
        if reward is None:
            return Verdict("grader_error", f"{self._name}.judge returned None.")
        return Verdict("passed" if reward >= 1 else "failed", feedback, reward=reward)

    def close(self) -> None:
        instance, self._instance = self._instance, None
        if hasattr(instance, "close"):
            try:
                self._required("close", instance.close)
            except EnvironmentEndedError as error:  # The episode has been judged, and its verdict stands.
                warn(str(error))

    def _required(self, name: str, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call a method that the model has no part in, so that a failure is the environment's own."""
        outcome = self._call(name, method, *arguments)
        if outcome.error:
            reason = f"{self._name}.{name} raised {outcome.error_with_line}."
            raise EnvironmentEndedError(reason, is_models_fault=False)
        return outcome.value

    def _call(self, name: str, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> CallOutcome:
        # An instance cannot move to a process that could be killed, so a call that hangs is left behind in its thread.
        outcome: Future[CallOutcome] = Future()
        function = UserFunction(self._location, lambda: method(*arguments, **keywords))
        threading.Thread(target=lambda: outcome.set_result(function.call_here({})), daemon=True).start()
        try:
            return outcome.result(self.scene.timeout)
        except TimeoutError:
            reason = f"{self._name}.{name} did not return in {self.scene.timeout:g} s."
            raise EnvironmentEndedError(reason, is_models_fault=False) from None
