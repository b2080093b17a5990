"""Read the keys that mark which turns and rows to train on. Each trainer has its own, such as `weight` or `loss`."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from snugfit.data.fields import as_flag, kind_of
from snugfit.files.bad_rows import BadRowError

# For each key of a turn, this gives the value that means "train on it". `mask` is absent on purpose: some data sets
# set it on the turns to train on, and others on the turns to leave out.
_TURN_KEYS = {
    "weight": True,  # OpenAI
    "loss": True,  # ms-swift
    "loss_weight": True,  # LLaMA-Factory
    "train": True,  # Axolotl
    "training": True,  # Axolotl
    "trainable": True,  # Tinker
    "step_loss_mask": True,  # slime
    "masked": False,  # torchtune
}
RATED_BAD = "as answers to avoid, and count as having no answer"
_RATINGS = ("label", "kto_tag")
_ROW_KEYS = {*_TURN_KEYS, *_RATINGS, "mask", "loss_mask", "loss_scale", "sample_weight", "weights"}


def take_is_trained(turn: dict[str, Any], field: str) -> bool | None:
    """Return whether a turn's keys, such as `weight`, ask to train on it, or None if it has no such key.

    The keys that are read are removed from `turn`.
    """
    verdicts = {}
    for key, asks_to_train in _TURN_KEYS.items():
        if (flag := as_flag(turn.get(key))) is not None:
            verdicts[key] = flag == asks_to_train
            del turn[key]
    # Other keys with such a value stay in the turn, and are warned of: `loss: 0.37` may be a logged measurement.
    if turn.get("weight", "") != "":
        raise BadRowError(f"`{field}.weight` is {kind_of(turn['weight'])}; it must be 0 or 1")
    if len(set(verdicts.values())) > 1:
        raise BadRowError(f"`{field}` has {' and '.join(verdicts)}, which disagree on whether to train on it")
    return next(iter(verdicts.values()), None)


def is_rated_bad(row: dict[str, Any], used: Collection[str], notes: Counter[str]) -> bool:
    """Return whether the row is marked as an answer to avoid, as `label: false` does in KTO data.

    `used` names the columns that hold training data. They are never read as ratings.
    """
    for key in _RATINGS:
        if key in row and key not in used and str(row[key]).strip().lower() == "false":  # In a table, it is text.
            notes[f"are marked `{key}: false`, {RATED_BAD}"] = 1
            return True
    return False


def note_ignored_row_keys(row: dict[str, Any], used: Collection[str], notes: Counter[str]) -> None:
    """Warn of each column that looks like a loss weight or a mask for the row, because snugfit ignores it."""
    for key in sorted(_ROW_KEYS.intersection(row).difference(used)):
        flag = as_flag(row[key])
        # A `label` of 0 may be a bad rating, and any other `label` is probably a category or a text.
        asks_for_nothing = flag is not False if key in _RATINGS else flag == _TURN_KEYS.get(key, True)
        if row[key] not in (None, "") and not asks_for_nothing:
            notes[f"have a column `{key}`, which does not change what is trained on"] = 1
