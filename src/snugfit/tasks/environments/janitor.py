"""Make temporary folders that are removed when snugfit ends, even if it is killed."""

import atexit
import os
import shutil
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

# A program may have left folders that their owner cannot enter, or may still be writing while it is being killed.
_REMOVE = 'for try in 1 2 3 4 5; do rm -rf "$0" && break; chmod -R u+rwx "$0"; rm -rf "$0" && break; sleep 1; done'
_lock = threading.Lock()


def temporary_folder() -> Path:
    with _lock:
        return Path(tempfile.mkdtemp(dir=_watched_folder(os.getpid())))


def remove_folder(folder: Path | str) -> None:
    """Remove a folder in which untrusted code has run, whatever its permissions and depth. No link is followed."""
    try:
        shutil.rmtree(folder)
    except (OSError, RecursionError):
        subprocess.run(["/bin/sh", "-c", _REMOVE, folder], stderr=subprocess.DEVNULL, check=False)


@cache
def _watched_folder(owner: int) -> str:
    """Return a folder that another process removes once its input closes, which happens however `owner` ends."""
    folder = os.path.realpath(tempfile.mkdtemp(prefix="snugfit-episodes-"))
    janitor = subprocess.Popen(
        ["/bin/sh", "-c", f"trap '' HUP INT TERM; read line; {_REMOVE}", folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
    )
    atexit.register(lambda: os.getpid() == owner and janitor.communicate(b"\n"))
    return folder
