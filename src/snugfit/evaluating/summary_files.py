"""Write an evaluation's summary, without losing the one that it replaces."""

import json
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from snugfit.console import note
from snugfit.errors import InputError
from snugfit.evaluating.saved_answers import is_summary, unused_name
from snugfit.evaluating.scores import Evaluation
from snugfit.files import claim_output, write_json
from snugfit.runs import read_json_object


def claim_summary(file: Path) -> AbstractContextManager[None]:
    """Reserve the path of a summary. A task file such as tasks.json may have the same name."""
    return claim_output(
        file, remedy="Choose another --out.", is_ours=lambda path: path.is_file() and is_summary(path.read_bytes())
    )


def save_summary(file: Path, evaluation: Evaluation) -> None:
    """Write the evaluation to `file` as JSON.

    If the answers and verdicts are unchanged, an earlier comparison with another model stays in the file. Any other
    summary that would be lost is moved to the folder compared/ if it has a comparison, and to earlier/ if not.
    """
    with claim_summary(file):
        summary, earlier = json.loads(json.dumps(evaluation.as_json())), {}
        with suppress(InputError):  # The file is missing or damaged.
            earlier = read_json_object(file)
        is_unchanged = _outcomes(earlier) == _outcomes(summary)
        if is_unchanged and not summary["against"]:
            summary["against"] = earlier.get("against")
        if earlier and not (is_unchanged and earlier.get("against") in (None, summary["against"])):
            kept = unused_name(file.parent / ("compared" if earlier.get("against") else "earlier") / file.name, file)
            kept.parent.mkdir(exist_ok=True)
            file.replace(kept)
            note(f"The earlier summary is kept as {kept}")
        write_json(file, summary)


def _outcomes(summary: dict[str, Any]) -> list[object]:
    """Return the name of the answers' file and each answer's status, from an evaluation's JSON result."""
    verdicts = [(result.get("task_id"), result.get("status")) for result in summary.get("results", [])]
    return [Path(summary.get("samples", "")).name, verdicts]
