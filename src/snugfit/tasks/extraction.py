"""Find the code in a model's answer. It is chosen from the text alone, never by trying the tests."""

import re
import textwrap

from snugfit.syntax.markdown import fenced_blocks, loosely_fenced_blocks
from snugfit.tasks.gaps import fitted
from snugfit.tasks.languages import language_named
from snugfit.tasks.program_answers import as_written, program_in
from snugfit.tasks.python_source import parse
from snugfit.tasks.query_answers import query_in
from snugfit.tasks.stubs import with_stub
from snugfit.tasks.task import Command, Edit, Exact, ProjectTests, Query, Task, UserCheck

# The look-aheads keep these patterns from matching a token inside a string literal.
_END_TOKEN = re.compile(
    r"(<[|\uff5c][\w\u2581]+[|\uff5c]>|</s>|<eos>|<end_of_turn>|<file_sep>)(?=[ \t]*(\n|\Z|<\||</s>\s*\Z))"
)
_THINKING = re.compile(
    r"\A(?:.*?(?:</think>|\[/THINK\]|<channel\|>)|\s*<(thinking|reasoning)>.*?</\1>)(?![\"'])", re.DOTALL
)
_BEFORE_FINAL_CHANNEL = re.compile(r"\A(<\|channel\|>.*?)??<\|channel\|>final<\|message\|>", re.DOTALL)  # gpt-oss
_THINKING_STARTS = ("<think>", "<thinking>", "<reasoning>", "[THINK]", "<|channel>thought", "<|channel|>analysis")
# Prompts for reinforcement learning often ask for the answer between such tags. In a string, they are only text.
_ANSWER_OPENS = re.compile(r"(?:^|(?<=[>.:!]))[ \t]{0,3}<(answer|final_answer|solution)>", re.IGNORECASE | re.MULTILINE)


def extract_code(answer: str, task: Task) -> str:
    """Return the part of a model's answer that is to be checked: a program, a query, a file, a diff or a text."""
    if isinstance(task.check, Edit):  # As in Zed, an empty answer changes nothing.
        return re.split("|".join(map(re.escape, Edit.STOPS)), answer)[0] or task.check.current
    if isinstance(task.check, ProjectTests) and answer.startswith("diff --git ") and answer.endswith("\n"):
        return answer  # These are an agent's changes, in which every character counts.
    text = _without_markup(answer)
    if isinstance(task.check, UserCheck):
        return text
    if not text.strip():
        return ""
    if task.suffix is not None or isinstance(task.check, Exact | Command | ProjectTests):
        return code_from(_text_or_block(text, task), task)
    text = _between_answer_tags(text)
    return query_in(text) if isinstance(task.check, Query) else program_in(text, task)


def code_from(code: str, task: Task) -> str:
    """Return `code`, a model's answer without prose or Markdown fences, joined with any code that the task supplies.

    A task may supply the start of a function for the model to finish (`task.stub`). A fill-in-the-middle task supplies
    the code before and after the answer.
    """
    if isinstance(task.check, Exact | UserCheck):
        return code
    if task.suffix is not None:
        return fitted(code, task) if isinstance(task.check, Command) else task.prompt + fitted(code, task) + task.suffix
    if task.stub and code:
        return (
            as_written(code, task) or code if task.language == "python" else with_stub(code, task.stub, task.language)
        )
    return code


def _text_or_block(text: str, task: Task) -> str:
    """Return the file, the diff or the text of a gap that an answer gives, either as it is or in a code block."""
    is_diff = isinstance(task.check, ProjectTests) or (isinstance(task.check, Command) and not task.check.answer_file)
    starts_with_fence = text.lstrip().startswith(("```", "~~~"))
    if is_diff:
        is_bare = text.lstrip().startswith(("diff ", "--- "))
    else:
        is_bare = "```" in (task.reference or "") or (task.language == "python" and parse(text) is not None)
    if is_bare or (task.suffix is not None and not starts_with_fence):
        return text
    blocks = fenced_blocks(text)
    if not (blocks and blocks[-1].is_closed):
        blocks = loosely_fenced_blocks(text)
    lead = text.partition("```")[0]
    if not blocks or (text.count("```") == 1 and not blocks[0].tag and lead.strip()[-1:] not in ":"):
        return lead if blocks else text  # The model continued code that it took to be in a fence, and closed that.
    tags = ("diff", "patch") if is_diff else (task.language,)
    codes = [block.code for block in blocks if language_named(block.tag) in tags]
    codes = codes or [block.code for block in blocks if not block.tag] or [blocks[0].code]
    if is_diff:
        return "".join(codes)
    if task.suffix is not None:
        return codes[-1].removesuffix("\n")
    # A whole file is longer than the examples beside it, and a correction of it is about as long.
    longest = 0 if isinstance(task.check, Exact) else max(map(len, codes))
    return textwrap.dedent(next(code for code in reversed(codes) if 2 * len(code) >= longest))


def _between_answer_tags(text: str) -> str:
    """Return what stands between the last pair of tags such as `<answer>`, or all of `text` if it has none."""
    openings = list(_ANSWER_OPENS.finditer(text))
    if not openings or text.count("```", 0, openings[-1].start()) % 2 or parse(text):
        return text
    inside = text[openings[-1].end() :]
    end = inside.rfind(f"</{openings[-1][1]}>")
    return inside[:end] if end >= 0 else inside


def without_reasoning(answer: str) -> str:
    """Remove the reasoning that a model's answer begins with, such as a `<think>` block."""
    return _THINKING.sub("", _BEFORE_FINAL_CHANNEL.sub("", answer))


def is_unfinished_reasoning(answer: str) -> bool:
    """Return whether an answer opens its reasoning with a tag, and ends before closing it."""
    return without_reasoning(answer).lstrip().startswith(_THINKING_STARTS)


def _without_markup(answer: str) -> str:
    """Return a model's answer without its reasoning, and cut off at the first end-of-text token, such as `</s>`."""
    text = _BEFORE_FINAL_CHANNEL.sub("", answer.replace("\r\n", "\n"))
    if end := _END_TOKEN.search(text):
        text = text[: end.start()]
    text = _THINKING.sub("", text)
    # Reasoning that was cut off contains drafts, not an answer.
    return "" if text.lstrip().startswith(_THINKING_STARTS) else text
