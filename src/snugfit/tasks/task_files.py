"""Load tasks from a file or the Hub, and recognise the formats of HumanEval, MBPP, KernelBench and KernelBook."""

import re
from pathlib import Path
from typing import Any

from snugfit.console import warn
from snugfit.errors import InputError
from snugfit.files import read_text
from snugfit.files.hub import load_hub_split
from snugfit.files.rows import Fields, data_suffix, read_all_rows
from snugfit.tasks.languages import language_named
from snugfit.tasks.own_tasks import BODY_ENDS, FIELDS, is_own_task, own_task, unknown_fields
from snugfit.tasks.python_source import bound_names, parse_field
from snugfit.tasks.python_tests import Surroundings, read_tests
from snugfit.tasks.task import Kernel, Task
from snugfit.tasks.task_fields import TaskFields, user_turn
from snugfit.text import did_you_mean

BENCHMARKS = {
    "humaneval": "openai/openai_humaneval:{split}",
    "mbpp": "google-research-datasets/mbpp:full:{split}",
    "mbpp-sanitized": "google-research-datasets/mbpp:sanitized:{split}",
}
_SUFFIX = re.compile(r"(\.(jsonl?|ndjson|parquet|py|gz|csv|txt|ya?ml))+$", re.IGNORECASE)
_MBPP_SECONDS = 30  # The reference solution of task 123 needs about 10 on a slow core.
_KERNEL_REQUEST = (
    "Rewrite this PyTorch module with Triton kernels. Name the new class {name}New, give it the same constructor "
    "and outputs, and answer with one Python code block.\n\n```python\n{source}\n```"
)


def load_tasks(source: str) -> list[Task]:
    """Load the tasks in `source`: a task file, a folder of KernelBench problems, a benchmark's name or a Hub data set.

    The last two may end with the split to load, as in `mbpp:validation`.
    """
    tasks: dict[str, Task] = {}
    named: set[str] = set()
    for number, (place, row) in enumerate(task_rows(str(source)), 1):
        task = task_from(row, place, number)
        for name, advice in unknown_fields(row).items():
            if name not in named:
                named.add(name)
                warn(f"{place}: `{name}` is not a field of a task, and has no effect.{advice}")
        if task.task_id in tasks:
            raise InputError(f"{place}: an earlier task has the id {task.task_id} too. Give each task its own.")
        tasks[task.task_id] = task
    return list(tasks.values())


def name_of(source: str) -> str:
    """Return a short name for a source of tasks, to label scores and files: HumanEval for data/HumanEval.jsonl.gz."""
    return re.sub(r"[^\w.-]+", "-", _SUFFIX.sub("", Path(source).name)).strip(".") or "tasks"


def task_rows(source: str) -> list[tuple[str, Fields]]:
    """Return the unparsed rows of a task file, folder or data set, each as a pair of its location and its fields."""
    path = Path(source).expanduser()
    if path.is_dir() or path.suffix == ".py":
        files = sorted(path.glob("*.py")) if path.is_dir() else [path]
        if not files:
            raise InputError(f"{path} is a folder without KernelBench problems. Give a task file instead.")
        return [(str(file), {"task_id": file.stem, "python_code": read_text(file)}) for file in files]
    if path.exists():
        rows = read_all_rows(path, {"task_id", "tests", "python_code", "code", "label"})
        if data_suffix(path) in (".csv", ".tsv"):
            rows = [(place, _from_table(row)) for place, row in rows]
        return [(place, _with_full_paths(row, path.resolve().parent)) for place, row in rows]
    name, _, split = source.partition(":")
    if name.lower() in BENCHMARKS:
        return _hub_rows(BENCHMARKS[name.lower()].format(split=split or "test"))
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not _SUFFIX.search(name) and not path.parent.is_dir():
        return _hub_rows(source.removesuffix(":"))
    remedy = f"Give a file, a Hub id, or one of: {', '.join(BENCHMARKS)}."
    raise InputError(f"There is no task file {source}.{did_you_mean(path)} {remedy}")


def _from_table(row: Fields) -> Fields:
    """Clean up a CSV or TSV row: normalize the spelling of task fields' names, and drop those that are empty."""
    plain = {key: key.strip().lower().replace(" ", "_") for key in row}
    named = {plain[key] if plain[key] in FIELDS else key: cell for key, cell in row.items()}
    return {key: cell for key, cell in named.items() if cell != "" or key not in FIELDS}


def _with_full_paths(row: Fields, folder: Path) -> Fields:
    """Return a task's row with the paths in its `repository` and `check` fields made absolute.

    A relative path is looked for in `folder`, where the task file is, and otherwise in the current directory.
    """
    resolved = dict(row)
    for key in ("repository", "check"):
        if isinstance(text := row.get(key), str) and (key == "repository" or ".py:" in text):
            file, colon, function = text.rpartition(":") if key == "check" else (text, "", "")
            path = Path(file.strip()).expanduser()
            resolved[key] = f"{folder / path if (folder / path).exists() else path.absolute()}{colon}{function}"
    return resolved


def _hub_rows(name: str) -> list[tuple[str, Fields]]:
    rows = load_hub_split(name, "test", lambda splits: splits[0] if len(splits) == 1 else "test")
    placed = [(f"{name}, row {number}", row) for number, row in enumerate(rows, 1)]
    for place, row in placed:
        if row.get("command") and row.get("repository"):
            raise InputError(
                f"{place} has `repository`, which would show a folder of this machine to its command. Download the "
                "data set with its folders, and give the task file's path."
            )
    return placed


def id_text(value: Any, place: str) -> str:
    """Return a task's id as text, so that MBPP's 11 matches "11", and the 11.0 that pandas writes."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise InputError(f"{place}: `task_id` is {'missing' if value is None else repr(value)}. Give a name or number.")
    return str(value).strip()


def task_from(row: Fields, place: str, number: int = 1) -> Task:
    """Convert a row of a task file to a `Task`, recognising its format by its fields.

    `place` is the row's location, for error messages. `number` becomes the id of a GPU kernel task that has none.
    """
    # A table gives every row the columns of all the others, as nulls.
    row = {key: value for key, value in row.items() if value is not None}
    fields = TaskFields(row, place)
    if is_own_task(row):
        # MultiPL-E calls the id `name`.
        return own_task(fields, id_text(row.get("task_id", row.get("name")), place))
    # The public kernel sets name their ids differently, or have none.
    if field := _kernel_field(row):
        ids = (row[key] for key in ("task_id", "instance_id", "uuid", "problem_id") if key in row)
        return _kernel_task(fields, id_text(next(ids, number), place), field)
    if "test_list" in row:
        build = _mbpp_task
    elif "test" in row and "entry_point" in row:
        build = _humaneval_task
    else:
        raise InputError(
            f"{place} is not a task: its fields are {', '.join(row) or 'none'}. A task has `task_id`, `prompt`, and "
            "`tests`, `command` or `check`, or is a row of HumanEval, MBPP, MultiPL-E, KernelBook or KernelBench."
        )
    if language_named(fields.optional("language") or "python") != "python":
        raise InputError(f"{place}: only Python tests can be in `test` or `test_list`. Put these in `tests`.")
    return build(fields, id_text(row.get("task_id"), place))


def _humaneval_task(fields: TaskFields, task_id: str) -> Task:
    stub, reference = fields.text("prompt"), fields.optional("canonical_solution")
    tests = read_tests([fields.text("test")], f"{fields.place}: `test`", Surroundings(fields.entry_point(), stub=stub))
    question = f"Complete this function. Answer with the whole function.\n\n```python\n{stub.strip()}\n```"
    return Task(task_id, stub, user_turn(question), tests, reference, stub=stub, stops=BODY_ENDS)


def _mbpp_task(fields: TaskFields, task_id: str) -> Task:
    prompt, reference = fields.text("text" if "text" in fields.row else "prompt"), fields.optional("code")
    asserts = fields.python_sources("test_list")
    # The setup code builds objects of the answer's classes, so it runs after the answer.
    sources = [*fields.python_sources("test_imports"), *fields.python_sources("test_setup_code"), *asserts]
    tests = read_tests(sources, f"{fields.place}: `test_list`", Surroundings(reference=reference), _MBPP_SECONDS)
    # Only the tests tell a model what to call the function.
    question = "\n".join([prompt, "Your code should pass these tests:", *asserts])
    return Task(task_id, prompt, user_turn(question), tests, reference)


def _kernel_field(row: Fields) -> str | None:
    if "python_code" in row:
        return "python_code"
    return next((key for key in ("label", "code") if "def get_inputs" in str(row.get(key))), None)


def _kernel_task(fields: TaskFields, task_id: str, field: str) -> Task:
    """Convert a KernelBench or KernelBook row, whose PyTorch module is in the column `field`."""
    source, name, place = fields.text(field), fields.entry_point() or "Model", fields.place
    defined = set().union(*map(bound_names, parse_field(source, f"{place}: `{field}`").body))
    if missing := sorted({name, "get_inputs", "get_init_inputs"} - defined):
        raise InputError(f"{place} is read as a kernel task, and does not define {', '.join(missing)}. Add that.")
    request = _KERNEL_REQUEST.format(name=name, source=source.strip())
    messages = fields.messages() if "prompt" in fields.row else user_turn(request)
    return Task(task_id, source, messages, Kernel(source, name), fields.optional("triton_code"))
