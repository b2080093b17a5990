"""From a file's bytes to its text, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

LEGACY = "cp1252"
UNREADABLE = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError)
_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        head = file.read(8)
    return next((opener for magic, opener in _COMPRESSIONS.items() if head.startswith(magic)), open)(path, "rb")


def open_text(path: Path, encoding: str) -> IO[str]:
    """Line ends stay as they are. A byte that is not text becomes a surrogate, so that only its own row is bad."""
    return io.TextIOWrapper(open_bytes(path), encoding=encoding, errors="surrogateescape", newline="")


def find_encoding(path: Path) -> str | None:
    """None for a binary file."""
    with open_bytes(path) as file:
        head = file.read(4096)
    for bom, encoding in _BOMS.items():
        if head.startswith(bom):
            return encoding
    for encoding, high, low in (("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2])):
        if high.count(0) > len(high) / 2 and low.count(0) < len(low) / 20:
            return encoding
    if head.count(0) > max(2, len(head) // 200):
        return None
    try:
        for _ in codecs.iterdecode(_blocks(path), "utf-8"):
            pass
    except UnicodeDecodeError:
        # Legacy text hardly ever forms a valid sequence by chance, so valid ones mean UTF-8 with some damage.
        good = bad = 0
        for text in codecs.iterdecode(_blocks(path), "utf-8", errors="surrogateescape"):
            good += len(re.findall("[\x80-\ud7ff\ue000-\U0010ffff]", text))
            bad += len(re.findall("[\udc80-\udcff]", text))
        return "utf-8" if 10 * good >= bad else LEGACY
    return "utf-8"


def _blocks(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as file:
        yield from iter(lambda: file.read(2**20), b"")
