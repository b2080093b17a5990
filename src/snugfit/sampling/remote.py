"""Sample from a model behind a server: Ollama, or any server with an OpenAI-compatible API."""

import json
import os
import re
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from multiprocessing.pool import ThreadPool
from typing import Any
from urllib.parse import urlsplit

import httpx2

from snugfit.console import warn
from snugfit.errors import InputError, SnugfitError
from snugfit.sampling.connection import Connection, RefusedError, TemporaryError, error_text, valid_url
from snugfit.sampling.parameters import Parameters
from snugfit.sampling.sampler import Gap, Generation, OnText, Prompt, SamplingSettings, ToolChat

_OLLAMA_PORT = 11434
_LEAST_OLLAMA_CONTEXT = 8192  # Exports ask for this too, and Ollama reloads a model whenever its context changes.
_LEAST_ROOM = 64  # A prompt that leaves the answer fewer tokens is too long.
_STREAM_TYPES = ("text/event-stream", "application/x-ndjson")
# Each server has its own finish reasons. With the first of these it has failed, and may succeed the next time.
_INTERRUPTIONS = ("abort", "aborted", "cancelled", "error", "insufficient_system_resource", "unload")
_CUT_OFF = ("length", "model_length", "max_tokens", "model_context_window_exceeded", "pause_turn", "repetition")
_WITHHELD = ("content_filter", "refusal", "safety", "recitation", "prohibited_content")
# Servers also report these with an HTTP error.
_FILTERED = re.compile(r"content[_ ](filter|policy|management)|invalid_prompt|usage polic|was flagged", re.IGNORECASE)
_TOO_LONG = re.compile(
    r"context[_ ](length|size|window|limit)|(prompt|input) is too long|maximum model length|Request too large",
    re.IGNORECASE,
)
_REASONED_TO_THE_LIMIT = "output limit was reached"
_REWORD = "Reword the prompt, or ask another model."
_Json = dict[str, Any]


class WithheldError(RefusedError):
    """The server will not answer this prompt, though it may answer others."""


class TooLongError(WithheldError):
    """The prompt leaves no room for an answer in the server's context."""


@dataclass
class _Reply:
    """This collects the text and token counts of an answer while it arrives."""

    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    refusal: str = ""  # what OpenAI's models say instead of an answer
    has_answer: bool = False  # whether any event held an answer, even an empty one
    prompt: str | None = None  # the prompt as the model saw it, which only llama-server's /infill reports
    message: _Json = field(default_factory=dict)  # the turn of a chat as it came, if it was not streamed


class ServerSampler(Connection):
    """The base class of samplers that use a server. It sends several requests at once, and can stream an answer."""

    takes_arguments_as_text = True  # whether the arguments of a tool call are sent as JSON text, and not as an object

    def __init__(self, name: str, url: str, *, concurrency: int, timeout: float, api_key: str = "") -> None:
        super().__init__(url, timeout, api_key)
        self.name, self.concurrency = name, concurrency

    def as_finished(
        self, prompts: Sequence[Prompt], settings: SamplingSettings, seeds: Sequence[int] | None = None
    ) -> Iterator[tuple[int, Generation]]:
        failures: list[Exception] = []
        refusals: list[str] = []

        def answer(index: int) -> tuple[int, Generation] | None:
            if failures:
                return None
            try:
                return index, self._as_far_as_fits(prompts[index], settings, seeds[index] if seeds else None)
            except WithheldError as error:
                refusals.append(error.problem)
                return index, Generation("", "refused", None, None, 0.0)
            except Exception as error:  # It is raised below, after the answers that are under way, and paid for.
                failures.append(error)
                return None

        # Unlike the threads of a ThreadPoolExecutor, these do not delay Ctrl-C while they wait for the server.
        with ThreadPool(self.concurrency) as pool:
            yield from filter(None, pool.imap_unordered(answer, range(len(prompts))))
        if refusals:
            warn(f"{self.name} refused {len(refusals)} of {len(prompts)} requests. The first got {refusals[0]}.")
        if failures:
            raise failures[0]

    def answer(self, chat: ToolChat, settings: SamplingSettings, seed: int) -> Generation:
        """Return one turn of an episode. If the server withholds it, the finish reason says why."""
        try:
            return self._as_far_as_fits(chat, settings, seed)
        except WithheldError as error:
            return Generation("", "too_long" if isinstance(error, TooLongError) else "refused", None, None, 0.0)

    def _as_far_as_fits(self, prompt: Prompt, settings: SamplingSettings, seed: int | None) -> Generation:
        """Sample an answer, with a lower limit if the server refuses one that could outgrow its context."""
        while True:
            try:
                return self.complete(prompt, settings, seed)
            except RefusedError as error:
                if not _TOO_LONG.search(error.body):
                    raise
                if settings.max_new_tokens <= _LEAST_ROOM:
                    raise TooLongError(self.url, error.problem, "Shorten the prompt.") from None
                settings = replace(settings, max_new_tokens=settings.max_new_tokens // 2)

    def complete(
        self, prompt: Prompt, settings: SamplingSettings, seed: int | None = None, on_text: OnText | None = None
    ) -> Generation:
        began = time.perf_counter()
        # top_p has no effect on greedy answers, and Mistral then refuses any but 1.
        options: _Json = {"temperature": settings.temperature, "top_p": settings.top_p if settings.temperature else 1.0}
        if settings.stop:  # An empty list would replace the model's own stop strings.
            options["stop"] = settings.stop
        if seed is not None:
            options["seed"] = seed % 2**31
        reply = self._ask(prompt, settings.max_new_tokens, options, on_text)
        reason = (reply.finish_reason or "").lower()
        if reply.refusal or reason in _WITHHELD:
            raise WithheldError(self.url, f"a refusal ({reply.refusal[:200] or reason})", _REWORD)
        fills_the_limit = not reason and (reply.completion_tokens or 0) >= settings.max_new_tokens
        reason = "length" if reason in _CUT_OFF or fills_the_limit else "stop"
        counts, seconds = (reply.prompt_tokens, reply.completion_tokens), time.perf_counter() - began
        return Generation(reply.text, reason, *counts, seconds, reasoning=reply.reasoning, message=reply.message)

    def check(self, prompt: Prompt) -> None:
        """Ask the server for one token, so that a missing server or model is reported before any long work."""
        with suppress(WithheldError):
            self._ask_for_one_token(prompt)

    def _ask_for_one_token(self, prompt: Prompt) -> None:
        self._as_far_as_fits(prompt, SamplingSettings(1, temperature=1), None)

    @abstractmethod
    def _ask(self, prompt: Prompt, max_new_tokens: int, options: _Json, on_text: OnText | None) -> _Reply:
        """Request one answer from the server.

        `options` holds sampling settings, under names that Ollama and OpenAI share.
        """

    @abstractmethod
    def _stream(self, response: httpx2.Response) -> Iterable[str]:
        """Yield the JSON text of each event in a streamed response."""

    @abstractmethod
    def _read_event(self, event: _Json, reply: _Reply) -> str:
        """Read one JSON object of the server's response, and return the text that it adds to the answer.

        Its token counts, finish reason and any reasoning are recorded in `reply`.
        """

    def _post(self, url: str, body: _Json, on_text: OnText | None = None) -> _Reply:
        """Send a request, and send it again after a temporary failure. With `on_text`, the answer is streamed."""
        reply = _Reply()

        def send() -> _Reply:
            nonlocal reply
            reply = _Reply()
            self._post_once(url, body | {"model": self.name, "stream": bool(on_text)}, reply, on_text)
            return reply

        try:  # Text that the user has already seen cannot be taken back, so its request is not repeated.
            return self._with_retries(send, lambda: not (on_text and reply.text))
        except RefusedError as error:
            if _REASONED_TO_THE_LIMIT in error.body:
                return _Reply(finish_reason="length")
            if _FILTERED.search(error.body):
                raise WithheldError(url, error.problem, _REWORD) from None
            raise

    def _post_once(self, url: str, body: _Json, reply: _Reply, on_text: OnText | None) -> None:
        """Send one request, and add the answer to `reply` as it arrives."""
        # json.dumps escapes an unpaired surrogate, which the client's own encoder would raise on.
        content, headers = json.dumps(body), {"Content-Type": "application/json"}
        try:
            with self._http.stream("POST", url, content=content, headers=headers) as response:
                self._check_status(response)
                is_stream = on_text and response.headers.get("Content-Type", "").startswith(_STREAM_TYPES)
                for payload in self._stream(response) if is_stream else [response.read().decode(errors="replace")]:
                    piece = self._read_payload(payload.strip(), url, reply)
                    reply.text += piece
                    if on_text and piece:
                        on_text(piece)
        except httpx2.RequestError as error:
            raise TemporaryError(str(error) or type(error).__name__) from None
        if is_stream and reply.finish_reason is None:
            raise TemporaryError("the stream ended in the middle of the answer")
        if not reply.has_answer:
            raise TemporaryError("the response was empty")
        if reply.finish_reason in _INTERRUPTIONS:
            raise TemporaryError(f"it ended the answer with the reason {reply.finish_reason}")

    def _read_payload(self, payload: str, url: str, reply: _Reply) -> str:
        """Parse the JSON text of a server's response, or of one streamed piece of it, and return the text that it adds.

        Its token counts and finish reason are recorded in `reply`.
        """
        if payload == "[DONE]":
            reply.finish_reason = reply.finish_reason or "stop"
        if payload in ("[DONE]", ""):
            return ""
        try:
            event = json.loads(payload)
            if event.get("error"):
                raise TemporaryError(error_text(payload))
            return self._read_event(event, reply)
        except (ValueError, LookupError, AttributeError, TypeError):
            raise RefusedError(url, f"{payload[:100]!r}, which is not a completion", "Check --base-url.") from None


class OllamaSampler(ServerSampler):
    """Samples from a model in Ollama.

    It uses Ollama's native API, through which it can turn off Ollama's default sampling settings and its truncation of
    long prompts.
    """

    takes_arguments_as_text = False

    def __init__(self, name: str, base_url: str | None, *, concurrency: int = 4, timeout: float = 600) -> None:
        address = base_url or os.environ.get("OLLAMA_HOST") or "127.0.0.1"
        if ":" not in address:
            address = f"{address}:{_OLLAMA_PORT}"
        url = valid_url(address).removesuffix("/v1").removesuffix("/api")
        super().__init__(name, url, concurrency=concurrency, timeout=timeout)
        self._context = _LEAST_OLLAMA_CONTEXT

    def as_finished(
        self, prompts: Sequence[Prompt], settings: SamplingSettings, seeds: Sequence[int] | None = None
    ) -> Iterator[tuple[int, Generation]]:
        for prompt in prompts:  # One context then serves them all.
            self._make_room(prompt, settings.max_new_tokens)
        return super().as_finished(prompts, settings, seeds)

    def _make_room(self, prompt: Prompt, max_new_tokens: int) -> None:
        """Double the context to ask for until it holds the prompt and its answer. Ollama caps it at the model's own."""
        # Only the server can count tokens. A token is rarely less than two bytes of JSON.
        while self._context < len(json.dumps(prompt)) // 2 + max_new_tokens:
            self._context *= 2

    def _ask_for_one_token(self, prompt: Prompt) -> None:
        try:  # The model is unloaded afterwards, because another one may need its memory next.
            self._ask(prompt, 1, {}, None, keep_alive=0)
        except RefusedError as error:
            if not _TOO_LONG.search(error.body):
                raise

    def _ask(self, prompt: Prompt, max_new_tokens: int, options: _Json, on_text: OnText | None, **body: Any) -> _Reply:
        self._make_room(prompt, max_new_tokens)
        options = options | {"num_ctx": self._context}
        # By default Ollama samples from the top 40 tokens and penalises repetition, which code is full of.
        body["options"] = {"top_k": 0, "repeat_penalty": 1.0, "num_predict": max_new_tokens} | options
        body |= {"truncate": False, "shift": False}  # Otherwise Ollama silently drops the start of a long chat.
        if isinstance(prompt, list):
            body["messages"] = prompt
        elif isinstance(prompt, ToolChat):
            body |= {"messages": prompt.messages, "tools": prompt.tools}
        elif isinstance(prompt, Gap):
            body |= {"prompt": prompt.prefix, "suffix": prompt.suffix or "\n"}  # An empty suffix turns infilling off.
        else:
            body |= {"prompt": prompt, "raw": True}
        reply = self._post(f"{self.url}/api/{'chat' if 'messages' in body else 'generate'}", body, on_text)
        # Ollama never says `done` when it gives up on a model that repeats one token.
        return replace(reply, finish_reason=reply.finish_reason or "length")

    def _stream(self, response: httpx2.Response) -> Iterable[str]:
        # `iter_lines` would also split at U+0085, which may stand inside a JSON string.
        unfinished = ""
        for text in response.iter_text():
            *lines, unfinished = (unfinished + text).split("\n")
            yield from lines
        yield unfinished

    def _read_event(self, event: _Json, reply: _Reply) -> str:
        reply.has_answer = True
        if event.get("done"):
            reply.finish_reason = event.get("done_reason", "stop")
            reply.prompt_tokens, reply.completion_tokens = event.get("prompt_eval_count"), event.get("eval_count")
        reply.message = event.get("message", {})
        reply.reasoning += event.get("message", event).get("thinking") or ""
        return (event["message"].get("content") if "message" in event else event["response"]) or ""

    def _remedy(self, status: int) -> str:
        return "Check --base-url, that `ollama list` shows the model, and that the prompt fits its context."


class OpenAISampler(ServerSampler):
    """This sampler uses an OpenAI-compatible API, such as that of vLLM, TGI or llama-server."""

    def __init__(self, name: str, base_url: str | None, *, concurrency: int = 4, timeout: float = 600) -> None:
        if not base_url:
            raise InputError(f"openai:{name} needs its server's address. Add --base-url http://127.0.0.1:8000/v1")
        url = valid_url(base_url).removesuffix("/chat/completions")
        url = url if urlsplit(url).path else f"{url}/v1"
        api_key = os.environ.get("OPENAI_API_KEY", "").strip()
        super().__init__(name, url, concurrency=concurrency, timeout=timeout, api_key=api_key)
        self._parameters = Parameters(name)

    def _ask(self, prompt: Prompt, max_new_tokens: int, options: _Json, on_text: OnText | None) -> _Reply:
        wanted: _Json = options | {"max_tokens": max_new_tokens}
        if on_text:
            wanted["stream_options"] = {"include_usage": True}
        while True:
            sent = self._parameters.accepted(wanted)
            try:
                if "stop" in sent or "stop" not in wanted:
                    return self._send(prompt, sent, on_text)
                sent.pop("stream_options", None)
                reply = _cut_at(self._send(prompt, sent, None), wanted["stop"])
                break
            except RefusedError as error:
                if not self._parameters.learn(sent, error.body):
                    raise
        if on_text and reply.text:
            on_text(reply.text)
        return reply

    def _send(self, prompt: Prompt, body: _Json, on_text: OnText | None) -> _Reply:
        """Send the request to the endpoint for its kind of prompt: a chat, raw text or fill-in-the-middle."""
        if isinstance(prompt, list):
            return self._post(f"{self.url}/chat/completions", body | {"messages": prompt}, on_text)
        if isinstance(prompt, ToolChat):
            return self._send(prompt.messages, body | {"tools": prompt.tools}, on_text)
        if isinstance(prompt, str):
            return self._post(f"{self.url}/completions", body | {"prompt": prompt}, on_text)
        if self._reads_suffix:
            gap = {"prompt": prompt.prefix, "suffix": prompt.suffix}
            return self._post(f"{self.url}/completions", body | gap, on_text)
        return self._infill(prompt, body, on_text)

    @cached_property
    def _reads_suffix(self) -> bool:
        """Test whether the server's /completions endpoint supports fill-in-the-middle through a `suffix` field.

        vLLM and TGI refuse that field, and llama-server silently ignores it.
        """
        url, probe = f"{self.url}/completions", {"prompt": "def f(", "max_tokens": 1}
        without = self._post(url, probe).prompt_tokens
        try:
            counted = self._post(url, probe | {"suffix": "):\n    return 1"}).prompt_tokens
        except SnugfitError as error:
            if "suffix" not in str(error).lower():
                raise
            return False
        return not counted or counted != without

    def _infill(self, gap: Gap, body: _Json, on_text: OnText | None) -> _Reply:
        """Send a fill-in-the-middle prompt to llama-server's /infill endpoint, and return the answer."""
        url = f"{self.url.removesuffix('/v1')}/infill"
        try:
            reply = self._post(url, body | {"input_prefix": gap.prefix, "input_suffix": gap.suffix}, on_text)
        except RefusedError as error:
            raise InputError(
                f"{self.url} cannot fill this gap: it does not use `suffix`, and {url} answered {error.problem}. "
                "Serve a model that has fill-in-the-middle tokens with llama-server or Ollama. Or write those tokens "
                "into the prompt and pass --raw; Qwen's are <|fim_prefix|>PREFIX<|fim_suffix|>SUFFIX<|fim_middle|>."
            ) from None
        if reply.prompt is not None and not all(text.strip() in reply.prompt for text in gap):
            warn("llama-server left out some of the text around the gap. Start it with a larger --batch-size.")
        return reply

    def _stream(self, response: httpx2.Response) -> Iterable[str]:
        return (event.data for event in httpx2.EventSource(response))

    def _read_event(self, event: _Json, reply: _Reply) -> str:
        if "tokens_predicted" in event:  # This is the format of llama-server's /infill.
            reply.has_answer = True
            if event["stop"]:
                reply.finish_reason = "length" if event.get("stop_type") == "limit" else "stop"
                reply.prompt_tokens, reply.completion_tokens = event["tokens_evaluated"], event["tokens_predicted"]
                reply.prompt = event.get("prompt")
            return event["content"]
        if usage := event.get("usage"):
            reply.prompt_tokens, reply.completion_tokens = usage.get("prompt_tokens"), usage.get("completion_tokens")
        if not event["choices"]:
            return ""
        choice, reply.has_answer = event["choices"][0], True
        reply.finish_reason = choice.get("finish_reason") or reply.finish_reason
        message = choice.get("message") or choice.get("delta") or {}
        # A field that is empty in a response may be refused in a request.
        reply.message = {"role": "assistant", "content": ""} | {key: value for key, value in message.items() if value}
        reply.refusal += message.get("refusal") or ""
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        if isinstance(reasoning, str):
            reply.reasoning += reasoning
        content = choice.get("text") or message.get("content") or ""
        if isinstance(content, str):
            return content
        # Some servers send a list of parts, of which those without `text` hold reasoning.
        for part in content:
            thoughts = part.get("thinking") or ""
            reply.reasoning += (
                thoughts if isinstance(thoughts, str) else "".join(one.get("text", "") for one in thoughts)
            )
        return "".join(part.get("text") or "" for part in content)

    def _remedy(self, status: int) -> str:
        if status in (401, 403):
            return "Set OPENAI_API_KEY to a key that this server accepts."
        return f"Check --base-url, that the server has the model {self.name}, and that the prompt fits its context."


def _cut_at(reply: _Reply, stops: Sequence[str]) -> _Reply:
    """End an answer at its first stop string, for a server that does not take them."""
    ends = [reply.text.index(stop) for stop in stops if stop in reply.text]
    return replace(reply, text=reply.text[: min(ends)], finish_reason="stop") if ends else reply
