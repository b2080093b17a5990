"""Self-distillation policy optimization (SDPO): the model learns from a copy of itself whose prompt has a hint.

Several responses to a prompt are sampled and checked. The hint for a response is another of them that passed. If no
other passed, the hint is the check's feedback on this response.
"""

from collections.abc import Sequence

from snugfit.data.sample import Row, Sample
from snugfit.objectives import hints, responses
from snugfit.objectives.objective import Batch
from snugfit.objectives.responses import Attempt, Groups, RewardedObjective, after_prompt, attempt
from snugfit.objectives.self_distillation import SelfDistillation, largest_group
from snugfit.recipe import schema
from snugfit.sampling.responses import Response
from snugfit.sampling.rollouts import Rollouts


class Sdpo(SelfDistillation, RewardedObjective):
    @classmethod
    def largest_samples(cls, row: Row, settings: schema.ObjectiveKeys) -> Sequence[Sample]:
        return list(largest_group(row[0].input_ids, max(settings.max_new_tokens, hints.FEEDBACK_TOKENS), settings))

    def has_signal(self, group: Sequence[Response], rollouts: Rollouts) -> bool:
        """Return whether a response that could do better has a hint. Unlike in GRPO, that may be so if all fail."""
        best = max([self.settings.success_score, *(one.reward for one in group if one.reward is not None)])
        return any(self._hint(one, group) for one in group if one.reward is not None and one.reward < best)

    def _hint(self, response: Response, group: Sequence[Response]) -> str | None:
        return hints.from_group(response, group, self.settings.success_score, self.settings.has_shell)

    def learn_from(self, groups: Groups, rollouts: Rollouts, replaced: Groups = ()) -> Batch:
        without_signal = len(replaced)
        taught: list[Attempt] = []
        for group in groups:
            before = len(taught)
            for response in group:
                if hint := self._hint(response, group):
                    for branch in response.branches:
                        teacher = after_prompt(rollouts.renderer.with_hint(branch.prompt, hint), branch)
                        if len(teacher) <= rollouts.context:
                            taught.append(attempt(after_prompt(branch.prompt, branch), branch, 1.0, teacher))
            if len(taught) == before:
                without_signal += 1
        if not taught:  # One response still runs, with no weight, to compare the trainer with the sampler.
            first = groups[0][0].branches[0]
            sample = after_prompt(first.prompt, first)
            taught = [attempt(sample, first, 0.0, sample)]
        size = sum(one.supervised_tokens for one in taught)
        return responses.batch_of(taught, size, [*groups, *replaced], without_signal, rollouts.renderer.codec)
