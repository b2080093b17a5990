"""On-policy distillation: the student samples responses, and another model scores each of their tokens."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from snugfit.data.rendering import Renderer
from snugfit.data.sample import Row, Sample
from snugfit.data.store import Split
from snugfit.extras import require
from snugfit.model.head import Head, Loss, log_softmax
from snugfit.model.kernel_choice import Kernels
from snugfit.model.packing import Pack
from snugfit.model.policy import Policy
from snugfit.model.random_models import MadeUpModel
from snugfit.objectives import responses, teachers
from snugfit.objectives.losses import divergence, importance_weights, sampled_reverse_kl
from snugfit.objectives.objective import Batch, Objective
from snugfit.objectives.responses import DISAGREEMENT, after_prompt, attempt
from snugfit.objectives.teacher_format import TeacherFormat
from snugfit.objectives.teachers import ServedTeacher
from snugfit.recipe import Recipe, schema
from snugfit.sampling.rollouts import Rollouts

_Total = Callable[[Tensor], Tensor]  # This adds up the losses of a chunk's tokens.


class Distill(Objective):
    mean_names = (DISAGREEMENT,)
    other_model: Policy | None = None
    _format: TeacherFormat | None = None  # Only a process that samples responses creates this.

    @classmethod
    def check(cls, recipe: Recipe, renderer: Renderer, longest: int) -> None:
        teachers.check_teacher(recipe, renderer, longest)
        if recipe.objective.teacher_weights == "4bit":
            require("bitsandbytes", purpose="objective.teacher_weights=4bit")

    def load_teacher(self, weights: str, kernels: Kernels, made_up: MadeUpModel | None = None) -> None:
        if not self.settings.teacher_url:
            self.other_model = teachers.load_teacher(self.recipe, weights, kernels, made_up)

    @classmethod
    def largest_samples(cls, row: Row, settings: schema.ObjectiveKeys) -> Sequence[Sample]:
        made_up = responses.longest_attempts(row, settings)
        return [replace(one, teacher_log_probs=one.sampler_log_probs) for one in made_up]

    def collect(self, split: Split, rows: Sequence[int], rollouts: Rollouts | None) -> Batch:
        assert rollouts
        groups = rollouts.graded(split, rows)
        form = self._format = self._format or teachers.teacher_format(self.recipe, rollouts.renderer)
        has_tools, samples, rewritten = bool(self.settings.tools), [], []
        for index, group in zip(rows, groups, strict=True):
            branches = [branch for response in group for branch in response.branches]
            for ids, alike in groupby(branches, key=lambda branch: branch.prompt):
                prompt = form.prompt(ids, split.question(index), has_tools)
                rewritten += [form.sample(prompt, branch) for branch in alike]
            samples += [attempt(after_prompt(branch.prompt, branch), branch, 1.0) for branch in branches]
        samples = [replace(one, rewritten=read, ends=form.ends) for one, read in zip(samples, rewritten, strict=True)]
        if self.settings.teacher_url:
            scores = rollouts.spread(partial(self._served.score, rollouts.while_waiting), samples)
            samples = [replace(one, teacher_log_probs=scored) for one, scored in zip(samples, scores, strict=True)]
        size = sum(sample.supervised_tokens for sample in samples)
        return responses.batch_of(samples, size, groups, 0, rollouts.renderer.codec)

    @cached_property
    def _served(self) -> ServedTeacher:
        return ServedTeacher(str(self.settings.teacher), str(self.settings.teacher_url))

    def teacher_samples(self, pack: Pack) -> Sequence[Sample]:
        return [one.rewritten or one for one in responses.attempts_in(pack.samples)]

    def loss(self, pack: Pack, total: _Total = torch.sum) -> Loss:
        members = responses.attempts_in(pack.samples)
        sampled = self.policy.tensor(np.concatenate([one.sampler_log_probs for one in members]))
        if not self.settings.teacher_url:
            # The planner loads no teacher. In its trace, the student's own pass stands in for the teacher's.
            return self._over_vocabulary(pack, sampled, self.other_model or self.policy, total)
        scores = [one.teacher_log_probs for one in members if one.teacher_log_probs is not None]
        return self._over_sampled_tokens(pack, sampled, self.policy.tensor(np.concatenate(scores)), total)

    def validation_loss(self, pack: Pack) -> Loss:
        if not responses.attempts_in(pack.samples):
            return super().validation_loss(pack)
        chunks: list[Tensor] = []

        def keep(losses: Tensor) -> Tensor:
            chunks.append(losses)
            return losses.sum()

        summed = self.loss(pack, keep)

        def by_token(head: Head) -> Tensor:
            summed(head)
            return torch.cat(chunks)[None]

        return by_token

    def _over_vocabulary(self, pack: Pack, sampled: Tensor, teacher: Policy, total: _Total) -> Loss:
        """Return a loss that compares the student's whole next-token distributions with those of a local `teacher`.

        `sampled` holds the sampler's log-probabilities of the sampled tokens.
        """
        settings, slots = self.settings, self.policy.tensor(pack.slots)
        # Models of one family pad their vocabularies to different sizes. The padding ids are never used.
        width = min(one.core.config.get_text_config().vocab_size for one in (teacher, self.policy))
        ends, taught = responses.attempts_in(pack.samples)[0].ends, self._teachers_features(pack, teacher)

        def of_head(head: Head) -> Tensor:
            head.repeat(slots)

            def of_chunk(student: Tensor, chunk: slice) -> Tensor:
                with torch.no_grad():
                    logits = teacher.logits(taught(chunk))
                    if ends:  # The teacher's end token may be one that the student lacks.
                        target = ends.joined(log_softmax(logits, settings.temperature), ends.of_teacher)
                        target = target[:, :width].log_softmax(-1)
                    else:
                        target = log_softmax(logits[:, :width], settings.temperature)
                    del logits
                own = student.detach().gather(1, head.targets[chunk, None]).squeeze(1)
                self.tally(DISAGREEMENT, (own.exp() - sampled[chunk].exp()).abs())
                student = student if student.shape[-1] == width else student[:, :width].log_softmax(-1)
                student = ends.joined(student, ends.of_student) if ends else student
                losses = divergence(student, target, settings.divergence, settings.top_k)
                return total(losses * importance_weights(own, sampled[chunk]))

            return head.sum_over_vocabulary(of_chunk, settings.temperature)

        return of_head

    def _teachers_features(self, pack: Pack, teacher: Policy) -> Callable[[slice], Tensor]:
        """Run the teacher, and return a function from a slice of the pack's sampled tokens to their hidden states."""
        members, last_id = responses.attempts_in(pack.samples), teacher.core.config.get_text_config().vocab_size - 1
        read = self.teacher_samples(pack)
        # If the teacher reads the same tokens, it can use the student's pack. The last token of a response predicts
        # nothing, so it may differ.
        if all(np.array_equal(one.input_ids[:-1], own.input_ids[:-1]) for one, own in zip(read, members, strict=True)):
            readable = replace(pack, input_ids=np.minimum(pack.input_ids, last_id))
            shared = teacher.measure(readable, lambda head: head.features, self.teacher_prefix.next_pass())
            slots = self.policy.tensor(pack.slots)
            return lambda chunk: shared[slots[chunk]]
        samples = [Sample(np.minimum(one.input_ids, last_id), one.loss_mask) for one in read]
        features = responses.features_of(teacher, samples, len(pack), self.teacher_prefix)
        return lambda chunk: features[chunk]

    def _over_sampled_tokens(self, pack: Pack, sampled: Tensor, teacher: Tensor, total: _Total) -> Loss:
        """Return a loss that estimates the reverse KL divergence from a teacher behind a server.

        `sampled` and `teacher` hold the sampler's and the teacher's log-probabilities of the pack's sampled tokens.
        """
        temperature = self.settings.temperature

        def of_head(head: Head) -> Tensor:
            head.repeat(self.policy.tensor(pack.slots))
            # The teacher's log-probabilities are at temperature 1, so the student's are too.
            tempered = None if temperature == 1 else head.log_probs(temperature)

            def of_chunk(own: Tensor, chunk: slice) -> Tensor:
                as_sampled = own if tempered is None else tempered[chunk]
                self.tally(DISAGREEMENT, (as_sampled.exp() - sampled[chunk].exp()).abs())
                return total(sampled_reverse_kl(own, teacher[chunk], sampled[chunk]))

            return head.sum_over_targets(of_chunk)

        return of_head
