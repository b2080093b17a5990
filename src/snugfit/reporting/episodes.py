"""Turn an episode's chat messages into the texts with which the report shows it, turn by turn."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

_MOST_SHOWN = 120  # Of a longer episode, the page has the start and the end.


@dataclass(frozen=True)
class Turn:
    """One part of an episode: what the model thought, said or called, or what a tool returned."""

    label: str
    text: str
    kind: Literal["reasoning", "said", "call", "output"]


def turns_of(messages: Any) -> list[Turn]:
    """Return the parts of an episode. There are none if `messages` is missing, damaged, or a plain answer."""
    try:
        turns = list(_parts(messages))
    except (AttributeError, KeyError, TypeError):
        return []
    if all(turn.kind != "call" for turn in turns):
        return []
    if (left_out := len(turns) - _MOST_SHOWN) > 0:
        half = _MOST_SHOWN // 2
        turns[half:-half] = [Turn("…", f"[… {left_out:,} parts are left out …]", "output")]
    return turns


def _parts(messages: list[dict[str, Any]]) -> Iterator[Turn]:
    number = 0
    for message in messages:
        content = _as_text(message.get("content") or "")
        if message["role"] != "assistant":
            yield Turn("Output", content or "(none)", "output")
            continue
        number += 1
        if reasoning := message.get("reasoning_content"):
            yield Turn(f"Turn {number}: reasoning", _as_text(reasoning), "reasoning")
        calls = message.get("tool_calls") or ()
        if content.strip() or not calls:
            yield Turn(f"Turn {number}", content, "said")
        for call in calls:
            yield Turn(f"Turn {number}: {call['function']['name']}", _arguments(call["function"]["arguments"]), "call")


def _arguments(arguments: Any) -> str:
    """Return a call's arguments without the escapes of JSON. A single one, such as a command, needs no name."""
    try:
        values = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        values = arguments
    if not isinstance(values, dict):
        return _as_text(arguments)
    if len(values) == 1:
        return _as_text(*values.values())
    return "\n".join(f"{name}: {_as_text(value)}" for name, value in values.items())


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
