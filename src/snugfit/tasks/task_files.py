"""Load tasks from a file or the Hub. The package `formats` converts each row."""

import re
from pathlib import Path

from snugfit.console import warn
from snugfit.errors import InputError
from snugfit.files import read_text
from snugfit.files.hub import load_hub_split
from snugfit.files.rows import Fields, data_suffix, read_all_rows
from snugfit.tasks.formats import USUAL_COLUMNS, doubts_about, harbor, is_sql_task, task_from
from snugfit.tasks.formats.own import FIELDS
from snugfit.tasks.sql_folders import full_path, question_files, with_databases
from snugfit.tasks.task import Task
from snugfit.text import did_you_mean

BENCHMARKS = {
    "humaneval": "openai/openai_humaneval:{split}",
    "mbpp": "google-research-datasets/mbpp:full:{split}",
    "mbpp-sanitized": "google-research-datasets/mbpp:sanitized:{split}",
}
_SQL_COLUMNS = ("db_id", "question", "question_id", "query", "evidence")
_SUFFIX = re.compile(r"(\.(jsonl?|ndjson|parquet|py|gz|csv|txt|ya?ml))+$", re.IGNORECASE)


def load_tasks(source: str, split: str = "validation") -> list[Task]:
    """Load the tasks in `source`: a task file, a folder, a benchmark's name or a Hub data set.

    The last two may end with the split to load, as in `mbpp:validation`. `split` chooses the files of a folder in
    Spider's or BIRD's layout.
    """
    return tasks_in(task_rows(str(source), split))


def tasks_in(rows: list[tuple[str, Fields]]) -> list[Task]:
    """Convert the result of `task_rows` to tasks, whose ids must differ."""
    tasks: dict[str, Task] = {}
    told: set[str] = set()
    for number, (place, row) in enumerate(rows, 1):
        task = task_from(row, place, number)
        for doubt in doubts_about(row):
            if doubt not in told:
                told.add(doubt)
                warn(f"{place}: {doubt}")
        if task.task_id in tasks:
            raise InputError(f"{place}: an earlier task has the id {task.task_id} too. Give each task its own.")
        tasks[task.task_id] = task
    return list(tasks.values())


def is_benchmark(name: str) -> bool:
    """Return whether `name` is the short name of a public set, such as mbpp:train, and not that of a local file."""
    return name.partition(":")[0].lower() in BENCHMARKS and not Path(name).exists()


def name_of(source: str) -> str:
    """Return a short name for a source of tasks, to label scores and files: HumanEval for data/HumanEval.jsonl.gz."""
    return re.sub(r"[^\w.-]+", "-", _SUFFIX.sub("", Path(source).name)).strip(".") or "tasks"


def task_rows(source: str, split: str = "validation") -> list[tuple[str, Fields]]:
    """Return the unparsed rows of a task file, folder or data set, each as a pair of its location and its fields."""
    path = Path(source).expanduser()
    if path.is_dir() and (files := question_files(path, split)):
        return [row for file in files for row in task_rows(str(file))]
    if path.is_dir() and (folders := harbor.task_folders(path)):
        return harbor.rows_of(folders)
    if path.is_dir() or path.suffix == ".py":
        files = sorted(path.glob("*.py")) if path.is_dir() else [path]
        if not files:
            raise InputError(
                f"{path} has neither KernelBench's problems, nor Harbor's tasks, nor questions and databases as Spider "
                "and BIRD lay them out. Give a task file instead."
            )
        return [(str(file), {"task_id": file.stem, "python_code": read_text(file)}) for file in files]
    if path.exists():
        rows = _unkeyed(read_all_rows(path, USUAL_COLUMNS))
        if data_suffix(path) in (".csv", ".tsv"):
            rows = [(place, _from_table(row)) for place, row in rows]
        folder = path.resolve().parent
        return with_databases(((place, _with_full_paths(row, folder)) for place, row in rows), path)
    name, _, hub_split = source.partition(":")
    if name.lower() in BENCHMARKS:
        return _hub_rows(BENCHMARKS[name.lower()].format(split=hub_split or "test"))
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not _SUFFIX.search(name) and not path.parent.is_dir():
        return _hub_rows(source.removesuffix(":"))
    remedy = f"Give a file, a Hub id, or one of: {', '.join(BENCHMARKS)}."
    raise InputError(f"There is no task file {source}.{did_you_mean(path)} {remedy}")


def _from_table(row: Fields) -> Fields:
    """Clean up a CSV or TSV row: normalize the spelling of task fields' names, and drop those that are empty."""
    plain = {key: key.strip().lower().replace(" ", "_") for key in row}
    known = (*FIELDS, *_SQL_COLUMNS) if "db_id" in plain.values() else FIELDS  # A `check` may read other columns.
    named = {plain[key] if plain[key] in known else key: cell for key, cell in row.items()}
    return {key: cell for key, cell in named.items() if cell != "" or key not in FIELDS}


def _unkeyed(rows: list[tuple[str, Fields]]) -> list[tuple[str, Fields]]:
    """Return the tasks of a file that is one object with a task under each id. Other rows are returned as they are."""
    place, whole = rows[0]
    if len(rows) == 1 and whole and all(isinstance(row, dict) and "task_id" in row for row in whole.values()):
        return [(f"{place}, `{key}`", row) for key, row in whole.items()]
    return rows


def _with_full_paths(row: Fields, folder: Path) -> Fields:
    """Return a task's row with the paths in its `repository`, `harbor_task` and `check` fields made absolute."""
    resolved = dict(row)
    for key in ("repository", harbor.FOLDER, "check"):
        if isinstance(text := row.get(key), str) and (key != "check" or ".py:" in text):
            file, colon, function = text.rpartition(":") if key == "check" else (text, "", "")
            resolved[key] = f"{full_path(file, folder)}{colon}{function}"
    return resolved


def _hub_rows(name: str) -> list[tuple[str, Fields]]:
    rows = load_hub_split(name, "test", lambda splits: splits[0] if len(splits) == 1 else "test")
    placed = [(f"{name}, row {number}", row) for number, row in enumerate(rows, 1)]
    for place, row in placed:
        key = harbor.FOLDER if row.get(harbor.FOLDER) else "repository" if row.get("command") else "database"
        if row.get(key) and (key != "database" or is_sql_task(row)):
            raise InputError(
                f"{place} has `{key}`, which would show files of this machine to its answers. Download the data set "
                "with its folders, and give the task file's path."
            )
    return placed
