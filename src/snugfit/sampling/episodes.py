"""An episode is a model's work on one task: it takes turns, and an environment answers the tool calls in each.

Training, `eval` and `collect` all play the same episodes. They differ only in the `Speaker` that takes the turns.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import Any, Protocol, TypeVar

from snugfit.data.examples import Message
from snugfit.sampling.tool_calls import Call, Turn
from snugfit.tasks.environments.environment import EnvironmentEndedError, Scene
from snugfit.tasks.environments.toolbox import Toolbox
from snugfit.tasks.task import Verdict

T = TypeVar("T")

# Work that takes longer than this no longer holds up the other episodes of a batch. See `playing.py`.
_USUAL_SECONDS_TO_START, _USUAL_SECONDS_OF_A_STEP = 30, 2
REFUSED = Verdict("grader_error", "The server refused the prompt, so there is no answer to grade.")


class Speaker(Protocol):
    """The model's side of one episode. It keeps the conversation in the form that its engine reads."""

    def speak(self) -> Turn:
        """Sample the model's next turn."""

    def hear(self, messages: Sequence[Message], results: int) -> bool:
        """Take in the last `results` of the episode's `messages`, and return whether there is room for another turn."""


@dataclass(frozen=True)
class Rules:
    """What all the episodes of a job have in common."""

    toolbox: Toolbox
    max_turns: int
    max_calls: int  # in one turn


class Episode:
    """One episode. Its attributes hold the result once `play` has returned."""

    def __init__(self, rules: Rules, scene: Scene) -> None:
        self.messages: list[Message] = []  # the turns after the prompt, with the tools' results
        self.turns = 0
        self.answer = ""  # the text of the last turn
        # "stop" if the model ended it, "length" or "turns" at a limit, "refused" by a server, or "environment"
        self.finish_reason = "stop"
        self.judged: Verdict | str = ""  # the verdict, or the text that the task's check is to judge
        self.overdue_at = math.inf  # when the environment's current work counts as slow, by `time.monotonic()`
        self._rules, self._environment = rules, rules.toolbox.open(scene)
        self._is_closed = False

    def play(self, speaker: Speaker, on_last_turn: Callable[[], None] = lambda: None) -> None:
        """Take turns until the model calls no tool or meets a limit, and then have the environment judge them."""
        try:
            try:
                self._take_turns(speaker)
            finally:
                on_last_turn()
            self.judged = REFUSED if self.finish_reason == "refused" else self._environment.judge(self.answer)
        except EnvironmentEndedError as error:
            self.finish_reason, self.judged = "environment", error.verdict
        finally:
            self.close()

    def close(self) -> None:
        """End the environment. Another thread may call this, to interrupt the episode."""
        self._is_closed = True
        self._environment.close()

    def _take_turns(self, speaker: Speaker) -> None:
        # The first turn needs no environment, so the model does not wait for one to start.
        turn = self._turn_of(speaker)
        self._timed(self._environment.start, _USUAL_SECONDS_TO_START)
        while turn.calls:
            is_last = self.turns == self._rules.max_turns
            # The model would never read the results, so its last calls are run only for what they change.
            if not is_last or self._rules.toolbox.has_state:
                self._answer_calls(turn)
            if is_last or not speaker.hear(self.messages, len(turn.calls)):
                self.finish_reason = "turns" if is_last else "length"
                return
            turn = self._turn_of(speaker)

    def _turn_of(self, speaker: Speaker) -> Turn:
        turn = speaker.speak()
        self.turns += 1
        self.answer, self.finish_reason = turn.text, turn.finish_reason
        self.messages.append(turn.as_message(self.turns))
        return turn

    def _answer_calls(self, turn: Turn) -> None:
        def run_all() -> list[str]:
            if len(turn.calls) == 1 or self._rules.toolbox.has_state:
                return [self._run(number, call) for number, call in enumerate(turn.calls)]
            with ThreadPool(min(len(turn.calls), self._rules.max_calls)) as pool:
                return pool.starmap(self._run, enumerate(turn.calls), chunksize=1)

        made: list[dict[str, Any]] = self.messages[-1]["tool_calls"]
        for call, output in zip(made, self._timed(run_all, _USUAL_SECONDS_OF_A_STEP), strict=True):
            name = call["function"]["name"]
            self.messages.append({"role": "tool", "tool_call_id": call["id"], "name": name, "content": output})

    def _run(self, number: int, call: Call) -> str:
        if number >= self._rules.max_calls:
            return f"Error: this call was not run. Make at most {self._rules.max_calls} at a time."
        if call.name is None:
            return "Error: the call cannot be read. It needs a `name`, and its `arguments` as a JSON object."
        return self._environment.step(call.name, call.arguments)

    def _timed(self, work: Callable[[], T], usual_seconds: float) -> T:
        if self._is_closed:
            raise EnvironmentEndedError("The job has ended.", is_models_fault=False)
        self.overdue_at = time.monotonic() + usual_seconds
        try:
            return work()
        finally:
            self.overdue_at = math.inf
