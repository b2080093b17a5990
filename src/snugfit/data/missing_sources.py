"""Tell whether a source of data exists, without importing the code that reads it."""

import glob
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from snugfit.console import warn
from snugfit.data.own_output import matches_of
from snugfit.data.split_names import SPLIT_NAMES
from snugfit.errors import InputError
from snugfit.recipe.resolving import HISTORY_PREFIX
from snugfit.recipe.schema import Data
from snugfit.text import did_you_mean


def refuse_missing(data: Data) -> None:
    """Raise the error that `find_files` would for a source that does not exist. Nothing is read or downloaded."""
    for split in SPLIT_NAMES:
        names = getattr(data, split) or ()
        for name in [names] if isinstance(names, str) else names:
            if not name.startswith(HISTORY_PREFIX) and _is_missing(name):
                raise missing_error(name, split)


def warn_of_missing(values: Mapping[str, Any]) -> None:
    """Warn of each missing source of data in `values`, whose keys are dotted. The user may still create it."""
    for split in SPLIT_NAMES:
        given = values.get(f"data.{split}") or []
        for name in map(str, given if isinstance(given, list | tuple) else [given]):
            path = name.removeprefix(HISTORY_PREFIX).rsplit("@", 1)[0] if name.startswith(HISTORY_PREFIX) else name
            if _is_missing(path):
                warn(f"`data.{split}`: {path} does not exist.{did_you_mean(path)}")


def _is_missing(name: str) -> bool:
    if may_be_on_hub(name) or Path(name).exists() or matches_of(name):
        return False
    from snugfit.tasks.task_files import is_benchmark  # This imports every format of tasks.

    return not is_benchmark(name)


def may_be_on_hub(name: str) -> bool:
    path = Path(name)
    return not path.is_absolute() and "/" in name and not Path(path.parts[0]).is_dir()


def missing_error(name: str, split: str) -> InputError:
    reason = f"{name} does not exist.{did_you_mean(name)} Give a file, a folder, or a Hub data set as owner/name."
    if re.search(r"(https?|ssh):/|git@", name):
        reason = "a URL cannot be read. Clone or download it, and give the path."
    elif glob.has_magic(name):
        reason = f"no file matches {name}. Check the pattern."
    return InputError(f"`data.{split}`: {reason}")
