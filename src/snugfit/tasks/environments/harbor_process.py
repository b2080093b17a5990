"""Find Harbor, check that it can run a task, and talk to the program in harbor_trial.py."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Any

from snugfit.errors import InputError
from snugfit.tasks.formats.harbor import settings_of
from snugfit.tasks.processes import kill_job
from snugfit.tasks.task import HarborTask
from snugfit.tasks.trust import Trust

_SECONDS_TO_STOP = 120


def harbor_python() -> str:
    """Return an interpreter that has Harbor: this one, or else the one of the command `harbor`."""
    if (found := importlib.util.find_spec("harbor")) and found.origin:  # A mere folder of that name has no origin.
        return sys.executable
    if (command := shutil.which("harbor")) and (python := Path(command).resolve().with_name("python")).exists():
        return str(python)
    remedy = "Run: pip install harbor"
    if sys.version_info < (3, 12):
        remedy = "It needs Python 3.12 or later, so install it beside this one: uv tool install --python 3.12 harbor"
    raise InputError(f"Harbor's tasks need harbor, which is not installed. {remedy}")


class HarborProcess:
    """A running harbor_trial.py. Each reply is an object, which has `error` if the trial cannot go on."""

    def __init__(self, *arguments: str) -> None:
        self._log, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        command = [harbor_python(), "-P", str(Path(__file__).with_name("harbor_trial.py")), *arguments]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process: subprocess.Popen[Any] = subprocess.Popen(command, start_new_session=True, **pipes)

    def ask(self, request: dict[str, Any] | None) -> dict[str, Any]:
        """Send `request`, if there is one, and wait for the next reply."""
        assert self._process.stdin and self._process.stdout
        with suppress(OSError, ValueError):
            if request is not None:
                self._process.stdin.write(json.dumps(request).encode() + b"\n")
                self._process.stdin.flush()
        with suppress(OSError, ValueError):
            return json.loads(self._process.stdout.readline())
        last_line = ""
        with suppress(ValueError):  # It has been closed.
            self._log.seek(0)
            last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return {"error": f"Its process has ended. {last_line}".strip()}

    def close(self) -> None:
        """Have Harbor stop the environment, and wait for that."""
        assert self._process.stdin and self._process.stdout
        with self._lock:
            with suppress(OSError, ValueError), self._process.stdin as requests:
                requests.write(b"\n")  # A forked process may hold the pipe open.
            try:
                self._process.wait(_SECONDS_TO_STOP)
            except subprocess.TimeoutExpired:
                kill_job(self._process, ends_itself=False)
            self._process.stdout.close()
            self._log.close()


def check_harbor(task: HarborTask, trust: Trust) -> None:
    """Raise an `InputError` if Harbor or its back end cannot be used, or if the task asks for the user's keys."""
    _check_back_end(harbor_python(), trust.harbor_back_end)
    wanted = sorted({name for name in _variables_in(settings_of(Path(task.folder))) if name in os.environ})
    if wanted and not trust.remote_code:
        raise InputError(
            f"{task.folder}/task.toml hands your variable {wanted[0]} to the task's code. To allow that, pass "
            "`--trust-remote-code`, or `trust_remote_code=true` for a recipe."
        )


@cache
def _check_back_end(python: str, back_end: str) -> None:
    with closing(HarborProcess(back_end)) as process:
        if error := process.ask(None).get("error"):
            raise InputError(
                f"Harbor cannot use the back end `{back_end}`. {error}\nChoose one with `--sandbox harbor:NAME`, or "
                "`sandbox=harbor:NAME` for a recipe."
            )


def _variables_in(settings: Any, is_passed: bool = False) -> Iterator[str]:
    """Yield the names that the tables `env` take from this machine, as ${NAME}. The solution's are never used."""
    if isinstance(settings, dict):
        for key, value in settings.items():
            if is_passed or key != "solution":
                yield from _variables_in(value, is_passed or key == "env")
    elif is_passed and isinstance(settings, str):
        yield from re.findall(r"\$\{([^}:]+)", settings)
