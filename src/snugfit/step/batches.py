"""Choosing the rows of each step, and dividing them among the devices. Both depend only on the seed and the step."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from snugfit.data.sample import Sample
from snugfit.model.packing import Pack, by_common_prefix, make_packs
from snugfit.recipe.schema import Recipe
from snugfit.step.settings import Settings


class Batches:
    """Says which rows each step of a run trains on. An epoch uses each row once, so its last step may have fewer."""

    def __init__(self, lengths: NDArray[np.integer], recipe: Recipe) -> None:
        self._lengths = lengths
        self._train = recipe.train
        self._seed = recipe.seed
        self._order: tuple[int, NDArray[np.integer]] | None = None
        self.steps_per_epoch = math.ceil(len(lengths) / recipe.train.batch_size)
        if recipe.train.tokens:
            self.steps = self._steps_to_reach(recipe.train.tokens)
        else:
            self.steps = recipe.train.steps or max(1, math.ceil(round(recipe.train.epochs * self.steps_per_epoch, 6)))

    def rows(self, step: int) -> list[int]:
        """Return the indices of the training rows that step number `step` uses. Steps are counted from 1."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        size = self._train.batch_size
        return self._epoch_order(epoch)[index * size : (index + 1) * size].tolist()

    def row_at(self, position: int) -> int:
        """Return the index of the row at `position` in the orders of all epochs, laid end to end."""
        epoch, index = divmod(position, len(self._lengths))
        return int(self._epoch_order(epoch)[index])

    def step_tokens(self, epoch: int = 0) -> NDArray[np.int64]:
        starts = np.arange(0, len(self._lengths), self._train.batch_size)
        return np.add.reduceat(self._lengths[self._epoch_order(epoch)].astype(np.int64), starts)

    def total_tokens(self) -> int:
        epochs, steps = divmod(self.steps, self.steps_per_epoch)
        return epochs * int(self._lengths.sum(dtype=np.int64)) + int(self.step_tokens(epochs)[:steps].sum())

    def _steps_to_reach(self, tokens: int) -> int:
        epochs, rest = divmod(tokens - 1, int(self._lengths.sum(dtype=np.int64)))
        return epochs * self.steps_per_epoch + int(np.searchsorted(self.step_tokens(epochs).cumsum(), rest + 1)) + 1

    def _epoch_order(self, epoch: int) -> NDArray[np.integer]:
        if self._order is None or self._order[0] != epoch:
            order = np.arange(len(self._lengths))
            if self._train.shuffle:
                # NumPy promises never to change the numbers that RandomState draws, and a resumed run depends on them.
                np.random.RandomState([*divmod(self._seed, 2**32), epoch]).shuffle(order)
            self._order = epoch, order
        return self._order[1]


def packs_by_device(samples: Sequence[Sample], settings: Settings) -> list[list[Pack]]:
    return [
        make_packs(share, settings.micro_batch_tokens, share_prefixes=settings.share_prefixes)
        for share in _share_out(samples, settings.count, settings.share_prefixes)
    ]


def pack_groups(packs: list[Pack], settings: Settings) -> list[tuple[int, list[Pack]]]:
    """Group the `packs` that share a prefix which is computed once for all of them.

    Return pairs of the prefix's length and the group. The length is 0 for a group that reuses no prefix.
    """
    return by_common_prefix(packs) if settings.keep_prefix else [(0, packs)]


def tokens_of(sample: Sample) -> int:
    return sum(map(len, sample.together))


def _share_out(samples: Sequence[Sample], count: int, keeps_trees: bool) -> list[list[Sample]]:
    """Divide the samples among `count` devices, so that each gets about the same number of tokens.

    The samples are taken longest first, and each goes to the device that has the fewest tokens so far. With
    `keeps_trees`, the samples of a tree go as one, since each device that got one of them would compute its trunk.
    """
    units: dict[object, tuple[int, list[Sample]]] = {}
    for number, sample in enumerate(samples):
        tree = sample.tree if keeps_trees else None
        units.setdefault(tree or number, (tree.tokens if tree else tokens_of(sample), []))[1].append(sample)
    shares: list[list[Sample]] = [[] for _ in range(count)]
    loads = [0] * count
    for tokens, unit in sorted(units.values(), key=lambda unit: unit[0], reverse=True):
        lightest = loads.index(min(loads))
        shares[lightest] += unit
        loads[lightest] += tokens
    return shares
