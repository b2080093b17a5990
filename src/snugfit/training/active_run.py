"""The state of a run in progress, which the loop, validation and saving share."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from snugfit.data.preparing import Prepared
from snugfit.planning.plans import ServerPlan
from snugfit.recipe import Recipe
from snugfit.step.batches import Batches
from snugfit.step.selection import selection_for
from snugfit.tasks.function_calls import CallSupervisor
from snugfit.training.guarding import InterruptedStepError, PassGuard
from snugfit.training.progress import Progress
from snugfit.training.samplers.local import LocalRunSampler
from snugfit.training.samplers.sampler import RunSampler
from snugfit.training.samplers.vllm.sampler import VllmRunSampler

SAMPLERS: dict[str, type[RunSampler]] = {"local": LocalRunSampler, "vllm": VllmRunSampler}
HAD_NOT_RETURNED = "had not returned"  # These words in a stopped run's error say that a user's function hung.
_SECONDS_TO_RETURN = 5  # A stopping run abandons a reward or tool call that has taken longer than this.


@dataclass
class ActiveRun:
    """A run that has been planned and whose model is loaded.

    In `recipe`, each `auto` setting that affects learning has been replaced by the value that the plan chose.
    """

    recipe: Recipe
    data: Prepared
    progress: Progress
    guard: PassGuard
    server_plan: ServerPlan | None = None

    def __post_init__(self) -> None:
        self.learner, self.journal = self.guard.learner, self.guard.journal
        self.ranks, self.folder = self.learner.ranks, self.journal.folder
        self.batches = Batches(self.data.train.lengths, self.recipe)
        self.selection = selection_for(self.recipe, self.data.train, self.batches, self.learner.objective)
        self.result_figures: dict[str, Any] = {}  # What run.json says of the result, once that is written.
        self.sampler = SAMPLERS[self.recipe.objective.sampler](self.recipe, self.data, self.guard, self.server_plan)
        self.rollouts = self.sampler.rollouts
        self._calls = CallSupervisor(self.recipe.objective.function_timeout)
        if self.rollouts:
            self.rollouts.while_waiting = self._stop_waiting_if_asked

    @contextmanager
    def able_to_score(self) -> Iterator[None]:
        """Within this context, the services that the run needs for sampling and scoring responses are running.

        Depending on the recipe, those are the sandbox, the threads for reward functions and tools, and a vLLM server.
        """
        with ExitStack() as held:
            if self.rollouts:
                held.enter_context(self._calls.supervising(self.guard.stopping.deadline))
                held.enter_context(self.rollouts)
                held.callback(self._calls.abandon_calls)  # This comes first, as closing `rollouts` may wait for them.
            held.enter_context(self.sampler.running())
            yield

    def _stop_waiting_if_asked(self) -> None:
        """Raise `InterruptedStepError` if the run must stop while it waits for a reward function or a tool.

        This keeps a call that hangs from delaying the response to a signal or to the time limit.
        """
        stopping, (name, seconds) = self.guard.stopping, self._calls.longest_call() or ("", 0)
        if seconds > _SECONDS_TO_RETURN and (stopping.signal_name or stopping.out_of_time(0)):
            # `Ranks.spread` passes this error to every process, so they can all save.
            reason = stopping.reason(is_signal=bool(stopping.signal_name))
            raise InterruptedStepError(f"{reason}, and a call of {name} {HAD_NOT_RETURNED} after {seconds:.0f} s")
        self.guard.interrupt_if_asked()

    def measured(self) -> dict[str, float | int | None]:
        """Return the run's figures so far, such as its step, losses and peak memory, under their keys in run.json.

        Once the run has written its result, the validation's figure is that of the result.
        """
        names = "step tokens train_seconds loss first_validation_loss validation_loss first_validation_reward"
        figures = {name: getattr(self.progress, name) for name in (*names.split(), "validation_reward", "best_step")}
        figures["skipped_steps"] = self.progress.step - self.progress.updates
        figures["peak_used_bytes"] = max(self.guard.cap.peak(), self.journal.record.get("peak_used_bytes", 0))
        return figures | self.result_figures
