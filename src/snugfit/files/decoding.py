"""Turn the bytes of a user's file into text, whatever its compression and encoding."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from snugfit import console
from snugfit.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Warn = Callable[[str], None]
UNREADABLE = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zstd.ZstdError)
UNDECODED = re.compile("[\udc80-\udcff]")  # what `open_text` makes of a byte that is not valid in the encoding
_NON_ASCII_LETTER = re.compile("[^\0-\x7f\udc80-\udcff]")
_COMPRESSIONS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
    b"\x50\x2a\x4d\x18": zstd.open,  # as pzstd writes it
}
_BY_SUFFIX: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstd, ".zstd": zstd}
COMPRESSION_SUFFIXES = set(_BY_SUFFIX)
# Excel saves a CSV file in the code page of the computer's language.
_CODE_PAGES = {
    "cp1252": "Windows-1252",
    "cp1251": "Windows-1251",
    "gb18030": "GB 18030",
    "cp932": "Shift JIS",
    "cp949": "Windows-949",
}
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", *_CODE_PAGES]
_HEAD_BYTES = 4 * 2**20  # The encoding is detected from this much of a file, which may not fit in memory.


def read_text(path: Path, warn: Warn = console.warn) -> str:
    """Return the text of a small file, such as a recipe. A file that cannot be read raises an `InputError`."""
    with reporting_failures(path), open_text(path, warn, strict=True) as file:
        return file.read()


def open_text(path: Path, warn: Warn | None = None, *, strict: bool = False) -> IO[str]:
    """Open a file as text, with its line endings unchanged.

    A byte that is not valid in the file's encoding is decoded as a surrogate character, so that its row can be named.
    With `strict`, such a byte raises a `UnicodeError` instead.
    """
    with open_bytes(path) as raw:
        head = raw.read(_HEAD_BYTES)
    found = _guess_encoding(head)
    # chardet gives None for text with control characters, and a code page for UTF-8 with one stray byte.
    is_utf_8 = found in (None, "ascii") or (found in _CODE_PAGES and _has_line_of_utf_8(path))
    encoding = "utf-8" if is_utf_8 else found
    if warn and encoding in _CODE_PAGES:
        warn(f"{path} is read as {_CODE_PAGES[encoding]}, not as UTF-8. If letters look wrong, save it as UTF-8.")
    if strict:
        with io.TextIOWrapper(open_bytes(path), encoding, "surrogateescape", newline="") as file:
            _refuse_undecoded(file)
    return io.TextIOWrapper(open_bytes(path), encoding, "surrogateescape", newline="")


def _guess_encoding(head: bytes) -> str | None:
    # Even for ASCII, chardet loads its models of languages. Zero bytes may mean UTF-16 or UTF-32.
    if head.isascii() and b"\0" not in head:
        return "ascii"
    import chardet

    return chardet.detect(head, max_bytes=_HEAD_BYTES, include_encodings=_ENCODINGS, compat_names=False)["encoding"]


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
    except UnicodeError as error:
        raise InputError(f"{path} cannot be read: {error}. Correct it, and save the file as UTF-8.") from None
    except UNREADABLE as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read: {reason}. Check the path, and that the file is complete.") from None


def _has_line_of_utf_8(path: Path) -> bool:
    """Return whether a line has more letters of UTF-8 than stray bytes. A code page would garble that line."""
    with io.TextIOWrapper(open_bytes(path), "utf-8", "surrogateescape") as file:
        lines = (line for line in iter(lambda: file.readline(_HEAD_BYTES), "") if not line.isascii())
        return any(len(_NON_ASCII_LETTER.findall(line)) > len(UNDECODED.findall(line)) for line in lines)


def _refuse_undecoded(lines: Iterable[str]) -> None:
    for number, line in enumerate(lines, 1):
        if UNDECODED.search(line):
            raise UnicodeError(f"line {number} is not valid text in the encoding of the rest")
