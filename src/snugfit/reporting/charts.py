"""Lay out the report's SVG charts. Positions are percentages of the plot, so a chart fits any width."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from snugfit.recipe.objective_records import OBJECTIVES
from snugfit.reporting.curves import Curve
from snugfit.reporting.diagnosis import format_number
from snugfit.reporting.snapshot import RunSnapshot

_BUCKETS = 250  # A long curve is cut into this many parts, and each keeps its lowest and highest point.
_MOST_DOTS = 40
_FEWEST_TO_SMOOTH = 40


@dataclass(frozen=True)
class _ChartSpec:
    """Says what one chart shows. `metric` names its training curve, and `held_out` its validation curve.

    If `share` is true, the values are fractions between 0 and 1, and are shown as percentages.
    """

    title: str
    metric: str
    held_out: str | None = None
    remark: str = ""
    share: bool = False
    smooth: bool = True


_LOSS = _ChartSpec("Loss", "loss", "validation_loss")
_REWARD = _ChartSpec("Reward", "reward", "validation_reward")
_SPEED = _ChartSpec("Speed", "tokens_per_second", remark="tokens a second")
_STEP_TIME = _ChartSpec("Time of a step", "seconds", remark="seconds")
_OTHERS = (
    _ChartSpec("Chosen answer preferred", "accuracy", share=True),
    _ChartSpec("Margin", "margin", remark="of the chosen answer over the rejected"),
    _ChartSpec("Learning rate", "learning_rate", smooth=False),
    _ChartSpec("Gradient norm", "grad_norm", remark="before clipping"),
    _SPEED,
    _ChartSpec("Groups without signal", "no_signal_share", share=True),
    _ChartSpec("Sampled tokens", "sampled_tokens", remark="in a step"),
    _ChartSpec("Skipped prompts", "skipped_prompts", remark="which were always or never solved"),
    _ChartSpec("Entropy", "entropy", remark="nats a token"),
    _ChartSpec("Response length", "length", remark="tokens"),
    _ChartSpec("Responses cut off", "truncated_share", share=True),
    _ChartSpec("KL from the reference", "kl"),
    _ChartSpec("Sampler against trainer", "rollout_probs_diff_mean", remark="gap in probability"),
    _ChartSpec("Time spent sampling", "sampling_share", share=True),
)


@dataclass(frozen=True)
class ChartLine:
    """One curve of a chart, ready to draw. `path` and `dots` are SVG path data."""

    label: str
    colour: int
    style: Literal["solid", "faint", "held-out"]
    path: str
    dots: str
    points: Sequence[tuple[float, int | str, str]]  # the position, step and value that the tooltip shows


@dataclass(frozen=True)
class Chart:
    """A chart that is ready for the page's template. Each tick is a position and its label."""

    title: str
    remark: str
    lines: list[ChartLine]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    axis: str = "step"  # what varies from left to right


def charts_of(runs: Sequence[RunSnapshot]) -> tuple[list[Chart], list[Chart]]:
    """Return the large charts, which show whether the model is learning, and the small ones for everything else."""
    tasks = dict.fromkeys(name for run in runs for name in run.scores)
    scores = [_ChartSpec(f"pass@1 on {name}", f"pass_at_1/{name}", share=True, smooth=False) for name in tasks]
    names = {run.settings.get("objective.name") for run in runs}
    record = OBJECTIVES.get(str(names.pop())) if len(names) == 1 else None
    loss = _ChartSpec("Loss", "loss", remark=record.loss_remark if record else "")
    if all(run.has_reward for run in runs):
        parts = dict.fromkeys(name for run in runs for name in run.curves if name.startswith("rewards/"))
        rewards = [_ChartSpec(f"Reward: {name.partition('/')[2]}", name, remark="before its weight") for name in parts]
        leading, others = [_REWARD, *scores], [*rewards, loss, *_OTHERS]
    elif record and "sampler" in record.needs and record.rows == "answers":
        # It trains on its own responses and validates on the given answers, so the two losses are not comparable.
        held_out = _ChartSpec("Validation loss", "", "validation_loss", remark="on the given answers")
        leading, others = [loss, held_out, *scores], list(_OTHERS)
    else:
        leading, others = [_LOSS, _REWARD, *scores], list(_OTHERS)
    if any(run.has_sampling for run in runs):
        others[others.index(_SPEED)] = _STEP_TIME

    def drawn(kinds: list[_ChartSpec]) -> list[Chart]:
        return [chart for kind in kinds if (chart := _chart(kind, runs))]

    return drawn(leading), drawn(others)


def thinned(curve: Curve) -> Curve:
    """Reduce a long curve to a few hundred points, keeping both ends and every spike."""
    if len(curve) <= 2 * _BUCKETS:
        return curve
    kept = {0, len(curve) - 1}
    for bucket in np.array_split(np.arange(len(curve)), _BUCKETS):
        values = curve.values[bucket]
        kept |= {bucket[values.argmin()], bucket[values.argmax()]}
    return Curve(curve.steps[sorted(kept)], curve.values[sorted(kept)])


def _smoothed(curve: Curve) -> Curve:
    """Return the curve's moving average. The window is centred, so the average does not lag behind."""
    reach, sums = max(2, len(curve) // 60), np.concatenate([[0], curve.values.cumsum()])
    at = np.unique(np.linspace(0, len(curve) - 1, _BUCKETS).round().astype(int))
    start, end = np.maximum(at - reach, 0), np.minimum(at + reach + 1, len(curve))
    return Curve(curve.steps[at], (sums[end] - sums[start]) / (end - start))


def _chart(kind: _ChartSpec, runs: Sequence[RunSnapshot]) -> Chart | None:
    """Lay out one chart for all the runs, or return None if no run has its metric."""
    drawn: list[tuple[str, int, Literal["solid", "faint", "held-out"], Curve]] = []
    alone = len(runs) == 1
    for index, run in enumerate(runs):
        curve, held_out = run.curve(kind.metric), run.curve(kind.held_out or "")
        label = run.name
        if alone:
            label = "training" if kind.held_out else kind.title
        if kind.smooth and len(curve) >= _FEWEST_TO_SMOOTH:
            drawn += [(label, index, "faint", thinned(curve)), (f"{label}, smoothed", index, "solid", _smoothed(curve))]
        elif curve:
            drawn.append((label, index, "solid", thinned(curve)))
        if held_out:
            label = "validation" if alone else f"{run.name}, validation"
            drawn.append((label, 1 if alone else index, "held-out", thinned(held_out)))
    if not drawn:
        return None

    values = np.concatenate([curve.values for *_, curve in drawn])
    low, high = float(values.min()), float(values.max())
    ticks = ticks_over(0 if 0 < low < high / 5 or low == high > 0 else low, high or float(kind.share), kind.share)
    last_step = max(1, *(run.step for run in runs))
    stride = max(1, round(_round_stride(last_step / 6)))
    show: Callable[[float], str] = "{:.1%}".format if kind.share else format_number

    def height(value: float) -> float:
        return round(100 * (ticks[-1] - value) / (ticks[-1] - ticks[0]), 2)

    lines = []
    for label, colour, style, curve in drawn:
        steps, figures = curve.steps.astype(int).tolist(), curve.values.tolist()
        across = [round(100 * step / last_step, 2) for step in steps]
        places = [f"{x} {height(value)}" for x, value in zip(across, figures, strict=True)]
        dotted = len(places) == 1 or (len(places) <= _MOST_DOTS and (style == "held-out" or "/" in kind.metric))
        dots = "".join(f"M{place}h0" for place in places) if dotted else ""
        points = list(zip(across, steps, map(show, figures), strict=True))
        lines.append(ChartLine(label, colour, style, "M" + "L".join(places), dots, points))
    x_ticks = [(round(100 * step / last_step, 2), short_label(step)) for step in range(0, last_step + 1, stride)]
    y_ticks = [(height(tick), f"{100 * tick:g}%" if kind.share else short_label(tick)) for tick in ticks]
    return Chart(kind.title, kind.remark, lines, x_ticks, y_ticks)


def ticks_over(low: float, high: float, share: bool) -> list[float]:
    """Return evenly spaced round values that cover the range from `low` to `high`."""
    if high - low <= 1e-4 * abs(high):
        low, high = (low - abs(low) / 10, high + abs(high) / 10) if high else (0, 1)
    stride = _round_stride((high - low) / 5)
    first, last = math.floor(low / stride + 1e-9), math.ceil(high / stride - 1e-9)
    return [index * stride for index in range(first, last + 1) if not share or index * stride < 1 + stride / 2]


def _round_stride(least: float) -> float:
    """Return the smallest number, not below `least`, that is 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least * (1 - 1e-9))


def short_label(value: float) -> str:
    """Format a tick's label, as in 20k or 2e-4."""
    if 10_000 <= abs(value) < 10**7:
        return f"{value / 1000:g}k"
    if 0 < abs(value) < 0.01 or abs(value) >= 10**7:
        digits, power = f"{value:.4e}".split("e")
        return f"{float(digits):g}e{int(power)}"
    return f"{value:g}"
