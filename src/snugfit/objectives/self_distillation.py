"""Self-distillation: the model learns from a teacher, which is a moving average of itself with a hint in its prompt.

SDFT and SDPO share one loss. They differ in what the hint is, and in how the tokens are weighted.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from snugfit.data.sample import Sample
from snugfit.model.head import Head, Loss, log_softmax
from snugfit.model.packing import Pack
from snugfit.model.policy import Policy
from snugfit.model.weight_copies import MovingAverage, replaced
from snugfit.objectives import hints, responses
from snugfit.objectives.losses import divergence, importance_weights
from snugfit.objectives.objective import Objective, Overhead
from snugfit.objectives.responses import DISAGREEMENT, Attempt, after_prompt, attempt
from snugfit.recipe import Recipe, schema


class SelfDistillation(Objective):
    mean_names = (DISAGREEMENT,)
    weighs_whole_responses = False  # Whether the importance weights are averaged over each response.

    def __init__(self, policy: Policy, recipe: Recipe) -> None:
        super().__init__(policy, recipe)
        self.teacher = MovingAverage(policy.trainable())

    @classmethod
    def overhead(cls, recipe: Recipe, parameters: int, weight_bytes: int) -> Overhead:
        # The average is in fp32. With 16-bit weights, there is a rounded copy beside it.
        average = 4 * parameters
        rounded = weight_bytes if weight_bytes < average else 0
        return Overhead(average + rounded, average, has_second_pass=True, keeps_second_head=True)

    def after_update(self) -> None:
        self.teacher.follow(self.settings.teacher_rate)

    def sampling_weights(self) -> AbstractContextManager[None]:
        return self.teacher.applied() if self.settings.generate_from_teacher else nullcontext()

    def stored_tensors(self) -> dict[str, Tensor]:
        return {f"teacher/{name}": average for name, average in self.teacher.tensors.items()}

    def after_restoring(self) -> None:
        self.teacher.refresh()

    def teacher_samples(self, pack: Pack) -> Sequence[Sample]:
        return [one.teacher for one in responses.attempts_in(pack.samples) if one.teacher]

    def loss(self, pack: Pack) -> Loss:
        policy, settings, members = self.policy, self.settings, responses.attempts_in(pack.samples)
        taught, teachers_head = self._run_teacher(pack)
        sampled = policy.tensor(np.concatenate([one.sampler_log_probs for one in members]))
        given = policy.tensor(np.concatenate([one.weights for one in members]))
        by_response = self.weighs_whole_responses and not settings.generate_from_teacher

        def of_head(head: Head) -> Tensor:
            head.repeat(policy.tensor(pack.slots))  # responses that begin alike may still have different teachers
            weights, students_head = given, policy.trainable_in_head()
            if by_response:
                ratios = importance_weights(head.log_probs(settings.temperature), sampled)
                weights = given * _response_means(ratios, given > 0, [one.supervised_tokens for one in members])

            def of_chunk(student: Tensor, chunk: slice) -> Tensor:
                with torch.no_grad(), replaced(students_head, teachers_head):
                    teacher = log_softmax(policy.logits(taught[chunk]), settings.temperature)
                speaker = teacher if settings.generate_from_teacher else student.detach()
                own = speaker.gather(1, head.targets[chunk, None]).squeeze(1)
                self.tally(DISAGREEMENT, (own.exp() - sampled[chunk].exp()).abs())
                losses = divergence(student, teacher, settings.divergence, settings.top_k) * weights[chunk]
                if not self.weighs_whole_responses:
                    losses = losses * importance_weights(own, sampled[chunk])
                return losses.sum()

            return head.sum_over_vocabulary(of_chunk, settings.temperature)

        return of_head

    def _run_teacher(self, pack: Pack) -> tuple[Tensor, list[Tensor]]:
        """Run the self-distillation teacher on the pack's sampled responses, each after the teacher's own prompt.

        Return its hidden states for their supervised tokens, and its values of the output layer's trainable weights,
        which are needed to turn those states into logits.
        """
        samples, budget = self.teacher_samples(pack), 2 * len(pack)
        with self.teacher.applied(), self.policy.lockstep.uneven_passes():
            head = [self.policy.lockstep.kept(weight) for weight in self.policy.trainable_in_head()]
            return responses.features_of(self.policy, samples, budget, self.teacher_prefix), head


def _response_means(values: Tensor, counted: Tensor, lengths: list[int]) -> Tensor:
    """Replace each token's value by the mean over its response, in which only the tokens that are `counted` count.

    `values` holds the responses one after another, and `lengths` gives the number of tokens in each.
    """
    parts = zip(values.split(lengths), counted.split(lengths), strict=True)
    return torch.cat([((part * mask).sum() / mask.sum().clamp(min=1)).expand(len(part)) for part, mask in parts])


def largest_group(prompt: np.ndarray, hint_tokens: int, settings: schema.ObjectiveKeys) -> Iterator[Attempt]:
    """Yield the largest group of responses that `prompt` could get, made up so that the planner can measure its memory.

    The teacher's prompt for each is longer by a hint of `hint_tokens` tokens.
    """
    hinted = np.concatenate([prompt, np.zeros(hint_tokens + hints.WORDING_TOKENS, dtype=np.int32)])
    for number in range(settings.group_size):
        response = responses.longest_response(settings.max_new_tokens, number)
        yield attempt(after_prompt(prompt, response), response, 1.0, after_prompt(hinted, response))
