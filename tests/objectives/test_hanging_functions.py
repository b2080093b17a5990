"""A reward function or tool that hangs, dies or returns nothing useful is named, and cannot hold up a stop."""

import math
import os
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from runs import checkpoints, job, record, start_process, steps

from snugfit.tasks import function_calls
from snugfit.tasks.environments.environment import Scene
from snugfit.tasks.environments.toolbox import Toolbox
from snugfit.tasks.function_calls import CallSupervisor
from snugfit.tasks.rewards import RewardFunction
from snugfit.tasks.sandbox import Sandbox
from snugfit.training.stopping import Stopping

pytestmark = pytest.mark.usefixtures("unplanned")
OWN = '''
import itertools, os, re, signal, time
from pathlib import Path

calls = itertools.count()

def hangs(completion):
    while next(calls) >= 4 and not Path("freed").exists():
        Path("hanging").touch()
        time.sleep(0.01)
    return sum(map(ord, completion))

def freezes(completion):
    if next(calls) == 4:
        if Path("signal").exists():
            os.kill(os.getpid(), signal.SIGTERM)
        re.fullmatch("(a+)+b", "a" * 99)
    return sum(map(ord, completion))

def runs_the_answer(completion):
    print("This must not reach the trainer as a result.")
    return eval(completion), "Done."

def wait(seconds: float):
    """Wait.

    Args:
        seconds: How long.
    """
    time.sleep(seconds)
    return "Waited."

def huge(completion):
    return 1e308

def huger(completion):
    return -(10**400)

def nothing(completion):
    return None

def sleeps(completion):
    time.sleep(999)
'''
PROMPTS = [{"prompt": f"task {number}"} for number in range(12)]
QUESTION = {"row": {}, "messages": [{"role": "user", "content": "Add."}]}


@pytest.fixture(autouse=True)
def _own_functions(_own_folders):
    Path("own.py").write_text(OWN)


def words(model, reward, *more):
    keys = "objective.name=grpo objective.max_new_tokens=4 objective.group_size=2 train.batch_size=2 train.steps=2"
    keys += f" data.split=[1,0,0] objective.reward=own.py:{reward}"
    return ["train", *job(model, *keys.split(), *more, rows=PROMPTS)]


@contextmanager
def supervised(timeout):
    supervisor = CallSupervisor(timeout)
    with supervisor.supervising(math.inf):
        try:
            yield
        finally:
            supervisor.abandon_calls()


def test_the_time_limit_holds_while_a_reward_hangs(tiny_model, cli, monkeypatch):
    monkeypatch.setattr(function_calls, "_SECONDS_BEFORE_WARNING", 0.05)
    monkeypatch.setattr("snugfit.training.active_run._SECONDS_TO_RETURN", 0.4)
    monkeypatch.setattr(Stopping, "out_of_time", lambda *_: Path("hanging").exists())
    try:
        stopped = cli(*words(tiny_model, "hangs", "train.time_limit=1h"))
    finally:
        Path("freed").touch()
    assert stopped.code == 4 and "train.time_limit (1h) is reached, and a call of own.py:hangs" in record()["error"]
    assert stopped.err.count("own.py:hangs has been running for a minute") == 1 and checkpoints()[-1] == 1

    # The limit can be added to a run that has begun.
    monkeypatch.setattr(Stopping, "out_of_time", lambda *_: False)
    assert cli(*words(tiny_model, "hangs", "objective.function_timeout=60")).code == 0 and len(steps()) == 2


def test_a_call_past_the_timeout_is_ended_and_later_calls_work(capsys):
    reward = RewardFunction("own.py:runs_the_answer")
    tools = Toolbox(["own.py:wait"]).open(Scene({}, None, {}, Sandbox()))
    with supervised(0.5):
        assert reward("re.fullmatch('(a+)+b', 'a' * 99)", "", QUESTION) == (None, "")
        assert reward("6 * 7", "", QUESTION) == (42, "Done.")
        assert tools.step("wait", {"seconds": 999}).startswith("Error: TimeoutError")
        assert tools.step("wait", {"seconds": 0}) == "Waited."
        for answer, said in (("os._exit(9)", "exit code 9"), ("1 / 0", r"ZeroDivisionError.*\(line \d+\)")):
            with pytest.raises(function_calls.InputError, match=said):
                reward(answer, "", QUESTION)
    warnings = capsys.readouterr().err
    assert all(f"own.py:{name} was ended after" in warnings for name in ("runs_the_answer", "wait"))


@pytest.mark.parametrize("reward", ["huge", "huger"])
def test_a_reward_too_large_to_average_is_refused_by_name(reward, tiny_model, cli):
    refused = cli(*words(tiny_model, reward))
    assert refused.code == 2 and f"own.py:{reward} returned a reward beyond" in refused.err


@pytest.mark.parametrize(
    "given",
    [["nothing", "train.steps=20"], pytest.param(["sleeps", "objective.function_timeout=0.1"], marks=pytest.mark.slow)],
)
def test_a_reward_that_never_gives_a_number_is_named(given, tiny_model, cli):
    assert f"own.py:{given[0]} returned None, or timed out, for every response" in cli(*words(tiny_model, *given)).err


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="has no watchdog")
@pytest.mark.parametrize("cause", ["A signal arrived", "train.time_limit is reached"])
def test_a_reward_that_freezes_every_thread_is_named_and_cannot_keep_the_run_alive(cause, tiny_model, some_plan):
    before = (
        "from snugfit.tasks import function_calls, watchdog; from snugfit.training.stopping import Stopping;"
        "function_calls._SECONDS_BEFORE_WARNING = 1; watchdog._SECONDS_BEFORE_KILLING = 2;"
        "Stopping.out_of_time = lambda *_: False"
    )
    limit = ["train.time_limit=0.001s"] * ("time" in cause)
    if not limit:
        Path("signal").touch()
    process = start_process(words(tiny_model, "freezes", "train.save_every=1", *limit), {}, "log", some_plan, before)
    process.join(120)
    exit_code, log = process.exitcode, Path("log").read_text()
    process.kill()
    assert exit_code == -signal.SIGKILL and checkpoints()[-1] == 1, log
    assert "warning: A call of own.py:freezes has kept" in log and f"stopped: {cause}" in log
