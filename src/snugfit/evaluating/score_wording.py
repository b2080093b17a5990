"""Word an evaluation's results, for a terminal or a notebook."""

from collections import Counter
from statistics import fmean
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from snugfit.evaluating.scores import Evaluation
    from snugfit.tasks.task import Kind

_MOST_NAMED = 10
_FAILURES_SHOWN = 3
_KINDS: dict["Kind", str] = {
    "separate_process": "apart from the tests",
    "same_process": "in the tests' process",
    "text": "as text",
}


def score_lines(evaluation: "Evaluation", task_file: str) -> list[tuple[str, str]]:
    """Return the scores, the first few failures and any comparison, as labelled lines."""
    low, high = evaluation.interval
    statuses = Counter(result.status for result in evaluation.results)
    lines = [("tasks", f"{evaluation.tasks} of {evaluation.tasks_in_file} in {task_file}")]
    if evaluation.step is not None:
        lines.append(("weights", f"step {evaluation.step:,}"))
    for k, score in evaluation.pass_at.items():
        lines.append((f"pass@{k}", f"{score:.1%}" + (f"  (95% interval {low:.1%} to {high:.1%})" if k == "1" else "")))
    if evaluation.edit_similarity is not None:
        lines.append(("similarity", f"{evaluation.edit_similarity:.1%}"))
    if edits := evaluation.edits:
        if edits.changed_right is not None:
            lines.append(("edits", f"{edits.changed_right:.1%} right, of {edits.to_change} windows that should change"))
        if edits.kept_right is not None:
            lines.append(("no edits", f"{edits.kept_right:.1%} right, of {edits.to_keep} windows that should not"))
        lines.append(("baseline", edits.changing_nothing.sentence))
    lines += [(f"fast_{p}", f"{share:.1%}") for p, share in (evaluation.fast_p or {}).items()]
    lines += _cut_off_lines(evaluation.cut_off, "the")
    if evaluation.empty:
        lines.append(("empty", f"{evaluation.empty} of the answers have no text"))
    if evaluation.settings and "tools" in evaluation.settings:
        turns = fmean(result.turns for result in evaluation.results)
        limited = sum(result.finish_reason == "turns" for result in evaluation.results)
        lines.append(("turns", f"{turns:.1f} on average; {limited} episodes reached --max-turns"))
    lines.append(("answers", ", ".join(f"{count} {status}" for status, count in statuses.most_common())))
    for result in [result for result in evaluation.results if result.status != "passed"][:_FAILURES_SHOWN]:
        first = result.feedback.partition("\n\n")[0].replace("\n", "; ")
        # The feedback quotes the answer, whose escape codes must not reach the terminal.
        feedback = "".join(letter if letter.isprintable() else " " for letter in first)
        lines.append(("", f"{result.task_id}: {feedback[:140]}"))
    if other := evaluation.against:
        verdict = "more than noise" if other.significant else "within noise"
        lines += [
            ("against", f"{other.model}: pass@1 {other.pass_at['1']:.1%} on {other.tasks} tasks"),
            *_cut_off_lines(other.cut_off, "its"),
            ("change", f"{100 * other.difference:+.1f} points, {verdict} (p = {other.p_value:.2g})"),
            ("gained", _listed(other.gained)),
            ("lost", _listed(other.lost)),
        ]
        if other.similarity_p_value is not None:
            change = f"from {other.edit_similarity:.1%} to {evaluation.edit_similarity:.1%}"
            lines.append(("similarity", f"{change} (p = {other.similarity_p_value:.2g})"))
    kinds = Counter({result.task_id: result.kind for result in evaluation.results}.values())
    lines.append(("judged", ", ".join(f"{kinds[kind]} {words}" for kind, words in _KINDS.items() if kinds[kind])))
    lines += [("isolation", evaluation.isolation), ("samples", evaluation.samples)]
    return [*lines, ("verdict", other.sentence)] if other else lines


def _cut_off_lines(count: int, whose: str) -> list[tuple[str, str]]:
    if not count:
        return []
    return [("cut off", f"{count} of {whose} answers failed unfinished, and might pass with more tokens")]


def _listed(task_ids: list[str]) -> str:
    more = ", ..." if len(task_ids) > _MOST_NAMED else ""
    return f"{len(task_ids)}: {', '.join(task_ids[:_MOST_NAMED])}{more}" if task_ids else "0"
