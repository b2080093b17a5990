"""The tool `bash` on one of Harbor's tasks. Harbor starts the environment, runs the commands and judges the result.

Harbor's back ends start a new shell for each command, so each takes over the last one's state from a file.
"""

import base64
import math
import re
import shlex
import threading
from dataclasses import replace
from typing import Any

from snugfit.tasks.environments.environment import Environment, EnvironmentEndedError, Scene
from snugfit.tasks.environments.harbor_process import HarborProcess
from snugfit.tasks.environments.shell_text import KEEP_STATE, SHELL_LIMITS, mistake_in, shown
from snugfit.tasks.formats.harbor import main_reward
from snugfit.tasks.task import HarborTask, Verdict

_MOST_COMMAND_BYTES = 90_000  # With its encoding, it must fit in one argument of a program.
_SPARE_SECONDS = 60
_SHELL = f'readonly __state=$1/state; {KEEP_STATE}; eval "set --; $(base64 -d <"$1/command")"'
# The limits are kept inside the environment, because a back end's own timeout may leave the command running. The output
# goes to a file, so that a background job does not hold the call open, and comes back encoded, since it may be binary.
_SCRIPT = r"""
own=${{TMPDIR:-/tmp}}/.shell
mkdir -p "$own" && rm -f "$own/output" "$own/limit" && echo {command} >"$own/command" || {{ echo @full@; exit; }}
set -m
bash -c {shell} bash "$own" </dev/null >"$own/output" 2>&1 &
job=$!
(
    limit=time
    for ((second = 0; second < {seconds}; second++)); do
        sleep 1
        if [ "$(wc -c <"$own/output")" -gt {most_bytes} ]; then limit=output; break; fi
    done
    echo $limit >"$own/limit"
    kill -9 -$job
) </dev/null >/dev/null 2>&1 &
timer=$!
exec 2>/dev/null
wait $job
status=$?
kill -9 -$timer
echo "@$status $(cat "$own/limit")@"
if [ "$(wc -c <"$own/output")" -gt 65536 ]; then head -c 32768 "$own/output"; tail -c 32768 "$own/output"
else cat "$own/output"; fi | base64
echo @
"""
_REPLY = re.compile(r"@(\d+) (time|output|)@([\w+/=\s]*)@", re.ASCII)


class HarborBash(Environment):
    """A shell in an environment of Harbor's. The verdict comes from the task's own tests."""

    def __init__(self, scene: Scene, task: HarborTask) -> None:
        super().__init__(scene)
        self._task, self._lock, self._is_closed = task, threading.Lock(), False
        self._limits = replace(SHELL_LIMITS, seconds=math.ceil(scene.timeout or SHELL_LIMITS.seconds))
        self._process: HarborProcess | None = None

    def start(self) -> None:
        try:
            with self._lock:
                if not self._is_closed:
                    self._process = HarborProcess(self.scene.sandbox.trust.harbor_back_end, self._task.folder)
        except OSError as error:
            raise EnvironmentEndedError(f"Harbor cannot start: {error}", is_models_fault=False) from error
        self._ask(None)

    def step(self, tool: str, arguments: dict[str, Any]) -> str:
        if mistake := mistake_in(arguments):
            return mistake
        if len(command := arguments["command"].replace("\0", "").encode(errors="replace")) > _MOST_COMMAND_BYTES:
            return f"Error: a command may have {_MOST_COMMAND_BYTES} bytes. Split it."
        reply = self._run(command)
        if not (found := _REPLY.search(reply["output"])):
            # If the environment still works, the command has only killed its own shell.
            if not _REPLY.search((reply := self._run(b":"))["output"]):
                problem = "Its disk is full." if "@full@" in reply["output"] else reply["problem"] or reply["output"]
                raise EnvironmentEndedError(f"The environment has died. {problem[-600:]}", is_models_fault=False)
            return "[the shell was killed]"
        return shown(base64.b64decode(found[3]), int(found[1]), found[2], self._limits)

    def judge(self, answer: str) -> Verdict:
        reply = self._ask({})
        if (reward := main_reward(reply["rewards"])) is None:
            names = ", ".join(reply["rewards"])
            return Verdict("grader_error", f"The task's tests give several rewards ({names}). Name one `reward`.")
        verdict = Verdict("passed") if reward >= 1 else Verdict("failed", reply["feedback"])
        return replace(verdict, kind="same_process", reward=float(reward))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        if self._process:
            self._process.close()

    def _run(self, command: bytes) -> dict[str, Any]:
        limits, encoded = self._limits, base64.b64encode(command).decode()
        script = _SCRIPT.format(
            command=encoded, shell=shlex.quote(_SHELL), seconds=limits.seconds, most_bytes=limits.output
        )
        return self._ask(
            {"command": shlex.join(["bash", "-c", script]), "seconds": 2 * limits.seconds + _SPARE_SECONDS}
        )

    def _ask(self, request: dict[str, Any] | None) -> dict[str, Any]:
        reply = self._process.ask(request) if self._process else {"error": "The episode was stopped."}
        if "error" in reply:
            raise EnvironmentEndedError(f"Harbor's trial failed. {reply['error'][-1500:]}", is_models_fault=False)
        return reply
