"""Helpers for the tests of an agent's shell."""

import secrets
import time
from contextlib import contextmanager
from functools import partial

import psutil

from snugfit.tasks.environments.bash import bash_environment
from snugfit.tasks.environments.environment import Scene


@contextmanager
def episode(sandbox, task=None, files=None, timeout=None):
    """Yield a started environment, whose `run` takes a command."""
    environment = bash_environment(Scene({}, task, files or {}, sandbox, timeout))
    environment.run = partial(_run, environment)
    try:
        environment.start()
        yield environment
    finally:
        environment.close()


def _run(environment, command):
    return environment.step("bash", {"command": command})


def long_sleep():
    """Return a command that hangs, and that no other process has."""
    return f"sleep 300.{secrets.randbelow(10**9)}"


def is_running(command):
    return any(process.info["cmdline"] == command.split() for process in psutil.process_iter(["cmdline"]))


def wait_until(condition):
    give_up = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.02)
