"""Packing lays samples out in one row as a prefix tree, so that nothing is padded and no prefix is computed twice.

The samples are sorted by their token ids, which puts the tree in depth-first order. Each sample then adds only the
tokens that follow the prefix which it shares with the previous sample.

    samples   A B C D      row        A B C D E F G
              A B E        positions  0 1 2 3 2 0 1
              F G          branches   [A B C D], [E] below A B, [F G]
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from snugfit.data.sample import Sample

# Keeping a prefix between passes takes a pass of its own, which is not worth it for fewer tokens than this.
_SHORTEST_KEPT_PREFIX = 256


@dataclass(frozen=True, eq=False)
class Branch:
    """One sample's path through a pack's prefix tree: a prefix shared with earlier samples, then its own tokens."""

    path: NDArray[np.int64]  # for each token of the sample, its index in the row
    shared: int  # how many of those tokens earlier samples have already put in the row

    @property
    def own(self) -> int:
        return len(self.path) - self.shared


@dataclass(frozen=True, eq=False)
class Pack:
    """The samples of one forward pass, laid out in one row."""

    input_ids: NDArray[np.int64]
    positions: NDArray[np.int64]
    subtree_ends: NDArray[np.int64]  # token j is seen by token i if j <= i < subtree_ends[j]
    branches: tuple[Branch, ...]
    # One entry for each distinct supervised token: the index that predicts it, its id, and how many samples have it.
    sources: NDArray[np.int64]
    targets: NDArray[np.int64]
    counts: NDArray[np.int64]
    samples: tuple[Sample, ...]
    # For each supervised token of each sample, in order, the index of its entry in `sources`, `targets` and `counts`.
    slots: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def supervised_tokens(self) -> int:
        return int(self.counts.sum())


def make_packs(samples: Iterable[Sample], budget: int, *, share_prefixes: bool) -> list[Pack]:
    """Divide the samples into packs of at most `budget` tokens, where a shared prefix counts only once.

    A sample that is longer than `budget` gets a pack to itself.
    """
    ordered = sorted(
        (sorted(sample.together, key=_order) for sample in samples if sample.supervised_tokens),
        key=lambda together: _order(together[0]),
    )
    packs: list[Pack] = []
    group: list[tuple[Sample, int]] = []
    size = 0
    for together in ordered:
        before = [group[-1][0] if group else None, *together[:-1]]
        shared = [_common_length(*pair) if share_prefixes else 0 for pair in zip(before, together, strict=True)]
        if group and size + sum(map(len, together)) - sum(shared) > budget:
            packs.append(_lay_out(group, size))
            group, size, shared[0] = [], 0, 0
        group += zip(together, shared, strict=True)
        size += sum(map(len, together)) - sum(shared)
    return [*packs, _lay_out(group, size)] if group else packs


def by_common_prefix(packs: Iterable[Pack]) -> list[tuple[int, list[Pack]]]:
    """Group consecutive packs whose samples all begin with the same long prefix, and give its length with each group.

    The length is 0 for a pack that is in a group by itself.
    """
    groups: list[tuple[int, list[Pack]]] = []
    for pack in packs:
        if groups:
            length, group = groups[-1]
            limit = min(length or _unsupervised_trunk(group[0]), _unsupervised_trunk(pack))
            common = min(limit, _common_length(group[0].samples[0], pack.samples[0]))
            # Every pack of a group but the last skips the prefix. A shorter prefix must not make the group save less.
            if common >= _SHORTEST_KEPT_PREFIX and common * len(group) >= length * (len(group) - 1):
                groups[-1] = common, [*group, pack]
                continue
        groups.append((0, [pack]))
    return groups


def pack_shaped(shapes: Sequence[tuple[int, int]]) -> Pack:
    """Return a pack of made-up samples, given each one's length and how many tokens it shares with the one before."""
    group = [(Sample(np.zeros(size, np.int32), np.arange(size) == size - 1), shared) for size, shared in shapes]
    return _lay_out(group, sum(size - shared for size, shared in shapes))


def _unsupervised_trunk(pack: Pack) -> int:
    """Return how many tokens at the start of the row are shared by all its samples, and predict no supervised token."""
    first, *others = pack.branches
    return min(int(pack.sources.min()), len(first.path) - 1, *(branch.shared for branch in others))


def _order(sample: Sample) -> bytes:
    # As big-endian bytes, ids sort the way they do as lists, at a fraction of the cost.
    return sample.input_ids.astype(">u4").tobytes()


def _common_length(first: Sample | None, second: Sample) -> int:
    if first is None:
        return 0
    length = min(len(first), len(second))
    differs = first.input_ids[:length] != second.input_ids[:length]
    return int(differs.argmax()) if differs.any() else length


def _lay_out(group: Sequence[tuple[Sample, int]], size: int) -> Pack:
    input_ids, positions, subtree_ends, parents, counts = np.zeros((5, size), dtype=np.int64)
    branches, learnt = [], []
    path = np.zeros(0, dtype=np.int64)
    start = 0
    for sample, shared in group:
        end = start + len(sample) - shared
        path = np.concatenate([path[:shared], np.arange(start, end)])
        input_ids[start:end] = sample.input_ids[shared:]
        positions[start:end] = np.arange(shared, len(sample))
        subtree_ends[path] = end
        parents[path[1:]] = path[:-1]
        learnt.append(path[1:][sample.loss_mask[1:]])
        counts[learnt[-1]] += 1
        if end > start:
            branches.append(Branch(path, shared))
        start = end
    supervised = counts.nonzero()[0]
    return Pack(
        input_ids,
        positions,
        subtree_ends,
        tuple(branches),
        sources=parents[supervised],
        targets=input_ids[supervised],
        counts=counts[supervised],
        samples=tuple(sample for sample, _ in group),
        slots=supervised.searchsorted(np.concatenate(learnt)),
    )
