"""Put an export in place. It is written atomically, and never replaces anything but an earlier export."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from snugfit.errors import DoesNotFitError, InputError, os_errors_explained
from snugfit.files import new_file, new_folder, write_json
from snugfit.recipe.units import format_size
from snugfit.runs.origins import checksum
from snugfit.runs.stored_json import json_object_or_empty

RECORD = "export.json"
GGUF_RECORD = "snugfit.export"  # the key under which a GGUF file carries the same record
_SMALL_FILES = 32 * 2**20  # bytes to allow for the tokenizer and configs


def is_earlier_export(out: Path, *, single_file: bool) -> bool:
    """Return whether `out` holds nothing but an earlier export, whose configs and templates have not been edited."""
    if single_file:
        return out.is_file() and read_record(out) is not None
    if not out.is_dir():
        return False
    record = read_record(out)
    if (out / RECORD).is_file() and record is None:
        raise InputError(f"{out / RECORD} is damaged, so {out} may hold more than an export. Remove that folder.")
    written, checksums = {RECORD, *(record or {}).get("files", [])}, (record or {}).get("checksums", {})
    for path in sorted(out.iterdir()):
        if path.name in checksums and path.is_file() and checksum(path) != checksums[path.name]:
            raise InputError(f"{path} was changed after it was exported. Choose another --out, or remove that file.")
    return all(path.name in written for path in out.iterdir())


def read_record(path: Path) -> dict[str, Any] | None:
    """Return what an export recorded about itself in its folder or GGUF file, or None if there is no record."""
    if path.is_dir():
        return json_object_or_empty(path / RECORD) or None
    # In a GGUF file the record is near the start. It is its key, a 4-byte type, an 8-byte length and then the JSON.
    with path.open("rb") as file, suppress(ValueError):
        rest = file.read(2**20).partition(GGUF_RECORD.encode())[2]
        return json.loads(rest[12 : 12 + int.from_bytes(rest[4:12], "little")])
    return None


def write_record(folder: Path, record: dict[str, Any]) -> None:
    files = sorted(folder.iterdir())
    checksums = {path.name: checksum(path) for path in files if path.suffix not in (".safetensors", ".gguf")}
    write_json(folder / RECORD, record | {"files": [path.name for path in files], "checksums": checksums})


@contextmanager
def staged(out: Path, needed_bytes: int, *, single_file: bool) -> Iterator[Path]:
    """Check that the disk has room, and yield a temporary file or folder that replaces `out` if the block succeeds."""
    needed = needed_bytes + _SMALL_FILES
    with os_errors_explained(out):
        if (free := shutil.disk_usage(out.parent).free) < needed:
            raise DoesNotFitError(
                f"The export needs {format_size(needed)} of disk; {out.parent} has {format_size(free)}. "
                "Free some space, or choose another --out or a smaller --dtype."
            )
        with new_file(out) if single_file else new_folder(out) as partial:
            yield partial
