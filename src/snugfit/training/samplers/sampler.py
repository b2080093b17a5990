"""What the loop and validation can ask of a run's sampler."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

from snugfit.data.preparing import Prepared
from snugfit.planning.plans import ServerPlan
from snugfit.recipe import Recipe
from snugfit.sampling.rollouts import Rollouts
from snugfit.sampling.sampler import BatchSampler
from snugfit.step.selection import History, Selected, Selection
from snugfit.training.guarding import PassGuard

T = TypeVar("T")


class RunSampler:
    """Samples from the weights that a run has at present. Every process of the run must call the same methods."""

    rollouts: Rollouts | None = None  # This is None if the objective samples no responses.
    is_off_policy = False  # Whether the last batch is known to come from other weights than the trainer's.

    def __init__(self, recipe: Recipe, data: Prepared, guard: PassGuard, plan: ServerPlan | None) -> None:
        """`plan` has the settings of the vLLM server that the run is to start, and is None if it starts none."""
        self._recipe, self._data, self._guard = recipe, data, guard
        self._learner, self._ranks = guard.learner, guard.learner.ranks

    @classmethod
    def check(cls, recipe: Recipe) -> None:
        """Raise an `InputError` if this sampler cannot work here. This is called before any weights are loaded."""

    def running(self) -> AbstractContextManager[None]:
        """Return a context in which the sampler is ready for use."""
        return nullcontext()

    def collect(self, step: int, selection: Selection, history: History) -> Selected:
        """Return the samples that step number `step` trains on, with new responses if the objective needs them."""
        raise NotImplementedError

    def sampled(self, step: int, work: Callable[[], T]) -> T:
        """Return the result of `work`, a function that samples through `rollouts`, with the random seeds of `step`."""
        raise NotImplementedError

    def answering_tasks(self) -> AbstractContextManager[BatchSampler]:
        """Return a context that gives a sampler for `eval.tasks`. Only the run's first process calls this."""
        raise NotImplementedError

    def shares_of(self, step_seconds: float) -> dict[str, float]:
        """Return the fractions of the last step's time that went on sampling, waiting for rewards, and training."""
        assert self.rollouts
        return self.rollouts.shares_of(step_seconds)

    @contextmanager
    def _sampling(self, step: int, interruptible: bool = False) -> Iterator[None]:
        """Within this context, the model samples with the random seeds of `step`, under autocast and the memory limit.

        With `interruptible`, a signal may end the block early.
        """
        if self.rollouts:
            self.rollouts.begin(step)
        with self._guard.watching(interruptible), self._learner.policy.autocast():
            yield
