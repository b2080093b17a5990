"""Batched sampling with a KV cache, from a model that is already loaded, even one that is being trained."""

import math
import time
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch

from snugfit.console import warn
from snugfit.errors import DoesNotFitError, InputError, SnugfitError
from snugfit.model.devices import find_device, is_out_of_memory, without_cudnn_attention
from snugfit.model.dimensions import context_length
from snugfit.model.head import log_softmax
from snugfit.sampling.decoding.padded import PaddedBatch
from snugfit.sampling.decoding.slots import SlotBatch
from snugfit.sampling.decoding.trusting import trusted_way
from snugfit.sampling.sampler import Generation, OnText, Prompt, Request, SamplingSettings, ids_of, is_chat

if TYPE_CHECKING:
    from snugfit.data.rendering import Renderer

Admit = Callable[[int], list[Request]]


@dataclass
class _Answer:
    prompt: tuple[int, ...]
    is_chat: bool
    limit: int
    # Each answer has its own stream of draws, so that it does not depend on which others share its batch.
    generator: torch.Generator
    began: float = field(default_factory=time.perf_counter)
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    streamed: int = 0


class LocalSampler:
    """Samples answers from a model in this process.

    The log-probabilities that it returns are those of softmax(logits / temperature), before top-p is applied. For
    greedy answers they are at temperature 1. `generator` is the only random state, so saving and restoring it resumes
    exactly.
    """

    def __init__(
        self,
        model: Any,
        renderer: "Renderer",
        *,
        batch_size: int = 32,
        seed: int = 0,
        plain_kernels: tuple[str, ...] = (),
    ) -> None:
        self.model = model
        self.renderer = renderer
        self.batch_size = batch_size
        self.generator = torch.Generator().manual_seed(seed)
        self._core = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.context, self._plain_kernels = context_length(self._core.config), plain_kernels
        self.deadline = math.inf  # When `time.perf_counter()` passes this, the answers end as they would at a limit.
        self._is_keeping = False
        self._kept: SlotBatch | None = None

    @property
    def length(self) -> int | None:
        """The most tokens in a prompt and its answer. For vLLM's sampler, that can be less than the model's context."""
        return self.context

    @contextmanager
    def keeping_cache(self) -> Iterator[None]:
        """Keep the KV cache throughout this context, so that a request reuses that of the last with its number.

        The model's weights must not change meanwhile.
        """
        self._is_keeping = True
        try:
            yield
        finally:
            self._is_keeping, self._kept = False, None

    def keep_only(self, numbers: Container[int]) -> None:
        """Free the kept cache of every request whose number is not among `numbers`."""
        if self._kept:
            self._kept.paused = {number: slot for number, slot in self._kept.paused.items() if number in numbers}

    def sample(
        self, prompts: Sequence[Prompt], settings: SamplingSettings, seeds: Sequence[int] | None = None
    ) -> list[Generation]:
        """Return one answer for each prompt, in order. A prompt that is repeated in a batch is computed only once."""
        finished = dict(self.as_finished(prompts, settings, seeds))
        return [finished[index] for index in range(len(prompts))]

    def as_finished(
        self,
        prompts: Sequence[Prompt],
        settings: SamplingSettings,
        seeds: Sequence[int] | None = None,
        limits: Sequence[int] | None = None,
        on_text: OnText | None = None,
    ) -> Iterator[tuple[int, Generation]]:
        """Yield each answer as soon as it is finished, together with its prompt's index.

        `limits` gives each prompt its own limit on new tokens. `on_text` streams the answer to a single prompt.
        """
        if seeds is None:
            seeds = torch.randint(2**62, (len(prompts),), generator=self.generator).tolist()
        limits = limits or [settings.max_new_tokens] * len(prompts)
        ids = [self._ids_of(prompt) for prompt in prompts]
        # Batching similar lengths wastes little padding. With the longest first, a shortage of memory shows at once.
        order = sorted(range(len(prompts)), key=lambda index: (-len(ids[index]), ids[index]))
        waiting = (Request(at, list(ids[at]), seeds[at], limits[at], is_chat(prompts[at])) for at in order)
        longest = max(map(sum, zip(map(len, ids), limits, strict=True)), default=0)
        for request, generation in self.as_admitted(
            lambda room: list(islice(waiting, room)), len(prompts), longest, settings, on_text
        ):
            yield request.number, generation

    def as_admitted(
        self, admit: Admit, most: int, longest: int, settings: SamplingSettings, on_text: OnText | None = None
    ) -> Iterator[tuple[Request, Generation]]:
        """Sample the requests that `admit` gives, and yield each answer as soon as it is finished.

        `admit` is called with the number of free places before a decoding step. Sampling ends when it gives nothing and
        no answer is under way. At most `most` run at once, and none is longer than `longest` tokens with its prompt.
        """
        unfinished: dict[int, Request] = {}
        again: list[Request] = []  # These were under way when the memory ran out.

        def take(room: int) -> list[Request]:
            taken = again[:room] or admit(room)
            del again[:room]
            unfinished.update((request.number, request) for request in taken)
            return taken

        while size := min(self.batch_size, most):
            try:
                for number, generation in self._run(
                    take, size, min(longest, self.context or longest), settings, on_text
                ):
                    yield unfinished.pop(number), generation
                return
            except (RuntimeError, MemoryError) as error:
                self._kept = None
                if not is_out_of_memory(error):
                    raise
                if size == 1:
                    raise DoesNotFitError("Sampling one answer ran out of memory. Ask for fewer tokens.") from None
                self.batch_size, again = size // 2, list(unfinished.values())
                warn(f"Sampling ran out of memory, and goes on with {self.batch_size} answers at a time.")

    def complete(
        self, prompt: Prompt, settings: SamplingSettings, seed: int | None = None, on_text: OnText | None = None
    ) -> Generation:
        return dict(self.as_finished([prompt], settings, None if seed is None else [seed], on_text=on_text))[0]

    def _ids_of(self, prompt: Prompt) -> tuple[int, ...]:
        if not (ids := ids_of(prompt, self.renderer)):
            raise InputError("The prompt is empty. Give the model something to go on from.")
        if self.context and len(ids) >= self.context:
            raise InputError(
                f"A prompt has {len(ids):,} tokens, which leaves no room in this model's {self.context:,}. "
                f"Shorten it. It ends: {self.renderer.decode(ids[-40:])!r}"
            )
        return tuple(ids)

    def _start(self, request: Request) -> _Answer:
        ids = self._ids_of(request.prompt)
        room = self.context - len(ids) if self.context else request.limit
        generator = torch.Generator().manual_seed(request.seed % 2**63)
        return _Answer(ids, request.is_chat, min(request.limit, room), generator)

    def _batch_for(self, size: int, tokens: int) -> SlotBatch | PaddedBatch:
        if self._kept and self._kept.size >= size and self._kept.capacity >= tokens:
            return self._kept
        self._kept = None
        device = find_device(on_cpu=self._core.device.type == "cpu")
        if (way := trusted_way(self._core, device, self._plain_kernels)) == "plain":
            return PaddedBatch(self.model, self._core)
        batch = SlotBatch(self._core, device, size, tokens, way == "graphs", self._is_keeping, self._plain_kernels)
        self._kept = batch if self._is_keeping else None
        return batch

    @torch.no_grad()
    def _run(
        self, admit: Admit, size: int, tokens: int, settings: SamplingSettings, on_text: OnText | None
    ) -> Iterator[tuple[int, Generation]]:
        """Answer the requests that `admit` gives, `size` at a time, and yield each with its number when it is done.

        `tokens` is the greatest length that a prompt and its answer can have together.
        """
        running: dict[int, tuple[_Answer, int]] = {}  # Each answer is paired with its row in the batch.
        with _evaluating(self.model):
            batch = self._batch_for(size, tokens)
            while True:
                room = size - len(running) if batch.admits_at_any_step or not running else 0
                new = {request.number: self._start(request) for request in (admit(room) if room else [])}
                if not running and not new:
                    return
                # Answers share a row of the batch for as long as they are the same, which in code is often long.
                branches = sorted({(row, answer.ids[-1]) for answer, row in running.values()})
                prompts = list(dict.fromkeys(answer.prompt for answer in new.values()))
                with without_cudnn_attention():
                    if self._kept:
                        logits, rows = self._kept.step(branches, prompts, {at: one.prompt for at, one in new.items()})
                    else:
                        logits, rows = batch.step(branches, prompts)
                of_branch, of_prompt = (
                    dict(zip(branches, rows, strict=False)),
                    dict(zip(prompts, rows[len(branches) :], strict=True)),
                )
                running = {
                    number: (answer, of_branch[row, answer.ids[-1]]) for number, (answer, row) in running.items()
                }
                running |= {number: (answer, of_prompt[answer.prompt]) for number, answer in new.items()}
                _draw(
                    logits[[row for _, row in running.values()]], [answer for answer, _ in running.values()], settings
                )
                for number, (answer, row) in list(running.items()):
                    if reason := self._finish_reason(answer, settings):
                        del running[number]
                        if self._kept:
                            self._kept.paused[number] = row
                        text, seconds = self._text(answer, settings), time.perf_counter() - answer.began
                        counts = len(answer.prompt), len(answer.ids)
                        yield number, Generation(text, reason, *counts, seconds, answer.ids, answer.logprobs)
                    if on_text:
                        self._stream(answer, settings, on_text, is_last=reason is not None)

    def _finish_reason(self, answer: _Answer, settings: SamplingSettings) -> str | None:
        if answer.ids[-1] in self.renderer.stop_ids:
            return "stop"
        if settings.stop:
            # A token holds at least a byte, so a stop string that has just ended lies within this tail.
            tail = self.renderer.decode(answer.ids[-1 - max(len(stop.encode()) for stop in settings.stop) :])
            if any(stop in tail for stop in settings.stop):
                return "stop"
        return "length" if len(answer.ids) == answer.limit or time.perf_counter() > self.deadline else None

    def _text(self, answer: _Answer, settings: SamplingSettings) -> str:
        text = (self.renderer.decode_answer if answer.is_chat else self.renderer.decode)(answer.ids)
        return text[: min((text.index(stop) for stop in settings.stop if stop in text), default=None)]

    def _stream(self, answer: _Answer, settings: SamplingSettings, on_text: OnText, *, is_last: bool) -> None:
        text = self._text(answer, settings)
        if not is_last:
            # Hold back an incomplete UTF-8 character, and any text that may be the start of a stop string.
            text = text.rstrip("\ufffd")
            starts = [size for stop in settings.stop for size in range(len(stop)) if text.endswith(stop[:size])]
            text = text[: len(text) - max(starts, default=0)]
        if len(text) > answer.streamed:
            on_text(text[answer.streamed :])
            answer.streamed = len(text)


def _draw(logits: torch.Tensor, answers: list[_Answer], settings: SamplingSettings) -> None:
    """Draw the next token of each answer from its row of `logits`, and append it with its log-probability."""
    logprobs = log_softmax(logits, settings.temperature or 1.0)
    if settings.temperature == 0:
        tokens = logits.argmax(dim=-1, keepdim=True)
    else:
        probabilities = logprobs.exp()
        if settings.top_p < 1:
            ranked, order = probabilities.sort(dim=-1, descending=True)
            probabilities.scatter_(1, order, ranked * (ranked.cumsum(dim=-1) - ranked < settings.top_p))
        cumulative = probabilities.cumsum(dim=-1)
        # A draw in (0, 1] picks the first token that reaches it, which is never one of probability 0.
        draws = 1 - torch.stack([torch.rand(1, generator=answer.generator) for answer in answers])
        tokens = torch.searchsorted(cumulative, draws.to(logits.device) * cumulative[:, -1:])
    tokens = tokens.clamp(max=logits.shape[1] - 1)  # No token reaches a draw if the probabilities are not numbers.
    # This is the only time in a step that the host waits for the device. fp32 holds a token's id exactly.
    drawn = torch.cat([tokens.float(), logprobs.gather(1, tokens)], dim=1).tolist()
    for answer, (token, logprob) in zip(answers, drawn, strict=True):
        if math.isnan(logprob):
            raise SnugfitError(
                "The model's output is not finite. Its weights are damaged, or overflow in this precision."
            )
        answer.ids.append(int(token))
        answer.logprobs.append(logprob)


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
