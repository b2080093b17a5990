"""Turn chats and text into token ids. Training, sampling, evaluation and export all do that here."""

import copy
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, meta

from snugfit.console import note
from snugfit.data import infill_tokens, template_fixes
from snugfit.data.chat_template import ChatTemplate
from snugfit.data.chats import read_messages, read_tools
from snugfit.data.control_tokens import texts_in
from snugfit.data.examples import Chat, ColumnsError, Infill, Message, SourceCode, Text, Tool
from snugfit.data.template_probe import TemplateProbe, compile_template
from snugfit.data.tokenizing import Codec, Piece, load_tokenizer, model_end_ids
from snugfit.data.tool_results import with_results_in_order
from snugfit.errors import InputError
from snugfit.files import read_text
from snugfit.files.bad_rows import BadRowError
from snugfit.text import suggestion

_INFILLING_MODELS = "Use one that has them, such as Qwen2.5-Coder, StarCoder2, DeepSeek-Coder or CodeLlama"
_DOCUMENT_ENDS = {"<|endoftext|>", "<|end_of_text|>"}
_GIVEN_TO_TEMPLATES = {"messages", "tools", "documents", "add_generation_prompt", "bos_token", "eos_token"}


class Renderer:
    """A model's tokenizer and chat template, which give a prompt the same ids in training and in sampling.

    `model_ends` are the EOS ids that the model's config files name. `stop_ids` are all the ids that end an answer.
    `infill_ends` holds those among them that only a model that can infill has, such as the separator of files.
    """

    def __init__(self, tokenizer: Any, model_ends: Sequence[int] = (), warnings: Sequence[str] = ()) -> None:
        self.tokenizer = tokenizer
        self.codec = Codec(tokenizer)
        self.warnings = tuple(warnings)
        self._eos: str = tokenizer.eos_token
        self._bos: str | None = tokenizer.bos_token
        self._model_ends = tuple(model_ends)
        probe = _probe(tokenizer, tokenizer.chat_template, model_ends) if tokenizer.chat_template else None
        self._template = ChatTemplate(probe) if probe else None
        self.knows_chats = probe is not None  # False also if the template is the plain one of `with_fallbacks`.
        markers = infill_tokens.markers_of(tokenizer)
        self._infill = markers.ids_in(tokenizer) if markers else ()
        added = tokenizer.get_added_vocab() if probe else {}
        turn_end, call_end = (added.get(probe.end), added.get(probe.call_end)) if probe else (None, None)
        self.infill_ends = infill_tokens.other_ends(tokenizer) if self._infill else {}
        stops = [turn_end, tokenizer.eos_token_id, *model_ends, *self._infill[3:], call_end]
        stops += [*self.infill_ends.values(), *self._infill[:3]]  # A marker would begin another gap.
        self.stop_ids: tuple[int, ...] = tuple(dict.fromkeys(token for token in stops if token is not None))

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    @property
    def can_infill(self) -> bool:
        return bool(self._infill)

    @property
    def infill_markers(self) -> list[Piece]:
        """The tokens before the prefix, the suffix and the middle of a gap."""
        return [Piece((token,)) for token in self._infill[:3]]

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash of the tokenizer, the template and the special tokens, for the key of the token cache."""
        settings = [self.tokenizer.chat_template, self.tokenizer.special_tokens_map, self.codec.start, self.stop_ids]
        text = self.tokenizer.backend_tokenizer.to_str() + json.dumps(settings, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    def prompt_ids(self, messages: Sequence[Message], tools: Sequence[Tool] | None = None) -> list[int]:
        """Return the ids of a chat and its generation prompt, exactly as training puts them before the answer."""
        try:
            chat, schemas = with_results_in_order(read_messages(messages), Counter()), read_tools(tools)
            if not chat:
                raise BadRowError("it has no messages")
            if self._template:
                return self.codec.join(self._template.prompt(chat, schemas, Counter()))
        except BadRowError as error:
            raise InputError(f"The chat cannot be rendered: {error}.") from None
        if schemas or any("tool_calls" in message for message in chat):
            return self.with_fallbacks().prompt_ids(chat, schemas)
        return self.text_ids(_concatenated(chat))

    def prompt_text(self, messages: Sequence[Message], tools: Sequence[Tool]) -> str:
        """Return the text of a chat and its generation prompt. An episode calls this at each turn."""
        assert self._template
        return self._template.prompt_text(read_messages(messages), read_tools(tools))

    def rendered_ids(self, text: str) -> list[int]:
        """Return the ids of a text that the chat template wrote."""
        return self.codec.join([Piece(text)])

    def text_ids(self, text: str) -> list[int]:
        """Return the ids of raw text that the model is to continue."""
        return self.codec.join(self._text_pieces(text, supervised=False))

    def infill_ids(self, prefix: str, suffix: str) -> list[int]:
        """Return the ids of a prompt that asks for the text between `prefix` and `suffix`."""
        return self.codec.join(self.infill_prompt(prefix, suffix))

    def with_hint(self, prompt: list[int], hint: str) -> list[int]:
        """Insert `hint` at the end of the prompt's last user turn. If the prompt is not a chat, put the hint first."""
        texts = self._template.probe.question_endings if self._template else ()
        endings = [self.codec.join([Piece(text, after="")]) for text in texts]
        ends = (at for at in reversed(range(len(prompt))) for ids in endings if prompt[at : at + len(ids)] == ids)
        if (at := next(ends, None)) is not None:
            return prompt[:at] + self.codec.join([Piece(hint, after="")]) + prompt[at:]
        start = len(self.codec.start) if tuple(prompt[:1]) == self.codec.start else 0
        return prompt[:start] + self.codec.join([Piece(f"{hint.strip()}\n\n")]) + prompt[start:]

    def call_text(self, name: str, arguments: dict[str, Any], tools: list[Tool]) -> str:
        """Return a tool call as this model's chat template writes it."""
        assert self._template
        return self._template.call_text(name, arguments, tools)

    def result_ids(self, results: list[tuple[str, str]], tools: list[Tool]) -> list[int]:
        """Return the ids between the model's tool calls and its next turn. `results` has (tool name, output) pairs."""
        assert self._template
        return self.codec.join([self._template.after_calls(results, tools)])

    def decode(self, ids: Iterable[int]) -> str:
        """Return a completion's text, with its exact whitespace and without stop tokens."""
        return self.codec.decode([token for token in map(int, ids) if token not in self.stop_ids])

    def decode_answer(self, ids: Iterable[int]) -> str:
        """Decode an answer to a chat, without the space that some templates write before an answer."""
        lead = self._template.probe.lead if self._template else ""
        return self.decode(ids).removeprefix("" if lead.strip() else lead)

    def save(self, folder: str | os.PathLike[str]) -> None:
        self.tokenizer.save_pretrained(folder)

    def with_fallbacks(self) -> "Renderer":
        """Return a renderer that writes tools and system turns as plain text if the template does not support them.

        A model without a chat template gets a simple one. The new renderer's `save` writes the changed template.
        """
        plain = template_fixes.plain_template(with_bos=bool(self.codec.start))
        tokenizer = copy.copy(self.tokenizer)
        template = self._template or ChatTemplate(_probe(tokenizer, plain, self._model_ends))
        tokenizer.chat_template = template.source_with_fallbacks
        renderer = Renderer(tokenizer, self._model_ends, self.warnings)
        renderer.knows_chats = self.knows_chats
        return renderer

    def lay_out(self, example: Chat | Text | Infill, notes: Counter[str], max_length: int) -> list[list[Piece]]:
        """Render a row as a list of pieces for each of its samples. Warnings about the row are added to `notes`."""
        if isinstance(example, Infill):
            return self._infill_samples(example)
        if isinstance(example, SourceCode) and (code := self.codec.code_piece(example.text, True)).is_literal:
            end = (self.tokenizer.eos_token_id,) if example.is_complete else ()
            return [[Piece(self.codec.start), code, Piece(end, True)]]
        if isinstance(example, Text):
            needs_end = example.is_complete and not example.text.rstrip().endswith(self._eos)
            return [self._text_pieces(example.text + self._eos if needs_end else example.text, supervised=True)]
        if example.question and (written := example.question.get("written")):
            return [self._text_pieces(written, supervised=False)]
        if example.question and (gap := example.question.get("gap")):
            if gap[1].strip() and not self._infill:
                notes["are gaps to fill, and this model has no fill-in-the-middle tokens; it sees only the prefix"] = 1
            return [self.infill_prompt(*gap) if self._infill else self._text_pieces(gap[0], supervised=False)]
        if example.question and self._template:
            pieces = self._template.prompt(example.messages, example.tools, notes)
            return [[piece._replace(supervised=False) for piece in pieces]]
        if example.question:
            return [self._text_pieces(_concatenated(example.messages), supervised=False)]
        if example.rejected:
            chats = [replace(example, messages=turns, rejected=None) for turns in (example.messages, example.rejected)]
            sides = [self.lay_out(chat, notes, max_length) for chat in chats]
            if any(len(side) != 1 for side in sides):
                raise BadRowError("an answer has several turns, which this chat template does not write as one text")
            return [side[0] for side in sides]
        if self._template:
            return self._template.samples(example, notes, self._length_check(max_length))
        answer = [Piece(example.messages[-1]["content"].removesuffix(self._eos) + self._eos, True, after="")]
        return [self._text_pieces(_concatenated(example.messages[:-1]), supervised=False) + answer]

    def control_tokens_in(self, example: Chat | Text | Infill) -> list[str]:
        """Return the control tokens, such as <|endoftext|>, that the tokenizer would find in the example's own text.

        The list is empty for source code, in which such strings are tokenized as ordinary text.
        """
        if isinstance(example, Infill | SourceCode):
            return []
        if isinstance(example, Text):  # It may begin with BOS and end with EOS, which would be added anyway.
            text = example.text.rstrip().removesuffix(self._eos).removeprefix(self._bos or "")
        else:
            text = "\n".join(texts_in(example))
        return self.codec.control_tokens.spelled_in(text)

    def _length_check(self, max_length: int) -> Callable[[str], bool]:
        """Return a function that says whether a growing text has passed `max_length` tokens.

        To save time, the function tokenizes the text again only once it has doubled in length. It may therefore still
        return False for a text that is already too long.
        """
        next_count = 4 * max_length

        def is_too_long(text: str) -> bool:
            nonlocal next_count
            if len(text) < next_count:
                return False
            if len(self.codec.join([Piece(text)])) > max_length:
                return True
            next_count = 2 * len(text)
            return False

        return is_too_long

    def _text_pieces(self, text: str, *, supervised: bool) -> list[Piece]:
        has_bos = self._bos is not None and text.startswith(self._bos)
        return [Piece(() if has_bos else self.codec.start), Piece(text, supervised)]

    def _infill_samples(self, gap: Infill) -> list[list[Piece]]:
        if not (self._infill or gap.written):
            raise ColumnsError(
                f"the row is a gap to fill, and this model has no fill-in-the-middle tokens. {_INFILLING_MODELS}, "
                "or word the request yourself with data.prompt and data.completion"
            )
        if gap.written:
            prompt = self._text_pieces(gap.written, supervised=False)
        else:
            prompt = self.infill_prompt(gap.prefix, gap.suffix)
        middles = [gap.middle] if gap.rejected is None else [gap.middle, gap.rejected]
        return [[*prompt, *self.infill_answer(middle)] for middle in middles]

    def infill_answer(self, middle: str) -> list[Piece]:
        """Return the pieces that fill a gap: its text, and the token that ends it."""
        end = Piece(self._infill[3:] or (self.tokenizer.eos_token_id,), True)
        return [self.codec.code_piece(middle, True, after=""), end]

    def infill_prompt(self, prefix: str, suffix: str) -> list[Piece]:
        """Return the pieces of a fill-in-the-middle prompt, which ends just before the middle."""
        if not self._infill:
            raise InputError(f"This model has no fill-in-the-middle tokens. {_INFILLING_MODELS}.")
        start, hole, middle = self.infill_markers
        before, after = self.codec.code_piece(prefix), self.codec.code_piece(suffix, after="")
        return [Piece(self.codec.start), start, before, hole, after, middle]


def load_renderer(
    location: str,
    *,
    chat_template: str | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    trust_remote_code: bool = False,
    say: Callable[[str], None] = note,
) -> Renderer:
    """Load the renderer of a Hub id or a folder. `chat_template` is a Jinja file to use instead of the model's own.

    `chat_template_kwargs` are written into the template, so they also apply in any program that loads the saved
    tokenizer. `say` is given any note for the user.
    """
    location = str(location)
    tokenizer = load_tokenizer(location, trust_remote_code=trust_remote_code, say=say)
    source = _read_template(Path(chat_template)) if chat_template else tokenizer.chat_template
    if isinstance(source, dict):
        source = template_fixes.as_one_template(source)
    model_ends = model_end_ids(location, tokenizer)
    if not source and chat_template_kwargs:
        raise InputError(
            f"{location} has no chat template that could read `chat_template_kwargs`. "
            "Leave them out, or set `chat_template` to a Jinja file."
        )
    if not source:
        return Renderer(tokenizer, model_ends)

    warnings = []
    if (dated := template_fixes.with_fixed_date(source)) != source:
        warnings.append("The chat template prints today's date. It is fixed at 26 July 2024, so that runs repeat.")
        source = dated
    try:
        template = _probe(tokenizer, source, model_ends)
    except (TemplateError, BadRowError) as error:
        line = f", line {error.lineno}" if hasattr(error, "lineno") else ""
        raise InputError(
            f"The chat template of {chat_template or location}{line} fails on a simple chat: {error}. "
            "Set `chat_template` to a Jinja file that works."
        ) from None
    if chat_template_kwargs:
        template = _with_kwargs(template, chat_template_kwargs, chat_template or location)
        source = template.source
    # A base model often ships with its instruct version's template, but was never trained on its end-of-turn token.
    # Some even name that token as EOS in tokenizer_config.json, so the model's config files are believed instead.
    known = tokenizer.convert_ids_to_tokens(model_ends)
    if template.end == tokenizer.eos_token and known and set(known) <= _DOCUMENT_ENDS - {template.end}:
        tokenizer.eos_token = known[0]
    if tokenizer.get_added_vocab().get(template.end) not in {tokenizer.eos_token_id, *model_ends}:
        cause = f"ends turns with {template.end}, which is not an end token of this model and may be untrained"
        warnings.append(
            f"The chat template {cause if template.end else 'writes no end token'}. "
            f"Answers end with {tokenizer.eos_token}, so that the model can stop."
        )
        if template.end:
            source = template_fixes.with_end_token(source, template.header, template.end, tokenizer.eos_token)
    tokenizer.chat_template = source
    return Renderer(tokenizer, model_ends, warnings)


def _probe(tokenizer: Any, source: str, model_ends: Sequence[int]) -> TemplateProbe:
    stops = [tokenizer.eos_token, *tokenizer.convert_ids_to_tokens(list(model_ends))]
    return TemplateProbe(source, dict(tokenizer.special_tokens_map), tokenizer.get_added_vocab(), stops)


def _with_kwargs(template: TemplateProbe, kwargs: dict[str, Any], place: str) -> TemplateProbe:
    """Return the template with the variables in `kwargs` set in its source.

    An `InputError` is raised if the template never reads one of the variables, or fails with its value.
    """
    source = template_fixes.without_kwargs(template.source, kwargs)
    known = sorted(
        meta.find_undeclared_variables(compile_template(source).environment.parse(source)) - _GIVEN_TO_TEMPLATES
    )
    for name in kwargs:
        if name in _GIVEN_TO_TEMPLATES:
            raise InputError(f"chat_template_kwargs.{name} cannot be set, as snugfit supplies it. Leave it out.")
        if name not in known:
            remedy = suggestion(name, known) or " Leave it out."
            raise InputError(f"The chat template of {place} never reads chat_template_kwargs.{name}.{remedy}")
    try:
        return template.with_source(template_fixes.with_kwargs(source, kwargs))
    except (TemplateError, BadRowError) as error:
        raise InputError(
            f"The chat template of {place} fails on a simple chat with `chat_template_kwargs`: {error}. "
            "Correct their values."
        ) from None


def _read_template(path: Path) -> str:
    source = re.sub(r"\r\n?", "\n", read_text(path))
    if not source.strip():
        raise InputError(f"The chat template {path} is empty. Fill it in, or leave `chat_template` out.")
    return source


def _concatenated(messages: Sequence[Message]) -> str:
    return "".join(turn["content"] + ("\n\n" if turn["role"] == "system" else "") for turn in messages)
