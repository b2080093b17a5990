"""The figures that compare an export with the trained model, and the lines in which they are printed."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Verification:
    """These figures compare an export with the trained model. A figure that was not measured is None.

    docs/export.md says what each one means.
    """

    # These are measured on a few of the run's rows or, without any, on a short coding question and its answer.
    measured_on: str | None = None
    gain_kept: float | None = None
    base_loss: float | None = None
    trained_loss: float | None = None
    export_loss: float | None = None
    export_kl: float | None = None
    base_kl: float | None = None
    # This is measured on the weights.
    update_kept: float | None = None
    # These are always measured on the coding question.
    same_token_ids: bool | None = None
    logit_gap: float | None = None
    tuning_effect: float | None = None
    top_token_agreement: float | None = None
    stop_probability: float | None = None
    trained_stop_probability: float | None = None
    llama_cpp: dict[str, Any] | None = None
    # After QLoRA, these tell which base the adapter was merged into, and why.
    compared_with_4_bits: bool = False
    merge_losses: dict[str, float] | None = None
    unchecked: list[str] = field(default_factory=list)


def findings(found: Verification) -> list[tuple[str, str]]:
    """Return the verification's results as labelled lines."""
    lines = _tuning_lines(found)
    if found.same_token_ids is not None:
        lines.append(("token ids", f"{'the same as' if found.same_token_ids else 'NOT the same as'} in training"))
    if found.logit_gap is not None:
        scale = "" if found.tuning_effect is None else f"; the tuning moved them by up to {found.tuning_effect:.2g}"
        lines += [
            ("logits", f"within {found.logit_gap:.2g} of the trained model's{scale}"),
            ("next token", f"the same at {found.top_token_agreement:.0%} of positions"),
            (
                "end token",
                f"its probability after one test answer is {found.stop_probability:.1%} in the export, "
                f"and {found.trained_stop_probability:.1%} in the trained model",
            ),
        ]
    if answer := found.llama_cpp:
        ending = "it stops by itself" if answer["stops"] else "it had not stopped by then"
        lines.append(("llama.cpp", f"{answer['same_tokens']} of {answer['tokens']} greedy tokens agree; {ending}"))
    return lines + [("not checked", reason) for reason in found.unchecked]


def _tuning_lines(found: Verification) -> list[tuple[str, str]]:
    lines = []
    if found.gain_kept is not None:
        losses = (
            f"{found.base_loss:.3f} for the base, {found.trained_loss:.3f} trained, {found.export_loss:.3f} exported"
        )
        lines.append(("tuning", f"keeps {found.gain_kept:.0%} of the gain on {found.measured_on} (loss {losses})"))
    elif found.base_kl is not None:
        distances = f"its KL from the trained model is {found.export_kl:.2g}, and the base's is {found.base_kl:.2g}"
        lines.append(("tuning", f"there is no clear gain to measure on {found.measured_on}; {distances}"))
    if found.update_kept is not None:
        lines.append(("weights", f"hold {found.update_kept:.0%} of the change that training made"))
    if merges := found.merge_losses:
        chosen = "the 4-bit base that it was trained on" if found.compared_with_4_bits else "the original base"
        losses = f"{merges['original']:.3f} on the original, {merges['4bit']:.3f} on the 4-bit one"
        lines.append(("QLoRA", f"the adapter is merged into {chosen}, which is the better (loss {losses})"))
    elif found.compared_with_4_bits:
        lines.append(("QLoRA", "the adapter is merged into the 4-bit base that it was trained on"))
    return lines
