"""The interface that the local sampler and the remote ones share."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

from snugfit.data.examples import Message, Tool
from snugfit.errors import InputError

if TYPE_CHECKING:
    from snugfit.data.rendering import Renderer

OnText = Callable[[str], object]


class Gap(NamedTuple):
    """A fill-in-the-middle prompt, which asks for the text between `prefix` and `suffix`."""

    prefix: str
    suffix: str


class ToolChat(NamedTuple):
    """A chat in which the model may call `tools`, which are JSON schemas."""

    messages: list[Message]
    tools: list[Tool]


# A prompt is raw text to continue, a chat, a gap to fill or, for the samplers of training, token ids.
Prompt = str | list[Message] | ToolChat | Gap | list[int]


class Request(NamedTuple):
    """One answer that a local model is to sample. A later request with the same `number` may continue its cache."""

    number: int
    prompt: list[int]
    seed: int
    limit: int  # on new tokens
    is_chat: bool = False  # whether the answer is decoded as the turn of a chat


@dataclass(frozen=True)
class SamplingSettings:
    """How answers are sampled: their length, their randomness, and the strings that end them."""

    max_new_tokens: int = 512
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    stop: tuple[str, ...] = ()  # strings that end an answer, in addition to the model's own end tokens

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise InputError(f"The limit on new tokens is {self.max_new_tokens}. Give 1 or more.")
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"The temperature is {self.temperature}. Give 0 for greedy answers, or a number above it.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top-p is {self.top_p}. Give a number above 0 and at most 1.")
        if "" in self.stop:
            raise InputError("A stop string is empty, which would end every answer at once. Leave it out.")


@dataclass(frozen=True)
class Generation:
    """One sampled answer."""

    text: str  # without the end token or stop string
    # "stop", or "length" when a limit cut the answer off. A server that gave no answer has "refused" or "too_long".
    finish_reason: str
    prompt_tokens: int | None  # None when a server does not say
    completion_tokens: int | None
    seconds: float
    # Only the samplers of training fill these in. `ids` include the end token.
    ids: list[int] = field(default_factory=list, repr=False)
    logprobs: list[float] = field(default_factory=list, repr=False)
    reasoning: str = field(default="", repr=False)  # The reasoning that a server returns apart from `text`.
    message: Message = field(default_factory=dict, repr=False)  # A server's turn in a chat as it came, with its calls.


class BatchSampler(Protocol):
    """Anything that samples answers from a model, in this process or through a server."""

    def as_finished(
        self, prompts: Sequence[Prompt], settings: SamplingSettings, seeds: Sequence[int] | None = None
    ) -> Iterator[tuple[int, Generation]]:
        """Yield one answer for each prompt as soon as it is finished, together with the prompt's index."""


class Sampler(BatchSampler, Protocol):
    """A sampler that can also stream one answer."""

    def complete(
        self, prompt: Prompt, settings: SamplingSettings, seed: int | None = None, on_text: OnText | None = None
    ) -> Generation:
        """Return one answer. `on_text` is called with each new piece of it as it is sampled."""


def ids_of(prompt: Prompt, renderer: "Renderer") -> list[int]:
    """Return the token ids of a prompt of any kind."""
    if isinstance(prompt, Gap):
        return renderer.infill_ids(*prompt)
    if isinstance(prompt, ToolChat):
        return renderer.prompt_ids(*prompt)
    if isinstance(prompt, str):
        return renderer.text_ids(prompt)
    return renderer.prompt_ids(cast(list[Message], prompt)) if is_chat(prompt) else cast(list[int], prompt)


def is_chat(prompt: Prompt) -> bool:
    return bool(prompt) and isinstance(prompt[0], dict)


def with_system(messages: Sequence[Message], system: str | None) -> list[Message]:
    """Put `system` before the chat as its system prompt, unless it has one already."""
    if not system or any(message.get("role") in ("system", "developer") for message in messages):
        return list(messages)
    return [{"role": "system", "content": system}, *messages]
