"""Sampling from Ollama, and from any server that speaks OpenAI's protocol."""

import json
import os
import random
import time
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from http.client import HTTPException, IncompleteRead
from multiprocessing.pool import ThreadPool
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit

from snugfit.errors import InputError, SnugfitError
from snugfit.sampling.sampler import Gap, Generation, OnText, Prompt, Settings

RETRY_WAITS = (0.5, 1.0, 2.0, 4.0)
_LONGEST_WAIT = 60
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_OLLAMA_PORT = 11434


@dataclass
class _Reply:
    text: str = ""
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Server:
    """Time-outs, retries and concurrency. A subclass knows one protocol."""

    def __init__(self, name: str, url: str, *, concurrency: int, timeout: float, api_key: str | None) -> None:
        self.name, self.url = name, url
        self._concurrency, self._timeout, self._api_key = concurrency, timeout, api_key
        # urllib would send even a request for this machine to the environment's proxy.
        proxies: dict[str, str] | None = {} if urlsplit(url).hostname in _LOOPBACK else None
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies))

    def _request(self, prompt: Prompt, settings: Settings, seed: int | None, stream: bool) -> tuple[str, dict]:
        raise NotImplementedError

    def _absorb(self, event: dict[str, Any], reply: _Reply) -> str:
        """Note what `event` says in `reply`, and return its text."""
        raise NotImplementedError

    def as_finished(
        self, prompts: Sequence[Prompt], settings: Settings, seeds: Sequence[int] | None = None
    ) -> Iterator[tuple[int, Generation]]:
        def answer(index: int) -> tuple[int, Generation]:
            return index, self.complete(prompts[index], settings, seeds[index] if seeds else None)

        # Unlike an executor's, these threads do not hold up Ctrl-C while they wait for a server.
        with ThreadPool(self._concurrency) as pool:
            yield from pool.imap_unordered(answer, range(len(prompts)))

    def complete(
        self, prompt: Prompt, settings: Settings, seed: int | None = None, on_text: OnText | None = None
    ) -> Generation:
        path, body = self._request(prompt, settings, None if seed is None else seed % 2**31, on_text is not None)
        return self._ask(path, body, on_text)

    def check(self, prompt: Prompt) -> None:
        """Ask for one token, to fail now if the server or its model is not there."""
        self.complete(prompt, Settings(1))

    def _ask(self, path: str, body: dict[str, Any], on_text: OnText | None) -> Generation:
        began = time.perf_counter()
        for wait in (*RETRY_WAITS, None):
            reply = _Reply()
            try:
                self._exchange(path, body, reply, on_text)
                break
            except HTTPError as error:
                with error:
                    problem = f"HTTP {error.code}: {_error_text(error.read(2000).decode(errors='replace'))}"
                if error.code < 500 and error.code not in (408, 429):
                    raise InputError(f"{self.url}{path} answered {problem}. {self._remedy(error.code)}") from None
                asked = error.headers.get("Retry-After", "")
                pause = min(int(asked), _LONGEST_WAIT) if asked.isdigit() else 0
            except BrokenPipeError:
                if on_text and reply.text:  # The reader of our own output has gone, not the server.
                    raise
                problem, pause = "the connection broke", 0
            except (OSError, HTTPException) as error:
                problem, pause = str(getattr(error, "reason", error)), 0
            # Text that has been shown cannot be taken back.
            if wait is None or (on_text and reply.text):
                raise SnugfitError(f"{self.url} gave no answer ({problem}). Check that the server runs, and try again.")
            time.sleep(max(pause, wait * random.SystemRandom().uniform(0.5, 1)))
        reason = "length" if reply.finish_reason == "length" else "stop"
        return Generation(reply.text, reason, reply.prompt_tokens, reply.completion_tokens, time.perf_counter() - began)

    def _exchange(self, path: str, body: dict[str, Any], reply: _Reply, on_text: OnText | None) -> None:
        headers = {"Content-Type": "application/json", "User-Agent": "snugfit"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        with self._opener.open(request, timeout=self._timeout) as response:
            streamed = on_text and "application/json" not in response.headers.get("Content-Type", "")
            for line in response if streamed else [response.read()]:
                payload = line.decode(errors="replace").strip().removeprefix("data:").strip()
                if payload == "[DONE]":
                    reply.finish_reason = reply.finish_reason or "stop"
                elif payload and not payload.startswith((":", "event:", "id:", "retry:")):
                    piece = self._piece(payload, path, reply)
                    reply.text += piece
                    if on_text and piece:
                        on_text(piece)
        if streamed and reply.finish_reason is None:
            raise IncompleteRead(reply.text.encode())

    def _piece(self, payload: str, path: str, reply: _Reply) -> str:
        try:
            event = json.loads(payload)
            if event.get("error"):
                raise HTTPException(_error_text(payload))
            return self._absorb(event, reply)
        except (ValueError, LookupError, AttributeError, TypeError):
            raise InputError(
                f"{self.url}{path} answered {payload[:100]!r}, which is no completion. Check --base-url."
            ) from None

    def _remedy(self, status: int) -> str:
        if status in (401, 403):
            return "Set OPENAI_API_KEY to a key that this server accepts."
        return f"Check --base-url, that the server has the model {self.name}, and that the prompt fits its context."


class OllamaSampler(_Server):
    def __init__(self, name: str, base_url: str | None, *, concurrency: int = 4, timeout: float = 600) -> None:
        address = base_url or os.environ.get("OLLAMA_HOST") or "127.0.0.1"
        if "://" not in address and ":" not in address:
            address = f"{address}:{_OLLAMA_PORT}"
        url = _checked(address).removesuffix("/v1").removesuffix("/api")
        super().__init__(name, url, concurrency=concurrency, timeout=timeout, api_key=None)

    def check(self, prompt: Prompt) -> None:
        path, body = self._request(prompt, Settings(1), None, stream=False)
        self._ask(path, body | {"keep_alive": 0}, None)  # Another model may need the memory next.

    def _request(self, prompt: Prompt, settings: Settings, seed: int | None, stream: bool) -> tuple[str, dict]:
        # Ollama's own defaults cut to the top 40 and penalise repeats, which code is full of.
        options: dict[str, Any] = {"top_k": 0, "repeat_penalty": 1.0, "num_predict": settings.max_new_tokens}
        options |= _common(settings, seed)
        # Without `truncate`, Ollama silently drops the start of a prompt that is too long.
        body = {"model": self.name, "stream": stream, "options": options, "truncate": False}
        if isinstance(prompt, Gap):
            # Ollama takes an empty suffix for no gap at all.
            return "/api/generate", body | {"prompt": prompt.prefix, "suffix": prompt.suffix or "\n"}
        if isinstance(prompt, str):
            return "/api/generate", body | {"prompt": prompt, "raw": True}
        return "/api/chat", body | {"messages": prompt}

    def _absorb(self, event: dict[str, Any], reply: _Reply) -> str:
        if event.get("done"):
            reply.finish_reason = event.get("done_reason", "stop")
            reply.prompt_tokens, reply.completion_tokens = event.get("prompt_eval_count"), event.get("eval_count")
        return (event["message"].get("content") if "message" in event else event["response"]) or ""

    def _remedy(self, status: int) -> str:
        return "Check --base-url, that `ollama list` shows the model, and that the prompt fits its context."


class OpenAISampler(_Server):
    def __init__(self, name: str, base_url: str | None, *, concurrency: int = 4, timeout: float = 600) -> None:
        if not base_url:
            raise InputError(f"openai:{name} needs its server's address. Add --base-url http://127.0.0.1:8000/v1")
        url = _checked(base_url).removesuffix("/chat/completions")
        url = url if urlsplit(url).path else f"{url}/v1"
        api_key = os.environ.get("OPENAI_API_KEY", "").strip()
        super().__init__(name, url, concurrency=concurrency, timeout=timeout, api_key=api_key)

    def _request(self, prompt: Prompt, settings: Settings, seed: int | None, stream: bool) -> tuple[str, dict]:
        body = {"model": self.name, "max_tokens": settings.max_new_tokens, "stream": stream} | _common(settings, seed)
        if stream:
            body["stream_options"] = {"include_usage": True}
        if isinstance(prompt, Gap):
            return "/completions", body | {"prompt": prompt.prefix, "suffix": prompt.suffix}
        if isinstance(prompt, str):
            return "/completions", body | {"prompt": prompt}
        return "/chat/completions", body | {"messages": prompt}

    def _absorb(self, event: dict[str, Any], reply: _Reply) -> str:
        if usage := event.get("usage"):
            reply.prompt_tokens, reply.completion_tokens = usage.get("prompt_tokens"), usage.get("completion_tokens")
        if not event["choices"]:
            return ""
        choice = event["choices"][0]
        reply.finish_reason = choice.get("finish_reason") or reply.finish_reason
        return choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or ""


def _common(settings: Settings, seed: int | None) -> dict[str, Any]:
    """The settings that both protocols spell alike. An empty list of stops would replace the model's own."""
    options: dict[str, Any] = {"temperature": settings.temperature, "top_p": settings.top_p}
    return options | ({"stop": settings.stop} if settings.stop else {}) | ({} if seed is None else {"seed": seed})


def _checked(address: str) -> str:
    url = (address if "://" in address else f"http://{address}").strip().rstrip("/")
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username:
            return url
    except ValueError:
        pass
    raise InputError(
        "The server's address is not valid. Give one like http://127.0.0.1:8000, without a password in it."
    )


def _error_text(body: str) -> str:
    try:
        error = json.loads(body)["error"]
        body = str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, LookupError, TypeError):
        pass
    return " ".join(body.split())[:300].rstrip(".")
