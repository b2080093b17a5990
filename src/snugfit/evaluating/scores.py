"""Compute an evaluation's statistics: pass@k, its confidence interval, and a significance test between two models."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from statistics import NormalDist, fmean
from typing import Any

import numpy

from snugfit.errors import SnugfitError
from snugfit.evaluating.paired_test import LEVEL, Measure, paired_test, remark_on_answers
from snugfit.evaluating.score_wording import score_lines
from snugfit.tasks.task import Kind, Status
from snugfit.text import html_table

Tally = tuple[int, int]  # for one task: the number of answers that were graded, and the number that passed
_Z = NormalDist().inv_cdf(0.975)
_USUAL_K = (1, 5, 10, 100)
_SPEEDUPS = (0, 1, 2)
_PASS_AT_1 = Measure("pass@1", is_share=True)


@dataclass(frozen=True)
class SampleResult:
    """The grader's verdict on one answer."""

    task_id: str
    sample: int  # the answer's number within its task, from 0
    status: Status
    feedback: str
    finish_reason: str | None
    speedup: float | None
    kind: Kind | None = None  # whether the answer ran apart from the tests, beside them, or not at all
    similarity: float | None = None
    reward: float | None = None  # the score that an environment gave, if it judged the episode itself
    is_empty: bool = False
    turns: int = 1


@dataclass(frozen=True)
class ModelComparison:
    """The result of comparing the evaluated model with another, on the tasks that were graded for both.

    `model`, `samples` and `pass_at` describe the other model. `difference` is the evaluated model's pass@1 minus the
    other's, and `gained` lists the tasks on which the evaluated model does better.
    """

    model: str
    samples: str
    tasks: int
    pass_at: dict[str, float]
    difference: float
    gained: list[str]
    lost: list[str]
    p_value: float
    significant: bool
    # For tasks that are compared as text: the other model's edit similarity, and the test of the difference in it.
    edit_similarity: float | None = None
    similarity_p_value: float | None = None
    cut_off: int = 0  # the other model's answers that failed, and had not finished at the limit on tokens
    empty: int = 0
    measure: str = "pass@1"  # the measure that decides the verdict
    verdict: str = "same"  # better, worse, or same for not distinguishable
    interval: tuple[float, float] | None = None  # of the difference
    rows_to_tell: int | None = None  # how many tasks would tell the models apart, if these do not
    sentence: str = ""


@dataclass(frozen=True)
class EditScores:
    """The numbers of next-edit tasks whose window is to change or to be kept, and the pass@1 on each kind."""

    to_change: int
    changed_right: float | None
    to_keep: int
    kept_right: float | None
    changing_nothing: ModelComparison  # the comparison with always answering the window as it is


@dataclass(frozen=True)
class Evaluation:
    """The result of `snugfit.evaluate`: a model's scores on a set of tasks, and the verdict on each answer.

    Its fields are the keys of `snugfit eval --json`.
    """

    name: str
    model: str | None
    tasks: int  # the number of tasks that were scored
    tasks_in_file: int
    pass_at: dict[str, float]
    interval: tuple[float, float]
    fast_p: dict[str, float] | None  # None unless the tasks are GPU kernels that were timed
    isolation: str
    settings: dict[str, Any] | None  # None when a file of samples was scored
    samples: str
    against: ModelComparison | None
    results: list[SampleResult]
    edit_similarity: float | None = None  # the mean over the tasks whose answers are compared as text
    step: int | None = None  # the training step that the model's weights are from, if that is known
    weights_id: str | None = None  # A card or a report shows the score only for the weights that have this id.
    cut_off: int = 0  # the answers that failed, and had not finished at the limit on tokens
    empty: int = 0  # the answers that have no text. They are graded like any other.
    edits: EditScores | None = None  # None unless some tasks ask for a next edit

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def _repr_html_(self) -> str:
        return html_table(score_lines(self, self.name))


def tallies_of(results: Sequence[SampleResult]) -> dict[str, Tally]:
    """Count the graded and passed answers of each task. Answers on which the grader itself failed are left out."""
    outcomes = defaultdict(list)
    for result in results:
        if result.status != "grader_error":
            outcomes[result.task_id].append(result.status == "passed")
    if not outcomes:
        raise SnugfitError(f"No answer could be graded. For task {results[0].task_id}: {results[0].feedback}")
    return {task_id: (len(passes), sum(passes)) for task_id, passes in outcomes.items()}


def count_cut_off(results: Sequence[SampleResult]) -> int:
    """Count the answers that lower the score, and might have passed with more tokens."""
    return sum(one.finish_reason == "length" and one.status not in ("passed", "grader_error") for one in results)


def count_empty(results: Sequence[SampleResult]) -> int:
    return sum(one.is_empty and one.status != "grader_error" for one in results)


def pass_rates(tallies: Sequence[Tally]) -> dict[str, float]:
    """Return pass@k, keyed by k, given each task's numbers of graded and of passed answers.

    The largest k is the smallest number of answers that any task has. The others are 1, 5, 10 and 100, where they are
    below it.
    """
    fewest = min(graded for graded, _ in tallies)
    return {str(k): pass_at(k, tallies) for k in sorted({*_USUAL_K, fewest}) if k <= fewest}


def fast_p(results: Sequence[SampleResult]) -> dict[str, float] | None:
    """Return KernelBench's fast_p: the share of tasks whose answer is correct and over p times as fast as PyTorch."""
    if all(result.speedup is None for result in results):
        return None
    speedups = defaultdict(list)
    for result in results:
        if result.status != "grader_error":
            speedups[result.task_id].append(result.speedup or 0.0)
    return {str(p): fmean(fmean(value > p for value in task) for task in speedups.values()) for p in _SPEEDUPS}


def mean_similarity(results: Sequence[SampleResult]) -> float | None:
    by_task = _similarities(results)
    return fmean(by_task.values()) if by_task else None


def _similarities(results: Sequence[SampleResult]) -> dict[str, float]:
    values = defaultdict(list)
    for result in results:
        if result.similarity is not None:
            values[result.task_id].append(result.similarity)
    return {task_id: fmean(some) for task_id, some in values.items()}


def compare(
    results: Sequence[SampleResult], others: Sequence[SampleResult], model: str, samples: str
) -> ModelComparison:
    """Compare two models task by task, given the evaluated model's `results` and the other model's, `others`.

    `model` is the other model's name, and `samples` is the path of its file of answers.
    """
    ours, theirs = tallies_of(results), tallies_of(others)
    shared = [task_id for task_id in ours if task_id in theirs]
    if not shared:
        raise SnugfitError(f"No task was graded for {model} as well, so there is nothing to compare.")
    changes = {task_id: pass_at(1, [ours[task_id]]) - pass_at(1, [theirs[task_id]]) for task_id in shared}
    most_ours, most_theirs = (max(graded for graded, _ in side.values()) for side in (ours, theirs))
    p_value = paired_p_value(list(changes.values()), min(math.lcm(most_ours, most_theirs), 1000))
    other_similarities = _similarities(others)
    gains = [
        value - other_similarities[key] for key, value in _similarities(results).items() if key in other_similarities
    ]
    # Differences in pass rates are fractions with a small denominator, for which the p-value above is exact.
    test = replace(
        paired_test(list(changes.values()), [1] * len(shared), _PASS_AT_1.smallest_of_interest(1)), p_value=p_value
    )
    rates = [pass_at(1, [side[task_id] for task_id in shared]) for side in (ours, theirs)]
    remark = remark_on_answers(
        (count_empty(results), count_empty(others)), (count_cut_off(results), count_cut_off(others))
    )
    return ModelComparison(
        model=model,
        samples=samples,
        tasks=len(shared),
        pass_at=pass_rates([theirs[task_id] for task_id in shared]),
        difference=fmean(changes.values()),
        gained=[task_id for task_id, change in changes.items() if change > 0],
        lost=[task_id for task_id, change in changes.items() if change < 0],
        p_value=p_value,
        significant=p_value < LEVEL,
        edit_similarity=mean_similarity(others),
        similarity_p_value=paired_p_value(gains, 100) if gains else None,
        cut_off=count_cut_off(others),
        empty=count_empty(others),
        verdict=test.outcome(higher_is_better=True),
        interval=test.interval,
        rows_to_tell=test.rows_to_tell(len(shared)),
        sentence=_PASS_AT_1.sentence(model, rates[0], rates[1], test, len(shared), "task", remark),
    )


def pass_at(k: int, tallies: Sequence[Tally]) -> float:
    """Return pass@k, the probability that at least one of k answers to a task passes, averaged over the tasks.

    `tallies` holds each task's numbers of graded and of passed answers. The estimator is the unbiased one of Chen et
    al. (2021).
    """
    return fmean(1 - math.comb(graded - passed, k) / math.comb(graded, k) for graded, passed in tallies)


def interval(share: float, tasks: int) -> tuple[float, float]:
    """Return Wilson's 95% confidence interval for a pass rate.

    The sample size is the number of tasks, because several answers to one task are not independent evidence.
    """
    weight = _Z**2 / tasks
    centre = (share + weight / 2) / (1 + weight)
    reach = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return max(0.0, min(share, centre - reach)), min(1.0, max(share, centre + reach))


def paired_p_value(differences: Sequence[float], samples: int) -> float:
    """Return the p-value of an exact, two-sided, paired permutation test between two models.

    `differences` holds each task's difference in pass rate, as a multiple of 1 / `samples`. The result is the
    probability that swapping the models at random for each task gives a total difference at least this large. With one
    answer for each task, this is McNemar's exact test.
    """
    steps = [step for difference in differences if (step := round(difference * samples))]
    # chances[n] is the chance that the tasks which favour the first model add up to n steps.
    chances = numpy.ones(1)
    for step in steps:
        gap = numpy.zeros(abs(step))
        chances = (numpy.concatenate([chances, gap]) + numpy.concatenate([gap, chances])) / 2
    totals = 2 * numpy.arange(len(chances)) - (len(chances) - 1)
    return min(1.0, float(chances[abs(totals) >= abs(sum(steps))].sum()))
