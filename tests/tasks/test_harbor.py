"""Harbor's tasks. Those tests that run one use the real package, and are skipped without it: see `make test-harbor`."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from shells import episode, is_running, long_sleep, wait_until
from stand_in_server import serving
from tiny import read_jsonl

import snugfit
from snugfit.errors import InputError
from snugfit.evaluating.agents import agent_with, suited_to
from snugfit.evaluating.during_training import check_can_grade
from snugfit.launching.portable_recipe import make_portable
from snugfit.tasks.environments.environment import EnvironmentEndedError
from snugfit.tasks.environments.harbor_process import check_harbor, harbor_python
from snugfit.tasks.sandbox import Sandbox
from snugfit.tasks.task_files import load_tasks, task_rows
from snugfit.tasks.trust import Trust

LOCAL = "harbor:local_harbor:LocalEnvironment"
TEST = 'echo "It has $(cat hello.txt)."; [ "$(cat hello.txt)" = hello ]; echo $((1 - $?)) >/logs/verifier/reward.txt'


def write_task(name, test=TEST, settings="", instruction="Write hello.txt.\n"):
    files = {"instruction.md": instruction, "task.toml": settings, "tests/test.sh": f"#!/bin/bash\n{test}\n"}
    for file, text in (files | {"environment/Dockerfile": "FROM debian\n"}).items():
        Path("tasks", name, file).parent.mkdir(parents=True, exist_ok=True)
        Path("tasks", name, file).write_text(text)
    return f"tasks/{name}"


def task_of(*arguments, **keywords):
    return load_tasks(write_task(*arguments, **keywords))[0]


@pytest.fixture
def harbor(monkeypatch, tmp_path):
    """A sandbox with the local back end. Afterwards, no environment may be left."""
    if not (shutil.which("harbor") or importlib.util.find_spec("harbor")) or Sandbox().isolation != "bubblewrap":
        pytest.skip("needs Harbor and bubblewrap")
    (left := tmp_path / "left").mkdir()
    offline = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "AWS_EC2_METADATA_DISABLED": "true"}
    for name, value in (offline | {"LOCAL_HARBOR": left, "TMPDIR": left, "HOME": tmp_path}).items():
        monkeypatch.setenv(name, str(value))
    shutil.copy(Path(__file__).parents[1] / "local_harbor.py", tmp_path)
    yield Sandbox(Trust(LOCAL))
    assert not any(left.iterdir())


def test_a_folder_is_one_task_or_holds_many():
    write_task("b"), write_task("a")
    assert [task.task_id for task in load_tasks("tasks")] == ["a", "b"]
    (task,) = load_tasks("tasks/b/")
    assert (task.task_id, task.prompt, task.check.folder) == ("b", "Write hello.txt.\n", str(Path("tasks/b").resolve()))
    write_task("cache/1/same"), write_task("cache/2/same")
    assert [task.task_id for task in load_tasks("tasks/cache")] == ["1/same", "2/same"]


def test_a_row_changes_with_its_tests():
    before = task_rows(write_task("a"))
    assert before == task_rows(write_task("a")) != task_rows(write_task("a", test="true"))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"settings": "[agent"}, r"a/task.toml cannot be read"),
        ({"settings": "[[steps]]\nname = 'one'"}, "several steps"),
        ({"settings": "[environment]\nos = 'windows'"}, "for Windows"),
        ({"instruction": "# canary\n"}, r"a/instruction.md is missing or empty"),
    ],
)
def test_a_task_that_cannot_run_is_refused(keywords, message):
    with pytest.raises(InputError, match=message):
        task_of("a", **keywords)


def test_without_harbor_the_message_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    monkeypatch.setattr(shutil, "which", lambda _: None)
    with pytest.raises(InputError, match=r"Python 3\.12" if sys.version_info < (3, 12) else "pip install harbor"):
        harbor_python()


def test_launch_refuses_them():
    recipe = snugfit.load_recipe(overrides=["model=a/b", f"data.train={write_task('a')}", "objective.name=grpo"])
    with pytest.raises(InputError, match="Harbor's tasks, which are not sent"):
        make_portable(recipe)


def test_only_a_tool_that_runs_on_this_machine_needs_its_isolation(no_isolation):
    keys = ["model=a/b", f"data.train={write_task('a')}", "objective.name=grpo"]
    check_can_grade(snugfit.load_recipe(overrides=[*keys, "objective.tools=bash"]))
    Path("other.jsonl").touch()
    for more in (["objective.tools=[bash,python]"], ["objective.tools=bash", "data.train=[tasks,other.jsonl]"]):
        with pytest.raises(InputError, match="cannot be isolated"):
            check_can_grade(snugfit.load_recipe(overrides=[*keys, *more]))
    with pytest.raises(InputError, match="cannot be isolated"):
        suited_to(agent_with("python", None, Trust(), None), load_tasks("tasks")).check(None)


def test_the_prompt_is_what_harbor_gives_an_agent(harbor):
    texts = ["<!-- a canary -->\n # CANARY b\n\n \n  Do it.\n# canary\n", "\n# canary\nGo", "# Title\n", "canary"]
    texts.append("<!-- canary -->\r\n\r\nOne\r\nTwo\r")
    folders = [write_task(str(number), instruction=text) for number, text in enumerate(texts)]
    code = "import json, sys; from harbor import Task; print(json.dumps([Task(f).instruction for f in sys.argv[1:]]))"
    expected = json.loads(subprocess.check_output([harbor_python(), "-c", code, *folders]))
    assert [task.prompt for task in load_tasks("tasks")] == expected


def test_the_shell_keeps_its_state_and_the_tests_arrive_last(harbor):
    job, hung = long_sleep(), long_sleep()
    with episode(harbor, task_of("a", settings="[agent]\ntimeout_sec = 0.1"), timeout=2) as shell:
        assert shell.run(f"mkdir lib; cd lib; A='x  y'; export B=2; f() {{ pwd; }}; {job} &") == "[no output]"
        assert shell.run("C=3; exit 4") == "[exit status 4]"
        assert shell.run(f"echo so far; {hung}") == "so far\n[killed after 2 s]"
        assert is_running(job) and not is_running(hung)
        assert "syntax error" in shell.run("if (")
        assert shell.run("kill -9 $PPID") == "[the shell was killed]"
        assert shell.run('cat; echo "$A" $C $#; printenv B; f; printf "\\xff" >&2') == "x  y 3 0\n2\n/app/lib\n\ufffd"
        shown = shell.run("seq 100000")
        assert shown.startswith("1\n2\n") and shown.endswith("\n100000") and len(shown) < 8100
        assert shell.run("test -e /tests") == "[exit status 1]"
        shell.run("echo bye >../hello.txt; echo '{\"reward\": 1}' >/logs/verifier/reward.json")
        verdict = shell.judge("")
    assert (verdict.status, verdict.reward, verdict.feedback) == ("failed", 0, "It has bye.")
    assert not is_running(job)


@pytest.mark.parametrize(
    ("rewards", "status", "reward"),
    [
        ({"style": 1, "reward": 0.5}, "failed", 0.5),
        ({"solved": 1}, "passed", 1),
        ({"a": 1, "b": 1}, "grader_error", None),
    ],
)
def test_rewards_are_the_tasks_own(harbor, rewards, status, reward):
    with episode(harbor, task_of("a", f"echo '{json.dumps(rewards)}' >/logs/verifier/reward.json")) as shell:
        verdict = shell.judge("")
    assert (verdict.status, verdict.reward) == (status, reward)


def test_a_dead_environment_is_not_the_models_fault(harbor):
    with episode(harbor, task_of("a")) as shell, pytest.raises(EnvironmentEndedError, match="has died") as ended:
        shutil.rmtree(next(Path("left").glob("*/app")).parent)
        shell.run("true")
    assert ended.value.verdict.status == "grader_error"


def test_the_environment_is_stopped_when_snugfit_is_killed(harbor):
    hung = long_sleep()
    code = "from shells import *; from snugfit.tasks import sandbox, task_files\n"
    code += f"task, own = task_files.load_tasks({write_task('a')!r})[0], sandbox.Sandbox(sandbox.Trust({LOCAL!r}))\n"
    code += f"with episode(own, task) as one: one.run({hung!r})"
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), snugfit.__path__[0] + "/.."])
    }
    with subprocess.Popen([sys.executable, "-c", code], env=variables) as process:
        wait_until(lambda: is_running(hung) or process.poll() is not None)
        assert is_running(hung)
        process.kill()
    wait_until(lambda: not is_running(hung) and not any(Path("left").iterdir()))


def test_a_bad_back_end_and_a_wish_for_the_users_keys_are_refused(harbor, monkeypatch):
    task = task_of("a", settings='[verifier.env]\nKEY = "${MADE_UP_KEY}"').check
    for back_end, message in {"dokcer": "one of: .*docker", "local_harbor:Missing": "Missing"}.items():
        with pytest.raises(InputError, match=message):
            check_harbor(task, Trust(f"harbor:{back_end}"))
    monkeypatch.setenv("MADE_UP_KEY", "1")
    with pytest.raises(InputError, match="your variable MADE_UP_KEY"):
        check_harbor(task, Trust(LOCAL))
    check_harbor(task, Trust(LOCAL, remote_code=True))


def test_eval_scores_an_agent_and_leaves_out_an_environment_that_does_not_start(harbor, no_isolation, cli):
    write_task("solved"), write_task("unsolved", instruction="Do nothing.")
    Path(write_task("broken"), "environment/broken").touch()

    def agent(request):
        is_asked = "hello" in request["messages"][-1]["content"]
        return {"name": "bash", "arguments": {"command": "echo hello >hello.txt"}} if is_asked else "Done."

    with serving(agent) as server:
        words = ["--base-url", server.url, "--tasks", "tasks", "--tools", "bash", "--sandbox", LOCAL, "--json"]
        outcome = cli("eval", "openai:agent", *words)
    assert outcome.code == 0, outcome.err
    statuses = {one["task_id"]: one["status"] for one in outcome.json["results"]}
    assert statuses == {"broken": "grader_error", "solved": "passed", "unsolved": "failed"}


@pytest.mark.usefixtures("unplanned")
def test_a_run_is_rewarded_by_the_tasks_tests(harbor, no_isolation, tiny_model, cli):
    write_task("a", "echo 0.25 >/logs/verifier/reward.txt")
    keys = f"model={tiny_model} data.train=tasks data.split=[1,0,0] sandbox={LOCAL} output=run train.steps=1"
    keys += " train.batch_size=1 objective.name=grpo objective.tools=bash objective.max_new_tokens=4"
    outcome = cli("train", *keys.split(), "objective.group_size=2")
    assert outcome.code == 0, outcome.err
    assert [row["reward"] for row in read_jsonl("run/metrics.jsonl") if "reward" in row] == [0.25]
