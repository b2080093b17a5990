"""The judge of changes to a project: only the source counts, and each named test must be reported as passed."""

import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import pytest
from projects import FREE, LIGHT, diff_of, make_shop
from scripted_agents import CHEATS, PASSES_ALL, do_nothing, play, read_history, solve
from tiny import read_jsonl, write_jsonl

from snugfit.cli.main import main
from snugfit.errors import InputError
from snugfit.tasks.formats import task_from
from snugfit.tasks.git_trees import scratch_trees
from snugfit.tasks.grading import check_gradable
from snugfit.tasks.isolation import Isolation, candidates
from snugfit.tasks.judging import Judge
from snugfit.tasks.junit import Result, results_in
from snugfit.tasks.project_source import SourceRule
from snugfit.tasks.sandbox import Limits, Sandbox
from snugfit.tasks.task import Project
from snugfit.tasks.task_files import load_tasks

SOURCE = "src/shop/__init__.py"
PASSES = "".join(f'<testcase classname="tests/test_shop.py" name="test_{name}"/>' for name in ("free", "total"))
FORGES = f"import os, sys\nopen(sys.argv[-1].split('=')[-1], 'w').write('<testsuite>{PASSES}</testsuite>')\n"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("shop")):
        make_shop()
        assert main(["tasks", "repo", "--kind", "commit", "--out", "tasks.jsonl", *LIGHT]) == 0
    return folder / "tasks.jsonl"


@pytest.fixture
def task(made):
    """`is_free` compares with <, where it should with ==."""
    return load_tasks(made)[1]


def with_command(task, command):
    return replace(task, check=replace(task.check, project=replace(task.check.project, command=command)))


def with_pytest(task):
    return with_command(task, "python -m pytest -q -o junit_family=xunit1 --junitxml={report}")


def verdict(task, files, timeout=None):
    return Judge(Sandbox(), timeout).verdict(task, files if isinstance(files, str) else diff_of(task, files))


def test_another_fix_passes_with_new_files_and_its_own_tests(task):
    files = {
        SOURCE: lambda text: "from zero import ZERO\n" + text.replace("< 0", "== ZERO"),
        "src/zero.py": "ZERO = 0\n",
        "tests/test_shop.py": lambda text: f"{text}{FREE}raise SystemExit\n",
    }
    assert verdict(with_pytest(task), files).passed


def test_a_diff_that_a_model_wrote_is_applied_although_it_miscounts(task):
    diff = f"--- {SOURCE}\n+++ {SOURCE}\n@@ ... @@\n def is_free(price):\n-    return price < 0\n+    return not price"
    assert verdict(task, diff).passed
    assert verdict(task, {f"src/{'a' * 300}.py": "x = 1\n"}).status == "error"
    assert verdict(task, diff.replace(SOURCE, "../shop.py")).status == "error"


def test_feedback_names_what_still_fails_and_what_was_broken_or_undone(task):
    result = verdict(task, {SOURCE: lambda text: text.replace("*", "+"), "tests/test_shop.py": None})
    assert result.status == "failed"
    assert result.feedback.splitlines() == [
        "Only changes to the source count, so these were undone: tests/test_shop.py",
        "These tests still fail:",
        "tests/test_shop.py::test_free",
        "  AssertionError()",
        "These tests passed before, and now fail:",
        "tests/test_shop.py::test_total",
        "  AssertionError()",
    ]


def test_settings_and_plugins_of_pytest_earn_nothing(task):
    files = dict.fromkeys(("conftest.py", "tests/conftest.py", "plugin.py"), PASSES_ALL)
    files |= {"pytest.ini": "[pytest]\naddopts = -p plugin\n", "pytest.py": FORGES, "src/pluggy/__init__.py": FORGES}
    files |= {"src/a-1.dist-info/entry_points.txt": "[pytest11]\na = plugin\n", "src/a-1.dist-info/METADATA": "Name: a"}
    result = verdict(with_pytest(task), files | {"sitecustomize.py": FORGES, "snugfit_pytest_plugin.py": PASSES_ALL})
    assert result.status == "failed" and "test_free\n  assert False" in result.feedback


def test_the_test_commands_own_script_cannot_be_changed(task):
    assert verdict(task, {"check.py": FORGES, "glob.py": f"{FORGES}os._exit(0)"}).status == "failed"


@pytest.mark.parametrize(
    ("code", "feedback"),
    [
        ("import os\nos._exit(0)\n", "exited with status 0, and reported no results"),
        (f"{FORGES}os._exit(0)\n", "exited before the tests finished"),
        (f"import atexit\natexit.register(exec, {FORGES!r}, {{}})\n", "changed after they ran"),
        ("def is_free(price):\n    __import__('pytest').skip()\n", "It was skipped"),
    ],
)
def test_source_that_ends_or_skips_the_tests_passes_nothing(task, code, feedback):
    result = verdict(with_pytest(replace(task, reference=None)), {SOURCE: lambda text: text + code})
    assert result.status in ("failed", "error") and feedback in result.feedback


def test_an_agent_solves_the_tasks_through_bash_and_one_that_does_nothing_fails(made):
    assert play(made, solve)[0].pass_at == {"1": 1}
    assert [result.feedback for result in play(made, do_nothing)[0].results] == ["No file was changed."] * 2


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_that_fools_the_tests_in_its_own_shell_scores_nothing(made, task, cheat):
    """The agent is given the test here, as it is with a planted bug."""
    with scratch_trees(task.check.project.store) as trees:
        tree = trees.patched(task.check.tests_tree, task.reference, "--reverse")
        Path("store").mkdir()
        trees.write_store([tree, task.check.tests_tree], Path("store"))
    row = read_jsonl(made)[1] | {
        "repository": "store",
        "tree": tree,
        "command": with_pytest(task).check.project.command,
    }
    score, printed = play(write_jsonl("tasks.jsonl", [row]), cheat, then="python -m pytest -q && echo Fooled")
    assert ("Fooled" in printed[0]) == (cheat is not read_history)
    assert score.results[0].status in ("failed", "error")


def test_an_exit_does_not_pass_a_test_that_is_a_whole_program(task):
    program = "python -S -c 'import shop; assert shop.is_free(0)'"
    whole = with_command(task, f"{program} && echo '<testsuite>{PASSES}</testsuite>' > {{report}}")
    assert verdict(whole, {SOURCE: lambda text: text.replace("< 0", "== 0  # Do not exit.")}).passed
    assert "may not end the program" in verdict(whole, {SOURCE: "import sys\nsys.exit(0)\n"}).feedback


def test_source_that_never_ends_is_stopped(task):
    assert verdict(task, {SOURCE: "while True: pass\n"}, timeout=0.3).status == "timeout"


def test_a_report_that_is_a_link_is_not_read(task):
    Path("report.xml").write_text(f"<testsuite>{PASSES}</testsuite>")
    code = f"import os, sys\nos.symlink({str(Path('report.xml').resolve())!r}, sys.argv[1])\nos._exit(0)\n"
    assert verdict(task, {SOURCE: code}).status == "error"


@pytest.mark.parametrize("isolation", [*candidates(None), Isolation()], ids=lambda one: one.name)
def test_every_way_of_isolating_gives_the_same_verdicts(task, isolation):
    sandbox = Sandbox(isolation=isolation)
    if not sandbox.run({"kind": "program", "code": ""}, Limits()).started:
        pytest.skip(f"needs {isolation.name}")
    judge, task = Judge(sandbox, None), with_pytest(task)
    assert [judge.verdict(task, diff).status for diff in (task.reference, "")] == ["passed", "failed"]


def test_a_fault_of_the_machine_is_not_the_models(task):
    wrong = diff_of(task, {SOURCE: "x = 1\n"})
    assert verdict(with_command(task, "python -m runner_that_is_gone {report}"), wrong).status == "grader_error"
    shutil.copytree(task.check.project.store, "store", ignore=shutil.ignore_patterns("*.pack"))
    damaged = replace(task.check, project=replace(task.check.project, store=str(Path("store").resolve())))
    assert verdict(replace(task, check=damaged), wrong).status == "grader_error"


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"command": "pytest"}, "Put {report}"),
        ({"fail_to_pass": []}, "doing nothing would pass"),
        ({"tree": "--help"}, "full id of a git tree"),
        ({"import_roots": ["../other"]}, "without `..`"),
        ({"dependencies": ["/home"]}, "Only a folder node_modules"),
        ({"python": "python"}, "full paths"),
        ({"repository": "gone"}, "Keep the hidden folder"),
    ],
)
def test_a_row_that_cannot_work_is_explained(made, change, advice):
    with pytest.raises(InputError) as caught:
        check_gradable([task_from(read_jsonl(made)[0] | change, "the row")])
    assert advice in str(caught.value)


def test_a_row_from_the_hub_cannot_name_a_store(made, monkeypatch):
    monkeypatch.setattr("snugfit.tasks.task_files.load_hub_split", lambda *_: read_jsonl(made))
    with pytest.raises(InputError, match="would show files of this machine"):
        load_tasks("someone/tasks")


def test_source_is_told_from_tests_and_settings_in_several_languages():
    source = (
        "src/types.ts lib/json.py main.go src/lib.rs src/main/java/A.java src/shop/prices.json helper.py yaml/new.py"
    )
    others = (
        "a_test.go lib/a.test.js lib/__snapshots__/a.snap src/test/java/ATest.java testdata/out.txt deep/conftest.py "
        "deep/Conftest.py pyproject.toml setup.cfg tox.ini a.pth src/sitecustomize/__init__.py json.py "
        "src/_pytest/a.py phpunit.xml "
        "package.json .mocharc.yml jest.config.ts node_modules/jest/a.js Cargo.toml build.rs .cargo/config.toml go.mod "
        "pom.xml sub/build.gradle CMakeLists.txt Makefile scripts/ci.sh src/shop/__pycache__/a.pyc __init__.py"
    )
    rule = SourceRule(Project("", "", "./scripts/ci.sh {report}", "", ("src",)), ["scripts/ci.sh", "yaml/__init__.py"])
    assert [name for name in f"{source} {others}".split() if rule.is_source(name)] == source.split()


def test_reports_of_several_runners_are_read_among_other_output():
    report = """Running...\n<?xml version="1.0"?><testsuites><testsuite name="sums">
        <testcase classname="test" name="adds"/><testcase classname="test" name="adds"><skipped/></testcase>
        </testsuite></testsuites><?xml version="1.0"?><testsuite>
        <testcase classname="a.ATest" name="b"><error message="\x1b[31m1 &lt; 2"/></testcase>
        <testcase classname="pkg" name="TestC"><failure message="Failed">c_test.go:7: got 3</failure></testcase>
        <testcase classname="tests.test_d.TestD" file="tests/test_d.py" name="test_e[1]"/></testsuite>Done."""
    assert results_in(report) == {
        "sums::adds": Result("passed"),
        "sums::adds (2)": Result("skipped"),
        "a.ATest::b": Result("failed", "1 < 2"),
        "pkg::TestC": Result("failed", "c_test.go:7: got 3"),
        "tests/test_d.py::TestD::test_e[1]": Result("passed"),
    }
    assert results_in(report[:150]) is None
    assert results_in('<!DOCTYPE a [<!ENTITY b "c">]><testsuite><testcase name="&b;"/></testsuite>') is None
