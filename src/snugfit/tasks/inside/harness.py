"""This program, the harness, is the first to run inside the sandbox.

It carries out one job, such as running an answer against its tests, and reports the result to snugfit on a socket. It
is started again for every answer, so it imports as little as it can.
"""
# pathlib is slow to import.
# ruff: noqa: PTH103, PTH120, PTH123

import _signal
import _thread
import json
import os
import resource
import site
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType, TracebackType

sys.path.append(os.path.dirname(__file__))

from answer_module import ANSWER, describe, import_answer
from confining import confine, mount_overlay
from gatekeeper import Gate

Send = Callable[[str, object], None]
_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 4, 36


def main() -> None:
    """Read the job from snugfit's socket, run it in a child process, and report how that process exits."""
    channel, kind = int(sys.argv.pop()), sys.argv.pop()
    answer, gate = None, Gate()
    if sys.platform == "linux" and (os.getpid() != 1 or kind == "separate_tests"):
        import ctypes

        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        if kind == "separate_tests":
            prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # This closes our memory to debuggers, and to /proc/PID/mem.
    if kind == "separate_tests":
        from answer_process import AnswerProcess

        # It is forked before the job is read, so its memory holds neither the tests nor the token.
        answer = AnswerProcess(channel, lambda job: _prepare_answer_process(job, gate))
    with open(channel, "rb", closefd=False) as stream:
        job = json.loads(stream.readline())
    token, write, dumps = job.pop("token"), os.write, json.dumps

    def send(event: str, value: object) -> None:
        write(channel, f"\n{token}{dumps([event, value])}\n".encode())

    if job["overlay"]:
        mount_overlay(job["scratch"])
    if worker := os.fork():
        if (confinement := job["confinement"]) and confinement["way"] == "landlock":
            folders = [os.path.realpath(path) for path in (job["scratch"], *confinement["writable"])]
            _thread.start_new_thread(gate.keep, (list(filter(os.path.isdir, folders)), confinement["libraries"]))
        _supervise(worker, channel, send, collects_orphans=kind == "command")
    _write_files(job)
    # The supervisor stays outside, where the answer can neither signal it nor read its memory.
    confine(job["confinement"], job["scratch"], gate)
    if answer:
        # The scratch folder stays off the path, or the tests could import a module that the answer wrote there.
        sys.path += job["packages"]
    elif kind != "command":
        _enter_scratch(job)
    if kind in ("program", "command"):
        send("started", True)
        os.close(channel)
        return _run_program(job) if kind == "program" else _run_command(job)

    def start() -> None:
        send("started", True)

    if kind == "kernel":
        from kernel_check import check_kernel

        report = check_kernel(job, start)
    elif kind == "function":
        from function_call import call_function

        report = call_function(job, start)
    elif kind == "query":
        from query_check import check_query

        report = check_query(job, start)
    else:
        from statement_check import check_statements

        report = check_statements(job, start, answer)
    send("report", report)
    with suppress(Exception):
        sys.stdout.flush()
    os._exit(0)  # This does not wait for threads that the answer left behind.


def _supervise(worker: int, channel: int, send: Send, *, collects_orphans: bool) -> None:
    """Send snugfit the exit code of the child process `worker`, once it ends.

    This never returns. If the socket `channel` closes, snugfit itself has been killed, so this kills all the processes
    in the sandbox.
    """
    # A program that signals its whole group must not be able to make the sandbox seem broken.
    for number in (_signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP):
        _signal.signal(number, _signal.SIG_IGN)

    def wait() -> None:
        while (ended := os.waitpid(-1 if collects_orphans else worker, 0))[0] != worker:
            pass
        send("exit_code", os.waitstatus_to_exitcode(ended[1]))

    _thread.start_new_thread(wait, ())
    # The channel closes only if snugfit itself was killed, and then nobody else will clean up.
    with suppress(OSError):
        os.read(channel, 1)
    if os.getpid() != 1:
        _kill_children()
        os.killpg(os.getpid(), 9)
    os._exit(1)


def _kill_children() -> None:
    """On Linux, also kill the processes that have left this one's group. As orphans, they become its children."""
    with suppress(OSError):
        while True:
            with open(f"/proc/self/task/{os.getpid()}/children") as listed:
                for child in listed.read().split():
                    with suppress(ProcessLookupError):
                        os.kill(int(child), 9)
            os.waitpid(-1, os.WNOHANG)  # This raises an error once there are no children.


def _write_files(job: dict) -> None:
    """Fill the sandbox's working folder with a copy of the folder `job["copy"]`, if any, and with `job["files"]`."""
    os.chdir(job["scratch"])
    if job.get("copy"):
        import shutil

        shutil.copytree(job["copy"], ".", symlinks=True, dirs_exist_ok=True)
    for name, text in job.get("files", {}).items():
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        with open(name, "w", errors="replace") as file:
            file.write(text)


def _prepare_answer_process(job: dict, gate: Gate) -> None:
    confine(job["confinement"], job["scratch"], gate)
    _enter_scratch(job)


def _enter_scratch(job: dict) -> None:
    """Prepare this process to run a Python answer: set its resource limits, its working folder and its import path."""
    _apply_limits(job, limits_memory=not job["gpu"])  # CUDA maps far more than it uses.
    os.chdir(job["scratch"])
    for folder in job["packages"]:
        site.addsitedir(folder)
    site.setquit()
    sys.path.insert(0, job["scratch"])
    sys.argv[:] = [ANSWER]


def _apply_limits(job: dict, *, limits_memory: bool) -> None:
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: job["limits"]["output"]}
    if limits_memory:
        limits[resource.RLIMIT_DATA] = job["limits"]["memory"]
    for kind, limit in limits.items():
        with suppress(ValueError, OSError):  # A lower limit is in force already, or the system lacks this one.
            resource.setrlimit(kind, (limit, limit))


def _run_program(job: dict) -> None:
    """Run the answer as `python solution.py` would, except that an exception in a thread ends it too."""
    import threading

    def crash(kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error and kind is not SystemExit:
            os.write(2, f"\n{describe(error)}".encode(errors="replace"))
            os._exit(1)

    sys.excepthook = crash
    threading.excepthook = lambda failure: crash(*failure[:3])
    module = ModuleType("__main__")
    exec(job.get("setup", ""), vars(module))
    import_answer(job["code"], module)


def _run_command(job: dict) -> None:
    """Replace this process with a shell that runs `job["command"]`, under the job's resource limits."""
    import signal

    # The runtimes of Java, Go and JavaScript map far more than they use, so only their resident memory is limited.
    _apply_limits(job, limits_memory=False)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    shell = "/bin/bash" if os.access("/bin/bash", os.X_OK) else "/bin/sh"
    os.execve(shell, [shell, "-c", job["command"]], os.environ | job.get("variables", {}))


if __name__ == "__main__":
    main()
