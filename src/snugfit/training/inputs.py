"""Identifying each input of a run by its content or its commit, so that a run which resumes notices a change.

The fingerprints do not depend on paths, so a run and its inputs can move to another machine.
"""

import hashlib
import json
from pathlib import Path
from types import CodeType
from typing import Any

from snugfit.data.preparing import Prepared
from snugfit.data.rendering import load_renderer
from snugfit.files.python_functions import PYTHON, is_pickled
from snugfit.objectives.teachers import teacher_source
from snugfit.recipe import Recipe
from snugfit.runs import ModelSource, weights_fingerprint
from snugfit.tasks.databases import database_digest, databases_in
from snugfit.tasks.task_files import name_of, task_rows
from snugfit.tasks.user_functions import load_function


def fingerprints(recipe: Recipe, data: Prepared) -> dict[str, Any]:
    """Return a hash or a Hub commit for each input of the run: its models, data, functions and tasks.

    run.json stores these as `fingerprints`.
    """
    teacher = teacher_source(recipe) if recipe.objective.local_teacher else None
    weights = {
        "model": recipe.model,
        "adapter": recipe.tuning.adapter,
        "teacher": teacher and teacher.base,
        "teacher_adapter": teacher and teacher.adapter,
    }
    found = {part: weights_fingerprint(str(location)) if location else None for part, location in weights.items()}
    return found | {
        "teacher_format": _of_chat_format(teacher) if teacher else None,
        "data": data.fingerprint,
        "functions": {Path(location).name: _of_function(location) for location in user_functions(recipe)},
        "tasks": {name_of(source): _of_tasks(source, recipe.eval.limit) for source in recipe.eval.tasks},
    }


def user_functions(recipe: Recipe) -> list[str]:
    """Return the locations of the rewards and tools that are not built in."""
    return [location for location in (*recipe.objective.rewards, *recipe.objective.tools) if ":" in location]


def edited_functions(recipe: Recipe, stored: dict[str, Any], found: dict[str, Any]) -> list[str]:
    """Return the user's reward and tool functions whose code has changed, each as file.py:name.

    `stored` holds the `fingerprints` that the run saved, and `found` the present ones.
    """
    edited = []
    for location in user_functions(recipe):
        was, now = (one.get("functions", {}).get(Path(location).name, "") for one in (stored, found))
        # The part before the colon says how the hash was made. Only hashes of one kind can be compared.
        if was != now and was.partition(":")[0] == now.partition(":")[0]:
            edited.append(location)
    return edited


def edited_tasks(stored: dict[str, Any], found: dict[str, Any]) -> list[str]:
    """Return the names of the `eval.tasks` files whose fingerprint differs between `stored` and `found`."""
    return [name for name, now in found["tasks"].items() if stored.get("tasks", {}).get(name, now) != now]


def _of_chat_format(teacher: ModelSource) -> str:
    """Hash the teacher's template and end token. Its vocabulary must be the student's, which the data's hash covers."""
    renderer = load_renderer(teacher.tokenizer, trust_remote_code=teacher.trust_remote_code)
    return _hash([renderer.tokenizer.chat_template, renderer.stop_ids[0]])


def _of_function(location: str) -> str:
    """Hash the file of a function. One that was given from Python has no file, so its bytecode is hashed."""
    if not is_pickled(location):
        return "file:" + _of_text_file(Path(location.rpartition(":")[0]))
    function: Any = load_function(location, "objective")
    function = getattr(function, "func", function)  # the function inside a `functools.partial`
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return f"{PYTHON}:{_hash(_behaviour(code))}"


def _behaviour(value: Any) -> Any:
    """Return the bytecode, names and constants of compiled code, without its file name and line numbers."""
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, [_behaviour(constant) for constant in value.co_consts]]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)


def _of_tasks(source: str, limit: int | None) -> str:
    # A task of Harbor's has a digest of its content beside the path of its folder, which may move.
    rows = [{key: value for key, value in row.items() if key != "harbor_task"} for _, row in task_rows(source)]
    databases = {path: database_digest(path) for path in databases_in(rows)}
    if Path(source).is_file():  # The rows of a file hold absolute paths, which change when it moves.
        return _hash([_of_text_file(Path(source)), limit, *databases.values()])
    rows = [row | {"database": databases[row["database"]]} if databases_in([row]) else row for row in rows]
    return _hash([rows, limit])


def _of_text_file(file: Path) -> str:
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]
