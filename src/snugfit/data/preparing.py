"""`prepare` turns a recipe's data into memory-mapped tokens, and caches them for the next run."""

import copy
import errno
import hashlib
import html
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from snugfit.console import note, warn
from snugfit.data.cleaning import Contamination
from snugfit.data.code_split import hold_out_code
from snugfit.data.data_report import DataReport
from snugfit.data.dumping import claim_dump, write_dump
from snugfit.data.lazy_renderer import LazyRenderer
from snugfit.data.lost_rows import check_answers, check_lengths, check_some_left
from snugfit.data.mixing import source_counts, weighted_rows
from snugfit.data.pipeline import NeedsTemplateError, Pipeline, Selection
from snugfit.data.questions import content_digests, find_task_files, formats_for, names_tasks
from snugfit.data.reading_rules import Rules
from snugfit.data.rendering import Renderer
from snugfit.data.replay import with_replay
from snugfit.data.sample import Sample
from snugfit.data.sources import SourceFile, find_files
from snugfit.data.split_by import SplitBy
from snugfit.data.split_names import SPLITS
from snugfit.data.splitting import divide_rows, held_out_commits, held_out_files
from snugfit.data.store import STORE_FILES, Split, StoreWriter
from snugfit.data.task_overlap import EvalTask, TaskOverlap, around_gap
from snugfit.data.where import RowFilter
from snugfit.errors import DoesNotFitError, InputError
from snugfit.files import cache_folder, new_folder, write_json
from snugfit.recipe import Recipe, RecipeSource
from snugfit.recipe.secret_values import with_redacted_texts
from snugfit.recipe.value_types import as_list
from snugfit.runs import RunFolder, as_begun, as_recipe
from snugfit.tasks.environments.toolbox import Toolbox
from snugfit.tasks.held_out import for_scoring, is_for_training, is_held_out
from snugfit.tasks.task import Task
from snugfit.tasks.task_files import load_tasks
from snugfit.text import html_table

_SUMMARY, _CHECKSUM = "summary.json", "checksum"
_PACKAGE = Path(__file__).parents[1]


class _Inputs(NamedTuple):
    files: dict[str, list[SourceFile]]  # for each split that the recipe names
    tasks: list[tuple[str, str | None]]  # the prompt and solution of each task in `data.decontaminate`
    eval_tasks: list[EvalTask]
    repositories: dict[str, str]  # a hash of each repository and database that the rows' tasks name, by its path
    rules: Rules


@dataclass(frozen=True)
class Prepared:
    """The result of `snugfit.prepare`: the tokenized splits, and a manifest of what happened to the rows."""

    train: Split
    validation: Split
    test: Split
    manifest: dict[str, Any]
    fingerprint: str  # a hash of the training and validation tokens, which must match for a run to resume
    _load_renderer: Callable[[], Renderer] = field(repr=False, compare=False)

    @cached_property
    def renderer(self) -> Renderer:
        """The renderer to save with the model, whose chat template has any changes that the rows needed.

        If the tokens came from the cache, the tokenizer is loaded on first use.
        """
        return self._load_renderer()

    @property
    def splits(self) -> dict[str, Split]:
        return {name: getattr(self, name) for name in SPLITS}

    def stretches_of(self, sample: Sample) -> Iterator[tuple[str, bool]]:
        """Yield a sample's text in stretches, each with whether it is trained on."""
        for is_supervised, run in groupby(zip(sample.input_ids, sample.loss_mask, strict=True), lambda pair: pair[1]):
            yield self.renderer.codec.decode([token for token, _ in run]), is_supervised

    def _repr_html_(self) -> str:
        """Show the counts, the warnings and the first training row in Jupyter, with its supervised tokens marked."""
        rows = [("loaded", f"{self.manifest['counts']['loaded']:,} rows")]
        for name, stats in self.manifest["token_stats"].items():
            if stats["count"]:
                rows.append((name, f"{stats['count']:,} rows of {stats['min']:,} to {stats['max']:,} tokens"))
        shown = ""
        for text, is_supervised in self.stretches_of(self.train.without_replay()[0][0]):
            shown += f"<mark>{html.escape(text)}</mark>" if is_supervised else html.escape(text)
        table = html_table(rows + [("warning", warning) for warning in self.manifest["warnings"]])
        return f"{table}<p>The first training row, with the supervised tokens marked:</p><pre>{shown}</pre>"

    @property
    def longest_sample(self) -> int:
        """The most tokens in a sample that is trained or validated on. Each side of a pair is one sample."""
        return max(int(split.longest_samples().max(initial=0)) for split in (self.train, self.validation))

    def dump(self, folder: str | os.PathLike[str]) -> None:
        """Write each split as JSONL, with a line for each sample."""
        with claim_dump(Path(folder)):
            write_dump(Path(folder), self.splits)


def prepare(recipe: RecipeSource) -> Prepared:
    """Check, clean, split and tokenize a recipe's data, without loading weights. Warnings are also printed."""
    return prepare_settled(settled(as_recipe(recipe)))


def settled(recipe: Recipe) -> Recipe:
    """Return the recipe that training follows, with a resumed run's kept defaults and its secrets redacted."""
    return with_redacted_texts(as_begun(recipe))


def prepare_settled(recipe: Recipe) -> Prepared:
    """Tokenize the data as `prepare` does, for a recipe that `settled` has returned."""
    data = recipe.data
    if not data.train:
        raise InputError("No data is named. Add `train:` under `data:` in the recipe, or pass data.train=<file>.")
    report = DataReport(skips_bad_rows=data.bad_rows == "skip")
    inputs = _find_inputs(recipe, report)
    renderer = LazyRenderer(recipe, _source_checksum(_PACKAGE))
    if data.fim and not renderer.facts.can_infill:
        renderer.load().infill_ids("", "")  # This raises the error that names models which can.
    for warning in renderer.facts.warnings:
        report.warn(warning)

    cache = cache_folder() / "data"
    folder = cache / _cache_key(recipe, renderer.facts.fingerprint, inputs, report)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not _is_whole(folder):
                if folder.exists():
                    note(f"The cached tokens in {folder} are damaged, so the data is prepared again.")
                _build_entry(folder, recipe, renderer.load(), inputs, report)
            prepared = _load_entry(folder, renderer)
    except OSError as error:
        kind = DoesNotFitError if error.errno in (errno.ENOSPC, errno.EDQUOT) else InputError
        raise kind(f"The tokens cannot be stored in {cache}: {error}. Set SNUGFIT_CACHE to another folder.") from None
    for warning in prepared.manifest["warnings"]:
        warn(warning)
    return prepared


def _find_inputs(recipe: Recipe, report: DataReport) -> _Inputs:
    data, run, knows = recipe.data, RunFolder(Path(recipe.output)), formats_for(recipe, vocabulary=0).knows
    rules = Rules(**run.kept().reading) if run.has_weights() else Rules()
    sources: dict[str, list[SourceFile]] = {}
    for name in SPLITS:
        if given := getattr(data, name):
            are_tasks, sources[name] = names_tasks(given, recipe), []
            for entry in as_list(given):
                files = (
                    find_task_files(entry, name) if are_tasks else find_files(data, entry, name, knows, report, rules)
                )
                sources[name] += [replace(file, source=entry) for file in files]
    if rules.splits_source_files:
        sources = hold_out_code(sources, recipe, report)
    tasks = [(_identifying_text(task), task.reference) for name in data.decontaminate for task in load_tasks(name)]
    scored = (task for name in recipe.eval.tasks for task in for_scoring(load_tasks(name))[: recipe.eval.limit])
    eval_tasks = [EvalTask.of(task, redacts=data.removes_secrets) for task in scored]
    # Only a run that grades answers depends on more of a database than its schema.
    graded = [file for files in sources.values() for file in files if recipe.objective.rows_are_prompts]
    repositories = content_digests(graded)
    return _Inputs(sources, tasks, eval_tasks, repositories, rules)


def _identifying_text(task: Task) -> str:
    """Return the text whose presence in a training row shows that the row contains this task.

    This is the task's prompt. For a fill-in-the-middle task, it is the solution with three lines on either side.
    """
    if task.suffix is None:
        return task.prompt
    return " ".join(around_gap(task.prompt, task.reference or "", task.suffix).split())


def _cache_key(recipe: Recipe, renderer_fingerprint: str, inputs: _Inputs, report: DataReport) -> str:
    """Hash everything that affects the tokens, to name their cache folder.

    The key may change between releases, because a run that resumes compares `Prepared.fingerprint` instead.
    """
    files = {
        name: [(str(f.path), f.is_code, f.root, f.repository, f.digest()) for f in some]
        for name, some in inputs.files.items()
    }
    code = _source_checksum(_PACKAGE)
    libraries = [version(name) for name in ("transformers", "tokenizers", "jinja2", "chardet")]
    parts = [recipe.data.model_dump(), recipe.seed, renderer_fingerprint, files, inputs.tasks, report.warnings()]
    objective = recipe.objective
    parts += [inputs.eval_tasks, inputs.repositories, inputs.rules.digest()]
    parts += [
        objective.record.rows,
        objective.rows_are_tasks,
        objective.is_rewarded,
        bool(objective.reward_functions),
        Toolbox(objective.tools).schemas if objective.tools else [],  # A toolbox imports transformers.
    ]
    return hashlib.sha256(json.dumps([parts, code, libraries], default=str).encode()).hexdigest()[:32]


def _build_entry(folder: Path, recipe: Recipe, renderer: Renderer, inputs: _Inputs, report: DataReport) -> None:
    """Tokenize the data into the cache folder `folder`, which appears only once it is complete."""
    with new_folder(folder) as scratch:
        try:
            summary = _store_rows(scratch, recipe, renderer, inputs, copy.deepcopy(report))
        except NeedsTemplateError:
            report.warn("The model has no chat template. Chats get a plain one, which is saved with the result.")
            summary = _store_rows(scratch, recipe, renderer.with_fallbacks(), inputs, report)
            summary["used_fallback"] = True
        write_json(scratch / _SUMMARY, summary)
        (scratch / _CHECKSUM).write_bytes(_entry_checksum(scratch))


def _is_whole(folder: Path) -> bool:
    """Return whether a cache entry exists, and every byte of it is still as it was written."""
    try:
        return (folder / _CHECKSUM).read_bytes() == _entry_checksum(folder)
    except OSError:
        return False


def _entry_checksum(folder: Path) -> bytes:
    return _checksum(folder / name for name in (*STORE_FILES, _SUMMARY)).encode()


@cache
def _source_checksum(package: Path) -> str:
    """Hash all of snugfit's source, since prompts are worded in several of its packages."""
    return _checksum(path for path in package.rglob("*") if path.is_file() and path.parent.name != "__pycache__")


def _checksum(paths: Iterable[Path]) -> str:
    """Return one hash of the content of all these files."""
    digest = hashlib.sha256()
    for path in sorted(paths):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _store_rows(folder: Path, recipe: Recipe, renderer: Renderer, inputs: _Inputs, report: DataReport) -> dict:
    """Run every row through the pipeline into `folder`, split the rows, and return the cache entry's summary."""
    data = recipe.data
    splits = {name: np.arange(0) for name in SPLITS}
    with closing(StoreWriter(folder)) as store:
        of_training = _training_selection(recipe, inputs)
        pipeline = Pipeline(
            recipe, inputs.rules, renderer, report, store, inputs.repositories, inputs.files, of_training
        )
        # The training rows come last, since they are compared with the others.
        for name in sorted(inputs.files, key=lambda name: name == "train"):
            first, loaded, dropped = len(store), report.loaded, report.dropped.copy()
            selection = _selection(recipe, inputs, name, pipeline, of_training)
            pipeline.run(inputs.files[name], selection)
            selection.where.check(name)
            splits[name] = np.arange(first, len(store))
            kept, dropped = len(store) - first, report.dropped - dropped
            length_to_keep = partial(pipeline.lost.length_to_keep, pipeline.whole_length)
            check_lengths(recipe, name, kept, dropped["max_length_filter"], length_to_keep)
            check_some_left(name, kept, dropped, report)
            if name == "train":
                selection.split_by.check()
            if inputs.rules.limits_empty_rows:
                check_answers(name, pipeline.lost.empty, report.loaded - loaded - dropped["where_filter"], report)
        if data.fim and not pipeline.met_text:
            raise InputError(
                "`data.fim` applies to source files and `text` rows, and this data has none. Set data.fim=0."
            )
        divide_rows(splits, data, inputs.rules, pipeline, report)
        files_held_out, commits_held_out = held_out_files(splits, pipeline), held_out_commits(splits, data, pipeline)
        if data.weights:
            splits["train"] = weighted_rows(splits["train"], data, store, pipeline, report)
        if data.replay:
            splits["train"] = with_replay(splits["train"], data, renderer, store, pipeline)

    held_out = np.sort(np.asarray(pipeline.content_ids)[splits["validation"]])
    manifest = {
        "counts": report.counts() | {name: len(rows) for name, rows in splits.items()},
        "token_stats": {name: store.statistics(rows) for name, rows in splits.items()},
        "supervised_share": {name: store.supervised_share(rows) for name, rows in splits.items()},
        "length_histogram": store.histogram(splits["train"]),
        "warnings": report.warnings(),
        "bad_rows": report.bad_rows,
        "skipped_files": dict(report.skipped_files),
        "source_files": len(pipeline.source_groups),
        "held_out_files": files_held_out,
        "held_out_commits": commits_held_out,
        "sources": source_counts(splits, store, pipeline),
        "secrets": report.secrets,
        # With these, `report` tells whether two runs were validated on the same rows, and on the same tokens.
        "validation_hashes": {
            "rows": hashlib.sha256(held_out.tobytes()).hexdigest()[:16],
            "tokens": store.unordered_hash(splits["validation"]),
        },
    }
    fingerprint = store.finish(splits, pipeline.labels())
    return {"manifest": manifest, "fingerprint": fingerprint, "used_fallback": pipeline.used_fallback}


def _training_selection(recipe: Recipe, inputs: _Inputs) -> Selection:
    contamination = Contamination(inputs.tasks) if inputs.tasks else None
    eval_tasks = TaskOverlap(inputs.eval_tasks) if inputs.eval_tasks else None
    return Selection(RowFilter(recipe.data.where), SplitBy(recipe.data.split_by), contamination, eval_tasks)


def _selection(recipe: Recipe, inputs: _Inputs, split: str, pipeline: Pipeline, of_training: Selection) -> Selection:
    data = recipe.data
    follows_splits = inputs.rules.follows_task_splits and "split" not in data.where
    if split == "train":
        held_out = frozenset(pipeline.content_ids if inputs.rules.drops_held_out_rows else ())
        selection = of_training._replace(held_out=held_out)
        return selection._replace(is_in_other_split=is_held_out) if follows_splits else selection
    selection = Selection(RowFilter(data.where), SplitBy() if data.split_by == "time" else SplitBy(data.split_by))
    is_trained_on = {file.path for file in inputs.files[split]} & {file.path for file in inputs.files["train"]}
    return selection._replace(is_in_other_split=is_for_training) if follows_splits and is_trained_on else selection


def _load_entry(folder: Path, renderer: LazyRenderer) -> Prepared:
    summary = json.loads((folder / _SUMMARY).read_text(encoding="utf-8"))
    train, validation, test = (Split(folder, name) for name in SPLITS)
    load = partial(_with_fallbacks, renderer) if summary["used_fallback"] else renderer.load
    return Prepared(train, validation, test, summary["manifest"], summary["fingerprint"], load)


def _with_fallbacks(renderer: LazyRenderer) -> Renderer:
    return renderer.load().with_fallbacks()
