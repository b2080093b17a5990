"""Text from people's files and from models, which is not always well formed."""

import codecs
from pathlib import Path

from snugfit.errors import InputError


def decode_file(path: Path, content: bytes) -> str:
    """UTF-8, or the UTF-16 that Windows programs write."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line} is not UTF-8 text. Save the file as UTF-8.") from None


def without_surrogates(text: str) -> str:
    """Half of a surrogate pair can be neither printed, written as UTF-8 nor tokenized."""
    return text.encode(errors="replace").decode()
