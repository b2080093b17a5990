"""Predicting what a response consists of if the model has tools, and how long its commands and tests take."""

import statistics
from dataclasses import dataclass

import psutil

from snugfit.planning.workload import Rows
from snugfit.recipe.schema import ObjectiveKeys

# These are assumptions, since only a run shows what a model does with its tools.
_OUTPUT_SHARE = 0.5  # the share of an episode's tokens that the tools write
_RUNS_OF_THE_TESTS = 2  # The agent runs them once, and so does the judge.
_CORES_BESIDE_A_CARD = 8  # for a plan of another machine
# These are the most that the sandbox should add to an episode and to a command.
_SECONDS_TO_START, _SECONDS_A_COMMAND = 0.3, 0.02
_ROWS_TO_LOOK_AT = 64


@dataclass(frozen=True)
class Episode:
    """A response that takes all its turns and all its tokens."""

    turns: int
    written: int  # the tokens that the model samples, one at a time
    read: int  # the tokens of the tools' output, which the model reads many at a time
    seconds: float = 0.0  # the time of its shell and its tests, on one core
    test_seconds: float | None = None  # the mean time of a task's tests, if the tasks say it

    @classmethod
    def of(cls, objective: ObjectiveKeys, rows: Rows) -> "Episode":
        turns = objective.max_turns if objective.tools else 1
        read = round(_OUTPUT_SHARE * objective.max_new_tokens) if turns > 1 else 0
        tests = _test_seconds(rows) if objective.rows_are_tasks else None
        seconds = tests or 0.0
        if objective.has_shell:
            seconds = _SECONDS_TO_START + (turns - 1) * _SECONDS_A_COMMAND + _RUNS_OF_THE_TESTS * seconds
        return cls(turns, objective.max_new_tokens - read, read, seconds, tests)

    def waiting(self, episodes: int, cards: int, is_this_machine: bool) -> float:
        """Return the seconds that the commands and tests of so many `episodes` take on all the machine's cores."""
        cores = (psutil.cpu_count() or 1) if is_this_machine else _CORES_BESIDE_A_CARD * cards
        return self.seconds * max(1, episodes / cores)

    def assumption(self) -> str:
        """Return the sentence with which a plan says what its time is for."""
        what = f"responses that all reach {self.written + self.read:,} tokens"
        if self.read:
            what = f"episodes that all take {self.turns} turns, with {self.written:,} tokens from the model and "
            what += f"{self.read:,} from its tools"
        if self.test_seconds is not None:
            return f"This is for {what}, and for tests that take {self.test_seconds:.2g} s."
        return (
            f"This is for {what}, and leaves out {'the work of the tools and checks' if self.read else 'their checks'}."
        )


def _test_seconds(rows: Rows) -> float | None:
    """Return the mean of the times that `snugfit tasks` has measured for some of the tasks, or None if it has none."""
    if rows.split is None or rows.indices is None:
        return None
    some = rows.indices[:: max(1, len(rows.indices) // _ROWS_TO_LOOK_AT)]
    given = [rows.split.question(int(index))["row"].get("test_seconds") for index in some]
    known = [seconds for seconds in given if isinstance(seconds, int | float) and 0 <= seconds < 1e6]
    return statistics.fmean(known) if known else None
