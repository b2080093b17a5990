"""Convert a row that asks for a change to a project, as `snugfit tasks --kind commit` and `--kind bug` write it."""

import re
from pathlib import PurePosixPath

from snugfit.errors import InputError
from snugfit.files.rows import Fields
from snugfit.tasks.formats.fields import TaskFields
from snugfit.tasks.task import Project, ProjectTests, Task
from snugfit.text import suggestion

NAME = "snugfit's format for projects"
REPORT = "{report}"
_FIELDS = {
    *("task_id", "prompt", "split", "language", "reference", "repository", "tree", "tests_tree", "command"),
    *("python", "import_roots", "dependencies", "fail_to_pass", "pass_to_pass", "test_seconds"),
}


def marks(row: Fields) -> tuple[str, ...]:
    return ("command", "fail_to_pass") if "command" in row and "fail_to_pass" in row else ()


def unknown_fields(row: Fields) -> dict[str, str]:
    return {name: suggestion(name, sorted(_FIELDS)) for name in row if name not in _FIELDS}


def task(fields: TaskFields) -> Task:
    if REPORT not in (command := fields.text("command")):
        raise InputError(f"{fields.place}: `command` must write JUnit XML. Put {REPORT} where it names that file.")
    if not (fail_to_pass := fields.texts("fail_to_pass")):
        raise InputError(f"{fields.place}: `fail_to_pass` is empty, so doing nothing would pass. Name a test.")
    python, dependencies = fields.optional("python") or "", fields.texts("dependencies")
    if relative := [path for path in [python, *dependencies] if path and not PurePosixPath(path).is_absolute()]:
        raise InputError(f"{fields.place}: `python` and `dependencies` take full paths, and {relative[0]} is not one.")
    if others := [folder for folder in dependencies if PurePosixPath(folder).name != "node_modules"]:
        raise InputError(f"{fields.place}: `dependencies` has {others[0]}. Only a folder node_modules can be shown.")
    roots = tuple(fields.file_name(root, "import_roots") for root in fields.texts("import_roots"))
    project = Project(fields.text("repository"), _tree(fields, "tree"), command, python, roots, tuple(dependencies))
    tests_tree = _tree(fields, "tests_tree") if "tests_tree" in fields.row else ""
    pass_to_pass = tuple(fields.texts("pass_to_pass"))
    check = ProjectTests(project, tuple(fail_to_pass), pass_to_pass, tests_tree, fields.amount("test_seconds"))
    messages, language = fields.messages(), fields.optional("language") or "python"
    return Task(fields.task_id(), messages[-1]["content"], messages, check, fields.optional("reference"), {}, language)


def _tree(fields: TaskFields, key: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", tree := fields.text(key)):
        raise InputError(f"{fields.place}: `{key}` is {tree!r:.60}. Give the full id of a git tree in `repository`.")
    return tree
