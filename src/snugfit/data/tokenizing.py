"""Load a tokenizer that preserves the whitespace of code, and tokenize a sample piece by piece."""

import json
import textwrap
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from snugfit.console import note
from snugfit.data.control_tokens import ControlTokens
from snugfit.errors import InputError
from snugfit.files.hub import model_file
from snugfit.runs import read_json_object
from snugfit.text import did_you_mean

_CODE = "    if  x :\r\n\treturn [a , b] . c\n\n        pass \n"
# No vocabulary merges this private-use character with the text that follows it.
_NEUTRAL = "\ue000"


class Piece(NamedTuple):
    """A stretch of a sample, as text or as ids. Either all of it is trained on (`supervised`) or none of it is.

    Pieces are tokenized separately, so that a prompt has the same ids with and without its answer.
    """

    content: str | tuple[int, ...]
    supervised: bool = False
    # What precedes the piece: None for the start of a text, "" for ordinary text, or else a special token.
    after: str | None = None
    # Whether text that spells a control token, such as <|endoftext|> in source code, is tokenized as ordinary text.
    is_literal: bool = False


class Codec:
    """Encodes `Piece`s to token ids, and decodes ids to text with its exact whitespace.

    SentencePiece tokenizers add a leading space when they encode, and remove one when they decode. This class prevents
    both for text that continues other text.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._backend = tokenizer, tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        # SentencePiece puts a space before a text, and its decoder takes one away. A piece that continues another
        # must be spared both, so it is tokenized after a dummy prefix, the anchor, whose ids are then cut off.
        self._letter = self._ids("a")
        adds_space = self._ids(_NEUTRAL + "a")[len(self._ids(_NEUTRAL)) :] != self._letter
        self._anchors: dict[str | None, tuple[str, int]] = {None: ("", 0)}
        self._anchors[""] = (_NEUTRAL, len(self._ids(_NEUTRAL))) if adds_space else ("", 0)
        unknown = getattr(self._backend.model, "unk_token", None)
        self.unknown: int | None = self._backend.token_to_id(unknown) if unknown else None
        adds_bos = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        self.start: tuple[int, ...] = (tokenizer.bos_token_id,) if adds_bos else ()

    def encode(self, pieces: Sequence[Piece]) -> list[Sequence[int]]:
        """Return the ids of each piece. They are tokenized in one parallel batch, and repeated pieces only once."""
        distinct = list({(p.content, p.after) for p in pieces if isinstance(p.content, str) and not p.is_literal})
        anchors = [self._anchors.get(after) or self._new_anchor(str(after)) for _, after in distinct]
        texts = [anchor + text for (anchor, _), (text, _) in zip(anchors, distinct, strict=True)]
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        found = {
            key: encoding.ids[skip:] if skip else encoding.ids
            for key, encoding, (_, skip) in zip(distinct, encodings, anchors, strict=True)
        }

        def ids_of(piece: Piece) -> Sequence[int]:
            if not isinstance(piece.content, str):
                return piece.content
            if piece.is_literal:
                return self._literal_ids(piece.content, piece.after)
            return found[piece.content, piece.after]

        return list(map(ids_of, pieces))

    @cached_property
    def control_tokens(self) -> ControlTokens:
        return ControlTokens(self._tokenizer)

    def code_piece(self, code: str, supervised: bool = False, after: str | None = None) -> Piece:
        """Return source code as a piece in which nothing is read as a control token."""
        return Piece(code, supervised, after, is_literal=bool(self.control_tokens.spelled_in(code)))

    def join(self, pieces: Sequence[Piece]) -> list[int]:
        """Return the ids of all the pieces as one sequence."""
        return [token for ids in self.encode(pieces) for token in ids]

    def decode(self, ids: Sequence[int]) -> str:
        text = self._backend.decode([*self._letter, *map(int, ids)], skip_special_tokens=False)
        return text[len(self._backend.decode(self._letter)) :]

    def token_starts(self, text: str) -> list[int]:
        return [start for start, _ in self._backend.encode(text, add_special_tokens=False).offsets]

    def keeps_code(self) -> bool:
        """Return whether indentation, tabs and line breaks survive encoding and decoding."""
        return self.decode(self.join([Piece(_CODE, after="")])) == _CODE

    def _literal_ids(self, text: str, after: str | None) -> list[int]:
        """Tokenize text, treating strings such as <|endoftext|> as ordinary text. `after` is as in `Piece`."""
        anchor, skip = self._anchors[None if after is None else ""]
        ids = []
        for token in self._literal_backend.encode(anchor + text, add_special_tokens=False).ids[skip:]:
            if token != self.unknown and (name := self.control_tokens.names.get(token)):
                # Some vocabularies, such as Unigram's, match a control token like any other word.
                spelling = f" {name[1:]}" if name.startswith("▁") else name
                ids += self.join([Piece(letter, after="") for letter in spelling])
            else:
                ids.append(token)
        return ids

    @cached_property
    def _literal_backend(self) -> Any:
        """Return a copy of the tokenizer that does not look for control tokens in text."""
        definition = json.loads(self._backend.to_str())
        for token in definition["added_tokens"]:
            token["special"] |= token["id"] in self.control_tokens.names
        backend = type(self._backend).from_str(json.dumps(definition))
        backend.encode_special_tokens = True  # This means: encode their spelling as text.
        return backend

    def _new_anchor(self, token: str) -> tuple[str, int]:
        return self._anchors.setdefault(token, (token, len(self._ids(token))))

    def _ids(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids


def load_tokenizer(location: str, *, trust_remote_code: bool, say: Callable[[str], None] = note) -> Any:
    """Load the fast tokenizer of a Hub id or a folder, and refuse one that would change the whitespace of code.

    `say` is given any note for the user.
    """
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    path = Path(location)
    if not path.is_dir() and (path.exists() or path.is_absolute() or location.startswith((".", "~"))):
        state = "is a file" if path.exists() else "does not exist"
        raise InputError(f"The model {location} {state}. Give a model's folder, or a Hub id such as Qwen/Qwen3-0.6B.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(location, trust_remote_code=trust_remote_code)
    except Exception as error:  # The tokenizers library raises plain Exception for a damaged file.
        raise InputError(_why_not_loaded(location, error)) from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(f"The tokenizer of {location} has no fast form. Use a model that has a tokenizer.json.")
    if len(tokenizer.get_added_vocab()) >= len(tokenizer):
        raise InputError(f"{location} has no tokenizer. Copy the base model's tokenizer files into it.")
    if tokenizer.eos_token is None:
        ends = [token for token in map(tokenizer.convert_ids_to_tokens, model_end_ids(location, tokenizer)) if token]
        if not ends:
            raise InputError(f"{location} names no end token. Set `eos_token` in its tokenizer_config.json.")
        tokenizer.add_special_tokens({"eos_token": ends[0]})
    if Codec(tokenizer).keeps_code():
        return tokenizer

    # The class that tokenizer_config.json names can replace the pipeline of tokenizer.json with a wrong one.
    if _model_file(location, "tokenizer.json"):
        repaired = PreTrainedTokenizerFast.from_pretrained(location, **tokenizer.special_tokens_map)
        repaired.add_bos_token = bool(Codec(tokenizer).start)
        if Codec(repaired).keeps_code():
            say(f"{type(tokenizer).__name__} changes whitespace, so {location}'s tokenizer.json is used as it is.")
            return repaired
    raise InputError(
        f"The tokenizer of {location} does not keep the spaces and line breaks of code. "
        "Use another model, or restore this one's own tokenizer.json."
    )


def model_end_ids(location: str, tokenizer: Any) -> list[int]:
    """Return the EOS ids that the model's config.json and generation_config.json name, if they are special tokens."""
    found: list[Any] = []
    for name in ("generation_config.json", "config.json"):
        if path := _model_file(location, name):
            ids = read_json_object(path).get("eos_token_id")
            found += ids if isinstance(ids, list) else [ids]
    special = set(tokenizer.get_added_vocab().values())
    return [token for token in found if token in special]


def _model_file(location: str, name: str) -> Path | None:
    """Return the path of one of the model's files, or None. A file that is cached costs no request to the Hub."""
    from huggingface_hub import try_to_load_from_cache

    # Loading the tokenizer has just asked the Hub for the newest revision, so what is cached of that is current.
    if not Path(location).is_dir() and (cached := try_to_load_from_cache(location, name)) is not None:
        return Path(cached) if isinstance(cached, str) else None
    try:
        return model_file(location, name)
    except OSError:
        return None


def _why_not_loaded(location: str, error: Exception) -> str:
    """Turn the error from loading a tokenizer into a message that says what to do."""
    first, _, rest = str(error).strip().partition("\n")
    # A line that ends in a colon only announces the reason.
    reason = textwrap.shorten(f"{first} {rest}" if first.rstrip().endswith(":") else first, 500, placeholder=" …")
    if "trust_remote_code" in str(error):
        return f"{location} needs to run its own Python code. If you trust it, set trust_remote_code=true."
    if Path(location).is_dir():
        return f"{location} has no tokenizer that loads ({reason}). Copy the base model's tokenizer files into it."
    if "gated" in str(error).lower():
        return f"{location} is gated. Accept its terms at https://huggingface.co/{location}, then run `hf auth login`."
    return (
        f"The model {location} is not a folder here, and could not be fetched from the Hugging Face Hub ({reason}). "
        f"Check the name and the network; for a private model, run `hf auth login`.{did_you_mean(location)}"
    )
