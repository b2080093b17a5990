"""Turning the responses that the model sampled into training samples, and into the metrics that are logged."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugfit.data.sample import Row, Sample
from snugfit.data.store import Split
from snugfit.data.tokenizing import Codec
from snugfit.model.frozen_prefix import FrozenPrefix
from snugfit.model.packing import make_packs
from snugfit.model.policy import Policy
from snugfit.objectives.objective import Batch, Objective
from snugfit.objectives.teacher_format import Ends
from snugfit.recipe.schema import ObjectiveKeys
from snugfit.sampling.responses import Response
from snugfit.sampling.rollouts import Rollouts

Groups = Sequence[Sequence[Response]]
DISAGREEMENT, CLIPPED = "rollout_probs_diff_mean", "clipped_share"


@dataclass(frozen=True, eq=False)
class Attempt(Sample):
    """A training sample that consists of a prompt and a response that the model sampled.

    `sampler_log_probs` and `weights` hold one value for each supervised token.
    """

    sampler_log_probs: NDArray[np.float32]
    weights: NDArray[np.float32]  # The weight of each token's loss. In GRPO it is the response's advantage.
    teacher: Sample | None = None  # the same response after the teacher's prompt
    teacher_log_probs: NDArray[np.float32] | None = None  # from a teacher behind a server
    # If the teacher is another model: this sample in that model's chat format, and its end tokens if they differ.
    rewritten: Sample | None = None
    ends: Ends | None = None


class RewardedObjective(Objective):
    """An objective that learns from groups of scored responses, so that `step/selection.py` can choose the groups."""

    def collect(self, split: Split, rows: Sequence[int], rollouts: Rollouts | None) -> Batch:
        assert rollouts
        return self.learn_from(rollouts.graded(split, rows), rollouts)

    def has_signal(self, group: Sequence[Response], rollouts: Rollouts) -> bool:
        """Return whether these responses to one prompt are worth training on."""
        raise NotImplementedError

    def learn_from(self, groups: Groups, rollouts: Rollouts, replaced: Groups = ()) -> Batch:
        """Return a batch that trains on `groups`. Those `replaced` had no signal, and count only in the metrics."""
        raise NotImplementedError


def after_prompt(prompt: Sequence[int] | NDArray[np.int32], response: Response) -> Sample:
    """Return `prompt` followed by `response`, as a sample in which the sampled tokens are supervised."""
    mask = np.concatenate([np.zeros(len(prompt), dtype=np.bool_), response.sampled])
    return Sample(np.concatenate([prompt, response.ids]).astype(np.int32), mask)


def attempt(sample: Sample, response: Response, weights: Any, teacher: Sample | None = None) -> Attempt:
    log_probs = np.array(response.log_probs, dtype=np.float32)
    spread = np.broadcast_to(np.float32(weights), log_probs.shape)
    return Attempt(sample.input_ids, sample.loss_mask, log_probs, spread, teacher)


def longest_response(length: int, number: int) -> Response:
    """Return a made-up response of `length` tokens, with which the planner imitates the longest that could be sampled.

    Responses with different values of `number` share no prefix.
    """
    return Response([], [number] * length, [True] * length, [0.0] * length)


def longest_attempts(row: Row, settings: ObjectiveKeys) -> list[Attempt]:
    """Return the largest group of responses that the prompt in `row` could get, made up for the planner to measure."""
    longest = [longest_response(settings.max_new_tokens, number) for number in range(settings.group_size)]
    return [attempt(after_prompt(row[0].input_ids, response), response, 1.0) for response in longest]


def within(sample: Attempt, context: int) -> Attempt:
    """Shorten a sample that the planner has made up to its last `context` tokens.

    A real sample is never longer than the model's context, so the plan need not allow for one.
    """

    def end_of(whole: Sample) -> Sample:
        mask = whole.loss_mask[-context:].copy()
        mask[0] = False
        return Sample(whole.input_ids[-context:], mask)

    end = end_of(sample)
    log_probs, weights = sample.sampler_log_probs[: end.supervised_tokens], sample.weights[: end.supervised_tokens]
    teacher = end_of(sample.teacher) if sample.teacher else None
    scores = None if sample.teacher_log_probs is None else log_probs
    return Attempt(end.input_ids, end.loss_mask, log_probs, weights, teacher, scores)


def attempts_in(samples: Sequence[Sample]) -> list[Attempt]:
    return [sample for sample in samples if isinstance(sample, Attempt)]


def features_of(teacher: Policy, samples: Sequence[Sample], budget: int, prefix: FrozenPrefix) -> Tensor:
    """Return the teacher's last hidden states for the supervised tokens of `samples`, in passes of `budget` tokens.

    All the samples begin with `prefix`.
    """
    found: dict[Sample, Tensor] = {}
    for pack in make_packs(samples, budget, share_prefixes=True):
        features = teacher.measure(pack, lambda head: head.features, prefix.next_pass())[teacher.tensor(pack.slots)]
        lengths = [sample.supervised_tokens for sample in pack.samples]
        found |= dict(zip(pack.samples, features.split(lengths), strict=True))
    return torch.cat([found[sample] for sample in samples])


def batch_of(samples: Sequence[Attempt], size: float, groups: Groups, without_signal: int, codec: Codec) -> Batch:
    """Return a batch of `samples`, with the metrics of all the `groups` of responses that were sampled for it.

    `without_signal` is the number of groups that give no gradient.
    """
    responses = [response for group in groups for response in group]
    by_group = [[one.reward for one in group if one.reward is not None] for group in groups]
    rewards = [reward for group in by_group for reward in group]
    metrics = {
        "reward": statistics.fmean(rewards) if rewards else None,
        "no_signal_share": without_signal / len(groups),
        # The mean negative log-probability of sampled tokens estimates the entropy of the model's distribution.
        "entropy": -statistics.fmean(value for response in responses for value in response.log_probs),
        "length": statistics.fmean(len(response.log_probs) for response in responses),
        "sampled_tokens": sum(len(response.log_probs) for response in responses),
        "sampled_prompts": len(groups),
        "truncated_share": statistics.fmean(response.is_cut_off for response in responses),
    }
    for name in dict.fromkeys(name for response in responses for name in response.rewards):
        metrics[f"rewards/{name}"] = statistics.fmean(one.rewards[name] for one in responses if name in one.rewards)
    tokens = sum(len(response.prompt) + len(response.ids) for response in responses)
    return Batch(samples, size, metrics, by_group, _example(groups, codec.decode), tokens)


def _example(groups: Groups, decode: Callable[[list[int]], str]) -> dict[str, Any]:
    """Choose a prompt whose responses differ most in reward, and return it with its best and worst response.

    This is logged in rollouts.jsonl, for a person to read.
    """
    ranked = [sorted(group, key=lambda response: -(response.reward or 0)) for group in groups]
    group = max(ranked, key=lambda group: (group[0].reward or 0) - (group[-1].reward or 0))
    shown = [group[0], group[-1]] if len(group) > 1 else group

    def logged(one: Response) -> dict[str, Any]:
        episode = {"messages": one.messages} if len(one.messages) > 1 else {}
        return {"text": decode(one.ids), "reward": one.reward, "feedback": one.feedback} | episode

    return {"prompt": decode(group[0].prompt), "responses": list(map(logged, shown))}
