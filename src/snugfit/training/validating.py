"""Measuring the model during training, on rows and tasks that it is not trained on."""

import math
import statistics
from collections.abc import Callable
from itertools import chain

from snugfit.console import format_count, note, warn
from snugfit.errors import DoesNotFitError
from snugfit.evaluating.during_training import score_model
from snugfit.evaluating.score_sheet import ScoreSheet
from snugfit.model.devices import is_out_of_memory
from snugfit.training.active_run import ActiveRun
from snugfit.training.folds import loss_by_fold, parts_of_folds, shares_by_fold
from snugfit.training.held_out import batches_by_row, keep_scores, score_rows


def evaluate_if_due(run: ActiveRun) -> None:
    """Run validation and score the tasks in `eval.tasks`, if either is due at the current step.

    Both are due before the first step, after the last, and when the run is about to end for lack of a gradient. In
    between, they follow `train.eval_every` and `eval.every` respectively.
    """
    progress, step, settings = run.progress, run.progress.step, run.recipe.eval
    at_an_end = step in (0, run.batches.steps) or progress.health.is_silent
    is_due = at_an_end or step % int(run.recipe.train.eval_every) == 0
    by_reward = run.recipe.objective.is_rewarded
    rewards = _validation_rewards(run, step) if is_due and by_reward else None
    loss = validation_loss(run, step) if is_due and not by_reward and len(run.data.validation) else math.nan
    if step == 0 and len(run.data.test):  # The verdict needs these scores, and the start's weights will be gone.
        note(f"Scoring the start on {format_count(len(run.data.test), 'test row')}, for the verdict.")
        keep_scores(run, "test", step, score_rows(run, "test", step))
    if settings.tasks and (at_an_end or (settings.every and step % settings.every == 0)):
        score_tasks(run, step)

    # The progress changes last, so a run that is saved after a failure above repeats all of this when it resumes.
    if rewards is not None:
        progress.add_validation_rewards(rewards if len(run.data.validation) else None)
    if math.isfinite(loss):
        progress.add_validation(loss)
    progress.is_evaluated = True


def score_tasks(run: ActiveRun, step: int) -> None:
    """Score the current weights, which are those of `step`, on `eval.tasks`."""
    scores = _task_scores(run, step)
    run.journal.log(step=step, pass_at_1=scores)
    for name, score in scores.items():
        note(f"step {step}: {name} pass@1 {score:.1%}")


def validation_loss(run: ActiveRun, step: int) -> float:
    """Compute and log the validation loss of the current weights, which are those of `step`."""
    rows = run.data.validation
    sheet, batch_of = ScoreSheet(rows, run.data.renderer), batches_by_row(run, rows, [*chain(*parts_of_folds(rows))])
    folds = loss_by_fold(run.guard, sheet, batch_of, step + 1)
    keep_scores(run, "validation", step, sheet.scores)
    if math.isfinite(loss := sum(folds)):
        run.journal.log(step=step, validation_loss=loss, validation_folds=folds)
    else:
        run.journal.log(step=step, validation_loss=None)
    note(f"step {step}: validation loss {loss:.4f}")
    return loss


def _validation_rewards(run: ActiveRun, step: int) -> list[float]:
    scores = score_rows(run, "validation", step)
    if not scores.count("reward"):
        return []
    keep_scores(run, "validation", step, scores)
    rewards = [reward for reward, is_scored in scores.sums["reward"].tolist() if is_scored]
    folds = shares_by_fold(scores, "reward", run.data.validation)
    run.journal.log(step=step, validation_reward=(mean := statistics.fmean(rewards)), validation_folds=folds)
    note(f"step {step}: validation reward {mean:.3f}")
    return rewards


def _task_scores(run: ActiveRun, step: int) -> dict[str, float]:
    """Score the model on the recipe's `eval.tasks`, and return pass@1 by task file.

    Every process must call this. Only the first process samples, and in a sharded run the others supply their shards of
    the weights. If scoring runs out of memory and the run can go on, the result is empty.
    """
    policy, recipe, samples = run.learner.policy, run.recipe, run.folder.path / "samples"

    def score() -> dict[str, float]:
        with run.sampler.answering_tasks() as sampler:
            return score_model(sampler, run.data.renderer, recipe, samples, step)

    def unless_out_of_memory(work: Callable[[], dict[str, float]]) -> dict[str, float]:
        try:
            return work()
        except (RuntimeError, MemoryError, DoesNotFitError) as error:
            if not is_out_of_memory(error) or not policy.lockstep.can_retry:
                raise
            warn(f"Scoring at step {step} ran out of memory and is left out. Run `snugfit eval` after training.")
            return {}

    if run.learner.settings.sharded:
        # The job has a single item, which falls to the first process.
        return unless_out_of_memory(lambda: run.guard.spread_sampling(lambda own: [score() for _ in own], [step])[0])
    return run.ranks.on_leader(lambda: unless_out_of_memory(score))
