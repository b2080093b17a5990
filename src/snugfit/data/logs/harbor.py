"""The files of a trial that Harbor ran: trajectories in agent/, and the reward in verifier/."""

import re
from pathlib import Path
from typing import Any

from snugfit.data.fields import unpacked
from snugfit.errors import InputError
from snugfit.files.bad_rows import BadRowError
from snugfit.files.decoding import read_text
from snugfit.tasks.formats.harbor import main_reward

_TRAJECTORY = re.compile(r"trajectory.*\.json(\.\w+)?")


def trajectories_in(folder: Path) -> list[Path] | None:
    """Return the trajectories of a trial, of one of its steps or of its agent/, or None for any other folder.

    The agent's own logs, which lie beside them, hold the same chats. An agent that failed may have left none.
    """
    agent = folder if folder.absolute().name == "agent" else folder / "agent"
    found = sorted(path for path in agent.glob("trajectory*") if _TRAJECTORY.fullmatch(path.name))
    return found if found or (folder / "trial.log").is_file() else None


def files_beside(path: Path) -> list[Path]:
    """If `path` is a trial's trajectory, return the other files that are read with it."""
    path = path.absolute()
    if not (path.parent.name == "agent" and path.name.startswith("trajectory")):
        return []
    verifier = path.parents[1] / "verifier"
    # Harbor prefers the first, if a verifier wrote both.
    rewards = [file for file in (verifier / "reward.json", verifier / "reward.txt") if file.is_file()]
    handoffs = path.parent.glob("trajectory.summarization-*-questions.json") if path.name == "trajectory.json" else []
    return [*rewards[:1], *sorted(handoffs)]


def columns_beside(path: Path) -> dict[str, Any]:
    """Return the columns that a trajectory gets from `files_beside`: `reward`, `rewards` and Terminus's `handoffs`."""
    columns: dict[str, Any] = {}
    for file in files_beside(path):
        value = read_text(file).strip()
        try:
            value = unpacked(value, "its content") if value and file.suffix == ".json" else value
        except BadRowError as error:
            raise InputError(f"{file} cannot be read: {error}. Correct the file, or remove it.") from None
        if file.stem == "reward":
            rewards = value if isinstance(value, dict) else {"reward": value}
            columns |= {"reward": main_reward(rewards), "rewards": rewards}
        else:
            columns.setdefault("handoffs", {})[file.name] = value
    return columns
