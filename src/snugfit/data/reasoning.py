"""Find the reasoning in an answer's <think> tags. Code that only mentions those tags is not taken for reasoning."""

import re

from snugfit.data.examples import Message

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_BLOCK = re.compile(r"\s*(<think>)?(.*?)</think>\n*", re.DOTALL)
_ENDS_IN_STRING = re.compile(r"(?<!\w)[rbf]?'[^']*\Z")
# No chat has this private-use character inside a tag, so hiding the tags can be undone.
_HIDDEN = "think\ue002>"


def with_reasoning(message: Message, thought: str) -> Message:
    """Add reasoning to a message under all of its usual keys, because chat templates differ in which they read."""
    return message | dict.fromkeys(REASONING_KEYS, thought)


def opens_think(prompt: str) -> bool:
    """Return whether the prompt ends with `<think>`, so that the answer starts inside its reasoning."""
    return prompt.rstrip().endswith("<think>")


def split_reasoning(content: str, *, is_open: bool) -> tuple[str, str] | None:
    """Split an answer into its leading reasoning and the text after that. Return None if it has no such reasoning.

    The answer must begin with `<think>`, unless `is_open` says that the prompt already ends with that tag.
    """
    block = _BLOCK.match(content) if "</think>" in content else None
    if not block or not (block[1] or (is_open and "<think>" not in block[2] and not _ends_in_code(block[2]))):
        return None
    return block[2].strip("\n"), content[block.end() :]


def hide_tags(text: str) -> str:
    """Disguise think tags, so that a template does not cut the text at them. `show_tags` undoes this."""
    return text.replace("think>", _HIDDEN)


def show_tags(text: str) -> str:
    return text.replace(_HIDDEN, "think>")


def _ends_in_code(text: str) -> bool:
    """Return whether the text ends inside a code block, a code span, a string or a comment."""
    line = text.rpartition("\n")[2]
    is_quoted = line.count('"') % 2 or line.count("`") % 2 or (line.count("'") % 2 and _ENDS_IN_STRING.search(line))
    return bool(is_quoted or text.count("```") % 2 or re.search(r"(^|\s)(#|//) ", line))
