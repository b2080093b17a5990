"""Taking one step of a run: collecting its samples, and updating the weights on them."""

import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from snugfit.console import warn
from snugfit.errors import DoesNotFitError
from snugfit.model.devices import is_out_of_memory
from snugfit.objectives.responses import CLIPPED, DISAGREEMENT
from snugfit.step.learner import StepResult
from snugfit.step.optimizer import learning_rate
from snugfit.training.active_run import ActiveRun
from snugfit.training.saving import Saver


def take_step(run: ActiveRun, saver: Saver) -> tuple[StepResult, dict[str, Any]]:
    """Take the next step, and return its result and its line for metrics.jsonl."""
    started, step, learner = time.perf_counter(), run.progress.step + 1, run.learner
    # For SFT, this only reads the rows from the token cache.
    selected = run.sampler.collect(step, run.selection, run.progress.history)
    batch = selected.batch
    learner.objective.begin_step(run.sampler.is_off_policy)

    def compute() -> StepResult:
        # Dropout is seeded by the step, so a step that is repeated or resumed draws the same masks.
        torch.manual_seed(int(np.random.SeedSequence([run.recipe.seed, step, run.ranks.index]).generate_state(1)[0]))
        return learner.compute_gradients(batch.samples, batch.size)

    result = run.guard.within_memory(compute, step, interruptible=True)
    saver.can_save = False  # Until the step is counted, the weights, the optimizer and the progress do not agree.
    result = replace(result, tokens=batch.tokens or result.tokens)
    peak = run.progress.learning_rate or float(run.recipe.train.learning_rate)
    rate = learning_rate(run.recipe.train, peak, step, run.batches.steps)
    if result.skipped:
        warn(f"Step {step} is skipped: {result.skipped}.")
    else:
        _update(run, saver, rate)
        result = _update_again(run, saver, compute, rate, result)
    run.ranks.device.backend.synchronize()
    seconds = time.perf_counter() - started

    run.progress.add_step(result, seconds)
    run.progress.history = selected.history
    line = {key: value for key, value in asdict(result).items() if key != "skipped" or value}
    line |= line.pop("means") | batch.metrics
    if run.rollouts:
        line |= run.sampler.shares_of(seconds)
        run.journal.keep_rollouts(step=step, **(batch.example or {}))
        run.progress.health.add_step(batch.rewards, selected.prompt_rewards, has_signal=line["no_signal_share"] < 1)
        if not run.sampler.is_off_policy:
            run.progress.health.compare_with_sampler(line.get(DISAGREEMENT, 0.0), step)
    saver.can_save = True
    return result, {"step": step, **line, "learning_rate": rate, "seconds": seconds}


def _update_again(
    run: ActiveRun, saver: Saver, compute: Callable[[], StepResult], rate: float, first: StepResult
) -> StepResult:
    """Update the weights again on the same samples, until the step has made `objective.updates_per_batch` updates.

    `first` is the result of the step's first update, and `compute` computes the gradients again. The return value is
    what the step logs: `first`, but with the last update's fraction of tokens whose probability ratio was clipped.
    """
    step, last = run.progress.step + 1, first
    for _ in range(run.recipe.objective.updates_per_batch - 1):
        last = run.guard.within_memory(compute, step)
        if last.skipped:
            warn(f"The remaining updates of step {step} are skipped: {last.skipped}.")
            break
        _update(run, saver, rate)
        run.progress.extra_updates += 1
    if CLIPPED in last.means:
        return replace(first, means=first.means | {CLIPPED: last.means[CLIPPED]})
    return first


def _update(run: ActiveRun, saver: Saver, rate: float) -> None:
    try:
        run.learner.update(rate)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise DoesNotFitError(
            f"The optimizer ran out of memory in step {run.progress.step + 1}. Free some memory, or lower "
            f"hardware.memory, and run the same command again; it goes on from step {saver.saved_step}."
        ) from error
