"""The interface between an episode and whatever the model's tool calls act on."""

from dataclasses import dataclass
from typing import Any

from snugfit.tasks.sandbox import Sandbox
from snugfit.tasks.task import Task, Verdict


@dataclass(frozen=True)
class Scene:
    """What an environment is told about the episode that it serves."""

    row: dict[str, Any]  # the row of the task file or the training data
    task: Task | None  # None if the row is only a prompt, which the user's own reward scores
    files: dict[str, str]  # These are written to the working folder.
    sandbox: Sandbox
    timeout: float | None = None  # the user's limit on the seconds of one command, if there is one


class EnvironmentEndedError(Exception):
    """An environment cannot go on. This ends its episode, and no other.

    If the model caused it, as by filling the disk, the episode fails. Otherwise it is left out of every score.
    """

    def __init__(self, reason: str, *, is_models_fault: bool) -> None:
        super().__init__(reason)
        self.verdict = Verdict("error" if is_models_fault else "grader_error", reason)


class Environment:
    """One episode's environment. It starts, takes a step for each tool call, is judged, and is closed.

    The constructor does no work. Many environments run at once, each in a thread of its own.
    """

    def __init__(self, scene: Scene) -> None:
        self.scene = scene

    def start(self) -> None:
        """Get ready for the first step."""

    def step(self, tool: str, arguments: dict[str, Any]) -> str:
        """Carry out one tool call, and return what the model is shown. A mistake in the call is returned as text."""
        raise NotImplementedError

    def judge(self, answer: str) -> Verdict | str:
        """Return the episode's verdict, or else the text that the task's check is to judge.

        `answer` is the model's last turn.
        """
        return answer

    def close(self) -> None:
        """End every process of this environment, and remove its files.

        This is always called, also if `start` failed. Another thread may call it to interrupt a step, and it may be
        called twice.
        """
