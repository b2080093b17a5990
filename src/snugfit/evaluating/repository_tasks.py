"""Make a task file from a source tree, so that a model can be scored on the user's own code."""

import json
from pathlib import Path, PurePath
from typing import Any

from snugfit.console import warn
from snugfit.data.data_report import DataReport
from snugfit.data.repository import source_files
from snugfit.errors import InputError
from snugfit.evaluating.completion_tasks import completion_rows
from snugfit.evaluating.edit_tasks import edit_rows, held_out_commits
from snugfit.evaluating.function_tasks import Testing, function_rows
from snugfit.evaluating.project_bugs import BugPlanter
from snugfit.evaluating.project_command import ProjectCommand
from snugfit.evaluating.project_commits import CommitMiner
from snugfit.evaluating.project_trials import trials_in
from snugfit.files import claim_output, read_text, write_text
from snugfit.runs import RunFolder, read_json_object
from snugfit.tasks.languages import language_of
from snugfit.tasks.sandbox import Sandbox
from snugfit.text import did_you_mean

DEFAULT_COUNTS = {"completion": 500, "function": 100, "edit": 200, "bug": 200, "commit": 100}
_FOR_AGENTS = ("bug", "commit")


def write_tasks(
    repository: Path,
    out: Path,
    *,
    kind: str,
    run: Path | None,
    count: int | None,
    context: int,
    seed: int,
    testing: Testing,
) -> int:
    """Make tasks from the source code in `repository`, write them to `out`, and return how many there are.

    `kind` and the other options are those of `snugfit tasks`.
    """
    if not repository.expanduser().is_dir():
        raise InputError(f"There is no folder {repository}.{did_you_mean(repository)} Give the root of a source tree.")
    repository, out = repository.expanduser().resolve(), out.expanduser().resolve()
    if testing.command != Testing.command and kind not in _FOR_AGENTS:
        raise InputError(f"--test-command does not apply to --kind {kind}. Leave it out, or use --kind bug or commit.")
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give --out a file, such as tasks.jsonl.")
    with claim_output(out, remedy="Choose another --out, or delete the file."):
        folder = RunFolder(run.expanduser()) if run else None
        if folder and not folder.exists():
            raise InputError(f"{run} is not a run folder. Give --run the `output` of a run that trained on this tree.")
        names = [] if kind in ("edit", "commit") else _source_names(repository, folder)
        count = count or DEFAULT_COUNTS[kind]
        if kind == "edit":
            rows = edit_rows(repository, folder, count, seed)
        elif kind in _FOR_AGENTS:
            rows = _agent_rows(repository, names, out, kind, folder, count, seed, testing)
        elif kind == "function":
            rows = function_rows(repository, names, out, count, context, seed, testing)
        else:
            texts = {name: read_text(repository / name).replace("\r\n", "\n") for name in names}
            rows = completion_rows(texts, count, context, seed)
        if not rows:
            lack = "no function that a passing test depends on" if kind == "function" else "no code to cut a gap into"
            remedy = "Hold out more files with `data.split`." if run else "Name another folder."
            files = "held-out source files" if run else "source files"
            raise InputError(f"The {len(names)} {files} of {repository} have {lack}. {remedy}")
        write_text(out, "".join(json.dumps(row) + "\n" for row in rows))
    return len(rows)


def _agent_rows(
    repository: Path,
    names: list[str],
    out: Path,
    kind: str,
    run: RunFolder | None,
    count: int,
    seed: int,
    testing: Testing,
) -> list[dict[str, Any]]:
    """Return tasks in which an agent fixes a planted bug, or makes the change of a commit."""
    sandbox = Sandbox(testing.trust)
    sandbox.require()
    command = ProjectCommand(repository, testing.command, testing.python, testing.trust)
    with trials_in(sandbox, testing.minutes) as trials:
        if kind == "commit":
            drafts = CommitMiner(trials, command, repository, out).drafts(count, held_out_commits(run) if run else None)
        else:
            drafts = BugPlanter(trials, command, repository, names, out).drafts(count, seed, holds_all_out=bool(run))
        return trials.rows(drafts, out)


def _source_names(repository: Path, run: RunFolder | None) -> list[str]:
    """Return the files of `repository` to make tasks from: all its source files, or those that `run` held out."""
    report = DataReport()
    names = [path.relative_to(repository).as_posix() for path in source_files(repository, report)]
    names = [name for name in names if language_of(name)]
    for warning in report.warnings():
        warn(warning)
    return _held_out(names, repository, run) if run else names


def _held_out(names: list[str], repository: Path, run: RunFolder) -> list[str]:
    """Return those of the repository's files `names` that `run` held out of training, for validation or testing."""
    manifest = read_json_object(run.manifest_file, missing_ok=True)
    if "held_out_files" not in manifest:  # The same recipe and files give the same split.
        from snugfit.data.preparing import prepare

        prepared = prepare(run.recipe())
        if prepared.fingerprint != run.record().get("fingerprints", {}).get("data"):
            raise InputError(
                f"{run.manifest_file} lists no held-out files, and the data no longer gives the run's split. Restore "
                "the data, or leave out --run and name a folder that the run did not train on."
            )
        manifest = prepared.manifest
    paths, known = [PurePath(path) for path in manifest["held_out_files"]], set(names)
    held = {path.relative_to(repository).as_posix() for path in paths if path.is_relative_to(repository)}
    if not held:
        # The tree was elsewhere when the run trained. Its root was the folder under which the most files match.
        roots = dict.fromkeys(parent for path in paths for parent in reversed(path.parents))
        under = [{path.relative_to(root).as_posix() for path in paths if path.is_relative_to(root)} for root in roots]
        held = max(under, key=lambda some: len(some & known), default=set())
    if not held & known:
        raise InputError(
            f"The run {run.path} held out no source file of {repository}. Train with that folder as `data.train`, and "
            "hold files out with `data.split`."
        )
    return [name for name in names if name in held]
