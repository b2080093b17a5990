"""Read Harbor's tasks. Each is a folder with instruction.md, task.toml, environment/ and tests/."""

import hashlib
import re
import tomllib
from pathlib import Path
from typing import Any

from snugfit.errors import InputError
from snugfit.files import read_text
from snugfit.files.rows import Fields
from snugfit.tasks.formats.fields import TaskFields, all_of
from snugfit.tasks.task import HarborTask, Task

NAME = "Harbor"
FOLDER = "harbor_task"  # the field with the task's folder
# Benchmarks open with such comments, to be found in training data. Harbor does not show them to an agent.
_CANARY = re.compile(r"\A([ \t]*(<!--.*canary.*-->|#.*canary.*)[ \t]*(\n|\Z))*(\s*\n)?", re.IGNORECASE)


def marks(row: Fields) -> tuple[str, ...]:
    return all_of(row, FOLDER)


def task(fields: TaskFields) -> Task:
    messages = fields.messages()
    return Task(fields.task_id(), messages[-1]["content"], messages, HarborTask(fields.text(FOLDER)))


def task_folders(path: Path) -> list[Path]:
    """Return the tasks in `path`, which may be one itself. Harbor's downloads put each up to three levels down."""
    for pattern in ("task.toml", "*/task.toml", "*/*/task.toml", "*/*/*/task.toml"):
        files = sorted(path.glob(pattern))
        if any((file.parent / name).exists() for file in files for name in ("instruction.md", "environment", "steps")):
            return [file.parent for file in files]
    return []


def rows_of(folders: list[Path]) -> list[tuple[str, Fields]]:
    """Return a row for each task, with its place. Its id is its folder's name, with the parents that tell it apart."""
    paths = [folder.absolute() if folder.name not in ("", "..") else folder.resolve() for folder in folders]
    depth = next(count for count in (1, 2, 3) if len({path.parts[-count:] for path in paths}) == len(paths))
    return [
        (str(folder), _row(path, "/".join(path.parts[-depth:]))) for folder, path in zip(folders, paths, strict=True)
    ]


def settings_of(folder: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(folder / "task.toml"))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{folder / 'task.toml'} cannot be read: {error}. Correct it.") from None


def main_reward(rewards: dict[str, Any]) -> Any:
    """Return the reward named `reward`, or else the only one, or else None."""
    return rewards.get("reward", next(iter(rewards.values())) if len(rewards) == 1 else None)


def _row(folder: Path, task_id: str) -> Fields:
    settings = settings_of(folder)
    if settings.get("steps"):
        raise InputError(f"{folder} is a task of several steps, and an episode has one instruction. Move it elsewhere.")
    if isinstance(environment := settings.get("environment"), dict) and environment.get("os") == "windows":
        raise InputError(f"{folder} is a task for Windows, which has no bash. Move it elsewhere.")
    file = folder / "instruction.md"
    text = re.sub(r"\r\n?", "\n", read_text(file)) if file.is_file() else ""
    if not (instruction := _CANARY.sub("", text)).strip():
        raise InputError(f"{file} is missing or empty. Write there what the agent is asked to do.")
    # With this in the row, a run that resumes notices that the task is judged otherwise.
    digest = hashlib.sha256(repr(settings).encode())
    for test in sorted(filter(Path.is_file, (folder / "tests").rglob("*"))):
        with test.open("rb") as content:
            hashlib.file_digest(content, lambda: digest)
    return {"task_id": task_id, "prompt": instruction, FOLDER: str(folder.resolve()), "digest": digest.hexdigest()[:16]}
