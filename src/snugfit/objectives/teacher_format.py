"""Distilling from a teacher whose chat format differs from the student's, as an instruct model's does from a base's.

Such a teacher ends an answer with a different token, and seldom ends one after a prompt in an unfamiliar format. Its
raw probabilities would teach the student never to stop. So the teacher reads each prompt in its own format, and the
probability of its end tokens is given to the student's end token.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit.data.examples import Message
from snugfit.data.rendering import Renderer
from snugfit.data.sample import Sample
from snugfit.errors import InputError
from snugfit.sampling.responses import Response

# The log-probability that is left to an end token which the student must not use. The reverse KL needs a finite one.
UNLIKELY = -20.0
A_QUESTION: list[Message] = [{"role": "user", "content": "Hello."}]


@dataclass(frozen=True)
class Ends:
    """The tokens that end an answer, for a student and a teacher that use different ones.

    `own` is the student's end token. `of_teacher` holds the teacher's end tokens, which the loss treats as `own`.
    """

    own: int
    of_teacher: tuple[int, ...]
    of_student: tuple[int, ...]  # those tokens of `of_teacher` that also stop the student

    def joined(self, log_probs: Tensor, others: tuple[int, ...]) -> Tensor:
        """Return `log_probs` [tokens, vocabulary] with the probability of the tokens `others` moved to `own`."""
        if not others:
            return log_probs
        result = log_probs.clone()
        result[:, self.own] = torch.stack([log_probs[:, token] for token in (self.own, *others)]).logsumexp(0)
        for token in others:
            result[:, token] = UNLIKELY
        return result


class TeacherFormat:
    """Converts the student's prompts and responses to the teacher's chat format.

    `ends` are the tokens that may end the teacher's answers. `prompt_ids` applies the teacher's chat template, whose
    turns end with the first of them. It is None if the teacher has no template.
    """

    def __init__(
        self, student: Renderer, ends: Sequence[int], prompt_ids: Callable[[list[Message]], list[int]] | None
    ) -> None:
        own, usual = student.stop_ids[0], ends[0]
        others = tuple(token for token in ends if token != own and (token == usual or token not in student.stop_ids))
        shared = tuple(token for token in others if token in student.stop_ids)
        self.ends = Ends(own, others, shared) if others else None
        question = student.prompt_ids(A_QUESTION)
        is_foreign = not student.has_chat_template or (usual != own and usual not in question)
        self._prompt_ids = prompt_ids if is_foreign else None
        self._own_end, self._teachers_end = own, usual if prompt_ids else own
        # A base model may share the teacher's template, apart from the token that ends the assistant's turns.
        self._ends_turns_in_prompts = not is_foreign and own not in question[1:]
        self.extra_tokens = max(0, len(self._prompt_ids(A_QUESTION)) - len(question)) if self._prompt_ids else 0

    def prompt(self, students: list[int], question: dict[str, Any], has_tools: bool) -> list[int]:
        """Convert the student's prompt ids, `students`, to the teacher's chat format. `question` is the data row."""
        # Fill-in-the-middle has no chat format, and a prompt with tools tells the student how to call them.
        if self._prompt_ids and not has_tools and "gap" not in question:
            with suppress(InputError):  # Some templates refuse a system turn, or two turns of the user in a row.
                return self._prompt_ids(question["messages"])
        if self._ends_turns_in_prompts:
            return students[:1] + [self._teachers_end if token == self._own_end else token for token in students[1:]]
        return students

    def sample(self, prompt: list[int], response: Response) -> Sample:
        """Return a sample of the teacher's `prompt` and `response`, with the teacher's end token for the student's."""
        ids, is_sampled = np.array(response.ids), np.array(response.sampled)
        ids[is_sampled & (ids == self._own_end)] = self._teachers_end
        mask = np.concatenate([np.zeros(len(prompt), dtype=np.bool_), is_sampled])
        return Sample(np.concatenate([prompt, ids]).astype(np.int32), mask)
