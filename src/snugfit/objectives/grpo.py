"""Group relative policy optimization, which makes the responses that did better than their group more likely."""

from collections.abc import Hashable, Sequence

import numpy as np
from torch import Tensor

from snugfit.console import warn
from snugfit.data.sample import Row, Sample
from snugfit.model.head import Loss
from snugfit.model.packing import Pack
from snugfit.objectives import responses
from snugfit.objectives.losses import estimated_kl, grpo_losses, importance_weights
from snugfit.objectives.objective import Batch
from snugfit.objectives.responses import CLIPPED, DISAGREEMENT, Groups, RewardedObjective, after_prompt, attempt
from snugfit.recipe import schema
from snugfit.sampling.responses import Response
from snugfit.sampling.rollouts import Rollouts

_SMALLEST_SPREAD = 1e-4


def advantages(rewards: Sequence[float]) -> list[float]:
    """Return GRPO's advantage for each response to one prompt, given their `rewards`.

    It is the reward's distance from the mean of them all, in standard deviations.
    """
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    return ((np.array(rewards) - np.mean(rewards)) / (np.std(rewards, ddof=1) + _SMALLEST_SPREAD)).tolist()


class Grpo(RewardedObjective):
    mean_names = (DISAGREEMENT, CLIPPED, "kl")
    # If the sampler is known to differ from the trainer, this keeps the trainer's log-probabilities from the first
    # update of a step, by pack and chunk.
    first_log_probs: dict[Hashable, Tensor] | None = None
    _has_warned_of_cuts = False

    @classmethod
    def largest_samples(cls, row: Row, settings: schema.ObjectiveKeys) -> Sequence[Sample]:
        return responses.longest_attempts(row, settings)

    def begin_step(self, is_off_policy: bool) -> None:
        self.first_log_probs = {} if is_off_policy else None

    def has_signal(self, group: Sequence[Response], rollouts: Rollouts) -> bool:
        unfinished = self._unfinished(group, rollouts)
        return len({response.reward for response in group if response not in unfinished} - {None}) > 1

    def learn_from(self, groups: Groups, rollouts: Rollouts, replaced: Groups = ()) -> Batch:
        sampled = [*groups, *replaced]
        for group in sampled:
            self._spare_unfinished(group, rollouts)
        weighed = [self._weighed(group) for group in groups]
        live = [group for group in weighed if any(advantage for _, advantage in group)]
        # Without a KL term, a group whose rewards are all equal has no gradient, so it is not computed. Its tokens
        # still count in the size that the loss is divided by.
        learnt = [pair for group in (weighed if self.settings.beta else live) for pair in group]
        # If that leaves nothing, one response still runs with no weight, to compare the trainer with the sampler.
        learnt = learnt or [(groups[0][0], 0.0)]
        samples = [
            attempt(after_prompt(branch.prompt, branch), branch, weight)
            for response, weight in learnt
            for branch in response.branches
        ]
        size = max(1, sum(len(response.log_probs) for group in weighed for response, _ in group))
        return responses.batch_of(samples, size, sampled, len(sampled) - len(live), rollouts.renderer.codec)

    def _unfinished(self, group: Sequence[Response], rollouts: Rollouts) -> list[Response]:
        if self.settings.rewards != ("tests",):  # The user's own reward may be meant to punish length.
            return []
        return [one for one in group if one.reward == 0 and rollouts.is_unfinished(one)]

    def _spare_unfinished(self, group: Sequence[Response], rollouts: Rollouts) -> None:
        """Exclude from training the responses that got a reward of 0 because the token limit cut them off.

        Nobody knows whether they would have passed, and ranking them below the others would teach the model to hurry.
        """
        unfinished = self._unfinished(group, rollouts)
        if unfinished and not self._has_warned_of_cuts:
            self._has_warned_of_cuts = True
            warn("Some responses are cut off before they finish, and teach nothing. Raise objective.max_new_tokens.")
        if any(response.reward for response in group):  # If every reward is 0, none is ranked lower anyway.
            for response in unfinished:
                response.reward = None

    def _weighed(self, group: Sequence[Response]) -> list[tuple[Response, float]]:
        """Pair each of the responses to one prompt with its GRPO advantage.

        A response that has no reward is left out.
        """
        rewards = {response: response.reward for response in group if response.reward is not None}
        return list(zip(rewards, advantages(list(rewards.values())), strict=True))

    def loss(self, pack: Pack) -> Loss:
        policy, settings = self.policy, self.settings
        reference = self.reference_log_probs(pack, settings.temperature) if settings.beta else None
        # Responses that begin alike share targets. Their tokens are sorted by target, so that the tokens of each chunk
        # of targets form one slice.
        order, members = np.argsort(pack.slots, kind="stable"), responses.attempts_in(pack.samples)
        ordered = pack.slots[order]
        slots = policy.tensor(ordered)
        sampled = policy.tensor(np.concatenate([one.sampler_log_probs for one in members])[order])
        weights = policy.tensor(np.concatenate([one.weights for one in members])[order])

        def of_chunk(log_probs: Tensor, chunk: slice) -> Tensor:
            tokens = slice(*ordered.searchsorted([chunk.start, chunk.stop]).tolist())
            own = log_probs.index_select(0, slots[tokens] - chunk.start)
            ratio = (own - sampled[tokens]).exp()
            moved, weighed = ratio, weights[tokens]
            if self.first_log_probs is not None:
                # The sampler's weights are known to differ. Importance weights correct for that, and only the change
                # since the first update is clipped (Hilton et al., 2022, decoupled PPO).
                first = self.first_log_probs.setdefault((pack.samples, chunk.start), own.detach())
                moved, weighed = (own - first).exp(), weighed * importance_weights(first, sampled[tokens])
            losses = grpo_losses(moved, weighed, settings.clip)
            self.tally(DISAGREEMENT, (own.exp() - sampled[tokens].exp()).abs())
            self.tally(CLIPPED, (losses > -moved * weighed).float())
            if reference is not None:
                divergence = estimated_kl(own, reference[slots[tokens]])
                self.tally("kl", divergence)
                # Multiplied by the ratio, the estimate has the gradient of the true KL divergence, in expectation.
                losses = losses + settings.beta * divergence * ratio
            return losses.sum()

        return lambda head: head.sum_over_targets(of_chunk, settings.temperature)
