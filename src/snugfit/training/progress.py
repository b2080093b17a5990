"""A run's progress: its step, its losses so far and its best step. Each checkpoint stores this."""

from copy import deepcopy
from dataclasses import dataclass, field

from snugfit.errors import SnugfitError
from snugfit.step.learner import StepResult
from snugfit.step.selection import History
from snugfit.training.health import Health

_MOST_BAD_STEPS = 10  # This many skipped or diverged steps in a row end the run.


class DivergedError(SnugfitError):
    """Raised when the loss has diverged or is repeatedly not finite. The current weights are not saved."""


@dataclass
class Progress:
    """How far a run has come, and what it has measured on the way."""

    step: int = 0
    updates: int = 0  # the steps that were not skipped
    extra_updates: int = 0  # the updates after each step's first, with objective.updates_per_batch
    tokens: int = 0
    train_seconds: float = 0.0
    loss: float | None = None
    first_loss: float | None = None
    first_validation_loss: float | None = None
    validation_loss: float | None = None
    best_validation_loss: float | None = None
    best_step: int | None = None
    skipped_in_a_row: int = 0
    high_in_a_row: int = 0  # steps whose loss was far above that of the first
    first_validation_reward: float | None = None
    validation_reward: float | None = None
    is_evaluated: bool = True  # false from a step's update until any validation and scoring after it are done
    health: Health = field(default_factory=Health)
    validations_without_gain: int = 0  # validations since the best one
    learning_rate: float | None = None  # the peak rate, if it comes from a search
    history: History = field(default_factory=History)

    def __post_init__(self) -> None:
        if isinstance(self.health, dict):  # It was read from a checkpoint's JSON.
            self.health = Health(**self.health)
        if isinstance(self.history, dict):
            self.history = History(**self.history)

    def become(self, other: "Progress") -> None:
        """Take over the state of `other`, as a search does when it turns to another trial."""
        vars(self).update(vars(deepcopy(other)))

    def add_step(self, result: StepResult, seconds: float) -> None:
        self.step += 1
        self.is_evaluated = False
        self.tokens += result.tokens
        self.train_seconds += seconds
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if result.skipped else 0
        if result.loss is not None and not result.skipped:
            self.updates += 1
            self.loss = result.loss
            self.first_loss = result.loss if self.first_loss is None else self.first_loss
            usual = max(self.first_loss, self.first_validation_loss or 0)
            self.high_in_a_row = self.high_in_a_row + 1 if result.loss > 2 * usual + 2 else 0

    def add_validation(self, loss: float) -> None:
        earlier = [one for one in (self.first_validation_loss, self.best_validation_loss) if one is not None]
        self._count_validation(is_gain=not earlier or loss < min(earlier))
        self.validation_loss = loss
        if self.step == 0:
            self.first_validation_loss = loss
        elif self.best_validation_loss is None or loss < self.best_validation_loss:
            self.best_validation_loss, self.best_step = loss, self.step

    def add_validation_rewards(self, held_out: list[float] | None) -> None:
        best = self.health.best
        if self.health.add_validation(held_out):
            self.best_step = self.step
        if held_out:
            self._count_validation(is_gain=self.health.best != best)
            self.validation_reward = self.health.last
            if self.step == 0:
                self.first_validation_reward = self.health.last

    def _count_validation(self, is_gain: bool) -> None:
        self.validations_without_gain = 0 if is_gain or self.step == 0 else self.validations_without_gain + 1

    def has_run_out_of(self, patience: int | None) -> bool:
        return patience is not None and self.validations_without_gain >= patience

    def check_losses(self, steps: int, precision: str) -> None:
        """End the run with advice if its recent steps were all skipped, or if its loss has diverged."""
        if self.skipped_in_a_row >= min(_MOST_BAD_STEPS, steps):
            remedy = "train.precision=fp32 (bf16 where the card has it), or " if precision == "fp16" else ""
            raise DivergedError(
                f"The last {self.skipped_in_a_row} steps were all skipped, because their loss or gradient was not "
                f"finite. Start again, with a new `output` and {remedy}a lower train.learning_rate."
            )
        if self.high_in_a_row >= _MOST_BAD_STEPS:
            raise DivergedError(
                f"The loss has diverged: it began at {self.first_loss:.3f} and is {self.loss:.3f} at step {self.step}. "
                "Start again, with a new `output` and a tenth of train.learning_rate."
            )
