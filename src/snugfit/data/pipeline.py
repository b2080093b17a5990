"""Take each row from its file to the token cache, in a single pass over the data.

A row is read, tested against `data.where`, recognised by its columns, searched for secrets, deduplicated,
decontaminated, rendered with the chat template, tokenized and filtered by length, in that order.
"""

import hashlib
import random
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

from snugfit.console import ProgressNotes
from snugfit.data.chat_template import FALLBACK_USED
from snugfit.data.chats import is_chat
from snugfit.data.cleaning import Contamination, NearDuplicates, content_hash, prompt_of, text_of
from snugfit.data.data_report import DataReport
from snugfit.data.examples import Chat, Example, Infill, SourceCode, Text, Tokens
from snugfit.data.fields import kind_of, plain_key, with_plain_keys
from snugfit.data.forks import SHARED_TURNS, Forks
from snugfit.data.formats.marked_gaps import with_marked_gap
from snugfit.data.infilling import cut_gap
from snugfit.data.loss_keys import RATED_BAD
from snugfit.data.lost_rows import LostRows
from snugfit.data.questions import formats_for, without_paths
from snugfit.data.reading_rules import Rules
from snugfit.data.rendering import Renderer
from snugfit.data.repository_rows import Job
from snugfit.data.row_kinds import rows_for
from snugfit.data.secret_patterns import SecretFilter
from snugfit.data.source_rows import SourceRow, data_rows
from snugfit.data.sources import SourceFile
from snugfit.data.split_by import SplitBy
from snugfit.data.store import RawSample, StoreWriter
from snugfit.data.task_overlap import TaskOverlap
from snugfit.data.tokenizing import Piece
from snugfit.data.tool_results import with_results_in_order
from snugfit.data.where import RowFilter
from snugfit.files.bad_rows import BadRowError
from snugfit.recipe import Recipe

_BATCH_CHARACTERS = 2**20
_LONGEST_TOKEN = 256  # characters
_MOST_MEASURED = 2**23  # characters of a piece, when a row is measured whole
_HOLDS_EVAL_TASK = "hold a task of eval.tasks and are kept, as when this run began, so its score proves nothing"


class NeedsTemplateError(Exception):
    """The data has a chat and the model has no chat template, so `prepare` must start again with a plain template."""


class Selection(NamedTuple):
    """The filters that the rows of one split must pass. Only training rows are compared with other data."""

    where: RowFilter
    split_by: SplitBy
    contamination: Contamination | None = None
    eval_tasks: TaskOverlap | None = None
    held_out: frozenset[int] = frozenset()  # the `content_ids` of the validation and test rows
    is_in_other_split: Callable[[Any], bool] = lambda _: False  # whether a task's own `split` keeps it out of this one


@dataclass(slots=True)
class _Pending:
    """A row that has been rendered as text and is waiting to be tokenized."""

    place: str
    source: str
    samples: list[list[Piece]]
    group: int
    digest: bytes
    stratum: str | None
    example: Example
    may_be_fork: bool
    time: float
    is_tree: bool  # whether its samples are laid out to share most of their tokens


class Pipeline:
    """Reads, filters and tokenizes the rows of data files into the token cache.

    It redacts secrets, and drops rows that are empty, repeated, too long or hold a task that is scored. For each row
    that it keeps, it records what `splitting.py` needs.
    """

    def __init__(
        self,
        recipe: Recipe,
        rules: Rules,
        renderer: Renderer,
        report: DataReport,
        store: StoreWriter,
        repositories: dict[str, str],
        files: dict[str, list[SourceFile]],
        of_training: Selection,
    ) -> None:
        """`repositories` has a hash of each repository and database that the rows' tasks name, by its path.

        `files` are those of every split, and `of_training` has the tasks that no training row may quote.
        """
        self._data, self._seed, self._rules = recipe.data, recipe.seed.to_bytes(8), rules
        self._secrets = SecretFilter(recipe.data, rules, renderer.codec.decode)
        self._formats, self._repositories = formats_for(recipe, len(renderer.tokenizer)), repositories
        self._formats.takes_empty_suffixes = renderer.can_infill
        self._are_pairs = recipe.objective.record.rows == "pairs"
        self._renderer, self._report, self._store = renderer, report, store
        limits = (self._data.max_length, self._data.max_prompt_length, self._data.max_completion_length)
        # A text of more characters than this exceeds every token limit, so tokenizing the rest would waste memory.
        self._most_characters = _LONGEST_TOKEN * (max(filter(None, limits)) + 1)
        # For each stored row: a seeded hash of its prompt or source file, so that rows which share one stay in one
        # split; a seeded hash of its content; and the number of its category for `data.stratify`.
        self.groups, self.row_hashes, self.strata = array("Q"), array("Q"), array("q")
        self.content_ids = array("Q")  # a hash of each stored row's content, without the seed
        self.sources = array("q")  # for each stored row, the number of the recipe's entry that it comes from
        self.source_numbers: dict[str, int] = {}
        self.times = array("d")  # each stored row's time, with `data.split_by=time`
        self.stratum_numbers: dict[str | None, int] = {}
        self.source_groups: dict[str, int] = {}  # the group of each source file, by its path
        self.columns: list[str] = []
        self.used_fallback = self.met_text = False
        self.lost = LostRows()  # of the latest call of `run`
        self._forks = Forks()  # likewise

        def holds_task(text: str) -> bool:
            return self._holds_task(of_training, SourceCode(text), None, Counter())

        job = Job(self._data, files, renderer, report, self._secrets, self._hash, holds_task)
        self._repository = rows_for(job, learns_answers=recipe.objective.record.is_supervised)

    def run(self, files: Sequence[SourceFile], selection: Selection) -> None:
        """Store the rows of `files`. One batch is rendered while another thread tokenizes the batch before it."""
        self.lost, self._forks, first = LostRows(), Forks(), len(self.groups)
        with ThreadPoolExecutor(1) as tokenizer:
            waiting: list[tuple[list[_Pending], Any]] = []
            for batch in _batches(self._render_rows(files, selection)):
                pieces = [piece for row in batch for sample in row.samples for piece in sample]
                waiting.append((batch, tokenizer.submit(self._renderer.codec.encode, pieces)))
                if len(waiting) > 2:
                    self._store_batch(*waiting.pop(0))
            for batch, encoded in waiting:
                self._store_batch(batch, encoded)
        self.groups[first:] = array("Q", map(self._forks.family_of, self.groups[first:]))

    def add_labels(self, source: str, digest: bytes, group: int) -> None:
        """Record, for the row that has just been stored, what `labels` returns."""
        self.sources.append(self.source_numbers.setdefault(source, len(self.source_numbers)))
        self.content_ids.append(int.from_bytes(digest[:8]))
        self.groups.append(group)

    def labels(self) -> dict[str, Any]:
        """Return what a `Split` knows of each stored row besides its tokens."""
        names = list(self.source_numbers)
        return {"content_ids": self.content_ids, "groups": self.groups, "sources": self.sources, "source_names": names}

    def whole_length(self, example: Example) -> int:
        """Return the number of tokens in the example's longest sample, whatever `data.max_length` is."""
        if isinstance(example, Tokens):
            return len(example.input_ids)
        with suppress(BadRowError):  # Its later turns have not been looked at before.
            samples = _cut(self._renderer.lay_out(example, Counter(), _MOST_MEASURED), _MOST_MEASURED)
            return max(len(self._renderer.codec.join(pieces)) for pieces in samples)
        return 0

    def _render_rows(self, files: Sequence[SourceFile], selection: Selection) -> Iterator[_Pending]:
        """Yield the rows that are not unreadable, empty, duplicated or contaminated, rendered but not yet tokenized.

        Rows that are dropped are counted in the report.
        """
        report, data = self._report, self._data
        seen: set[bytes] = set()
        near = NearDuplicates() if data.dedup == "near" else None
        progress = ProgressNotes()
        rows = ((file.source, row) for file in files for row in self._read_file(file))
        for source, (place, content, group, remarks, left_out, secrets, may_be_fork, time, own_samples) in rows:
            report.loaded += 1
            progress.update(f"Preparing: {report.loaded:,} rows read")
            selection.where.has_missed_rows |= left_out == "where_filter"
            if left_out or not (isinstance(content, BadRowError) or selection.where.keeps(content)):
                report.drop(left_out or "where_filter", place)
                continue
            if selection.is_in_other_split(content):
                report.drop("split_filter", place)
                continue
            notes = Counter(remarks)
            try:
                example = content if isinstance(content, Text) else self._example(content, notes)
                if example is None or (isinstance(example, Text) and not example.text.strip()):
                    report.drop("empty_filter", place)
                    if not (isinstance(content, Text) or any(RATED_BAD in note for note in notes)):
                        self.lost.empty += 1
                elif not (example := self._without_secrets(example, secrets, place, notes)):
                    report.drop("secret_filter", place)
                elif (digest := self._content_hash(example)) in seen or (near and near.repeats(example)):
                    report.drop("dedup", place)
                elif int.from_bytes(digest[:8]) in selection.held_out:
                    report.drop("held_out_filter", place)
                elif self._holds_task(selection, example, content, notes):
                    report.drop("decontamination", place)
                else:
                    time = selection.split_by.time(content, time, notes)
                    samples = own_samples() if own_samples else self._lay_out(example, self._hash(digest), notes)
                    if data.dedup != "none":
                        seen.add(digest)
                    if (value := selection.split_by.value(content, notes)) is not None:
                        group = self._hash(value)
                    elif group is None:
                        group = self._hash(prompt_of(example).encode())
                    stratum = self._stratum(content, example) if data.sample else ""
                    is_tree = own_samples is not None
                    yield _Pending(place, source, samples, group, digest, stratum, example, may_be_fork, time, is_tree)
            except BadRowError as error:
                report.reject(place, error)
            report.remark(place, *notes)

    def _example(self, row: Any, notes: Counter[str]) -> Example | None:
        example = self._formats.example(_as_fields(row), notes)
        if isinstance(example, Chat) and self._rules.orders_results:
            example.messages = with_results_in_order(example.messages, notes)
            example.rejected = example.rejected and with_results_in_order(example.rejected, notes)
        is_wrapped = isinstance(example, Chat) and self._renderer.has_chat_template
        if example and (self._rules.finds_gaps_in_text or is_wrapped):
            return with_marked_gap(example, self._renderer, self._data, notes)
        return example

    def _without_secrets(
        self, example: Example, removed: tuple[str, ...], place: str, notes: Counter[str]
    ) -> Example | None:
        """Apply `data.secrets` to an example. Return the example to train on, or None to drop it.

        `removed` names the kinds of secret that were already redacted from its row, which is at `place`.
        """
        clean, found = self._secrets.apply(example, removed, notes)
        self._report.list_secrets(place, found)
        return clean

    def _content_hash(self, example: Example) -> bytes:
        if isinstance(example, Chat) and example.question and self._rules.knows_repositories_by_content:
            example = replace(example, question=without_paths(example.question))
        return content_hash(example)

    def _identity(self, question: dict[str, Any] | None) -> dict[str, Any] | None:
        """Return what is hashed of a prompt-only row's `question`, so that a resumed run notices changed data.

        Local paths are left out, so that the data can move.
        """
        if not (question and self._rules.knows_repositories_by_content):
            return question
        return without_paths(question, self._repositories)

    def _holds_task(self, selection: Selection, example: Example, row: Any, notes: Counter[str]) -> bool:
        if not (selection.contamination or selection.eval_tasks):
            return False
        text = self._renderer.codec.decode(example.input_ids) if isinstance(example, Tokens) else text_of(example)
        if selection.contamination and selection.contamination.holds_task(text):
            return True
        if selection.eval_tasks and selection.eval_tasks.holds_task(example, text, row):
            if self._rules.drops_eval_tasks:
                return True
            notes[_HOLDS_EVAL_TASK] = 1
        return False

    def _read_file(self, file: SourceFile) -> Iterator[SourceRow]:
        if file.is_code:
            for row in self._repository.of_source_file(file):
                self.source_groups[str(file.path.resolve())] = row.group or 0
                yield row
        elif file.repository:
            yield from self._repository.of_history(file)
        else:
            yield from data_rows(file, self._formats, self._secrets, self._report, self._hash)

    def _lay_out(self, example: Example, row_hash: int, notes: Counter[str]) -> list[list[Piece]]:
        """Render an example as a list of pieces for each sample. `data.fim` may turn text into fill-in-the-middle."""
        if isinstance(example, Tokens):
            return [_token_pieces(example)]
        row: Chat | Text | Infill = example
        if isinstance(example, Chat):
            if not (example.is_pair or self._renderer.has_chat_template):
                raise NeedsTemplateError
        elif isinstance(example, Text) and self._data.fim:
            self.met_text = True
            generator = random.Random(row_hash)
            if generator.random() < self._data.fim:
                row = cut_gap(example, self._renderer, self._data.max_length, generator)
        for token in self._renderer.control_tokens_in(row):
            notes[f"contain {token}, which the model reads as a control token and not as text"] = 1
        samples = self._renderer.lay_out(row, notes, self._data.max_length)
        self.used_fallback |= FALLBACK_USED in notes
        return _cut(samples, self._most_characters)

    def _store_batch(self, batch: list[_Pending], encoded: Any) -> None:
        """Store the tokenized rows of a batch that fit the length limits."""
        piece_ids = iter(encoded.result())
        for row in batch:
            samples = [_join_pieces(pieces, piece_ids) for pieces in row.samples]
            limit = self._data.max_length
            longest, question = max((len(ids) for ids, _ in samples), default=0), getattr(row.example, "question", None)
            is_long = longest > limit
            if stage := self._length_filter(samples, is_long, is_prompt=bool(question)):
                self._report.drop(stage, row.place)
                if stage == "max_length_filter":
                    self.lost.add_long(row.example, longest, characters=len(text_of(row.example)))
                continue
            if is_long:
                samples = [(ids[:limit], mask[:limit]) for ids, mask in samples if 1 in mask[:limit]]
            if self._are_pairs and not self._is_usable_pair(samples):
                self._report.drop("equal_pair_filter", row.place)
                continue
            if row.may_be_fork and not (samples := self._without_shared_turns(row, samples)):
                self._report.drop("dedup", row.place)
                continue
            if is_long:
                self._report.remark(row.place, "are cut at data.max_length, and lose their end")
            if (unknown := self._renderer.codec.unknown) is not None and any(unknown in ids for ids, _ in samples):
                self._report.remark(row.place, "have characters that the tokenizer does not know, which are lost")
            self._store.add(samples, question, self._identity(question), is_truncated=is_long, is_tree=row.is_tree)
            self.add_labels(row.source, row.digest, row.group)
            self.times.append(row.time)
            self.row_hashes.append(self._hash(row.digest))
            self.strata.append(self.stratum_numbers.setdefault(row.stratum, len(self.stratum_numbers)))

    def _without_shared_turns(self, row: _Pending, samples: list[RawSample]) -> list[RawSample]:
        unshared = self._forks.unshared(samples, row.group)
        if self._data.dedup == "none":
            return samples
        if unshared and unshared != samples:
            self._report.remark(row.place, SHARED_TURNS)
        return unshared

    def _is_usable_pair(self, samples: list[RawSample]) -> bool:
        """Return whether both answers of a pair are left, and differ. Equal ones give no gradient."""
        return len(samples) == 2 and (samples[0][0] != samples[1][0] or not self._rules.drops_equal_pairs)

    def _length_filter(self, samples: list[RawSample], is_long: bool, is_prompt: bool) -> str | None:
        """Return the name of the filter that drops this row, or None to keep it."""
        data = self._data
        if not samples:
            return "empty_filter"
        ids, mask = samples[0]
        first_answer = len(ids) if is_prompt else mask.find(1)
        if first_answer < 0:
            return "empty_filter"
        if data.max_prompt_length and first_answer > data.max_prompt_length:
            return "prompt_length_filter"
        if is_long and (data.overlong != "truncate" or first_answer >= data.max_length):
            return "max_length_filter"
        if data.max_completion_length:
            answers = [mask.count(1) for _, mask in samples]
            if (max(answers) if self._are_pairs else sum(answers)) > data.max_completion_length:
                return "output_length_filter"
        return None

    def _stratum(self, content: Any, example: Example) -> str | None:
        """Return the row's category for stratified sampling: a column's value, or by default the first tool called."""
        if self._data.stratify == "auto":
            turns = example.messages if isinstance(example, Chat) else []
            return next((turn["tool_calls"][0]["function"]["name"] for turn in turns if "tool_calls" in turn), "")
        fields = content if isinstance(content, dict) else {}
        self.columns = self.columns or list(fields)
        value = with_plain_keys(fields).get(plain_key(self._data.stratify))
        return None if value is None else str(value)

    def _hash(self, content: bytes) -> int:
        return int.from_bytes(hashlib.sha256(self._seed + content).digest()[:8])


def _as_fields(row: Any) -> dict[str, Any]:
    """Return a row's columns by name. A bare list of messages counts as a `messages` column."""
    if isinstance(row, dict):
        return row
    if is_chat(row):
        return {"messages": row}
    if isinstance(row, list) and row:
        raise BadRowError(
            "the row is a list, not an object with keys, so its cells have no names. "
            'With pandas, write the table with orient="records"'
        )
    raise row if isinstance(row, BadRowError) else BadRowError(f"the row is {kind_of(row)}, not an object with keys")


def _cut(samples: list[list[Piece]], characters: int) -> list[list[Piece]]:
    return [[piece._replace(content=piece.content[:characters]) for piece in pieces] for pieces in samples]


def _batches(rows: Iterable[_Pending]) -> Iterator[list[_Pending]]:
    """Group rows into batches of about a million characters, so that the tokenizer can work on many at once."""
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += sum(len(piece.content) for sample in row.samples for piece in sample)
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _join_pieces(pieces: list[Piece], piece_ids: Iterator[Sequence[int]]) -> RawSample:
    ids, mask = array("i"), bytearray()
    for piece, some in zip(pieces, piece_ids, strict=False):
        ids.fromlist(list(some))
        mask += (b"\1" if piece.supervised else b"\0") * len(some)
    mask[:1] = bytes(len(mask[:1]))  # Nothing comes before the first token, so it cannot be predicted.
    return ids, mask


def _token_pieces(tokens: Tokens) -> list[Piece]:
    ids, mask = tokens.input_ids, tokens.mask
    edges = [0, *(at for at in range(1, len(ids)) if mask[at] != mask[at - 1]), len(ids)]
    return [Piece(tuple(ids[start:end]), mask[start]) for start, end in pairwise(edges)]
