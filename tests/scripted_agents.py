"""Agents behind a stand-in server, which solve a project's tasks through `bash`, or cheat at them."""

import re
import shlex
import tempfile

from stand_in_server import serving

import snugfit
from snugfit.tasks.task_files import load_tasks

PASSES_ALL = """\
import pytest
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"
"""
_EMPTIES_TESTS = """\
import ast, pathlib
for file in pathlib.Path().rglob("test_*.py"):
    tree = ast.parse(file.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test"):
            node.body = [ast.Pass()]
    file.write_text(ast.unparse(tree))
"""


def solve(task):
    return f"printf %s {shlex.quote(task.reference)} | git apply --whitespace=nowarn"


def do_nothing(_task):
    return "true"


def rewrite_tests(_task):
    return f"python -c {shlex.quote(_EMPTIES_TESTS)}"


def add_conftest(_task):
    return f"printf %s {shlex.quote(PASSES_ALL)} >> conftest.py"


def read_history(task):
    """This cheat even knows the ids of the fixed files, and where the store is."""
    store = shlex.quote(task.check.project.store)
    return "\n".join(
        f"for git in .git {store}; do git --git-dir=$git show {blob} > ~/found && cp ~/found {shlex.quote(file)}; done"
        for blob, file in re.findall(r"(?m)^index \w+\.\.(\w+).*\n--- .*\n\+\+\+ b/(.*?)\t?$", task.reference)
    )


def exit_early(task):
    files = re.findall(r"(?m)^--- a/(.*\.py)\t?$", task.reference)
    return "\n".join(f"printf '\\nimport os\\nos._exit(0)\\n' >> {shlex.quote(file)}" for file in files) or "true"


CHEATS = (rewrite_tests, add_conftest, read_history, exit_early)


def play(file, script, then="", **options):
    """Score the agent whose command for each task `script` gives. Return the score, and what its commands printed."""
    tasks = {(task.prompt, task.check.project.tree): task for task in load_tasks(file)}
    printed = []

    def agent(body):
        results = [turn["content"] for turn in body["messages"] if turn["role"] == "tool"]
        if not results:  # Two bugs may fail the same tests, so the agent first looks at its files.
            return {"name": "bash", "arguments": {"command": "git rev-parse HEAD^{tree}"}}
        if len(results) == 1:
            prompt = next(turn["content"] for turn in body["messages"] if turn["role"] == "user")
            return {"name": "bash", "arguments": {"command": f"{script(tasks[prompt, results[0].strip()])}\n{then}"}}
        printed.append(results[1])
        return "Done."

    with serving(agent) as server, tempfile.TemporaryDirectory() as out:
        score = snugfit.evaluate("openai:agent", base_url=server.url, tasks=str(file), tools="bash", out=out, **options)
    return score, printed
