"""Find the code in a model's answer. It is chosen from the text alone, never by trying the tests."""

import re
import textwrap

from snugfit.tasks.gaps import fitted
from snugfit.tasks.languages import LANGUAGES, code_only, language_named
from snugfit.tasks.programs import defines, open_function, with_stub
from snugfit.tasks.python_answers import python_program
from snugfit.tasks.python_source import parse
from snugfit.tasks.task import Command, Exact, Kernel, ProgramTests, Query, Stdio, Task, Tests, UserCheck

# The look-aheads keep these patterns from matching a token inside a string literal.
_END_TOKEN = re.compile(
    r"(<[|\uff5c][\w\u2581]+[|\uff5c]>|</s>|<eos>|<end_of_turn>|<file_sep>)(?=[ \t]*(\n|\Z|<\||</s>\s*\Z))"
)
_THINKING = re.compile(r"\A.*?(</think>|\[/THINK\]|<channel\|>)(?![\"'])", re.DOTALL)
_BEFORE_FINAL_CHANNEL = re.compile(r"\A(<\|channel\|>.*?)??<\|channel\|>final<\|message\|>", re.DOTALL)  # gpt-oss
_THINKING_STARTS = ("<think>", "[THINK]", "<|channel>thought", "<|channel|>analysis")
_FENCED = re.compile(
    r"(?P<fence>`{3,}|^~{3,})[ \t]*(?P<language>[\w+#-]*)[^\n`]*\n"
    r"(?P<code>.*?)(?:^[ \t]*(?P=fence)|(?P=fence)[ \t]*$|\Z)",
    re.DOTALL | re.MULTILINE,
)
_CODELLAMA_FENCE = re.compile(r"^ ?\[/?PYTHON\]$", re.MULTILINE)
# In prose these words begin with at most one capital.
_SQL_STATEMENTS = re.compile(
    r"^[ \t]*(?:(?:SELECT|WITH|INSERT|UPDATE|DELETE|CREATE|select|with|insert|update|delete|create)\b"
    r"(?:'[^']*'|[^;])*(?:;\s*|\Z))+",
    re.MULTILINE,
)


def extract_code(answer: str, task: Task) -> str:
    """Return the part of a model's answer that is to be checked: a program, a query, a file, a diff or a text."""
    text = _without_markup(answer)
    if isinstance(task.check, UserCheck):
        return text
    if not text.strip():
        return ""
    if task.suffix is None and task.language == "python" and isinstance(task.check, Tests | Stdio | Kernel):
        blocks = [
            match["code"] for match in _FENCED.finditer(text) if language_named(match["language"]) in ("", "python")
        ]
        return python_program(text, [block for block in blocks if block.strip()], task)
    return code_from(_chosen_block(text, task), task)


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
            python_program(code, [], task) if task.language == "python" else with_stub(code, task.stub, task.language)
        )
    return code


def _chosen_block(text: str, task: Task) -> str:
    """Return the Markdown code block in `text` that answers the task, or the text itself if it has no code blocks."""
    # A fence that does not begin its line is inside a comment or a string.
    fences = [match for match in _FENCED.finditer(text) if not text[: match.start()].rpartition("\n")[2].strip()]
    is_diff = isinstance(task.check, Command) and not task.check.answer_file
    is_raw = parse(text) if task.language == "python" and not is_diff else None
    if not fences or is_raw or "```" in (task.reference or "") or (task.suffix is not None and fences[0].start()):
        statements = _SQL_STATEMENTS.search(text) if isinstance(task.check, Query) and task.suffix is None else None
        return statements[0] if statements else text
    if text.count("```") == 1 and not fences[0]["language"] and text[: fences[0].start()].strip()[-1:] not in ":":
        return text[: fences[0].start()]  # The model continued code that it took to be in a fence, and closed that.
    tags = ("diff", "patch") if is_diff else (task.language,)
    blocks = [match["code"] for match in fences if language_named(match["language"]) in tags]
    blocks = blocks or [match["code"] for match in fences if not match["language"]] or [fences[0]["code"]]
    if is_diff:
        return "".join(blocks)
    if task.suffix is not None:
        return blocks[-1].removesuffix("\n")
    chosen = max(reversed(blocks), key=lambda block: _fitness(block, task))
    helpers = (
        _helper_blocks(chosen, blocks, task.language) if isinstance(task.check, ProgramTests) and not task.stub else []
    )
    return "\n".join(map(textwrap.dedent, [*helpers, chosen]))


def _helper_blocks(chosen: str, blocks: list[str], language: str) -> list[str]:
    """Return those of an answer's code `blocks` that define a function which the `chosen` block calls but lacks."""
    code = code_only(chosen, language)
    called = set(re.findall(r"(?<![\w.])(\w+)\s*\(", code)) - {"main"}
    own = {name for name in called if defines(code, name)}
    others = [(block, code_only(block, language)) for block in blocks if block != chosen]
    defined = [(block, {name for name in called if defines(other, name)}) for block, other in others]
    return [block for block, names in defined if names and not names & own]


def _fitness(block: str, task: Task) -> int:
    """Score how likely a code block is to be the answer rather than an example. A higher score is more likely."""
    if isinstance(task.check, ProgramTests):
        code = code_only(block, task.language)
        wanted = (
            {open_function(task.stub, task.language)} if task.stub else _undefined_in(task.check.source, task.language)
        )
        return sum(defines(code, name) for name in wanted & set(re.findall(r"\w+", code)) - {"main"} if name)
    if isinstance(task.check, Query):
        return bool(re.search(r"\bselect\b", block, re.IGNORECASE))
    if isinstance(task.check, Stdio) and LANGUAGES[task.language].main:
        return bool(re.search(LANGUAGES[task.language].main, block))
    return 0 if isinstance(task.check, Exact) else len(block)


def _undefined_in(tests: str, language: str) -> set[str]:
    code = code_only(tests, language)
    return {name for name in set(re.findall(r"\w+", code)) if not defines(code, name)}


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
    text = _CODELLAMA_FENCE.sub("```", _THINKING.sub("", text))
    # Reasoning that was cut off contains drafts, not an answer.
    return "" if text.lstrip().startswith(_THINKING_STARTS) else text
