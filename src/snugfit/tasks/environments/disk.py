"""Bound what an episode writes, and tell a disk that the model has filled from one that was full anyway."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from snugfit.tasks.environments.environment import EnvironmentEndedError
from snugfit.tasks.sandbox import MIB

DISK_BYTES = 2048 * MIB
_NEARLY_EMPTY = MIB
_LEAST_FILE_BYTES = 4096  # Even an empty file takes some of the disk.


def check_own_disk(folder: str, most: int) -> None:
    """End the episode if it has written `most` bytes to `folder`, a file system that no other episode uses."""
    with suppress(OSError):  # The sandbox has died, which the shell reports.
        if shutil.disk_usage(folder).used > most - _NEARLY_EMPTY:
            raise _too_much(most)


class SharedDisk:
    """Watches an episode's `folder`, which lies on the user's disk, and may grow by `most` bytes."""

    def __init__(self, folder: Path, most: int, size: int) -> None:
        self._folder, self._most, self._first_size = folder, most, size
        self._written, self._free = 0, shutil.disk_usage(folder).free

    def check(self, *, is_last: bool = False) -> None:
        # Measuring the folder is slow, so it waits until the disk has lost as much as the episode may still write.
        free = shutil.disk_usage(self._folder.parent).free  # Without isolation, a command can remove the folder.
        self._free = max(self._free, free)
        if is_last or self._free - free > self._most - self._written or free < _NEARLY_EMPTY:
            self._written, self._free = size_of(self._folder) - self._first_size, free
        if self._written > self._most:
            raise _too_much(self._most)
        if free < _NEARLY_EMPTY:
            reason = f"The disk of {self._folder} is full. Make room there, or set TMPDIR to a folder on another."
            raise EnvironmentEndedError(reason, is_models_fault=False)


def size_of(folder: Path) -> int:
    size, folders = 0, [str(folder)]
    for parent in folders:
        with suppress(OSError):
            for entry in list(os.scandir(parent)):
                with suppress(OSError):
                    size += disk_bytes(entry.stat(follow_symlinks=False))
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
    return size


def disk_bytes(status: os.stat_result) -> int:
    return max(status.st_blocks * 512, _LEAST_FILE_BYTES)


def _too_much(most: int) -> EnvironmentEndedError:
    return EnvironmentEndedError(f"The commands filled the disk, which holds {most // MIB} MiB.", is_models_fault=True)
