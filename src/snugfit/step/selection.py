"""Choosing the prompts of each step by their rewards, so that few responses are sampled in vain.

A group of responses has a signal if the objective can learn from it. In GRPO that means that its rewards differ.
"""

import math
import statistics
from dataclasses import dataclass, field, replace

import numpy as np

from snugfit.data.store import Split
from snugfit.objectives.objective import Batch, Objective
from snugfit.objectives.responses import RewardedObjective
from snugfit.recipe import Recipe
from snugfit.recipe.schema import ObjectiveKeys
from snugfit.sampling.responses import Response
from snugfit.sampling.rollouts import Rollouts
from snugfit.step.batches import Batches

ROUNDS = 2  # A step samples at most this often, each time at most `batch_size` whole groups of responses.
# A round takes a card as long as its longest response. It is not worth that if this share of the groups has a signal.
_ENOUGH_SIGNAL = 0.75
# A prompt's chance of being drawn, by how many of its latest groups in a row had no signal.
_CHANCES = (1.0, 0.25, 0.1)


@dataclass(frozen=True)
class History:
    """What the steps so far have found out about the prompts. Checkpoints store it.

    Each step makes a new one, so a step that is abandoned or sampled ahead never changes what is saved.
    """

    position: int = 0  # how many rows of the epochs' orders have been drawn or skipped
    signal_share: float = 1.0  # a moving average of the share of groups that have a signal
    # For each row whose latest group had no signal: how many in a row had none, and the latest one's reward.
    silent: dict[str, tuple[int, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Selected:
    """The batch of a step, and the history after it."""

    batch: Batch
    history: History
    prompt_rewards: list[float]  # one for each prompt, whose mean estimates the model's reward on the training set


class Selection:
    """Gives each step its rows in the order of the epoch, whatever their rewards are."""

    def __init__(self, recipe: Recipe, split: Split, batches: Batches, objective: Objective) -> None:
        self.recipe, self.split, self.batches, self.objective = recipe, split, batches, objective

    def collect(self, step: int, history: History, rollouts: Rollouts | None) -> Selected:
        """Return the batch of step number `step`, given the `history` after the step before."""
        batch = self.objective.collect(self.split, self.batches.rows(step), rollouts)
        return Selected(batch, history, [statistics.fmean(group) for group in batch.rewards if group])


class SelectionBySignal(Selection):
    """Replaces groups without a signal (as DAPO does), and mostly skips prompts that lately had none (as GRESO does).

    Where many groups have none, the first round samples half a group for more prompts. The second completes the groups
    that have a signal, and tries half a group for further prompts if those are too few.
    """

    def collect(self, step: int, history: History, rollouts: Rollouts | None) -> Selected:
        objective, wanted = self.objective, len(self.batches.rows(step))
        assert rollouts and isinstance(objective, RewardedObjective)
        whole, half = self.recipe.objective.group_size, half_group(self.recipe.objective)
        draw, room = _Draw(self.batches, len(self.split), history, self.recipe.seed), wanted * whole
        groups: dict[int, list[Response]] = {}

        def sample(sizes: dict[int, int]) -> list[int]:
            """Add so many responses to the group of each row, and return all the rows that now have a signal."""
            found = rollouts.graded(self.split, list(sizes), first_number=len(groups), sizes=list(sizes.values()))
            for row, group in zip(sizes, found, strict=True):
                groups.setdefault(row, []).extend(group)
            return [row for row, group in groups.items() if objective.has_signal(group, rollouts)]

        size = whole if history.signal_share >= _ENOUGH_SIGNAL else half
        live = sample(dict.fromkeys(draw.rows(_needed(wanted, history.signal_share, room // size)), size))
        # What the second round samples depends on these rewards, so its own would bias the mean.
        reward_of_all, estimates = draw.estimates(_mean_rewards(groups))
        share = (history.signal_share + len(live) / len(groups)) / 2
        sizes = dict.fromkeys(live, whole - size) if size < whole else {}
        if sizes or len(live) < _ENOUGH_SIGNAL * wanted:
            most = (room - sum(sizes.values())) // half
            sizes |= dict.fromkeys(draw.rows(_needed(wanted - len(live), share, most)), half)
        if sizes:
            live = sample(sizes)

        silent = dict(history.silent)
        for row, reward in _mean_rewards(groups).items():
            times, _ = silent.pop(str(row), (0, 0.0))
            if row not in live:
                silent[str(row)] = times + 1, reward

        # Groups without a signal that nothing has replaced stay in the batch, since a KL penalty applies to them too.
        dead = [row for row in groups if row not in live]
        replaced = dead[max(0, wanted - len(live)) :]
        kept = [group for row, group in groups.items() if row not in replaced]
        batch = objective.learn_from(kept, rollouts, [groups[row] for row in replaced])
        metrics = {"reward": reward_of_all, "skipped_prompts": draw.skipped}
        after = History(draw.position, share, silent)
        return Selected(replace(batch, metrics=batch.metrics | metrics), after, estimates)


def selection_for(recipe: Recipe, split: Split, batches: Batches, objective: Objective) -> Selection:
    kind = SelectionBySignal if recipe.objective.selects_prompts else Selection
    return kind(recipe, split, batches, objective)


def half_group(settings: ObjectiveKeys) -> int:
    """Return how many responses decide whether the rest of their group is sampled. It takes two to differ."""
    return min(settings.group_size, max(2, math.ceil(settings.group_size / 2)))


def _mean_rewards(groups: dict[int, list[Response]]) -> dict[int, float]:
    rewards = {row: [one.reward for one in group if one.reward is not None] for row, group in groups.items()}
    return {row: statistics.fmean(own) for row, own in rewards.items() if own}


def _needed(groups: int, signal_share: float, most: int) -> int:
    """Return how many prompts should give this many `groups` with a signal, but at most `most`."""
    if groups <= 0:
        return 0
    return most if groups >= most * signal_share else math.ceil(groups / signal_share)


class _Draw:
    """One step's walk along the epochs' orders of the rows, on which it skips most of those that had no signal."""

    def __init__(self, batches: Batches, row_count: int, history: History, seed: int) -> None:
        self._batches, self._row_count, self._silent = batches, row_count, history.silent
        self.position, self.skipped = history.position, 0
        self._random = np.random.RandomState([*divmod(seed, 2**32), *divmod(history.position, 2**32)])
        self._drawn: set[int] = set()
        self._met: list[tuple[int, float]] = []  # each row, with 1 / its chance if it was drawn, and otherwise with 0

    def rows(self, count: int) -> list[int]:
        """Return `count` rows that this step has not drawn yet, or as many as there are."""
        rows: list[int] = []
        while len(rows) < count and len(self._drawn) < self._row_count:
            row = self._batches.row_at(self.position)
            self.position += 1
            times, _ = self._silent.get(str(row), (0, 0.0))
            chance = _CHANCES[min(times, len(_CHANCES) - 1)]
            if row in self._drawn:  # A new epoch has begun, and the row's group counts once more in the estimate.
                self._met.append((row, 1))
            elif self._random.random_sample() < chance:
                self._met.append((row, 1 / chance))
                self._drawn.add(row)
                rows.append(row)
            else:
                self._met.append((row, 0))
                self.skipped += 1
        return rows

    def estimates(self, rewards: dict[int, float]) -> tuple[float | None, list[float]]:
        """Estimate the mean reward of the rows that were drawn or skipped, and each one's, from those of the former.

        A skipped row counts with its last reward. A row that had the chance p of being drawn stands for 1 / p such
        rows, so its change since then counts 1 / p times. The mean is then that of a step which skips nothing, in
        expectation.
        """
        estimates, seen = [], list(rewards.values())
        # The walk always ends on a drawn row, so counting that one would give the drawn rows too much weight.
        for row, weight in self._met[:-1] if self.skipped and len(rewards) > 1 else self._met:
            _, last = self._silent.get(str(row), (0, 0.0))
            if not weight:
                estimates.append(last)
                seen.append(last)
            elif row in rewards:
                estimates.append(last + weight * (rewards[row] - last))
        if not (rewards and estimates):
            return None, []
        # By chance the mean may lie beyond every reward, as in a pass rate of 102%.
        return min(max(statistics.fmean(estimates), min(seen)), max(seen)), estimates
