"""Find keys, tokens and passwords in source files and in rows. Nothing is ever checked over the network."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from snugfit.data.examples import Chat, Text
from snugfit.files.redacting import redact_text as redact_text

REDACTED = "REDACTED"


@dataclass(frozen=True)
class _SecretKind:
    """One kind of secret. If its pattern has a group, only that group is the secret.

    Every match contains one of the `hints`. Looking for those first is many times as fast as running the pattern.
    """

    name: str
    hints: tuple[str, ...]
    pattern: re.Pattern[str]


def _kind(name: str, hints: str, pattern: str) -> _SecretKind:
    return _SecretKind(name, tuple(hints.split()), re.compile(pattern))


_KINDS = (
    _kind(
        "a private key",
        "-----BEGIN",
        # The key ends with its END line. If it was cut short, it ends with its last line of base64.
        r"-----BEGIN [A-Z ]*PRIVATE KEY"
        r"(?:(?:(?!-----BEGIN)[\s\S])*?-----END [A-Z ]*-----|[A-Z ]*-*(?:\s+[A-Za-z0-9+/=]{16,})*)",
    ),
    _kind("an AWS access key", "AKIA ASIA", r"\b(?:AKIA|ASIA)[0-9A-Z]{16}"),
    _kind("a GitHub token", "ghp_ gho_ ghu_ ghs_ ghr_ _pat_", r"\b(?:gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,})"),
    _kind("a GitLab token", "glpat-", r"\bglpat-[\w-]{20,}"),
    _kind("a Hugging Face token", "hf_", r"\bhf_[A-Za-z0-9]{30,}"),
    _kind("an OpenAI or Anthropic key", "sk-", r"\bsk-(?:(?:proj-|ant-)[\w-]{20,}|[A-Za-z0-9]{20,})"),
    _kind("a Stripe key", "k_live_", r"\b[sr]k_live_\w{16,}"),
    _kind("a Slack token", "xox", r"\bxox[abprs]-[\w-]{10,}"),
    _kind("a Google API key", "AIza", r"\bAIza[\w-]{35}"),
    _kind("an npm or PyPI token", "npm_ pypi-", r"\b(?:npm_[A-Za-z0-9]{36}|pypi-[\w-]{50,})"),
    _kind("a JSON web token", ".eyJ", r"\beyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{10,}"),
    _kind("a password in a URL", "://", r"://[\w.-]+:(?=[^\s@/]*\d)([^\s@/${<]{8,})@"),
)
_ASSIGNED = _kind(
    "a key or password given to a name such as api_key",
    "",
    r"""(?i:(?:api_?key|secret|token|password|access_?key)["']?\s*[:=]\s*)["'](?=[\w+/=-]*\d)([\w+/=-]{20,})["']""",
)
_LONG_QUOTED_VALUE = re.compile(r"""["'][\w+/=-]{20,}+["']""")  # This is the hint for `_ASSIGNED`.
_HINTS = tuple(hint for kind in _KINDS for hint in kind.hints)


def holds_secret(text: str) -> bool:
    return any(kind.pattern.search(text) for kind in _likely_kinds(text))


def secrets_in(example: Chat | Text) -> dict[str, str]:
    """Return the kinds of secret that an example seems to hold, each with the part of the row that has it first."""
    if isinstance(example, Text):
        parts: list[tuple[str, Any]] = [("the text", example.text)]
    elif not holds_secret(_searchable([example.messages, example.tools, example.rejected])):
        return {}
    else:
        parts = [(f"turn {number} ({turn['role']})", turn) for number, turn in enumerate(example.messages, start=1)]
        parts += [("the tools", example.tools), ("the rejected answer", example.rejected)]
    found: dict[str, str] = {}
    for name, part in parts:
        for kind in _likely_kinds(text := _searchable(part)):
            if kind.pattern.search(text):
                found.setdefault(kind.name, name)
    return found


def redacted(example: Chat | Text) -> Chat | Text:
    """Return a copy of an example in which the word REDACTED stands in place of each secret."""
    return replace(example, **{entry.name: _redacted(getattr(example, entry.name)) for entry in fields(example)})


def _likely_kinds(text: str) -> list[_SecretKind]:
    has_hint = any(map(text.__contains__, _HINTS))
    kinds = [kind for kind in _KINDS if any(map(text.__contains__, kind.hints))] if has_hint else []
    return [*kinds, _ASSIGNED] if _LONG_QUOTED_VALUE.search(text) else kinds


def _searchable(value: Any) -> str:
    """Join all the text in a value. A tool's output is often JSON, whose escaped line breaks must end a word too."""
    return "\0 ".join(_texts(value)).replace("\\n", "  ").replace("\\t", "  ")


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if isinstance(item, str):
                yield f'{key}="{item}"'  # A tool's argument may be known for a secret only by its name.
            else:
                yield from _texts(item)


def _redacted(value: Any, key: str = "") -> Any:
    """Replace the secrets in all the text of a value. `key` is the value's name in the object that holds it."""
    if isinstance(value, list):
        return [_redacted(item) for item in value]
    if isinstance(value, dict):
        return type(value)({name: _redacted(item, name) for name, item in value.items()})
    if not isinstance(value, str):
        return value
    name = f'{key}="' if not holds_secret(key) else '"'
    text = f'{name}{value}"'
    for kind in _likely_kinds(_searchable(text)):
        kept, end = [], 0
        for match in kind.pattern.finditer(_searchable(text)):
            kept.append(text[end : match.start(kind.pattern.groups)])
            end = match.end(kind.pattern.groups)
        text = REDACTED.join([*kept, text[end:]])
    return text[len(name) : -1]
