"""Find, measure and end the processes that run in a sandbox."""

import os
import signal
import subprocess
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

_LISTS_CHILDREN = Path(f"/proc/self/task/{os.getpid()}/children").exists()


def descendants(pid: int, spared: Collection[int] = ()) -> list[psutil.Process]:
    """Return the living processes below `pid`, parents first, apart from those in `spared` and all below them."""
    living, children_of = [], _listed_children if _LISTS_CHILDREN else _all_children().get
    parents = [pid]
    for parent in parents:
        for child in children_of(parent) or ():
            with suppress(psutil.Error):
                if child not in spared and (process := psutil.Process(child)).status() != psutil.STATUS_ZOMBIE:
                    living.append(process)
                    parents.append(child)
    return living


def _listed_children(pid: int) -> list[int]:
    """Ask Linux for a process's children, which is far quicker than reading every process of the machine."""
    children: list[int] = []
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                children += map(int, (thread / "children").read_bytes().split())
    return children


def _all_children() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for pid in psutil.pids():
        with suppress(psutil.Error):
            children.setdefault(psutil.Process(pid).ppid(), []).append(pid)
    return children


def resident_bytes(processes: list[psutil.Process]) -> int:
    resident = 0
    for member in processes:
        with suppress(psutil.Error):
            resident += member.memory_info().rss
    return resident


def queued_seconds(processes: list[psutil.Process]) -> float:
    """Return the longest time that any of the processes has spent waiting for a CPU core. Only Linux reports it."""
    waits = [0.0]
    for member in processes:
        with suppress(OSError):
            waits.append(int(Path(f"/proc/{member.pid}/schedstat").read_bytes().split()[1]) / 1e9)
    return max(waits)


def own_seconds(elapsed: float, processes: list[psutil.Process], queued_before: float) -> float:
    """Return how much of the `elapsed` time counts against a limit. Waiting for a core is not a program's fault."""
    return max(elapsed - max(queued_seconds(processes) - queued_before, 0), elapsed / 8)


def kill_all(processes: list[psutil.Process]) -> None:
    for member in processes:
        with suppress(psutil.Error):
            member.kill()


def kill_job(process: subprocess.Popen[bytes], *, ends_itself: bool) -> None:
    """Kill everything that the sandbox's top `process` has started, and then that process itself.

    With `ends_itself`, it first gets a second to exit on its own.
    """
    # Orphaned processes become the harness's children, so they can be found only while it is alive. One that changes
    # its parent during a search can be missed, so an empty search is repeated.
    give_up = time.monotonic() + 10
    while (processes := descendants(process.pid) or descendants(process.pid)) and time.monotonic() < give_up:
        kill_all(processes)
        time.sleep(0.002)
    # Killing bubblewrap before it has collected its child would leave a zombie, which a container may never clear.
    with suppress(subprocess.TimeoutExpired):
        if ends_itself:
            process.wait(1)
            return
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
