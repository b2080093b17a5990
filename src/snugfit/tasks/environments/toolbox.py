"""Turn the names in `objective.tools` or `--tools` into schemas for the model, and into an environment."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from snugfit.errors import InputError
from snugfit.files.python_functions import shown_name
from snugfit.tasks.environments.bash import bash, bash_environment
from snugfit.tasks.environments.environment import Environment, Scene
from snugfit.tasks.environments.functions import FunctionEnvironment, PythonEnvironment, python
from snugfit.tasks.environments.user_class import ClassEnvironment, tools_of
from snugfit.tasks.function_calls import UserFunction
from snugfit.tasks.task import HarborTask, ProjectTests, Task, Verdict
from snugfit.tasks.user_functions import load_function
from snugfit.text import without_surrogates

_Opener = Callable[[Scene], Environment]
# Each has a function that describes it to the model, and its environment. They all run in the sandbox.
BUILT_IN: dict[str, tuple[Callable[..., Any], _Opener]] = {
    "bash": (bash, bash_environment),
    "python": (python, PythonEnvironment),
}


def needs_shell(task: Task) -> bool:
    """Return whether `task` can be solved only through the tool `bash`."""
    return isinstance(task.check, ProjectTests | HarborTask)


class Toolbox:
    """The tools at `locations`, each of which is built in, or is the user's function or class.

    `key` is the recipe key or the option that names them, for error messages.
    """

    def __init__(self, locations: Sequence[str], key: str = "objective.tools") -> None:
        self._key = key
        self.schemas: list[dict[str, Any]] = []
        self._built_in = BUILT_IN.keys() & set(locations)
        self.has_state = "bash" in locations  # whether a call can change what later calls, or the judge, find
        self.judges = False  # whether a class of the user's gives the verdicts, so that rows need no tests
        self._openers: dict[str, _Opener] = {}  # The tools of one class share their opener.
        for location in locations:
            if location in BUILT_IN:
                self._add(location, location, *BUILT_IN[location])
            elif isinstance(given := load_function(location, key), type):
                self._add_class(location, given)
            else:
                opener = partial(FunctionEnvironment, UserFunction(location, given))
                self._add(location.rpartition(":")[2], location, given, opener)

    def needs_isolation(self, is_for_harbor: bool) -> bool:
        """Return whether a tool runs the model's code on this machine. For Harbor's tasks, `bash` runs elsewhere."""
        return bool(self._built_in - {"bash"} if is_for_harbor else self._built_in)

    def open(self, scene: Scene) -> Environment:
        """Return an environment for one episode, which has not yet started."""
        return _Together(scene, self._openers)

    def _add_class(self, location: str, kind: type) -> None:
        if self.judges and hasattr(kind, "judge"):
            raise InputError(
                f"`{self._key}` has two classes with a `judge`. Keep one, since an episode has one verdict."
            )
        self.has_state, self.judges = True, self.judges or hasattr(kind, "judge")
        opener = partial(ClassEnvironment, kind, location)
        for name, method in tools_of(kind, location).items():
            self._add(name, location, method, opener)

    def _add(self, name: str, location: str, function: Callable[..., Any], opener: _Opener) -> None:
        from transformers.utils import chat_template_utils

        if name in self._openers:
            raise InputError(f"`{self._key}` has two tools named `{name}`. Rename one.")
        if not hasattr(function, "__name__"):
            raise InputError(f"`{self._key}`: {name} has no name or docstring of its own. Wrap it in a function.")
        try:
            schema = chat_template_utils.get_json_schema(function)
        except (chat_template_utils.DocstringParsingException, chat_template_utils.TypeHintParsingException) as why:
            raise InputError(
                f"`{self._key}`: {shown_name(location)} cannot be described to the model: {why}. "
                "Give it type hints, and a docstring with an `Args:` section."
            ) from None
        schema["function"].pop("return", None)
        self.schemas.append(schema | {"function": schema["function"] | {"name": name}})
        self._openers[name] = opener


class _Together(Environment):
    """The environments of all the tools, as one. Each call goes to the environment that has its tool."""

    def __init__(self, scene: Scene, openers: dict[str, _Opener]) -> None:
        super().__init__(scene)
        parts = {opener: opener(scene) for opener in dict.fromkeys(openers.values())}
        self._parts, self._by_tool = list(parts.values()), {name: parts[opener] for name, opener in openers.items()}

    def start(self) -> None:
        for part in self._parts:
            part.start()

    def step(self, tool: str, arguments: dict[str, Any]) -> str:
        if tool not in self._by_tool:
            return f"Error: there is no tool `{tool}`. The tools are: {', '.join(self._by_tool)}."
        return without_surrogates(self._by_tool[tool].step(tool, arguments))

    def judge(self, answer: str) -> Verdict | str:
        # The user's class comes last, so that it is given the shell's changes where there are any.
        for part in sorted(self._parts, key=lambda part: isinstance(part, ClassEnvironment)):
            if isinstance(judged := part.judge(answer), Verdict):
                return judged
            answer = judged
        return answer

    def close(self) -> None:
        with ExitStack() as closing:  # Each is closed even if another raises.
            for part in self._parts:
                closing.callback(part.close)
