"""Keep one shell running in the sandbox, and run commands in it, each within limits."""

import os
import selectors
import shlex
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

import psutil

from snugfit.tasks.environments.environment import EnvironmentEndedError
from snugfit.tasks.environments.shell_text import KEEP_STATE
from snugfit.tasks.isolation import Access
from snugfit.tasks.processes import descendants, kill_all, own_seconds, queued_seconds
from snugfit.tasks.sandbox import MIB, STARTUP_SECONDS, Limits, Outcome, Sandbox, exceeded_by

_POLL_SECONDS = 0.05
_RESTART_SECONDS = 30
_KEPT_BYTES = 8 * MIB  # of the start of a command's output, and as much of its end
# The shell writes a status to the socket 9 whenever it is ready for a command, and reads the command from there. It is
# one line, so that bash counts the lines of a command from 1. The `for` takes a stray `break`.
_LOOP = (
    f"readonly __path=$PATH __state=~/.shell_state; {KEEP_STATE}; __status=$1; set --; exec 8>&1; "
    'while builtin echo "$__status" >&9 && IFS= builtin read -rd "" __line <&9; '
    'do for _ in 1; do builtin eval "$__line" </dev/null >&8 2>&8 8>&- 9>&-; done; '
    "__status=$?; set +e; unset __line; __save; done"
)
# The keeper starts a shell whenever the last has ended, and hands it that one's status.
_KEEPER = (
    "trap : HUP INT TERM; status=0; "
    f'while :; do (exec -a bash "$BASH" -c {shlex.quote(_LOOP)} bash $status); status=$?; done 2>/dev/null'
)


class Shell:
    """A bash in the sandbox. If a command ends it, another takes over its folder, variables and functions.

    `check_disk` is called while programs run, and may raise an `EnvironmentEndedError`.
    """

    def __init__(self, sandbox: Sandbox, limits: Limits) -> None:
        self.check_disk: Callable[[], None] = lambda: None
        self._sandbox, self._limits, self._printed = sandbox, limits, 0
        self._stack, self._closed = ExitStack(), threading.Event()
        self._lock = threading.Lock()  # Whoever holds it may use the shell's descriptors and end its processes.
        self._failure: EnvironmentEndedError | None = None
        self._exceeded_meanwhile: str | None = None
        self._is_watching = self._has_run = False

    def start(self, access: Access, preamble: str) -> None:
        """Start the shell, with the folder and the exported variables that the commands in `preamble` leave."""
        with self._lock, ExitStack() as far_ends:
            self.stop_if_closed()
            self._control, far_control = socket.socketpair()
            self._stack.enter_context(self._control).settimeout(_RESTART_SECONDS)
            control = far_ends.enter_context(far_control).fileno()
            self._output, output = os.pipe()
            self._stack.callback(os.close, self._output)
            far_ends.callback(os.close, output)
            os.set_blocking(self._output, False)
            moving = f"exec 9<&{control} {control}<&-" if control != 9 else ""
            job = {"kind": "command", "command": f"{moving}\n{preamble}\n{_KEEPER}"}
            descriptors = [subprocess.DEVNULL, output, output, control]
            started = self._stack.enter_context(self._sandbox.start(job, self._limits, access, descriptors))
            far_ends.close()
            self._process, self._channel = started.process, started.channel
            self._selector = self._stack.enter_context(selectors.DefaultSelector())
            for source in (self._output, self._control, self._channel):
                self._selector.register(source, selectors.EVENT_READ)
            self._await_shell(STARTUP_SECONDS, bytearray())
            *self._keepers, _ = descendants(self._process.pid)

    @property
    def root(self) -> str:
        """The path at which Linux shows the sandbox's own file system."""
        return f"/proc/{self._keepers[-1].pid}/root"

    def run(self, command: str, seconds: float) -> Outcome:
        """Run a command, and return its status and both its streams, as `stdout`.

        If it exceeds the time or the output, its own processes are killed. If the memory or the number of processes is
        exceeded, so are the background jobs. Bytes that are not UTF-8 become surrogates.
        """
        with self._lock:
            self.stop_if_closed()
            self._wait(0, output := bytearray())  # A background job may have printed, or ended the last shell.
            self._has_run = True
            outcome = self._follow(command, seconds, output)
            self.check_disk()
            if len(self._jobs()) > 1 and not self._is_watching:
                self._is_watching = True
                threading.Thread(target=self._watch_background, daemon=True).start()
            return outcome

    def run_alone(self, script: str, variables: dict[str, str], seconds: float) -> Outcome:
        """Kill the background jobs, and run a script that sees only the first PATH and these `variables`."""
        with self._lock:
            self.stop_if_closed()
            self._restart(bytearray())
        words = [*(f"{name}={value}" for name, value in variables.items()), "bash", "-c", script]
        return self.run(f'/usr/bin/env -i PATH="$__path" {shlex.join(words)}', seconds)

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self._stack.close()

    def _follow(self, command: str, seconds: float, output: bytearray) -> Outcome:
        """Send the shell a command, and wait until that ends or exceeds a limit."""
        earlier = self._jobs()
        shell = descendants(self._keepers[-1].pid)[:1]
        began, queued_before, self._printed = time.monotonic(), queued_seconds(earlier), 0
        with suppress(OSError):  # Waiting finds out what became of the shell.
            self._control.sendall(command.replace("\0", "").encode(errors="replace") + b"\0")
        outcome = Outcome(started=True)
        while (status := self._wait(_POLL_SECONDS, output)) is None:
            self.check_disk()
            jobs = self._jobs()
            is_late = own_seconds(time.monotonic() - began, jobs, queued_before) > seconds
            if exceeded := exceeded_by(jobs, self._limits):
                self._restart(output)
            elif is_late or self._printed > self._limits.output:
                exceeded = "time" if is_late else "output"
                self._restart(output, spared=[job for job in earlier if job not in shell])
            if exceeded:
                outcome.exceeded = exceeded
                break
        outcome.exit_code, outcome.stdout = status, output.decode(errors="surrogateescape")
        outcome.exceeded, self._exceeded_meanwhile = outcome.exceeded or self._exceeded_meanwhile, None
        return outcome

    def _watch_background(self) -> None:
        """Hold background jobs to the limits between commands, for as long as there are any."""
        while not self._closed.wait(4 * _POLL_SECONDS):
            with self._lock:
                if self._closed.is_set() or len(jobs := self._jobs()) <= 1:
                    self._is_watching = False
                    return
                try:
                    self.check_disk()
                    if exceeded := exceeded_by(jobs, self._limits):
                        self._exceeded_meanwhile = exceeded
                        self._restart(bytearray())
                except EnvironmentEndedError as failure:
                    self._failure = failure
                    self._stack.close()
                    return

    def _jobs(self, spared: Sequence[psutil.Process] = ()) -> list[psutil.Process]:
        """Return the shell and all that it has started, apart from `spared` and what those have started."""
        return [job for job in descendants(self._process.pid, {job.pid for job in spared}) if job not in self._keepers]

    def _restart(self, output: bytearray, spared: Sequence[psutil.Process] = ()) -> None:
        """Kill the shell and all its jobs but `spared`, and wait for the next shell."""
        keeper, give_up = self._keepers[-1], time.monotonic() + _RESTART_SECONDS
        with suppress(psutil.Error):
            keeper.suspend()  # Otherwise it would start the next shell in the midst of this.
            while (jobs := self._jobs(spared) or self._jobs(spared)) and time.monotonic() < give_up:
                kill_all(jobs)
                time.sleep(0.002)
            self._wait(0, output)  # The command may have ended just in time to report its status.
            keeper.resume()
        self._await_shell(_RESTART_SECONDS, output)

    def _await_shell(self, seconds: float, output: bytearray) -> None:
        if self._wait(seconds, output) is None:
            raise self._ended("The shell did not start", output)

    def _wait(self, seconds: float, output: bytearray) -> int | None:
        """Add what is printed to `output` until the shell is ready, and return its status, or None after `seconds`."""
        deadline = time.monotonic() + seconds
        while True:
            self.stop_if_closed()
            ready = self._selector.select(max(min(deadline - time.monotonic(), _POLL_SECONDS), 0))
            with suppress(BlockingIOError):
                output += (printed := os.read(self._output, MIB))
                self._printed += len(printed)
                if len(output) > 3 * _KEPT_BYTES:
                    del output[_KEPT_BYTES:-_KEPT_BYTES]
            sources = [key.fileobj for key, _ in ready]
            if self._process.poll() is not None or (self._channel in sources and self._has_keeper_ended()):
                raise self._ended("The shell has died", output)
            if self._control in sources:
                with suppress(OSError, IndexError, ValueError):
                    return int(self._control.recv(4096).split()[-1])
                raise self._ended("The shell has died", output)
            if time.monotonic() >= deadline:
                return None

    def _has_keeper_ended(self) -> bool:
        with suppress(OSError):
            report = self._channel.recv(4096)
            return not report or b"exit_code" in report
        return True

    def _ended(self, what: str, output: bytearray) -> EnvironmentEndedError:
        """Return the error for a dead shell. A command can kill the shell, but not the sandbox around it."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        printed = output[-600:].decode(errors="replace").strip()
        is_own = self._has_run and self._process.poll() is None
        return EnvironmentEndedError(f"{what}. {printed}".strip(), is_models_fault=is_own)

    def stop_if_closed(self) -> None:
        if self._failure:
            raise self._failure
        if self._closed.is_set() or self._sandbox.is_closed:
            raise EnvironmentEndedError("The episode was stopped.", is_models_fault=False)
