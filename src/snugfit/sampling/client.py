"""`Client` is the public way to generate text from a local model or from one behind a server."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from snugfit.errors import InputError
from snugfit.recipe.secret_values import as_trained
from snugfit.runs import ModelSource, find_loadable
from snugfit.sampling.remote import OllamaSampler, OpenAISampler
from snugfit.sampling.sampler import Gap, Generation, Message, OnText, Prompt, Sampler, SamplingSettings, with_system

if TYPE_CHECKING:
    from snugfit.data.rendering import Renderer

_SERVERS: dict[str, type[OllamaSampler | OpenAISampler]] = {"ollama": OllamaSampler, "openai": OpenAISampler}


def is_served(model: str | os.PathLike[str]) -> bool:
    kind, colon, _ = str(model).partition(":")
    return bool(colon) and kind in _SERVERS


def system_prompt_of(source: ModelSource) -> str | None:
    """Return the system prompt that a run's model was trained with, or None if `source` is not a run."""
    if not source.run:
        return None
    data = source.run.recipe().data
    return as_trained(data.system, data)


class Client:
    """Generate text from `model`: a run folder, a model folder, a Hub id, ollama:NAME, or openai:NAME with `base_url`.

    `system` is the system prompt for chats that have none; for a run, it defaults to the one used in training.
    `batch_size` is how many answers are sampled at once. `timeout` is how many seconds a server may stay silent. A
    local model's weights are loaded when the first answer is asked for. `chat_template_kwargs` are variables for a
    local model's chat template; a run and its exports have those of the training already.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        base_url: str | None = None,
        system: str | None = None,
        batch_size: int | None = None,
        timeout: float = 600,
        trust_remote_code: bool = False,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self.model, self.system, self.chat_template_kwargs = str(model), system, chat_template_kwargs
        self.source: ModelSource | None = None
        self._server: OllamaSampler | OpenAISampler | None = None
        self._batch_size = batch_size
        if batch_size is not None and batch_size < 1:
            raise InputError(f"The batch size is {batch_size}. Give 1 or more.")
        if is_served(model):
            kind, _, name = self.model.partition(":")
            if not name:
                raise InputError(f"{model} names no model. Write {kind}:NAME.")
            if chat_template_kwargs:
                raise InputError(f"{model} renders chats itself. Set `chat_template_kwargs` on the server instead.")
            self._server = _SERVERS[kind](name, base_url, concurrency=batch_size or 4, timeout=timeout)
        elif base_url:
            raise InputError(f"--base-url is for a model behind a server. Write openai:{model} or ollama:{model}.")
        else:
            self.source = find_loadable(self.model, trust_remote_code=trust_remote_code)
            if system is None:
                self.system = system_prompt_of(self.source)

    @property
    def url(self) -> str | None:
        return self._server.url if self._server else None

    @cached_property
    def renderer(self) -> "Renderer | None":
        """Return the local model's tokenizer and chat template, or None for a server, which renders chats itself."""
        if self.source is None:
            return None
        from snugfit.data.rendering import load_renderer

        return load_renderer(
            self.source.tokenizer,
            chat_template_kwargs=self.chat_template_kwargs,
            trust_remote_code=self.source.trust_remote_code,
        )

    @cached_property
    def sampler(self) -> Sampler:
        """Return the sampler that writes the answers. For a local model, the first use loads its weights."""
        if self._server:
            return self._server
        from snugfit.model.loading import load_for_inference
        from snugfit.sampling.local import LocalSampler

        assert self.source and self.renderer
        model, seed = load_for_inference(self.source), int.from_bytes(os.urandom(7))
        return LocalSampler(model, self.renderer, batch_size=self._batch_size or 32, seed=seed)

    def check(self, prompt: Prompt) -> None:
        """Raise an error now, before any long work, if the model or its server cannot be found.

        No weights are loaded here. A server is tested by asking it for one token after `prompt`.
        """
        if self._server:
            self._server.check(prompt)
        else:
            _ = self.renderer

    def generate(
        self,
        prompt: str,
        *,
        raw: bool = False,
        suffix: str | None = None,
        max_new_tokens: int = 512,
        temperature: float = 0.0,
        top_p: float = 1.0,
        stop: str | Sequence[str] = (),
        seed: int | None = None,
        on_text: OnText | None = None,
    ) -> Generation:
        """Generate the model's answer to `prompt`, which is sent as a user's message in a chat.

        With `raw`, the model continues `prompt` as plain text instead. With `suffix`, it writes the text that belongs
        between `prompt` and `suffix`.
        """
        asked: Prompt
        if suffix is not None:
            asked = Gap(prompt, suffix)
        elif not prompt:
            raise InputError("The prompt is empty. Give the model something to answer.")
        else:
            asked = prompt if raw else with_system([{"role": "user", "content": prompt}], self.system)
        settings = SamplingSettings(max_new_tokens, temperature, top_p, _as_tuple(stop))
        return self.sampler.complete(asked, settings, seed, on_text)

    def chat(
        self,
        messages: Sequence[Message],
        *,
        max_new_tokens: int = 512,
        temperature: float = 0.0,
        top_p: float = 1.0,
        stop: str | Sequence[str] = (),
        seed: int | None = None,
        on_text: OnText | None = None,
    ) -> Generation:
        """Return the assistant's next turn in a chat."""
        if not messages or not all(isinstance(message, dict) and "role" in message for message in messages):
            raise InputError('A chat is a list of messages, such as [{"role": "user", "content": "Hello"}].')
        settings = SamplingSettings(max_new_tokens, temperature, top_p, _as_tuple(stop))
        return self.sampler.complete(with_system(messages, self.system), settings, seed, on_text)


def _as_tuple(stop: str | Sequence[str]) -> tuple[str, ...]:
    return (stop,) if isinstance(stop, str) else tuple(stop)
