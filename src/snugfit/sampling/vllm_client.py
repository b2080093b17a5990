"""The client of a vLLM server. Token ids go in, and token ids with their log-probabilities come out."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

import httpx2

from snugfit.data.rendering import Renderer
from snugfit.errors import InputError
from snugfit.sampling.connection import Connection, RefusedError, TemporaryError, valid_url
from snugfit.sampling.sampler import Generation, Prompt, SamplingSettings, ids_of, is_chat

T = TypeVar("T")

_MOST_REQUESTS = 256  # Each has a thread and a socket.
_LONGEST_SILENCE = 3600  # An answer arrives whole, and may first wait in the server's queue.
_SECONDS_BETWEEN_LOOKS, _SECONDS_FOR_HEALTH = 0.25, 5
# Unless these are given, vLLM takes them from the model's generation_config.json.
_NO_DEFAULTS = {"top_k": 0, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
SERVER_SETUP = (
    "A server for training needs VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and VLLM_SERVER_DEV_MODE=1 in its environment, "
    "--enable-lora with a --max-lora-rank that is large enough, and access to the run folder."
)


@dataclass(frozen=True)
class ServedWeights:
    """Names one version of the weights that a server has."""

    model: str
    # vLLM's prefix cache outlives a change of weights. Requests with different salts never share its entries.
    salt: str | None = None


class VllmClient(Connection):
    def __init__(self, url: str, api_key: str | None = None) -> None:
        root = valid_url(url).removesuffix("/completions").removesuffix("/v1")
        super().__init__(root, _LONGEST_SILENCE, (api_key or os.environ.get("VLLM_API_KEY", "")).strip())
        # This is called while the server is awaited. It may raise an exception to abandon the requests.
        self.while_waiting: Callable[[], None] = lambda: None

    def is_ready(self) -> bool:
        with suppress(httpx2.RequestError):
            return self._http.get(f"{self.url}/health", timeout=_SECONDS_FOR_HEALTH).is_success
        return False

    def models(self) -> list[dict[str, Any]]:
        """Return the server's description of each model that it has. Its base model comes before any adapters."""
        return self._read("/v1/models", None, lambda reply: [reply["data"][0], *reply["data"][1:]])

    def post(self, path: str, **body: Any) -> None:
        self.wait_for(lambda: self._request(path, body))

    def text_of(self, model: str, ids: list[int]) -> str:
        return self._read("/detokenize", {"model": model, "tokens": ids}, lambda reply: reply["prompt"])

    def sample(self, weights: ServedWeights, prompt: list[int], **options: Any) -> tuple[list[int], list[float], str]:
        """Return the ids of one answer, their log-probabilities, and why it ended. Only `stop_token_ids` end it."""

        def read(reply: Any) -> tuple[list[int], list[float], str]:
            choice = reply["choices"][0]
            if choice["finish_reason"] not in ("stop", "length"):
                raise TemporaryError(f"it ended the answer with the reason {choice['finish_reason']}")
            return list(choice["token_ids"]), list(choice["logprobs"]["token_logprobs"]), choice["finish_reason"]

        own = {"logprobs": 0, "return_token_ids": True, "ignore_eos": True, "skip_special_tokens": False, "top_p": 1}
        return self._read("/v1/completions", _body(weights, prompt) | _NO_DEFAULTS | own | options, read)

    def score(self, weights: ServedWeights, ids: list[int], start: int) -> list[float]:
        """Return the log-probability of each of `ids` from the index `start` on. No temperature applies to them."""

        def read(reply: Any) -> list[float]:
            entries = reply["choices"][0]["prompt_logprobs"]
            return [entries[at][str(ids[at])]["logprob"] for at in range(start, len(ids))]

        return self._read("/v1/completions", _body(weights, ids) | {"prompt_logprobs": 0, "max_tokens": 1}, read)

    def at_once(self, job: Callable[[int], T], count: int) -> Iterator[tuple[int, T]]:
        """Call `job` with each index up to `count`, in threads, and yield each index with its result."""
        # Unlike the threads of a ThreadPoolExecutor, these do not delay an exit while they wait for the server.
        with ThreadPool(max(1, min(count, _MOST_REQUESTS))) as pool:
            results = pool.imap_unordered(lambda index: (index, job(index)), range(count))
            while count:
                self.while_waiting()
                with suppress(multiprocessing.TimeoutError):
                    yield results.next(_SECONDS_BETWEEN_LOOKS)
                    count -= 1

    def wait_for(self, job: Callable[[], T]) -> T:
        return dict(self.at_once(lambda _: job(), 1))[0]

    def _request(self, path: str, body: dict[str, Any] | None, read: Callable[[httpx2.Response], Any] = id) -> Any:
        def send() -> Any:
            try:
                response = self._http.request("GET" if body is None else "POST", self.url + path, json=body)
            except httpx2.RequestError as error:
                raise TemporaryError(str(error) or type(error).__name__) from None
            self._check_status(response)
            return read(response)

        return self._with_retries(send)

    def _read(self, path: str, body: dict[str, Any] | None, read: Callable[[Any], T]) -> T:
        try:
            return self._request(path, body, lambda response: read(response.json()))
        except (ValueError, LookupError, TypeError):
            remedy = "Check that the address is that of a current vLLM."
            raise RefusedError(self.url + path, "without the fields that vLLM has", remedy) from None

    def _remedy(self, status: int) -> str:
        if status in (401, 403):
            return "Set VLLM_API_KEY to a key that this server accepts."
        return "Check that the address is that of a vLLM server with the right model."


def _body(weights: ServedWeights, prompt: list[int]) -> dict[str, Any]:
    return {"model": weights.model, "prompt": prompt} | ({"cache_salt": weights.salt} if weights.salt else {})


class VllmSampler:
    """Samples from the `weights` that a vLLM server has, and renders prompts and answers as the local sampler does."""

    concurrency = 64  # episodes at once, each of which may have a sandbox

    def __init__(self, renderer: Renderer, context: int | None) -> None:
        self.renderer, self.context, self.weights = renderer, context, ServedWeights("")

    def connect(self, client: VllmClient, length: int) -> None:
        """Use the server of `client` from now on. `length` is its --max-model-len, in tokens."""
        self._client, self.length = client, length

    def as_finished(
        self,
        prompts: Sequence[Prompt],
        settings: SamplingSettings,
        seeds: Sequence[int] | None = None,
        limits: Sequence[int] | None = None,
    ) -> Iterator[tuple[int, Generation]]:
        began, weights, asked = time.perf_counter(), self.weights, [self._ids_of(prompt) for prompt in prompts]
        options = {"temperature": settings.temperature, "top_p": settings.top_p, "stop": settings.stop}

        def sample(index: int) -> tuple[list[int], list[float], str]:
            limit = min(limits[index] if limits else settings.max_new_tokens, self.length - len(asked[index]))
            own = {"max_tokens": limit, "seed": seeds[index] % 2**63 if seeds else None}
            return self._client.sample(weights, asked[index], stop_token_ids=self.renderer.stop_ids, **options, **own)

        for index, (ids, log_probs, reason) in self._client.at_once(sample, len(prompts)):
            text = (self.renderer.decode_answer if is_chat(prompts[index]) else self.renderer.decode)(ids)
            text = text[: min((text.index(stop) for stop in settings.stop if stop in text), default=None)]
            seconds = time.perf_counter() - began
            yield index, Generation(text, reason, len(asked[index]), len(ids), seconds, ids, log_probs)

    def _ids_of(self, prompt: Prompt) -> list[int]:
        if len(ids := ids_of(prompt, self.renderer)) >= self.length:
            raise InputError(
                f"A prompt has {len(ids):,} tokens, which leaves no room in the server's {self.length:,}. "
                f"Shorten it. It ends: {self.renderer.decode(ids[-40:])!r}"
            )
        return ids
