"""Parse the tool calls in a model's output, with transformers' response parser and a description of each format."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from snugfit.data.examples import Message, Tool

_OPEN_REASONING = re.compile(r"(<think>|<\|channel>thought)\s*\Z")
_LENIENT = {"allow_non_json": True}
_NAME = r"(?P<name>[\w.-]+)"


def _calls(opens: str, closes: str, content: str, **options: Any) -> dict[str, Any]:
    """Describe one model family's format for tool calls, as a rule for transformers' response parser.

    The format must give the tool's name and then its arguments. `opens` and `closes` are regular expressions for the
    start and end of a call. `content` names the arguments' syntax, such as "json".
    """
    call = {"function": {"name": "{name}", "arguments": "{content}"}}
    where = {"open_pattern": opens, "close_pattern": closes, "repeats": True}
    return where | {"content": content, "content_args": options, "transform": call}


_NAMED_CALLS = {
    # The formats of Qwen3-Coder, Qwen3.5 and GLM write every value as text. The tool's schema supplies the types.
    "qwen": _calls(
        r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        "</tool_call>",
        "xml-inline",
        tag_pattern=r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    "glm": _calls(
        rf"<tool_call>{_NAME}\s*(?=<arg_key>|</tool_call>)",
        "</tool_call>",
        "xml-inline",
        tag_pattern=r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    "gemma": _calls(
        rf"<\|tool_call>call:{_NAME}",
        r"<tool_call\|>",
        "json",
        string_delims=[['<|"|>', '<|"|>']],
        unquoted_keys=True,
        **_LENIENT,
    ),
    # The chat template puts the tool's name before the channel, but the model may put it after. Both are read.
    "gpt_oss": _calls(
        rf"to=functions\.{_NAME}(?:<\|channel\|>|<\|constrain\|>|[\w ])*<\|message\|>",
        r"<\|call\|>",
        "json",
        **_LENIENT,
    ),
    "devstral": _calls(rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]", r"(?=\[TOOL_CALLS\])", "json", **_LENIENT),
}
_RESPONSE = {
    "start_anchor_pattern": r"\A",
    "fields": {
        "reasoning": {
            "open_pattern": r"\A\s*(?:<think>|\[THINK\]|<\|channel>thought)",
            "close_pattern": r"</think>|\[/THINK\]|<channel\|>",
        },
        "content": {},
        **_NAMED_CALLS,
        # This is the JSON of Qwen2.5, Qwen3, Hermes and snugfit's fallback, or else a call that is malformed.
        "tagged": {"open": "<tool_call>", "close": "</tool_call>", "repeats": True},
        # Llama 3 and older Mistral models write JSON as the whole answer.
        "bare": {"open_pattern": r'(?<=\A|</think>)\s*(?:<\|python_tag\|>|\[TOOL_CALLS\])?\s*(?=\[?\s*\{\s*"name")'},
    },
}


@dataclass(frozen=True)
class Call:
    """One tool call that the model made."""

    name: str | None  # None for a call that cannot be read
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Turn:
    """One turn of the model's. `text` is all that it wrote, and `content` is that without its reasoning and calls."""

    text: str
    content: str
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    finish_reason: str = "stop"

    def as_message(self, number: int) -> Message:
        """Return the turn as a chat message. Its `number` in the episode gives its calls their ids."""
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        for index, call in enumerate(self.calls):
            function = {"name": call.name or "unknown", "arguments": call.arguments}
            # Mistral accepts only ids of nine letters and digits.
            made = {"id": f"c{number:04}n{index:03}", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(made)
        if any(call.name is None for call in self.calls):
            message["weight"] = 0  # A malformed call must not be trained on.
        return message


def read_turn(text: str, schemas: list[Tool], prompt: str = "", calls: Any = None) -> Turn:
    """Divide the model's output `text` into reasoning, content and tool calls. A call inside reasoning is ignored.

    `schemas` describe the available tools. `prompt` is the end of the preceding text. If it ends with a tag such as
    <think>, then `text` starts inside the reasoning. `calls` are those that a server has already taken out of `text`.
    """
    from transformers.utils.chat_parsing import parse_response

    opened = _OPEN_REASONING.search(prompt)
    try:
        found = parse_response((opened[0] if opened else "") + text, _RESPONSE, prefix="", tools=list(schemas))
    except (ValueError, RecursionError):
        return Turn(text, text, calls=[Call(None)])
    made = [_from_server(call) for call in calls] if calls else _calls_in(found, schemas)
    reasoning, content = found.get("reasoning", ""), found.get("content", "")
    if not made:  # The parser trims text, and sets aside JSON that might have been a call.
        content = (content + found.get("bare", "")) if reasoning else text
    elif not calls and any(call.name is None for call in made):
        reasoning, content = "", text
    return Turn(text, content, reasoning, made)


def _calls_in(found: dict[str, Any], schemas: list[Tool]) -> list[Call]:
    calls = [_as_call(call["function"]) for name in _NAMED_CALLS for call in found.get(name, [])]
    calls += [call for body in found.get("tagged", []) for call in _from_json(body)]
    bare = _from_json(found["bare"]) if "bare" in found else []
    # Without a marker the answer may be ordinary JSON, so it counts as a call only if it names a tool.
    names = {schema["function"]["name"] for schema in schemas}
    return calls or (bare if any(call.name in names for call in bare) else [])


def _from_server(call: Any) -> Call:
    """Read one of a server's `tool_calls`. OpenAI gives the arguments as JSON text, and Ollama as an object."""
    try:
        name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
        arguments = json.loads(arguments, strict=False) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError, LookupError, TypeError):
        return Call(None)
    return _as_call({"name": name, "arguments": arguments})


def _from_json(text: str) -> list[Call]:
    """Parse JSON that holds one tool call or a list of them. Unlike transformers, it allows line breaks in strings."""
    try:
        value = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return [Call(None)]
    return [_as_call(given) for given in (value if isinstance(value, list) and value else [value])]


def _as_call(given: Any) -> Call:
    """Turn a parsed JSON object with a name and arguments into a `Call`. Anything else gives a `Call` with no name."""
    arguments = given.get("arguments", given.get("parameters", {})) if isinstance(given, dict) else None
    if isinstance(arguments, dict) and isinstance(given.get("name"), str):
        return Call(given["name"], arguments)
    return Call(None)
