"""Sampling from a vLLM server. The run's first process makes all the requests, and passes the responses on."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

from snugfit.data.preparing import Prepared
from snugfit.planning.plans import ServerPlan
from snugfit.recipe import Recipe
from snugfit.sampling.rollouts import Rollouts
from snugfit.sampling.sampler import BatchSampler
from snugfit.step.ranks import Ranks
from snugfit.step.selection import History, Selected, Selection
from snugfit.training.guarding import PassGuard
from snugfit.training.samplers.sampler import RunSampler
from snugfit.training.samplers.vllm.process import find_program
from snugfit.training.samplers.vllm.server import RunServer

T = TypeVar("T")

_SECONDS_BETWEEN_LOOKS = 0.25


class VllmRunSampler(RunSampler):
    def __init__(self, recipe: Recipe, data: Prepared, guard: PassGuard, plan: ServerPlan | None) -> None:
        super().__init__(recipe, data, guard, plan)
        self._server = RunServer(recipe, data, guard, plan)
        self._ahead: Future[Selected] | None = None
        self._waited = 0.0  # The seconds that the last step waited for its batch.
        if recipe.objective.samples:
            self.rollouts = Rollouts(self._server.sampler, data.renderer, recipe, Ranks(self._ranks.device).spread)

    @classmethod
    def check(cls, recipe: Recipe) -> None:
        if recipe.objective.starts_server:
            find_program(recipe.objective.sampler_command)

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as held:
            with self._guard.watching(interruptible=True):
                self._ranks.on_leader(lambda: held.enter_context(self._server.running()))
            yield

    def collect(self, step: int, selection: Selection, history: History) -> Selected:
        """Return the samples for `step`. With `objective.sample_ahead`, start sampling the next step's as well."""
        started, settings = time.perf_counter(), self._recipe.objective
        if not (rollouts := self.rollouts):
            return selection.collect(step, history, None)

        def sample(number: int, before: History) -> Selected:
            rollouts.begin(number)
            return selection.collect(number, before, rollouts)

        def on_leader() -> tuple[Selected, bool]:
            selected = self._take_ahead()
            with self._server.awake(of_teacher=settings.generate_from_teacher):
                selected = selected or sample(step, history)
                if settings.sample_ahead and step < selection.batches.steps:
                    self._begin_ahead(partial(sample, step + 1, selected.history))
            return selected, settings.sample_ahead or self._server.proof.has_other_base

        with self._guard.watching(interruptible=True):
            selected, self.is_off_policy = self._ranks.on_leader(on_leader)
        self._waited = time.perf_counter() - started
        return selected

    def sampled(self, step: int, work: Callable[[], T]) -> T:
        def on_leader() -> T:
            self._wait_for_ahead()
            with self._server.awake(), self._sampling(step):
                return work()

        return self._ranks.on_leader(on_leader)

    @contextmanager
    def answering_tasks(self) -> Iterator[BatchSampler]:
        self._wait_for_ahead()
        with self._server.awake():
            yield self._server.sampler

    def shares_of(self, step_seconds: float) -> dict[str, float]:
        # Sending weights counts as sampling. So does all the wait for a batch that was begun during the step before.
        waited = self._waited / step_seconds
        checking = 0.0 if self._recipe.objective.sample_ahead else super().shares_of(step_seconds)["checking_share"]
        return {"sampling_share": waited - checking, "checking_share": checking, "training_share": 1 - waited}

    def _begin_ahead(self, sample: Callable[[], Selected]) -> None:
        """Start the function `sample` in another thread. No new weights may be sent to the server until it returns."""
        future = self._ahead = Future()

        def run() -> None:
            try:
                future.set_result(sample())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()

    def _take_ahead(self) -> Selected | None:
        """Wait for the batch that is being sampled in the background, and return it. Return None if there is none."""
        self._wait_for_ahead()
        future, self._ahead = self._ahead, None
        return future.result() if future else None

    def _wait_for_ahead(self) -> None:
        while self._ahead and wait([self._ahead], _SECONDS_BETWEEN_LOOKS).not_done:
            self._guard.interrupt_if_asked()
