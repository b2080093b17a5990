"""Self-distillation: the model learns from a teacher, which is a moving average of itself with a hint in its prompt.

SDFT and SDPO share one loss. They differ in what the hint is, and in how the tokens are weighted.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from snugfit.console import warn
from snugfit.data.sample import Row, Sample
from snugfit.data.store import Split
from snugfit.model.head import Head, Loss, log_softmax
from snugfit.model.packing import Pack
from snugfit.model.weight_copies import MovingAverage, replaced
from snugfit.objectives import hints, responses
from snugfit.objectives.losses import divergence, importance_weights
from snugfit.objectives.objective import Batch, Objective
from snugfit.objectives.responses import DISAGREEMENT, Attempt, after_prompt, attempt
from snugfit.recipe import schema
from snugfit.sampling.rollouts import Rollouts

# SDFT leaves this many tokens at the start of each response out of the loss. A teacher that has read an answer tends to
# open with words about that answer, which the student should not learn.
_OPENING_TOKENS = 3


class Distillation(Objective):
    mean_names = (DISAGREEMENT,)
    weighs_whole_responses = False
    teacher: MovingAverage

    def loss(self, pack: Pack) -> Loss:
        policy, settings, members = self.policy, self.settings, responses.attempts_in(pack.samples)
        taught, teachers_head = self._run_teacher(members, budget=2 * len(pack))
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
                return (
                    losses if self.weighs_whole_responses else losses * importance_weights(own, sampled[chunk])
                ).sum()

            return head.sum_over_vocabulary(of_chunk, settings.temperature)

        return of_head

    def _run_teacher(self, members: Sequence[Attempt], budget: int) -> tuple[Tensor, list[Tensor]]:
        """Run the self-distillation teacher on the sampled responses in `members`, each after the teacher's own prompt.

        Return its hidden states for their supervised tokens, and its values of the output layer's trainable weights,
        which are needed to turn those states into logits. A pass has at most `budget` tokens.
        """
        teachers = [one.teacher for one in members if one.teacher]
        with self.teacher.applied(), self.policy.lockstep.uneven_passes():
            head = [self.policy.lockstep.kept(weight) for weight in self.policy.trainable_in_head()]
            return responses.features_of(self.policy, teachers, budget), head


class Sdpo(Distillation):
    """Self-distillation policy optimization (SDPO): the model learns from a copy of itself whose prompt has a hint.

    Several responses to a prompt are sampled and checked. The hint for a response is another of them that passed. If no
    other passed, the hint is the check's feedback on this response.
    """

    @classmethod
    def largest_samples(cls, row: Row, settings: schema.ObjectiveKeys) -> Sequence[Sample]:
        return list(_largest_group(row[0].input_ids, max(settings.max_new_tokens, hints.FEEDBACK_TOKENS), settings))

    def collect(self, split: Split, rows: Sequence[int], rollouts: Rollouts | None) -> Batch:
        assert rollouts
        groups, without_signal = rollouts.graded(split, rows), 0
        taught: list[Attempt] = []
        for group in groups:
            before = len(taught)
            for response in group:
                if hint := hints.from_group(response, group, self.settings.success_score):
                    teacher = after_prompt(rollouts.renderer.with_hint(response.prompt, hint), response)
                    if len(teacher) <= rollouts.context:
                        taught.append(attempt(after_prompt(response.prompt, response), response, 1.0, teacher))
            without_signal += len(taught) == before
        if not taught:  # One response still runs, with no weight, to compare the trainer with the sampler.
            sample = after_prompt(groups[0][0].prompt, groups[0][0])
            taught = [attempt(sample, groups[0][0], 0.0, sample)]
        size = sum(one.supervised_tokens for one in taught)
        return responses.batch_of(taught, size, groups, without_signal, rollouts.renderer.codec)


class Sdft(Distillation):
    """Self-distillation fine-tuning (SDFT): the model learns from a copy of itself that is shown the data's answer."""

    weighs_whole_responses = True
    _has_cut = False

    @classmethod
    def largest_samples(cls, row: Row, settings: schema.ObjectiveKeys) -> Sequence[Sample]:
        return [one for prompt, gold in hints.answers_in(row) for one in _largest_group(prompt, len(gold), settings)]

    def collect(self, split: Split, rows: Sequence[int], rollouts: Rollouts | None) -> Batch:
        assert rollouts
        renderer, from_teacher = rollouts.renderer, self.settings.generate_from_teacher
        prompts, golds = zip(*(pair for index in rows for pair in hints.answers_in(split[index])), strict=True)
        hinted = [self._hinted(prompt, gold, rollouts) for prompt, gold in zip(prompts, golds, strict=True)]
        room = [rollouts.context - len(prompt) for prompt in hinted]
        with self.teacher.applied() if from_teacher else nullcontext():
            groups = rollouts.ungraded(hinted if from_teacher else [prompt.tolist() for prompt in prompts], room)

        # Each response counts the same, whatever its length. The weights are kept near 1 for the sake of fp16.
        numbered = [(number, response) for number, group in enumerate(groups) for response in group]
        usual = sum(len(response.ids) for _, response in numbered) / len(numbered)
        taught = []
        for number, response in numbered:
            counted = np.arange(len(response.ids)) >= _OPENING_TOKENS
            student, teacher = after_prompt(prompts[number], response), after_prompt(hinted[number], response)
            taught.append(attempt(student, response, counted * usual / max(1, counted.sum()), teacher))
        without_signal = sum(all(len(one.ids) <= _OPENING_TOKENS for one in group) for group in groups)
        return responses.batch_of(taught, usual * len(taught), groups, without_signal, renderer.codec)

    def _hinted(self, prompt: np.ndarray, gold: np.ndarray, rollouts: Rollouts) -> list[int]:
        """Return the teacher's prompt, which is `prompt` with the data's answer, `gold`, added as a hint.

        The answer is cut short if it would leave too little room for a response.
        """
        free = max(0, rollouts.context - len(prompt) - hints.WORDING_TOKENS)
        if len(gold) > (most := max(free - self.settings.max_new_tokens, free / 2)):
            gold = gold[: int(most)]
            if not self._has_cut:
                self._has_cut = True
                warn(
                    f"An answer leaves too little room for a response in the model's {rollouts.context:,} tokens. "
                    "The teacher sees only the start of such answers."
                )
        renderer = rollouts.renderer
        return renderer.with_hint(prompt.tolist(), hints.from_answer(renderer.decode_answer(gold)))


def _response_means(values: Tensor, counted: Tensor, lengths: list[int]) -> Tensor:
    parts = zip(values.split(lengths), counted.split(lengths), strict=True)
    return torch.cat([((part * mask).sum() / mask.sum().clamp(min=1)).expand(len(part)) for part, mask in parts])


def _largest_group(prompt: np.ndarray, hint_tokens: int, settings: schema.ObjectiveKeys) -> Iterator[Attempt]:
    hinted = np.concatenate([prompt, np.zeros(hint_tokens + hints.WORDING_TOKENS, dtype=np.int32)])
    for number in range(settings.group_size):
        response = responses.longest_response(settings.max_new_tokens, number)
        yield attempt(after_prompt(prompt, response), response, 1.0, after_prompt(hinted, response))
