"""Render chats with a model's chat template, and find which parts of the text are the assistant's answers.

The template needs no `{% generation %}` tags. The prompt for an answer is the preceding chat plus the generation
prompt, exactly as an inference server would write it. The answer is the text that the template adds for that turn. If
the result differs from the template's own rendering of the chat, a warning is recorded.
"""

import json
import re
from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from itertools import islice
from typing import Any

from snugfit.data.adapting import adapted
from snugfit.data.examples import Chat, Message, Tool
from snugfit.data.reasoning import hide_tags, show_tags, with_reasoning
from snugfit.data.rendering_check import check_answer, check_prompt, check_short_turns, lost
from snugfit.data.template_fixes import with_preamble
from snugfit.data.template_probe import ANSWER, ARGUMENT, USER, Switch, TemplateProbe, call_turn, common_prefix_length
from snugfit.data.tokenizing import Piece
from snugfit.data.tool_results import misplaced_results, with_a_result_for_each_call
from snugfit.files.bad_rows import BadRowError

# Each answer needs the whole chat before it rendered again, so the time grows with the square of the number of turns.
_MOST_TURNS = 1000  # not counting tool results

_INDENT = re.compile(r"(?:[ \t]*[\r\n])*([ \t]*)")

FALLBACK_USED = "have tools or a system turn that the chat template cannot express, and are written as plain text"
_REASONING_HIDDEN = "have reasoning that the template hides from later turns; each turn is trained in its own context"
_REASONING_ADDED = "have reasoning that the chat template drops; it is put back before the answer"
_TAGS_KEPT = "have an answer with think tags, at which the chat template would change it; it is trained on as it is"
_INDENT_KEPT = "have an indented answer, which the chat template trims; the indentation is put back"
_OTHER_PROMPT = (
    "have an answer that the chat template does not write after its own generation prompt; "
    "it is trained after that prompt, where a server samples it"
)


class ChatTemplate:
    """Renders chats as `Piece`s of prompt and answer text. `probe` runs the Jinja template and knows its features."""

    def __init__(self, probe: TemplateProbe) -> None:
        self.probe = probe

    @cached_property
    def source_with_fallbacks(self) -> str:
        return with_preamble(self.probe.source, self.probe.supported)

    def prompt(self, messages: list[Message], tools: list[Tool] | None, notes: Counter[str]) -> list[Piece]:
        """Render a chat up to the point where the assistant's next answer begins."""
        return self._lay_out([*messages, {"role": "assistant"}], tools, notes, lambda _: False)[-1]

    def prompt_text(self, messages: list[Message], tools: list[Tool] | None) -> str:
        """Return the text of `prompt` without its checks, whose cost grows with the square of the number of turns."""
        template, shown, tools = self._adapted(messages, tools, Counter())
        return template.render(shown, tools, True)

    def call_text(self, name: str, arguments: dict[str, Any], tools: list[Tool]) -> str:
        turn = call_turn(name)
        turn["tool_calls"][0]["function"]["arguments"] = arguments
        pieces = self.samples(Chat([USER, turn], tools), Counter(), lambda _: False)[-1]
        return "".join(str(piece.content) for piece in pieces if piece.supervised).removesuffix(
            self._end_of(turn, tools)
        )

    def after_calls(self, results: list[tuple[str, str]], tools: list[Tool]) -> Piece:
        """Render the text between a turn of tool calls and the next answer. `results` has (tool name, output) pairs."""
        turn = call_turn(*(name for name, _ in results))
        answers = [
            {"role": "tool", "content": output, "tool_call_id": call["id"], "name": name}
            for (name, output), call in zip(results, turn["tool_calls"], strict=True)
        ]
        text = "".join(str(piece.content) for piece in self.prompt([USER, turn, *answers], tools, Counter()))
        end = self._end_of(turn, tools)
        if end in (after := text.partition(ARGUMENT)[2]):
            return Piece(after.partition(end)[2], after=end)
        # The template writes no end token, so the results begin where the last call closes.
        closing = self.call_text(results[-1][0], {"key": ARGUMENT}, tools).rpartition(ARGUMENT)[2]
        return Piece(text.split(ARGUMENT, len(results))[-1].removeprefix(closing), after=end)

    def samples(self, chat: Chat, notes: Counter[str], is_too_long: Callable[[str], bool]) -> list[list[Piece]]:
        """Render a chat for training, and return a list of pieces for each sample.

        A chat usually gives one sample. It gives several if the template rewrites earlier turns, for example to hide
        their reasoning. The chat so far is rendered again for each answer, which is slow, so rendering stops once
        `is_too_long` is true for a prompt.
        """
        samples = self._lay_out(chat.messages, chat.tools, notes, is_too_long)
        return [pieces for pieces in samples if any(piece.supervised for piece in pieces)]

    def _lay_out(
        self, messages: list[Message], tools: list[Tool] | None, notes: Counter[str], is_too_long: Callable[[str], bool]
    ) -> list[list[Piece]]:
        """Render a chat as samples, each of which is a list of pieces of text that are marked as trained or not.

        A new sample begins wherever the template rewrites earlier turns, for example by hiding their reasoning.
        If the last turn is an assistant turn without `content`, the result ends with the generation prompt for that
        turn.
        """
        template, shown, tools = self._adapted(messages, tools, notes)
        if _misleading_result(shown, template) is not None:
            shown = with_a_result_for_each_call(shown, notes)
            if (index := _misleading_result(shown, template)) is not None:
                raise BadRowError(
                    f"the result in turn {index + 1} would seem to answer another call than its own, because the chat "
                    "template does not say whose a result is. Put the results after their calls, in the same order"
                )
        limit = _turn_limit(shown)
        if limit < len(shown) and not is_too_long(template.render(shown[:limit], tools, True)):
            raise BadRowError(f"the chat is over the limit of {_MOST_TURNS:,} turns; divide it into shorter ones")
        samples: list[list[Piece]] = []
        written = tail = end = ""
        checked, is_over = 0, False
        for index, message in enumerate(shown):
            is_over |= index > limit
            if message["role"] != "assistant" or index == 0 or (is_over and message.get("weight") == 0):
                continue
            # In a prompt that is to be sampled from, the earlier answers are only history.
            remarks = notes if "content" in shown[-1] and message.get("weight") != 0 else Counter()
            switch = self._switch_for(message, remarks)
            prompt = template.render(shown[:index], tools, True, switch)
            if written and prompt.startswith(written):
                check_prompt(prompt[len(written) :], shown[: min(index, limit)], checked)
                samples[-1].append(Piece(prompt[len(written) :], after=end))
            else:
                check_prompt(prompt, shown[: min(index, limit)], tools=tools)
                thoughts = (turn.get("reasoning_content", "").strip() for turn in shown[: min(index, limit)])
                if _REASONING_HIDDEN not in notes and any(thought not in prompt for thought in thoughts):
                    notes[_REASONING_HIDDEN] = 1
                samples.append([Piece(prompt)])
            checked = index + 1
            if index == len(shown) - 1 and not is_over and index > 1 + (shown[0]["role"] == "system"):
                # The probe has tried the simpler chats with texts that cannot be found by chance.
                check_short_turns(shown[:index], partial(template.render, tools=tools, ask=True, switch=switch))
            if "content" not in message:
                return samples
            render = partial(template.render, tools=tools, ask=False, switch=switch)
            end = self._end_of(message, tools)
            answer = self._answer_text(prompt, shown[: index + 1], render, remarks)
            answer, tail = _split_at_end(answer, message["content"], end)
            check_answer(answer, message, index)
            samples[-1].append(Piece(answer, message.get("weight") != 0, after=""))
            written = prompt + answer
            is_over = is_over or (index < len(shown) - 1 and is_too_long(prompt))
            # The last piece must be a trained answer, or the row would count as having none instead of as too long.
            if is_over and samples[-1][-1].supervised:
                break
        if tail:
            samples[-1].append(Piece(tail, after=end))
        return samples

    def _adapted(
        self, messages: list[Message], tools: list[Tool] | None, notes: Counter[str]
    ) -> tuple[TemplateProbe, list[Message], list[Tool] | None]:
        """Return the template that can write this chat, with the messages and the tools in the form that it expects."""
        shown = adapted(messages, self.probe, notes)
        if tools and (defaults := self.probe.tool_defaults):
            tools = [tool | {"function": tool["function"] | defaults | tool["function"]} for tool in tools]
        if self._needs_fallback(shown, tools):
            notes[FALLBACK_USED] = 1
            return self._with_fallbacks, shown, tools
        return self.probe, shown, tools

    def _switch_for(self, message: Message, notes: Counter[str]) -> Switch:
        """Return the template variables that turn thinking on if this answer has reasoning, and off if it has none."""
        if "content" not in message:
            return {}
        thinks = bool(message.get("reasoning_content"))
        switch = (self.probe.thinking_on if thinks else self.probe.thinking_off) or {}
        for name, value in switch.items():
            notes[
                f"have an answer {'with' if thinks else 'without'} reasoning, which is trained after the template's "
                f"prompt for {name}={json.dumps(value)}. To have `generate`, `eval` and exports write that prompt too, "
                f"set chat_template_kwargs.{name}={json.dumps(value)}"
            ] = 1
        return switch

    def _answer_text(
        self, prompt: str, chat: list[Message], render: Callable[[list[Message]], str], notes: Counter[str]
    ) -> str:
        """Return the text that follows `prompt` for the chat's last turn, which is an assistant turn."""
        *history, message = chat
        content, thought = message["content"], message.get("reasoning_content", "")
        whole = render(chat)
        if "think>" in content:
            intact = show_tags(render([*history, message | {"content": hide_tags(content)}]))
            if intact != whole:
                whole = intact
                notes[_TAGS_KEPT] = 1
        is_open = False
        if whole.startswith(prompt):
            answer = whole[len(prompt) :]
        else:
            # The template writes the history differently once there is an answer. A dummy answer shows its start.
            head = render([*history, ANSWER]).rpartition(ANSWER["content"])[0]
            answer = whole[common_prefix_length(whole, head.removesuffix(self.probe.lead)) :]
            is_open = self.probe.opens_reasoning(prompt)
            notes[_OTHER_PROMPT] = 1

        core = content.strip().removeprefix("<think>" if prompt.endswith("<think>") else "")
        start = answer.rfind(core)
        if start < 0:
            raise lost(content, f"turn {len(chat)} (assistant)")
        # Templates that trim would take the indentation off the first line of code.
        if core and content[0].isspace():
            indent = _INDENT.match(content)[1]  # type: ignore[index]
            if not answer.endswith(indent, 0, start):
                answer = answer[:start] + indent + answer[start:]
                notes[_INDENT_KEPT] = 1

        if thought.strip() and self.probe.knows_reasoning:
            # A short thought may also occur in the answer's own text, and then only a rendering without it can tell.
            at, bare = answer.find(thought.strip()), [*history, with_reasoning(message, "")]
            if at >= 0 and (
                thought.strip() not in f"{content}{message.get('tool_calls')}" or render(bare) != render(chat)
            ):
                return answer[at:] if is_open else answer
            opener, closer = self.probe.reasoning_markers
            notes[_REASONING_ADDED] = 1
            return ("" if self.probe.opens_reasoning(prompt) else opener) + thought + closer + answer
        return self.probe.reasoning_markers[1] + answer if is_open else answer

    def _end_of(self, message: Message, tools: list[Tool] | None) -> str:
        has_calls = "tool_calls" in message and not self._has_calls_as_text(message, tools)
        return (self.probe.call_end if has_calls else self.probe.end) or self.probe.eos

    def _needs_fallback(self, messages: list[Message], tools: list[Tool] | None) -> bool:
        """Return whether the chat has tools or a system turn that the template would drop or refuse."""
        can = self.probe.supported
        if messages[0]["role"] == "system":
            has_user = len(messages) > 1 and messages[1]["role"] == "user"
            if not can["system"] or not (has_user or can["system_alone"]):
                return True
        if not self._knows_tools(tools) and (tools or any(message["role"] == "tool" for message in messages)):
            return True
        return any(self._has_calls_as_text(message, tools) for message in messages)

    def _knows_tools(self, tools: list[Tool] | None) -> bool:
        return self.probe.supported["tools" if tools else "tools_without_schemas"]

    def _has_calls_as_text(self, message: Message, tools: list[Tool] | None) -> bool:
        can, calls = self.probe.supported, message.get("tool_calls")
        if not calls:
            return False
        is_too_rich = (message["content"] and not can["text_with_call"]) or (len(calls) > 1 and not can["calls"])
        return bool(is_too_rich) or not self._knows_tools(tools)

    @cached_property
    def _with_fallbacks(self) -> TemplateProbe:
        return self.probe.with_source(self.source_with_fallbacks)


def _misleading_result(messages: list[Message], template: TemplateProbe) -> int | None:
    """Return the index of the first result that would seem to answer another call in this template, or None."""
    found = misplaced_results(messages)
    return next(
        (at for at, shares_name in found if not template.labels_results("f", "f" if shares_name else "g")), None
    )


def _turn_limit(messages: list[Message]) -> int:
    """Return the index of the first turn beyond `_MOST_TURNS`, or `len(messages)`. Tool results are not counted."""
    turns = (index for index, message in enumerate(messages) if message["role"] != "tool")
    return next(islice(turns, _MOST_TURNS, None), len(messages))


def _split_at_end(answer: str, content: str, end: str) -> tuple[str, str]:
    """Return an answer up to and including its end token, and the text that the template writes after that."""
    before, found, tail = answer.rpartition(end)
    if found and content.strip().removeprefix("<think>") in before + end:
        return before + end, tail
    kept = max(len(answer.rstrip()), answer.rfind(content) + len(content) if content else 0)
    return answer[:kept] + end, ""
