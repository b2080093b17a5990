"""Summarizing a run's data for the planner: its largest packs decide memory, and its typical steps decide time."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from snugfit.data.sample import Row, Sample
from snugfit.data.store import Split
from snugfit.model.attention.layout import Attention
from snugfit.model.attention.varlen import groups_of
from snugfit.model.packing import Pack, by_common_prefix
from snugfit.objectives.objective import objective_class
from snugfit.recipe import Recipe
from snugfit.step.batches import Batches, pack_groups, packs_by_device, tokens_of
from snugfit.step.learner import VALIDATION_ROWS_AT_ONCE
from snugfit.step.rate_race import FORWARD_SHARE
from snugfit.step.selection import ROUNDS
from snugfit.step.settings import Settings

_ROWS_TO_LOOK_AT = 1024
_RUN_AGAIN = ("blocks", "varlen")  # These kinds of attention recompute a pack of several calls in the backward pass.


@dataclass(frozen=True)
class Rows:
    """The rows of data that a plan is made for, which may be real or made up.

    Real rows are those at `indices` of `split`, the prepared training or validation data. Made-up rows have only their
    `lengths`. In a made-up row every token is supervised, and no two such rows share a prefix.
    """

    lengths: NDArray[np.int64]
    split: Split | None = None
    indices: NDArray[np.int64] | None = None

    @classmethod
    def of(cls, split: Split, max_length: float = math.inf) -> "Rows":
        indices = np.flatnonzero(split.longest_samples() <= max_length)
        return cls(split.lengths[indices], split, indices)

    @classmethod
    def alike(cls, count: int, length: int) -> "Rows":
        return cls(np.broadcast_to(np.int64(length), count))

    @property
    def computed(self) -> NDArray[np.int64]:
        """The tokens that a pass needs for each row. They are fewer than `lengths` for the gaps of a source file."""
        return self.lengths if self.split is None else self.split.computed[self.indices]

    def __getitem__(self, index: int) -> Row:
        if self.split is not None and self.indices is not None:
            return self.split[int(self.indices[index])]
        length = int(self.lengths[index])
        return (Sample(np.full(length, index % 2**31, dtype=np.int32), np.ones(length, dtype=np.bool_)),)


@dataclass(frozen=True)
class Effort:
    """The work that the busiest device does in an average step, counted in passes, tokens and attention operations."""

    passes: float
    blocks: float  # kernel calls for attention, in one layer
    computed: float
    targets: float
    attended: float  # pairs of a query and a key
    attended_again: float  # the pairs that the backward pass computes once more
    tokens: float  # the tokens in the step's rows, on all devices together
    sizes: Counter[int]  # how many passes of each length the steps have


@dataclass(frozen=True)
class Sampled:
    """The number of prompts that a step samples responses to, and the prompts' mean and greatest length in tokens."""

    prompts: int
    usual_prompt: float
    longest_prompt: int


class Workload:
    """The planner's summary of a run's data: its largest packs, which decide memory, and its average work in a step.

    It finds both by packing some of the run's steps just as the trainer would.
    """

    def __init__(self, recipe: Recipe, train: Rows, validation: Rows | None = None, test_tokens: int = 0) -> None:
        self.train, self.validation, self.test_tokens = train, validation, test_tokens
        # The order of rows that are all alike does not matter, and shuffling millions of them takes time.
        self.batches = Batches(
            train.lengths, recipe if train.split is not None else recipe.replace({"train.shuffle": False})
        )
        self._batch_size, self._objective = recipe.train.batch_size, recipe.objective
        self.longest, self._growth = int(train.computed.max()), 1.0
        if not recipe.objective.record.is_supervised:  # Such an objective trains on samples that differ from the rows.
            usual, heavy = self._steps
            self.longest = max(tokens_of(sample) for samples in (*usual, *heavy) for sample in samples)
            made = sum(tokens_of(sample) for samples in usual for sample in samples)
            self._growth = made / sum(train.lengths[self.batches.rows(step + 1)].sum() for step in range(len(usual)))
        self.tokens = round(self.batches.total_tokens() * self._growth)
        # A search asks for each of these hundreds of times.
        self._packs: dict[Hashable, list[list[list[Pack]]]] = {}
        self._worst: dict[Hashable, list[Pack]] = {}
        self._worst_validation: dict[Hashable, list[Pack]] = {}
        self._kept_prefixes: dict[Hashable, int] = {}
        self._efforts: dict[Hashable, Effort] = {}

    @property
    def validation_tokens(self) -> int:
        new = self._objective.max_new_tokens if self._objective.rows_are_prompts else 0
        return int((self.validation.lengths + new).sum()) if self.validation else 0

    @cached_property
    def replayed_tokens(self) -> int:
        return 0 if self.train.split is None else self.train.split.replayed_answer_tokens()

    @cached_property
    def median(self) -> int:
        """The median length of the training rows for SFT on real data, and otherwise the longest sample's length."""
        is_known = self._objective.record.is_supervised and self.train.split is not None
        return int(np.median(self.train.computed)) if is_known else self.longest

    @property
    def longest_sample(self) -> int:
        steps = (*self._steps[0], *self._steps[1])
        return max(len(one) for samples in steps for sample in samples for one in sample.together)

    @cached_property
    def sampled(self) -> Sampled:
        steps, new = [*self._steps[0], *self._steps[1]], self._objective.max_new_tokens
        seen = attrgetter("teacher") if self._objective.generate_from_teacher else lambda sample: sample
        prompts = [len(seen(sample)) - new for samples in steps for sample in samples]
        return Sampled(len(steps[0]) // self._objective.group_size, float(np.mean(prompts)), max(prompts))

    def most_tokens_on_a_device(self, count: int) -> int:
        return max(self.longest, math.ceil(int(self.batches.step_tokens().max()) * self._growth / count))

    def worst_packs(self, settings: Settings) -> list[Pack]:
        key = _packing_key(settings)
        if key not in self._worst:
            self._worst[key] = _worst([pack for step in self._packed(settings) for share in step for pack in share])
        return self._worst[key]

    def worst_validation_packs(self, settings: Settings, rows_at_once: int) -> list[Pack]:
        key = _packing_key(settings)
        if key not in self._worst_validation:
            packs = [pack for share in self._packed_validation(settings, rows_at_once) for pack in share]
            self._worst_validation[key] = _worst(packs)[:1] if packs else []
        return self._worst_validation[key]

    def _packed_validation(self, settings: Settings, rows_at_once: int) -> list[list[Pack]]:
        """Return each device's packs for the batch of validation rows that has the longest row."""
        if not self.validation or not len(self.validation.lengths) or self._objective.rows_are_prompts:
            return []
        first = int(self.validation.lengths.argmax()) // rows_at_once * rows_at_once
        indices = range(first, min(first + rows_at_once, len(self.validation.lengths)))
        batch = objective_class(self._objective).as_given({index: self.validation[index] for index in indices}, indices)
        return packs_by_device(batch.samples, settings)

    def longest_kept_prefix(self, settings: Settings) -> int:
        """Return the most tokens whose keys and values `fit.keep_prefix` would hold between passes.

        Validation counts only if training keeps a prefix too, since a plan switches the setting on for training's sake.
        """
        key = _packing_key(settings)
        if key not in self._kept_prefixes:
            if longest := _longest_prefix([share for step in self._packed(settings) for share in step]):
                longest = max(longest, _longest_prefix(self._packed_validation(settings, VALIDATION_ROWS_AT_ONCE)))
            self._kept_prefixes[key] = longest
        return self._kept_prefixes[key]

    def effort(self, settings: Settings, window: int | None, attention: Attention) -> Effort:
        key = _packing_key(settings), settings.keep_prefix, window, attention
        if key not in self._efforts:
            self._efforts[key] = self._effort(settings, window, attention)
        return self._efforts[key]

    def _effort(self, settings: Settings, window: int | None, attention: Attention) -> Effort:
        usual, _ = self._steps
        totals, sizes = np.zeros(6), Counter[int]()
        for step in self._packed(settings)[: len(usual)]:
            packs = max(step, key=lambda share: sum(map(len, share)))
            sizes.update(map(len, packs))
            pairs = [_pairs(pack.positions, window) for pack in packs]
            calls = [attention_calls(pack, attention) for pack in packs]
            again = sum(count for count, made in zip(pairs, calls, strict=True) if made > 1 and attention in _RUN_AGAIN)
            passes, computed, attended = float(len(packs)), float(sum(map(len, packs))), float(sum(pairs))
            for length, group in pack_groups(packs, settings):
                if length:  # One more forward pass records the prefix, which all packs but the last then skip.
                    times_saved = len(group) - 1 - FORWARD_SHARE
                    passes += FORWARD_SHARE
                    computed -= times_saved * length
                    attended -= times_saved * _pairs(np.arange(length), window)
            targets = sum(len(pack.targets) for pack in packs)
            totals += passes, sum(calls), computed, targets, attended, min(again, attended)
        tokens = sum(tokens_of(sample) for samples in usual for sample in samples)
        passes, blocks, computed, targets, attended, attended_again = (totals / len(usual)).tolist()
        return Effort(passes, blocks, computed, targets, attended, attended_again, tokens / len(usual), sizes)

    def heaviest_step(self, settings: Settings) -> Sequence[Sample]:
        sizes = [max((len(pack) for share in step for pack in share), default=0) for step in self._packed(settings)]
        return [*self._steps[0], *self._steps[1]][sizes.index(max(sizes))]

    @cached_property
    def _steps(self) -> tuple[list[list[Sample]], list[list[Sample]]]:
        """The samples of the training steps that the planner examines, as two lists of steps.

        The first list has the run's first steps, which predict its time. The second has the later steps with the most
        tokens or the longest row, which may need more memory.
        """
        batches = self.batches
        # One step stands for all if the rows are made up, or if sampled responses make up most of each sample.
        are_alike = self.train.split is None or self._objective.samples
        looked_at = 1 if are_alike else max(2, _ROWS_TO_LOOK_AT // self._batch_size)
        usual = range(1, min(batches.steps, looked_at) + 1)
        heavy: set[int] = set()
        selects = self._objective.selects_prompts  # Such a run may reach any row, however few steps it has.
        if self.train.split is not None and (batches.steps > looked_at or selects):
            reached = batches.steps_per_epoch if selects else min(batches.steps, batches.steps_per_epoch)
            in_first_epoch = range(1, reached + 1)
            heavy = set((np.argsort(-batches.step_tokens()[: len(in_first_epoch)])[: looked_at // 2] + 1).tolist())
            heavy.add(max(in_first_epoch, key=lambda step: self.train.lengths[batches.rows(step)].max()))
        heavy_rows = [batches.rows(step) for step in sorted(heavy - set(usual))]
        if selects:  # If every group of both rounds has a signal, a step trains on them all.
            further = [row for step in range(1, ROUNDS + 1) for row in batches.rows(step)]
            heavy_rows = [[*dict.fromkeys(rows + further)][: ROUNDS * self._batch_size] for rows in heavy_rows or [[]]]
        return [self._samples(batches.rows(step)) for step in usual], list(map(self._samples, heavy_rows))

    def _samples(self, rows: list[int]) -> list[Sample]:
        largest_samples = objective_class(self._objective).largest_samples
        return [sample for index in rows for sample in largest_samples(self.train[index], self._objective)]

    def _packed(self, settings: Settings) -> list[list[list[Pack]]]:
        key = _packing_key(settings)
        if key not in self._packs:
            self._packs[key] = [packs_by_device(samples, settings) for samples in (*self._steps[0], *self._steps[1])]
        return self._packs[key]


def _packing_key(settings: Settings) -> Hashable:
    return settings.micro_batch_tokens, settings.share_prefixes, settings.count


def _longest_prefix(shares: list[list[Pack]]) -> int:
    return max((length for share in shares for length, _ in by_common_prefix(share)), default=0)


def _pairs(positions: NDArray[np.integer], window: int | None) -> int:
    """Return the number of query-key pairs in causal attention for tokens at `positions`, with a sliding `window`."""
    return int(np.minimum(positions + 1, window or math.inf).sum())


def attention_calls(pack: Pack, attention: Attention) -> int:
    if attention == "varlen":
        return len(groups_of(pack))
    if attention == "strips":
        return len(pack.branches)
    return min(len(pack.branches), math.ceil(len(pack) / 128))  # Roughly: short branches share a call.


def _worst(packs: list[Pack]) -> list[Pack]:
    """Return those of `packs` that may need the most memory, for the planner to trace.

    They are the pack with the most tokens, and any with a much longer sample or many more supervised tokens.
    """
    largest = max(packs, key=lambda pack: (len(pack), len(pack.targets)))
    worst = [largest]
    longest_row = max(packs, key=lambda pack: (pack.positions.max(), len(pack.branches) == 1))
    if longest_row.positions.max() > max(largest.positions.max() * 1.25, 0.6 * len(largest)):
        worst.append(longest_row)
    most_targets = max(packs, key=lambda pack: len(pack.targets))
    if len(most_targets) >= 0.85 * len(largest) and type(largest.samples[0]) is Sample:
        # A step that was not examined may well have both the most tokens and the most targets. Combining the two in one
        # pack covers that case, and saves a trace.
        worst[0] = replace(
            largest, sources=most_targets.sources, targets=most_targets.targets, counts=most_targets.counts
        )
    elif len(most_targets.targets) > 1.25 * max(len(pack.targets) for pack in worst):
        worst.append(most_targets)
    return worst
