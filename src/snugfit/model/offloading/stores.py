"""The two places where bytes wait while they are off the device: host memory and a file on disk."""

import tempfile
import weakref
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from snugfit.errors import SnugfitError
from snugfit.files.writing import cache_folder

BLOCK_BYTES = 2**25


class Store(Protocol):
    """A buffer of a fixed size, in host memory or on disk, that holds data which has been moved off the device.

    The tensors that its methods take are flat, of type uint8, and in host memory.
    """

    def write(self, start: int, source: Tensor) -> None: ...

    def read_into(self, start: int, target: Tensor) -> None: ...


class HostStore:
    """A buffer in host memory for data that has been moved off the device.

    The memory is not pinned, because torch's pinned pool rounds sizes up and never shrinks, and free notebooks are
    short of host memory.
    """

    def __init__(self, size: int) -> None:
        self._bytes = torch.empty(size, dtype=torch.uint8)

    def write(self, start: int, source: Tensor) -> None:
        self._bytes[start : start + len(source)].copy_(source)

    def read_into(self, start: int, target: Tensor) -> None:
        target.copy_(self._bytes[start : start + len(target)])


class HostPool:
    """Host memory that is lent to short-lived stores, and used again once nothing refers to them.

    The system has to supply and clear each page of new memory, which takes several times as long as a copy into it.
    The stores lie end to end in one row of blocks, so passes of any length share the memory that the largest needs.
    """

    def __init__(self) -> None:
        self._blocks: list[HostStore] = []
        self._lent: weakref.WeakSet[_LentStore] = weakref.WeakSet()

    def new_store(self, size: int) -> Store:
        first = 0
        for taken in sorted(self._lent, key=lambda store: store.first):
            if taken.first - first >= size:
                break
            first = taken.first + taken.size
        while len(self._blocks) * BLOCK_BYTES < first + size:
            self._blocks.append(HostStore(BLOCK_BYTES))
        store = _LentStore(self._blocks, first, size)
        self._lent.add(store)
        return store


class _LentStore:
    """The `size` bytes of a `HostPool`'s blocks that begin at the offset `first`."""

    def __init__(self, blocks: list[HostStore], first: int, size: int) -> None:
        self._blocks, self.first, self.size = blocks, first, size

    def write(self, start: int, source: Tensor) -> None:
        for block, offset, piece in self._pieces(start, source):
            block.write(offset, piece)

    def read_into(self, start: int, target: Tensor) -> None:
        for block, offset, piece in self._pieces(start, target):
            block.read_into(offset, piece)

    def _pieces(self, start: int, tensor: Tensor) -> Iterator[tuple[HostStore, int, Tensor]]:
        """Cut `tensor`, which belongs at `start`, where the blocks end. Yield each piece with its block and offset."""
        done = 0
        while done < len(tensor):
            index, offset = divmod(self.first + start + done, BLOCK_BYTES)
            yield self._blocks[index], offset, tensor[done : done + BLOCK_BYTES - offset]
            done += BLOCK_BYTES - offset


class DiskStore:
    """A buffer on disk, in snugfit's cache folder, for data that has been moved off the device.

    Its file has no name, so even a killed run leaves nothing behind.
    """

    def __init__(self, size: int) -> None:
        self._folder = cache_folder()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115  # It is open for as long as the run.
        self._file.truncate(size)

    def write(self, start: int, source: Tensor) -> None:
        try:
            self._file.seek(start)
            self._file.write(source.numpy().data)
            self._file.flush()
        except OSError as error:
            raise SnugfitError(
                f"Streamed weights or activations cannot be written to {self._folder}: {error.strerror}. "
                "Free some disk space, or set SNUGFIT_CACHE to a folder on another disk."
            ) from error

    def read_into(self, start: int, target: Tensor) -> None:
        self._file.seek(start)
        self._file.readinto(target.numpy().data)

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()


def bytes_of(tensor: Tensor) -> Tensor:
    """Return a tensor's values as flat bytes, which share its memory if it is contiguous."""
    return tensor.data.contiguous().view(-1).view(torch.uint8)
