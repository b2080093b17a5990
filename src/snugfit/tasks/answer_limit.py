"""Decide which answers that were cut off at the token limit get a higher one, when the user has set no limit.

A low limit fails models that reason, and a high one makes a model that never stops many times slower. So every answer
starts with a low limit, and one that looks unfinished is sampled again, from the same seed, with a higher one.
"""

import re
import zlib
from dataclasses import dataclass
from typing import Literal

from snugfit.tasks.extraction import is_unfinished_reasoning, without_reasoning
from snugfit.tasks.task import Exact, Task

FIRST_LIMIT = 512
_LONGER_LIMITS = (4096, 16384)
_LOCAL_LIMIT_FOR_PLAIN_TEXT = 2048
_LOOP_CHARACTERS, _LOOP_COMPRESSION = 800, 0.15
_FENCE = re.compile(r"^[ \t]*(?:```|~~~)", re.MULTILINE)


def reserved_tokens(limit: int | Literal["auto"]) -> int:
    """Return how many tokens of an answer a server that snugfit starts must have room for."""
    return _LONGER_LIMITS[0] if limit == "auto" else limit


@dataclass(frozen=True)
class CutAnswer:
    """An answer that reached its `limit` of tokens. `reasoning` is what a server returned apart from the `text`."""

    text: str
    reasoning: str
    limit: int
    starts_in_reasoning: bool  # whether the prompt ends with the tag that opens the model's reasoning

    @property
    def is_promising(self) -> bool:
        """Whether the answer was cut in the middle of its reasoning or of a code block, and does not repeat itself."""
        return (self._is_reasoning or self._fences % 2 == 1) and not self._loops

    def next_limit(self, task: Task, *, is_local: bool) -> int | None:
        """Return the limit with which to sample this answer again, or None if more tokens would not help it."""
        if not self._is_reasoning:
            if self._fences and self._fences % 2 == 0:  # Only the explanation after the code was cut.
                return None
            if isinstance(task.check, Exact) and len(without_reasoning(self.text)) > 2 * len(task.reference or ""):
                return None
        limits: tuple[int, ...] = _LONGER_LIMITS
        if is_local and not self.is_promising:
            limits = () if self._loops else (_LOCAL_LIMIT_FOR_PLAIN_TEXT,)
        elif not self.is_promising:  # A server may hide that the model reasons, and its penalties may end a loop.
            limits = _LONGER_LIMITS[:1]
        return next((limit for limit in limits if limit > self.limit), None)

    @property
    def _is_reasoning(self) -> bool:
        if not self.text.strip():  # Some servers send the reasoning apart, and others never send it.
            return True
        is_still_open = self.starts_in_reasoning and without_reasoning(self.text) == self.text
        return is_still_open or is_unfinished_reasoning(self.text)

    @property
    def _fences(self) -> int:
        return len(_FENCE.findall(without_reasoning(self.text)))

    @property
    def _loops(self) -> bool:
        end = (self.reasoning + self.text)[-_LOOP_CHARACTERS:].encode(errors="replace")
        return len(zlib.compress(end)) < _LOOP_COMPRESSION * len(end)
