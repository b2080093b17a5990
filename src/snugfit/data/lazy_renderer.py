"""Remember what `prepare` needs to know about a tokenizer, so that cached tokens are found without loading it.

Loading a tokenizer imports transformers and torch, which takes seconds. What it showed is therefore stored under a hash
of everything that loading reads, and is used for as long as that hash stays the same.
"""

import hashlib
import json
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from snugfit.console import note
from snugfit.data.rendering import Renderer, load_renderer
from snugfit.errors import InputError, SnugfitError
from snugfit.files import cache_folder, write_json
from snugfit.files.hub import newest_snapshot
from snugfit.recipe import Recipe

# The last four convert a vocabulary that has no tokenizer.json.
_LIBRARIES = ("transformers", "tokenizers", "jinja2", "sentencepiece", "protobuf", "tiktoken", "mistral_common")
_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack"}
_MOST_HASHED_BYTES = 2**27  # No tokenizer is larger, so the size and time of a larger file stand for its content.


class Facts(NamedTuple):
    """What is remembered of a renderer."""

    fingerprint: str
    can_infill: bool
    warnings: list[str]
    notes: list[str]  # These are the lines that loading it prints.


class LazyRenderer:
    """A recipe's renderer, which is loaded only if its `facts` are not remembered, or once `load` is called.

    `code` is a hash of snugfit's source. The notes that loading prints are printed here in either case.
    """

    def __init__(self, recipe: Recipe, code: str) -> None:
        self._recipe, self._code = recipe, code
        self._renderer: Renderer | None = None
        self._files = self._hash_files()
        self.facts = self._recall() or self._load()[1]
        for line in self.facts.notes:
            note(line)

    def load(self) -> Renderer:
        """Return the renderer. Raise an `InputError` if it no longer is the one that `facts` describes."""
        if self._renderer:
            return self._renderer
        renderer, facts = self._load()
        if facts.fingerprint != self.facts.fingerprint:
            self._renderer = None
            raise InputError(
                f"The tokenizer or the chat template of {self._recipe.model} has changed since the data was prepared. "
                "Prepare the data again."
            )
        return renderer

    def _load(self) -> tuple[Renderer, Facts]:
        recipe = self._recipe
        notes: list[str] = []
        renderer = self._renderer = load_renderer(
            recipe.model,
            chat_template=recipe.chat_template,
            chat_template_kwargs=recipe.chat_template_kwargs,
            trust_remote_code=recipe.trust_remote_code,
            say=notes.append,
        )
        facts = Facts(renderer.fingerprint, renderer.can_infill, list(renderer.warnings), notes)
        self._remember(facts)
        return renderer, facts

    def _recall(self) -> Facts | None:
        with suppress(OSError, ValueError, TypeError):  # A missing or damaged record is written again.
            if self._files:
                checksum, values = json.loads(self._record(self._files).read_bytes())
                return Facts(*values) if checksum == _hash_of(values) else None
        return None

    def _remember(self, facts: Facts) -> None:
        if not self._files or not (files := self._hash_files(asks_hub=False)):
            return
        # Loading may have downloaded more files. After any other change, nobody knows which version it has read.
        is_downloaded = not Path(self._recipe.model).is_dir() and self._files.items() <= files.items()
        if files == self._files or is_downloaded:
            with suppress(OSError, SnugfitError):  # Storing the tokens reports a cache that cannot be written.
                record = self._record(files)
                record.parent.mkdir(parents=True, exist_ok=True)
                write_json(record, [_hash_of(facts), facts])

    def _record(self, files: dict[str, str]) -> Path:
        versions = {name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)}
        recipe = self._recipe
        key = [recipe.model, recipe.chat_template, recipe.chat_template_kwargs, files, versions, self._code]
        return cache_folder() / "tokenizers" / f"{_hash_of(key)}.json"

    def _hash_files(self, asks_hub: bool = True) -> dict[str, str] | None:
        """Return a hash of each file that loading the renderer may read, or None if those files are not known."""
        recipe = self._recipe
        if recipe.trust_remote_code:  # The model's own code may read anything.
            return None
        with suppress(OSError, ValueError):  # Loading says what is wrong.
            is_folder = Path(recipe.model).is_dir()
            if folder := Path(recipe.model) if is_folder else newest_snapshot(recipe.model, asks_hub):
                paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
                paths = [path for path in paths if path.suffix not in _WEIGHTS and path.is_file()]
                if recipe.chat_template:
                    if not Path(recipe.chat_template).is_file():  # A pipe can be read only once.
                        return None
                    paths.append(Path(recipe.chat_template))
                return {str(path): _hash_of_file(path) for path in sorted(paths)}
        return None


def _hash_of_file(path: Path) -> str:
    if (status := path.stat()).st_size > _MOST_HASHED_BYTES:
        return f"{status.st_size} {status.st_mtime_ns}"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=repr).encode()).hexdigest()[:32]
