"""The hints that self-distillation adds to the end of the teacher's prompt."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from snugfit.data.sample import Row
from snugfit.sampling.responses import Response
from snugfit.tasks.extraction import without_reasoning

# The planner assumes at most this many tokens for the wording here, and for a check's feedback.
WORDING_TOKENS, FEEDBACK_TOKENS = 64, 1000


def from_answer(answer: str) -> str:
    return f"\n\nHere is an example of a correct answer:\n\n{answer}\n\nNow give your own answer."


def from_feedback(feedback: str) -> str:
    return f"\n\nAn earlier answer was wrong:\n\n{feedback}\n\nNow give a correct answer."


def from_group(
    response: Response, group: Sequence[Response], success_score: float, has_shell: bool = False
) -> str | None:
    """Return the hint for `response`. If the model `has_shell`, its work lies in its commands and not in its answer."""
    passed = [other for other in group if other is not response and other.passes(success_score)]
    if passed:
        best = max(passed, key=lambda other: other.reward or 0)
        if has_shell and (commands := "\n".join(_commands_of(best))):
            return f"\n\nThese commands have solved this task:\n\n{commands}\n\nNow solve it yourself."
        # Its reasoning is left out, so that the teacher thinks for itself.
        return from_answer(without_reasoning(best.answer).strip("\n"))
    failed = response.reward is not None and not response.passes(success_score)
    return from_feedback(response.feedback) if failed and response.feedback.strip() else None


def _commands_of(response: Response) -> Iterator[str]:
    for message in response.messages:
        for call in message.get("tool_calls", ()):
            arguments = call["function"]["arguments"]
            if call["function"]["name"] == "bash" and isinstance(arguments, dict) and "command" in arguments:
                yield f"$ {arguments['command']}"


def answers_in(row: Row) -> Iterator[tuple[NDArray[np.int32], NDArray[np.int32]]]:
    """Split a tokenized training row into (prompt, answer) pairs of token ids, one for each answer in it.

    An answer is a stretch of supervised tokens, and its prompt is everything before it. Plain text has no prompt, so
    its first half serves as one.
    """
    for sample in row:
        edges = np.flatnonzero(np.diff(sample.loss_mask[1:], prepend=False, append=False)) + 1
        for start, end in edges.reshape(-1, 2):
            cut = start if start > 1 else max(1, end // 2)
            yield sample.input_ids[:cut], sample.input_ids[cut:end]
