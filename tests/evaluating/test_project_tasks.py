"""`snugfit tasks --kind commit` and `--kind bug`. The keys here are made up."""

import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from launching.test_inputs import sent
from projects import LIGHT, RUNNER, SHOP, TESTS, make_shop
from repositories import commit, everything_in, git, write
from tiny import read_jsonl, write_jsonl

import snugfit


def make(cli, kind, *words):
    done = cli("tasks", "repo", "--kind", kind, "--out", "tasks.jsonl", "--json", *words)
    assert done.code == 0, done.err
    rows = read_jsonl("tasks.jsonl")
    assert done.json["tasks"] == len(rows)
    return rows


def share_solved(rows, file="tasks.jsonl"):
    """Grade the references. A task is vetted first, so this also checks that doing nothing fails."""
    answers = [{"task_id": row["task_id"], "completion": row["reference"]} for row in rows]
    return snugfit.evaluate(tasks=file, samples=write_jsonl("answers.jsonl", answers)).pass_at["1"]


def stored(row):
    """Return every object of a task's store, as git itself reads them."""
    command = ["git", "--git-dir", row["repository"], "cat-file", "--batch-all-objects", "--batch"]
    return subprocess.run(command, capture_output=True, check=True).stdout


def test_commits_that_make_a_test_pass_become_tasks_that_outlive_the_repository(cli):
    feature, fix = make_shop()
    before = everything_in("repo")
    rows = make(cli, "commit", *LIGHT)
    assert everything_in("repo") == before
    assert [(row["task_id"], row["split"]) for row in rows] == [(feature, "test"), (fix, "train")]
    assert rows[1]["fail_to_pass"] == ["tests/test_shop.py::test_free"]
    assert rows[1]["pass_to_pass"] == ["tests/test_shop.py::test_total"]
    assert "test_shop" not in rows[1]["reference"]
    assert "Make a price of nothing free" in rows[1]["prompt"] and "test_free" in rows[1]["prompt"]
    assert "== 0" not in rows[1]["prompt"] and "Signed-off" not in rows[1]["prompt"]

    shutil.rmtree("repo")
    Path("moved here").mkdir()
    [store] = Path().glob(".repository-*")
    for path in (store, Path("tasks.jsonl")):
        path.rename(Path("moved here", path))
    assert share_solved(rows, "moved here/tasks.jsonl") == 1


def test_the_store_travels_with_a_launched_job(cli):
    make_shop()
    rows = make(cli, "commit", *LIGHT, "--count", 1)
    there = sent("model=a/b", "eval.tasks=tasks.jsonl")[1]
    shutil.rmtree(rows[0]["repository"])
    assert share_solved(rows, there.eval.tasks[0]) == 1


def test_a_project_in_a_folder_of_a_repository_has_only_its_own_files(cli):
    inner = {"check.py": RUNNER, "shop.py": SHOP.format("<"), "tests/test_shop.py": ""}
    commit({f"inner/{name}": text for name, text in inner.items()} | {"outer.py": "private = 1\n"})
    test = "import shop\ndef test_free():\n    assert shop.is_free(0)\n"
    commit({"inner/shop.py": SHOP.format("=="), "inner/tests/test_shop.py": test})
    assert cli("tasks", "repo/inner", "--kind", "commit", "--out", "tasks.jsonl", *LIGHT).code == 0
    rows = read_jsonl("tasks.jsonl")
    assert share_solved(rows) == 1 and b"private" not in stored(rows[0])


def test_bugs_are_those_that_a_steady_test_catches_and_a_function_is_on_one_side_of_the_split(cli):
    source = "".join(f"def f{n}(x):\n    return x + {10 * n + 10}\n\n\n" for n in range(5))
    tests = "".join(f"def test_{n}():\n    assert sums.f{n}(1) == {10 * n + 11}\n" for n in range(5))
    tests += "def test_broken():\n    assert sums.untested(1) == 0\n"
    tests += "def test_flaky():\n    assert os.urandom(1)[0] % 2\n"
    files = {
        "sums.py": f"{source}def untested(x):\n    return x + 7\n",
        "tests/test_sums.py": f"import os, sums\n{tests}",
    }
    write(files | {"check.py": RUNNER})
    rows = make(cli, "bug", *LIGHT)
    assert len(rows) == 15  # Each function has an operator, and a number that can go up or down.
    sides = {(row["fail_to_pass"][0], row["split"]) for row in rows}
    assert len(sides) == 5 and [split for _, split in sides].count("test") == 1
    for row in rows:
        assert sorted(row["fail_to_pass"] + row["pass_to_pass"]) == [f"tests/test_sums.py::test_{n}" for n in range(5)]
        assert row["fail_to_pass"][0] in row["prompt"] and "return" not in row["prompt"]
    assert share_solved(rows[:2]) == 1


def test_pytest_runs_only_the_tests_of_a_function_on_the_copy_and_not_on_an_editable_install(cli):
    write({"code/shop.py": SHOP.format("=="), "tests/test_shop.py": TESTS, "tests/test_other.py": "def test_a(): pass"})
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    [packages] = Path("env").glob("lib/*/site-packages")
    (packages / "shop.pth").write_text(f"{Path('repo/code').resolve()}\n{Path(pytest.__file__).parents[1]}\n")
    [row] = make(cli, "bug", "--python", "env/bin/python", "--sandbox", "none", "--count", 1)
    assert (row["import_roots"], row["fail_to_pass"]) == (["code"], ["tests/test_shop.py::test_total"])
    assert "test_other" not in row["command"] and "assert 7 == 12" in row["prompt"]
    shutil.rmtree("env")  # As on a rented machine, snugfit's own Python then runs the tests.
    assert share_solved([row]) == 1


@pytest.mark.skipif(not shutil.which("node"), reason="needs node")
def test_a_javascript_project_uses_its_installed_packages(cli):
    if subprocess.run(
        ["node", "--test-reporter=junit", "--test", "--help"], capture_output=True, check=False
    ).returncode:
        pytest.skip("needs node 20.8")
    test = 'require("node:test").describe("sum", () => require("node:test").it("adds", () => {\n'
    test += '  require("node:assert").strictEqual(require("../sum")(2), 7);\n}));\n'
    files = {"sum.js": 'module.exports = (x) => x + require("five");\n', "test/sum.test.js": test}
    write(files | {"node_modules/five/index.js": "module.exports = 5;\n", ".gitignore": "node_modules\n"})
    [row] = make(cli, "bug", "--test-command", "node --test")
    assert (row["language"], row["fail_to_pass"]) == ("javascript", ["sum::adds"])
    assert share_solved([row]) == 1


@pytest.mark.parametrize("kind", ["commit", "bug"])
def test_no_secret_is_stored_or_shown(cli, kind):
    key = "ghp" + "_" + "a1B2c3D4e5" * 4
    files = {"check.py": RUNNER, ".env": "WORD=hunter2\n", "shop.py": SHOP.format("<"), "keys.py": f"KEY = '{key}'\n"}
    commit(files | {"tests/test_shop.py": ""})
    test = "import keys, shop\ndef test_free():\n    assert shop.is_free(0), keys.KEY\n"
    commit({"shop.py": SHOP.format("=="), "tests/test_shop.py": test})
    git("commit", "--amend", "-m", f"Use {key}")
    rows = make(cli, kind, *LIGHT, "--count", 1)
    everything = stored(rows[0]) + Path("tasks.jsonl").read_bytes()
    assert b"is_free" in everything and key.encode() not in everything and b"hunter2" not in everything
    assert share_solved(rows) == 1


@pytest.mark.parametrize(
    ("kind", "command", "advice"),
    [
        ("bug", "echo done", "It wrote no JUnit XML"),
        ("bug", "no-such-runner {report}", "`no-such-runner`, which is not on the PATH"),
        ("bug", "python 'check.py", "Correct its quotes"),
        ("commit", "echo done", "No commit has a test that goes from failing to passing"),
        ("function", "make test", "does not apply to --kind function"),
    ],
)
def test_a_test_command_that_cannot_work_is_explained_and_nothing_is_left(cli, kind, command, advice):
    make_shop()
    done = cli("tasks", "repo", "--kind", kind, "--out", "out/tasks.jsonl", "--test-command", command)
    assert done.code == 2 and advice in done.err
    assert list(Path("out").glob("*")) == []


def test_a_stopped_job_leaves_no_process_and_no_file(monkeypatch):
    make_shop()
    temporary = Path(tempfile.mkdtemp(dir=Path.cwd()))
    monkeypatch.setenv("TMPDIR", str(temporary))
    words = ["tasks", "repo", "--kind", "commit", "--out", "out/tasks.jsonl", "--test-command", "sleep 100"]
    job = psutil.Popen([sys.executable, "-m", "snugfit", *words], stderr=subprocess.DEVNULL)
    children = []
    while job.poll() is None and not any("sleep" in repr(child) for child in children):
        time.sleep(0.05)
        children = job.children(recursive=True)
    job.send_signal(signal.SIGTERM)
    assert job.wait(60) == 4
    assert psutil.wait_procs(children, 10)[1] == []
    assert [*temporary.iterdir(), *Path("out").iterdir()] == []
