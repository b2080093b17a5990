"""Sampling from the model that is being trained, in the run's own processes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from snugfit.data.preparing import Prepared
from snugfit.planning.plans import ServerPlan
from snugfit.recipe import Recipe
from snugfit.sampling.local import LocalSampler
from snugfit.sampling.rollouts import Rollouts
from snugfit.sampling.sampler import BatchSampler
from snugfit.step.selection import History, Selected, Selection
from snugfit.training.guarding import PassGuard
from snugfit.training.samplers.sampler import RunSampler

T = TypeVar("T")

_TASKS_AT_ONCE = 32


class LocalRunSampler(RunSampler):
    def __init__(self, recipe: Recipe, data: Prepared, guard: PassGuard, plan: ServerPlan | None) -> None:
        super().__init__(recipe, data, guard, plan)
        if recipe.objective.samples:
            sampler = self._sampler(self._learner.settings.sampling_batch or 1)
            self.rollouts = Rollouts(sampler, data.renderer, recipe, guard.spread_sampling)

    def collect(self, step: int, selection: Selection, history: History) -> Selected:
        with self._sampling(step, interruptible=True):
            return selection.collect(step, history, self.rollouts)

    def sampled(self, step: int, work: Callable[[], T]) -> T:
        with self._sampling(step):
            return work()

    @contextmanager
    def answering_tasks(self) -> Iterator[BatchSampler]:
        with self._learner.policy.autocast():
            yield self._sampler(_TASKS_AT_ONCE)

    def _sampler(self, batch_size: int) -> LocalSampler:
        model, plain_kernels = self._learner.policy.model, self._learner.settings.plain_kernels
        return LocalSampler(model, self._data.renderer, batch_size=batch_size, plain_kernels=plain_kernels)
