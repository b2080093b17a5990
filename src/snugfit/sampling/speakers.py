"""The model's side of an episode: in token ids for a local model or vLLM, and in messages for any other server."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rapidfuzz.distance import Prefix

from snugfit.data.examples import Message, Tool
from snugfit.errors import InputError
from snugfit.files.bad_rows import BadRowError
from snugfit.sampling.remote import ServerSampler
from snugfit.sampling.responses import Response
from snugfit.sampling.sampler import Generation, SamplingSettings, ToolChat
from snugfit.sampling.tool_calls import Call, Turn, read_turn

if TYPE_CHECKING:
    from snugfit.data.rendering import Renderer

# This many tokens at the end of a prompt are searched for a tag that opens the model's reasoning, such as <think>.
OPENING_TOKENS = 24
# Samples one turn, given the token ids before it, a seed and a limit on its tokens.
SampleTurn = Callable[[list[int], int, int], Generation]


@dataclass(frozen=True)
class Opening:
    """How one episode begins."""

    messages: list[Message]
    tools: list[Tool]
    limit: int  # on the tokens after the prompt, with the tools' output
    seed_of: Callable[[int], int]  # from the number of a turn, counted from 0


class TokenSpeaker:
    """Samples turns as token ids, and records them in `response`, whose `prompt` must be the opening's ids.

    A turn's ids stay as they were sampled, and the tools' output follows them. Only if the chat template would rewrite
    an earlier turn is the chat rendered again, as a server would render it, and that begins a new branch.
    """

    def __init__(self, sample: SampleTurn, renderer: "Renderer", opening: Opening, response: Response) -> None:
        self._sample, self._renderer, self._opening, self._response = sample, renderer, opening, response
        self._turns = 0
        self._rendered = renderer.prompt_text(opening.messages, opening.tools)

    def speak(self) -> Turn:
        branch = self._response.branches[-1]
        context = branch.prompt + branch.ids
        generation = self._sample(context, self._opening.seed_of(self._turns), self._room(len(context)))
        self._turns += 1
        for response in {self._response, branch}:
            response.add_sampled(generation)
        text = self._renderer.decode_answer(generation.ids)
        if generation.finish_reason == "length":
            return Turn(text, text, finish_reason="length")
        return read_turn(text, self._opening.tools, self._renderer.decode(context[-OPENING_TOKENS:]))

    def hear(self, messages: Sequence[Message], results: int) -> bool:
        whole, branch = self._response, self._response.branches[-1]
        outputs = [(result["name"], result["content"]) for result in messages[-results:]]
        added = self._renderer.result_ids(outputs, self._opening.tools)
        rewritten = self._rewritten(messages, reasoning=messages[-results - 1].get("reasoning_content", ""))
        length = len(rewritten) if rewritten else len(branch.prompt) + len(branch.ids) + len(added)
        if self._room(length, len(added)) < 1:
            return False
        if rewritten:
            whole.forks = whole.forks or [Response(whole.prompt, whole.ids[:], whole.sampled[:], whole.log_probs[:])]
            shared = Prefix.similarity(whole.prompt, rewritten)
            whole.forks.append(Response(rewritten[:shared]))
            whole.forks[-1].add_read(rewritten[shared:])
        elif branch is not whole:
            branch.add_read(added)
        whole.add_read(added)
        return True

    def _room(self, length: int, added: int = 0) -> int:
        """Return the tokens that are left for a turn after a context of `length`, once `added` more have been read."""
        return self._opening.limit - max(len(self._response.ids) + added, length - len(self._response.prompt))

    def _rewritten(self, messages: Sequence[Message], reasoning: str) -> list[int] | None:
        """Return the ids of the next turn's prompt if the template has changed anything before the tools' output."""
        before = self._rendered
        with suppress(BadRowError):  # A turn that the template refuses stays as the model wrote it.
            now = self._rendered = self._renderer.prompt_text([*self._opening.messages, *messages], self._opening.tools)
            if not now.startswith(before) or reasoning.strip() not in now[len(before) :]:
                return self._renderer.rendered_ids(now)
        return None


def check_tools(schemas: list[Tool], renderer: "Renderer") -> None:
    """Refuse a model whose chat template writes tool calls in a form that snugfit cannot parse."""
    name = schemas[0]["function"]["name"]
    written = renderer.call_text(name, {"probe": "value"}, schemas)
    if read_turn(written, schemas).calls != [Call(name, {"probe": "value"})]:
        raise InputError(
            f"This model's chat template writes tool calls in a form that snugfit cannot read: {written!r}. "
            "Set `chat_template` to one that writes them as JSON in <tool_call> tags, or leave the tools out."
        )


class ChatSpeaker:
    """Asks a server for each turn, through the `tools` of its chat API."""

    def __init__(self, server: ServerSampler, settings: SamplingSettings, opening: Opening) -> None:
        self._server, self._settings, self._opening = server, settings, opening
        self._sent = list(opening.messages)
        self._turns, self._used, self._prompt_tokens = 0, 0, 0
        self._own_message: Message | None = None

    def speak(self) -> Turn:
        settings = replace(self._settings, max_new_tokens=self._opening.limit - self._used)
        chat = ToolChat(list(self._sent), self._opening.tools)
        generation = self._server.answer(chat, settings, self._opening.seed_of(self._turns))
        self._turns += 1
        self._count(generation)
        reason, text = generation.finish_reason, generation.text
        if reason != "stop":
            # An episode that has outgrown the server's context is cut off. What it has done so far is still judged.
            if reason == "too_long":
                reason = "length" if self._turns > 1 else "refused"
            return Turn(text, text, generation.reasoning, finish_reason=reason)
        turn = read_turn(text, self._opening.tools, calls=generation.message.get("tool_calls"))
        # A server gets its own message back, since some sign their reasoning. Most refuse a malformed call, though.
        is_sound = generation.message.get("tool_calls") and all(call.name for call in turn.calls)
        self._own_message = generation.message if is_sound else None
        return replace(turn, reasoning=generation.reasoning or turn.reasoning)

    def hear(self, messages: Sequence[Message], results: int) -> bool:
        turn = self._own_message or self._as_sent(messages[-results - 1])
        self._sent.append(turn)
        for call, result in zip(turn["tool_calls"], messages[-results:], strict=True):
            call_id = call.get("id") or result["tool_call_id"]
            self._sent.append({"role": "tool", "tool_call_id": call_id, "content": result["content"]})
        return self._used < self._opening.limit

    def _count(self, generation: Generation) -> None:
        """Update the tokens used. The server counts the tools' output only as a part of the next turn's prompt."""
        self._prompt_tokens = self._prompt_tokens or generation.prompt_tokens or 0
        read = (generation.prompt_tokens or 0) - self._prompt_tokens
        self._used = max(self._used, read) + (generation.completion_tokens or 0)

    def _as_sent(self, message: Message) -> Message:
        calls = message["tool_calls"]
        if self._server.takes_arguments_as_text:
            calls = [
                call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
                for call in calls
            ]
        return {"role": "assistant", "content": message["content"], "tool_calls": calls}
