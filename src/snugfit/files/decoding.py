"""Turn the bytes of a user's file into text, whatever its compression and encoding."""

import bz2
import gzip
import io
import lzma
import math
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import chardet

from snugfit import console
from snugfit.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Warn = Callable[[str], None]
UNREADABLE = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zstd.ZstdError)
UNDECODED = re.compile("[\udc80-\udcff]")  # what `open_text` makes of a byte that is not valid in the encoding
_COMPRESSIONS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
    b"\x50\x2a\x4d\x18": zstd.open,  # as pzstd writes it
}
_BY_SUFFIX: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstd, ".zstd": zstd}
COMPRESSION_SUFFIXES = set(_BY_SUFFIX)
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_BLOCK = 2**16


def read_text(path: Path, warn: Warn = console.warn) -> str:
    """Return the text of a small file, such as a recipe. A file that cannot be read raises an `InputError`."""
    with reporting_failures(path), open_text(path, warn, strict=True) as file:
        return file.read()


def open_text(path: Path, warn: Warn | None = None, *, strict: bool = False) -> IO[str]:
    """Open a file as text, with its line endings unchanged.

    A byte that is not valid in the file's encoding is decoded as a surrogate character, so the other rows can still be
    read. With `strict`, such a byte raises an `InputError` instead.
    """
    found = chardet.detect(_sample(path), include_encodings=_ENCODINGS, compat_names=False)
    encoding = found["encoding"] or "utf-8"  # chardet names no encoding for a file that has control characters.
    if warn and encoding == "cp1252":
        warn(f"{path} is read as Windows-1252, not as UTF-8. If letters look wrong, save it as UTF-8.")
    file = io.TextIOWrapper(open_bytes(path), encoding=encoding, errors="surrogateescape", newline="")
    if strict:
        if damaged := next((number for number, line in enumerate(file, 1) if UNDECODED.search(line)), None):
            file.close()
            raise InputError(f"{path}, line {damaged} is not valid text. Correct it, and save the file as UTF-8.")
        file.seek(0)
    return file


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file as bytes, decompressing it if it starts like a gzip, bzip2, xz or zstd file."""
    with path.open("rb") as file:
        head = file.read(8)
    return next((opener for magic, opener in _COMPRESSIONS.items() if head.startswith(magic)), open)(path, "rb")


def compressor_for(suffix: str) -> Callable[[Path, str], Any]:
    """Return the function that opens a file with this extension for writing."""
    if suffix.lower() == ".gz":  # Without the time in its header, the same content gives the same file.
        return partial(gzip.GzipFile, mtime=0)
    return _BY_SUFFIX.get(suffix.lower(), io).open


@contextmanager
def reporting_failures(path: Path) -> Iterator[None]:
    """Turn any failure to read or decompress `path` into an `InputError` that names it."""
    try:
        yield
    except UNREADABLE as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read: {reason}. Check the path, and that the file is complete.") from None


def _sample(path: Path) -> bytes:
    """Return the bytes from which chardet detects a file's encoding. They end with the first non-ASCII line.

    The whole file may not fit in memory, and lines of ASCII say nothing about its encoding.
    """
    with open_bytes(path) as file:
        sample = file.read(_BLOCK)
        while sample.isascii() and (block := file.read(_BLOCK)):
            sample = sample[-_BLOCK:] + block
        sample += file.read(_BLOCK)
    line = re.search(rb"[\x80-\xff].*\n?", sample)
    return sample[: math.ceil(line.end() / 4) * 4] if line else sample  # A character of UTF-32 has four bytes.
