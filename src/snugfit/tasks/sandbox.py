"""Run a model's code in the best isolation that works on this machine, within limits on what it may use."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import psutil

from snugfit.errors import InputError
from snugfit.tasks.isolation import INSIDE, Access, Isolation, candidates, package_folders
from snugfit.tasks.processes import descendants, kill_job, own_seconds, queued_seconds, resident_bytes
from snugfit.tasks.trust import NO_TRUST, Trust

MIB = 2**20
_PYTHON = os.path.realpath(sys.executable)
STARTUP_SECONDS = 300
_POLL_SECONDS = 0.05
_SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin")
_INHERITED = ("CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH")


@dataclass(frozen=True)
class Limits:
    """The resources that one program in the sandbox may use. Sizes are in bytes."""

    seconds: float = 10
    memory: int = 2048 * MIB
    processes: int = 32
    output: int = 16 * MIB  # for each stream and each file


@dataclass
class Outcome:
    """What happened when one program ran in the sandbox."""

    started: bool = False  # whether the answer began to run; a failure before that is the grader's fault
    report: dict[str, Any] | None = None  # the harness's verdict
    exit_code: int | None = None
    exceeded: str | None = None  # time, memory, processes or output
    stdout: str = ""
    stderr: str = ""
    seconds: float = 0  # how long it had run at the last look, without the time spent waiting for a core


class Started(NamedTuple):
    """A job that is running in the sandbox."""

    process: subprocess.Popen[bytes]  # the sandbox's top process
    channel: socket.socket  # The harness reports here, in lines that start with `token`.
    token: str


class Sandbox:
    """A sandbox runs programs in isolated processes. Several threads may use it at once.

    `isolation` forces one way of isolating. Otherwise the best one that works is found when it is first needed.
    """

    def __init__(self, trust: Trust = NO_TRUST, isolation: Isolation | None = None) -> None:
        self.trust = trust
        self._given = isolation or (Isolation() if trust.sandbox == "none" else None)
        self._bubblewrap = shutil.which("bwrap")
        self._closed = threading.Event()

    @property
    def isolation(self) -> str:
        """The name of the way in which programs are isolated, or "unavailable" if none may be run."""
        try:
            return self.require().name
        except InputError:
            return "unavailable"

    def require(self) -> Isolation:
        """Return the way in which programs are isolated. If there is none, raise an `InputError` with the remedies."""
        if os.name != "posix":
            raise InputError("Running generated code needs Linux or macOS. On Windows, use WSL.")
        if isinstance(found := self._given or _working_isolation(self._bubblewrap), Isolation):
            return found
        remedy = "" if sys.platform == "darwin" else "Install bubblewrap (apt install bubblewrap), or use Linux 5.13+. "
        raise InputError(
            f"Generated code cannot be isolated on this machine, so it is not run.\n{found}\n{remedy}To run it with "
            "your files, keys and network, pass `--sandbox none`, or `sandbox=none` for a recipe."
        )

    def close(self) -> None:
        """Stop any programs that other threads are still running in this sandbox."""
        self._closed.set()

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def run(self, job: dict[str, Any], limits: Limits, *, stdin: str = "", access: Access | None = None) -> Outcome:
        """Run a program in the sandbox, within `limits`, and return what happened.

        `job` tells inside/harness.py what to run, such as a shell command or an answer with its tests. When this
        returns, every process that the job started has ended.
        """
        with ExitStack() as stack:
            # Unlike pipes, files never block, and the limit on file size bounds the output.
            streams: list[IO[bytes]] = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(3)]
            streams[0].write(stdin.encode(errors="replace"))
            streams[0].seek(0)
            with self.start(job, limits, access or Access(), [stream.fileno() for stream in streams]) as started:
                outcome = self._watch(started, limits, streams[1:])
            if _overflowed(streams[1:], limits):
                outcome.exceeded = "output"
            outcome.stdout, outcome.stderr = map(_text_of, streams[1:])
            return outcome

    @contextmanager
    def start(self, job: dict[str, Any], limits: Limits, access: Access, descriptors: list[int]) -> Iterator[Started]:
        """Start `job` in the sandbox, and end all its processes when the context ends. The caller enforces `limits`.

        The first three `descriptors` become its standard streams, and any others keep their numbers.
        """
        isolation = self.require()
        with ExitStack() as stack:
            channel, far_end = map(stack.enter_context, socket.socketpair())
            scratch = isolation.own_scratch or os.path.realpath(
                access.workspace or stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            )
            harness = [_PYTHON, "-SPB", str(INSIDE / "harness.py"), job["kind"], str(far_end.fileno())]
            process = subprocess.Popen(
                [*isolation.command(access), *harness],
                stdin=descriptors[0],
                stdout=descriptors[1],
                stderr=descriptors[2],
                pass_fds=[far_end.fileno(), *descriptors[3:]],
                env=_environment(scratch, access.toolchain.path),
                start_new_session=True,
            )
            stack.callback(kill_job, process, ends_itself=bool(isolation.own_scratch))
            far_end.close()
            # Only lines that start with this random token count, so the answer cannot pass by printing or by exiting.
            token = secrets.token_hex(16)
            settings: dict[str, Any] = {"scratch": scratch, "packages": package_folders(), "limits": vars(limits)}
            settings |= {"gpu": access.gpu, "copy": access.copy, "confinement": isolation.confinement(access)}
            settings |= {"overlay": bool(access.overlay), "token": token}
            with suppress(ConnectionError, TimeoutError):
                channel.settimeout(STARTUP_SECONDS)
                channel.sendall(json.dumps(job | settings).encode() + b"\n")
            yield Started(process, channel, token)

    def _watch(self, started: Started, limits: Limits, streams: list[IO[bytes]]) -> Outcome:
        """Read the reports of a job until it ends or exceeds a limit."""
        pid, channel, token = started.process.pid, started.channel, started.token
        outcome, unread = Outcome(), b""
        began = polled = time.monotonic()
        with suppress(ConnectionError):
            channel.settimeout(_POLL_SECONDS)
            while outcome.exit_code is None and not outcome.exceeded and not self._closed.is_set():
                with suppress(TimeoutError):
                    if not (received := channel.recv(65536)):
                        break
                    *lines, unread = (unread[-MIB:] + received).split(b"\n")
                    for line in lines:
                        if line.startswith(token.encode()):
                            event, value = json.loads(line[len(token) :])
                            if event != "started":
                                setattr(outcome, event, value)
                            elif not outcome.started:
                                outcome.started = True
                                began, queued_before = time.monotonic(), queued_seconds(descendants(pid))
                if outcome.exit_code is None and time.monotonic() - polled >= _POLL_SECONDS:
                    polled, processes = time.monotonic(), descendants(pid)
                    elapsed = polled - began
                    if outcome.started:
                        outcome.seconds = own_seconds(elapsed, processes, queued_before)
                        late = outcome.seconds > limits.seconds
                    else:
                        late = elapsed > STARTUP_SECONDS
                    outcome.exceeded = "time" if late else exceeded_by(processes, limits)
                    if not outcome.exceeded and _overflowed(streams, limits):
                        outcome.exceeded = "output"
        return outcome


def exceeded_by(processes: list[psutil.Process], limits: Limits) -> str | None:
    """Return "processes" or "memory" if these processes together have exceeded that limit."""
    # These are polled because Linux's limit on processes does not apply to root, and its memory limit is per process.
    if len(processes) > limits.processes:
        return "processes"
    return "memory" if resident_bytes(processes) > limits.memory else None


def _overflowed(streams: list[IO[bytes]], limits: Limits) -> bool:
    return any(os.fstat(stream.fileno()).st_size >= limits.output for stream in streams)


def _text_of(stream: IO[bytes]) -> str:
    stream.seek(0)
    return stream.read().decode(errors="replace")


def _environment(scratch: str, tool_folders: tuple[str, ...] = ()) -> dict[str, str]:
    """Return the environment variables of a sandboxed program. Almost none of the user's own are passed on."""
    own_folders = [folder for folder in tool_folders if folder not in _SYSTEM_PATH]
    return {
        "PATH": ":".join([str(Path(sys.executable).parent), *own_folders, *_SYSTEM_PATH]),
        "HOME": scratch,
        "TMPDIR": scratch,
        "USER": "sandbox",
        "LANG": "C.UTF-8",
        "PYTHONUTF8": "1",
        "PYTHONHASHSEED": "0",  # The order of a set must not change a verdict from one run to the next.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "MPLBACKEND": "agg",
    } | {name: os.environ[name] for name in _INHERITED if name in os.environ}


@cache
def _working_isolation(bubblewrap: str | None) -> Isolation | str:
    """Return the first way of isolating under which a program runs and cannot read a file, or else why each failed."""
    reasons = {} if bubblewrap or sys.platform == "darwin" else {"bubblewrap": "it is not installed"}
    with tempfile.NamedTemporaryFile() as private:
        code = f"try: open({private.name!r})\nexcept OSError: print('hidden')"
        for isolation in candidates(bubblewrap):
            try:
                outcome = Sandbox(isolation=isolation).run({"kind": "program", "code": code}, Limits(seconds=60))
            except OSError as error:
                outcome = Outcome(stderr=str(error))
            if outcome.stdout == "hidden\n":
                return isolation
            reasons[isolation.name] = outcome.stderr.strip().rpartition("\n")[2] or "it hides no files"
    return "\n".join(f"  {name}: {reason}" for name, reason in reasons.items())
