"""Choose the few model outputs that the report shows: answers to tasks before and after training, and rollouts."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from snugfit.errors import InputError
from snugfit.files.redacting import redact_text
from snugfit.reporting.episodes import Turn, turns_of
from snugfit.reporting.snapshot import RunSnapshot
from snugfit.runs import RunFolder, json_objects, read_json_object, whole_lines
from snugfit.runs.origins import Origin, read_origin

_SHOWN = 6
_LONGEST_TEXT = 4000


@dataclass(frozen=True)
class ShownText:
    """One model output as the page shows it, with the grader's feedback on it."""

    label: str
    text: str
    feedback: str = ""
    turns: list[Turn] = field(default_factory=list)  # If it called tools, these are shown in place of `text`.

    @classmethod
    def of(cls, label: str, text: str, messages: Any, feedback: str | None = None) -> "ShownText":
        turns = [Turn(turn.label, _shorten(turn.text), turn.kind) for turn in turns_of(messages)]
        return cls(label, _shorten(text), _shorten(feedback), turns)


@dataclass(frozen=True)
class OutputGroup:
    """The outputs that are shown side by side for one task, or for one step's rollouts."""

    title: str
    remark: str
    texts: list[ShownText]
    prompt: str = ""


@dataclass(frozen=True)
class ScoreSection:
    """A section of the report that shows the pass@1 on one task file, and some example answers.

    `after` is the run's score. `before` is the score of an earlier step or another model, if there is one to compare
    with.
    """

    name: str
    before_label: str
    before: float | None
    after_label: str
    after: float
    remark: str
    examples: list[OutputGroup]


def scores_of(run: RunSnapshot) -> list[ScoreSection]:
    """Return the scores measured during training, followed by those that `snugfit eval` saved in the run folder."""
    found = [_during_training(run, name) for name in run.scores]
    folder = RunFolder(run.path)
    result = read_origin(folder.adapter) or read_origin(folder.model)
    for file in sorted(run.path.glob("eval/*.json")):
        with suppress(InputError, KeyError, TypeError):  # Other JSON files are not summaries.
            found.append(_from_eval_summary(read_json_object(file), file.parent, result))
    return found


def rollouts_of(run: RunSnapshot) -> list[OutputGroup]:
    """Return the rollouts of a few steps, newest first. The file may be very large, so only parts of it are read."""
    if not (path := RunFolder(run.path).rollouts_file).is_file():
        return []
    size, lines = path.stat().st_size, []
    with path.open("rb") as file:
        for index in range(_SHOWN - 1):
            if file.seek(size * index // (_SHOWN - 1)):
                file.readline()
            lines.append(file.readline())
        file.seek(max(0, size - 2**21))
        lines += file.read().split(b"\n")[-2:]
    by_step = {}
    for row in json_objects(lines):
        with suppress(KeyError, TypeError):
            by_step[int(row["step"])] = _rollout(row)
    return [by_step[step] for step in sorted(by_step, reverse=True)]


def _rollout(row: dict[str, Any]) -> OutputGroup:
    rewards = [None if one.get("reward") is None else f"{one['reward']:.4g}" for one in row["responses"]]
    texts = [
        ShownText.of(
            f"Reward {reward}" if reward else "Response", one["text"], one.get("messages"), one.get("feedback")
        )
        for one, reward in zip(row["responses"], rewards, strict=True)
    ]
    remark = f"reward {' and '.join(filter(None, rewards))}" if any(rewards) else ""
    return OutputGroup(f"Step {row['step']:,}", remark, texts, _shorten(row["prompt"]))


def _during_training(run: RunSnapshot, name: str) -> ScoreSection:
    """Return the section that compares the first and the latest score on the task file `name` during training.

    Among the examples, tasks whose answer changed come first.
    """
    curve = run.scores[name]
    first, last = int(curve.steps[0]), int(curve.steps[-1])
    before, after = (_answers(run.path / "samples" / f"{name}-step-{step}.jsonl") for step in (first, last))
    sides = {f"Step {first:,}": before, f"Step {last:,}": after}  # These are one if the model was scored only once.
    tasks = sorted((task for task in after if task in before), key=lambda task: before[task] == after[task])
    examples = []
    for task in tasks[:_SHOWN]:
        texts = [ShownText.of(label, *answers[task]) for label, answers in sides.items()]
        examples.append(OutputGroup(task, "unchanged" if first < last and before[task] == after[task] else "", texts))
    if first == last:
        return ScoreSection(name, "", None, f"step {last:,}", curve.values[-1], "", examples)
    changed = sum(before[task] != after[task] for task in tasks)
    remark = f"{changed:,} of {len(tasks):,} answers changed." if tasks else ""
    return ScoreSection(name, f"step {first:,}", curve.values[0], f"step {last:,}", curve.values[-1], remark, examples)


def _from_eval_summary(summary: dict[str, Any], folder: Path, origin: Origin | None) -> ScoreSection:
    """Turn a summary that `snugfit eval` saved into a section of the report.

    `origin` identifies the run's current final weights, so that a score of other weights can be labelled as such. If
    the summary compares two models, the examples begin with the tasks that only one of them passed.
    """
    # Only the file's name is used, because the run may have moved, and a summary must not bring other files in.
    ours = _answers(folder / PurePath(summary["samples"]).name)
    results = {result["task_id"]: result for result in summary["results"] if result["sample"] == 0}
    low, high = summary["interval"]
    remark = f"{summary['tasks']:,} tasks; the 95% interval is {low:.1%} to {high:.1%}."
    label = "this run" if summary.get("step") is None else f"this run at step {summary['step']:,}"
    if origin and summary.get("weights_id") != origin.weights_id:
        label = "other weights" if summary.get("step") is None else f"step {summary['step']:,}"
        remark += f" This is not the score of the run's result, which is from step {origin.step:,}."
    against, theirs, changes = summary.get("against"), {}, {}
    other_model = PurePath(against["model"]).name if against else ""
    if against:
        theirs = _answers(folder / PurePath(against["samples"]).name)
        gained, lost = against["gained"], against["lost"]
        changes = dict.fromkeys(lost[: _SHOWN // 2], "lost") | dict.fromkeys(gained, "gained")
        verdict = "is unlikely to be chance" if against["significant"] else "may be chance"
        remark += f" {len(gained):,} gained and {len(lost):,} lost, which {verdict} (p = {against['p_value']:.2g})."
        if sentence := against.get("sentence"):
            remark += f" {sentence.replace(against['model'], other_model, 1)}"
    examples = []
    for task in [task for task in dict.fromkeys([*changes, *results]) if task in ours and task in results][:_SHOWN]:
        texts = [ShownText.of(other_model, *theirs[task])] if task in theirs else []
        texts.append(ShownText.of(label.capitalize(), *ours[task], results[task]["feedback"]))
        examples.append(OutputGroup(task, changes.get(task, results[task]["status"]), texts))
    before = against["pass_at"]["1"] if against else None
    return ScoreSection(summary["name"], other_model, before, label, summary["pass_at"]["1"], remark, examples)


def _answers(file: Path) -> dict[str, tuple[str, Any]]:
    """Read the first answer to each task from a file of samples, as its text and any messages of its episode."""
    rows = (row for row in whole_lines(file) if "task_id" in row and not row.get("sample"))
    return {row["task_id"]: (row.get("completion", ""), row.get("messages")) for row in rows}


def _shorten(text: str | None) -> str:
    """Redact a text's secrets, which a tool's output may hold, and leave out the middle of a long one."""
    if len(text := redact_text(text or "")) <= _LONGEST_TEXT:
        return text
    half = _LONGEST_TEXT // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters are left out …]\n{text[-half:]}"
