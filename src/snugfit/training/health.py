"""Detecting that a run which samples responses has stopped learning: its reward collapses, or it has no gradient."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from snugfit.console import warn
from snugfit.errors import SnugfitError
from snugfit.files.python_functions import shown_name
from snugfit.recipe.objective_records import ObjectiveRecord

_SILENT_STEPS, _SILENT_GROUPS = 10, 128
_COLLAPSED_SHARE = 1 / 3
_FEWEST_HELD_OUT = 4  # With fewer validation prompts, the standard error is itself unreliable.
_FEWEST_TRAINING_GROUPS = 32  # Training prompts differ from one step to the next, so more of them are needed.
_MOST_DISAGREEMENT = 0.01


class NotLearningError(SnugfitError):
    """Raised when more steps would do no good. The run's best checkpoint then becomes its result."""


@dataclass
class Health:
    """Tracks a run's rewards, to detect that it has stopped learning. Its fields are saved in checkpoints.

    A group is the set of responses to one prompt. In the fields' names, a group or a step "has a signal" if it produces
    a gradient, and is "silent" if it does not.
    """

    recent: list[float] = field(default_factory=list)  # each training prompt's mean reward since the last validation
    lowest: float | None = None  # the lowest reward of any one response
    best: float | None = None  # the best validation's mean reward
    best_error: float = 0.0  # the standard error of that mean
    last: float | None = None  # the latest validation's mean reward
    low_in_a_row: int = 0  # validations whose reward was far below the best
    had_signal: bool = False
    silent_steps: int = 0
    silent_groups: int = 0
    unscored_steps: int = 0  # steps in a row in which no response got a reward
    has_disagreed: bool = False  # whether the user has been warned that sampler and trainer differ

    def add_step(self, groups: Sequence[Sequence[float]], by_prompt: Sequence[float], has_signal: bool) -> None:
        """Record the rewards of a step's `groups`. `by_prompt` has a mean for each prompt, also if it was skipped."""
        self.recent += by_prompt  # The responses of one group are not independent.
        for rewards in filter(None, groups):
            self._note_lowest(rewards)
        self.had_signal |= has_signal
        self.unscored_steps = 0 if any(groups) else self.unscored_steps + 1
        self.silent_steps = 0 if has_signal else self.silent_steps + 1
        self.silent_groups = 0 if has_signal else self.silent_groups + len(groups)

    def compare_with_sampler(self, disagreement: float, step: int) -> None:
        if disagreement > _MOST_DISAGREEMENT and not self.has_disagreed:
            self.has_disagreed = True
            warn(
                f"At step {step} the sampler's and the trainer's probabilities differ by {disagreement:.3f}, "
                f"and more than {_MOST_DISAGREEMENT} biases the gradient. Try a more exact train.precision."
            )

    def add_validation(self, held_out: Sequence[float] | None) -> bool:
        """Record the rewards on the validation rows, and return whether their mean is the best so far.

        `held_out` is None if the run has no validation rows. The recent training rewards are then used instead.
        """
        if held_out is None and len(self.recent) < _FEWEST_TRAINING_GROUPS:
            return False
        rewards, self.recent = self.recent if held_out is None else held_out, []
        if not rewards:
            return False
        # A training prompt's reward may be an estimate, which can be lower than any response's.
        lowest = self._note_lowest(held_out or [statistics.fmean(rewards)])
        self.last, error = statistics.fmean(rewards), statistics.pstdev(rewards) / math.sqrt(len(rewards))
        if self.best is None or self.last >= self.best:
            self.best, self.best_error, self.low_in_a_row = self.last, error, 0
            return True
        is_low = self.last - lowest < _COLLAPSED_SHARE * (self.best - lowest)
        is_significant = len(rewards) >= _FEWEST_HELD_OUT and self.best - self.last > 2 * math.hypot(
            error, self.best_error
        )
        self.low_in_a_row = self.low_in_a_row + 1 if is_low and is_significant else 0
        return False

    def _note_lowest(self, rewards: Sequence[float]) -> float:
        self.lowest = min(rewards) if self.lowest is None else min(self.lowest, *rewards)
        return self.lowest

    @property
    def is_silent(self) -> bool:
        # Small steps can go without a signal for a while by chance.
        return self.silent_steps >= _SILENT_STEPS and (not self.had_signal or self.silent_groups >= _SILENT_GROUPS)

    def no_signal_advice(self, objective: ObjectiveRecord, reward: str | Sequence[str]) -> str:
        """Return advice for the user on why the recent steps had no gradient.

        `reward` is the recipe's `objective.reward`.
        """
        if "reward" not in objective.needs or self.unscored_steps < self.silent_steps:
            return objective.no_signal_advice
        if reward == "tests":
            return "No response could be graded. The warnings above say why."
        names = shown_name(reward) if isinstance(reward, str) else " or ".join(map(shown_name, reward))
        return f"{names} returned None, or timed out, for every response. Make it return a number."

    def check(self, objective: ObjectiveRecord, is_last_step: bool, reward: str | Sequence[str] = "tests") -> None:
        """End the run with advice if its reward has collapsed, or if its recent steps had no gradient."""
        if self.low_in_a_row >= (1 if is_last_step else 2):
            raise NotLearningError(
                f"The reward has collapsed, from {self.best:.3g} to {self.last:.3g}. To go further, start a new "
                f"`output` from this run's result, with a lower train.learning_rate or {objective.collapse_remedy}."
            )
        if self.is_silent:
            raise NotLearningError(
                f"No group has given a signal for {self.silent_steps} steps. "
                f"{self.no_signal_advice(objective, reward)} Then start again, with a new `output`."
            )
