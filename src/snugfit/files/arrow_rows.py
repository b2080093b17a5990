"""Read and copy the rows of Parquet and Arrow files."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from snugfit.files.bad_rows import BrokenFileError

_BATCH_ROWS = 256


def read_arrow(file: IO[Any], head: bytes, exact: bool) -> Iterator[tuple[int, Any]]:
    """Yield each row's number and the row. `head` is the file's first bytes, which identify its format.

    Unless `exact` is true, Arrow's changes to JSON values are undone. For example, the null keys that Arrow added to
    objects are removed.
    """
    number = 0
    try:
        for batch in _batches(file, head):
            restorers = {field.name: fix for field in batch.schema if not exact and (fix := _restorer(field.type))}
            for start in range(0, len(batch), _BATCH_ROWS):
                for row in batch.slice(start, _BATCH_ROWS).to_pylist():
                    number += 1
                    yield number, row | {name: _apply(fix, row[name]) for name, fix in restorers.items()}
    except (pa.ArrowException, OSError, ValueError) as error:
        yield number + 1, BrokenFileError(f"the file is damaged or cut short ({error})")


def copy_arrow(source: IO[Any], target: IO[Any], change: Callable[[Any], Any], new_column: str) -> None:
    """Write what `change` makes of each row to `target`, with one more column of text. The metadata is left out."""
    head = source.read(8)
    source.seek(0)
    with ExitStack() as held:
        writer = None
        for batch in _batches(source, head):
            kept = [field.with_nullable(True) for field in batch.schema if field.name != new_column]
            schema = pa.schema([*kept, (new_column, pa.string())])
            if writer is None:
                open_writer = pq.ParquetWriter if head.startswith(b"PAR1") else pa.ipc.new_stream
                writer = held.enter_context(open_writer(target, schema))
            for start in range(0, len(batch), _BATCH_ROWS):
                rows = list(map(change, batch.slice(start, _BATCH_ROWS).to_pylist()))
                writer.write_table(pa.Table.from_pylist(rows, schema))


def _batches(file: IO[Any], head: bytes) -> Iterator[Any]:
    if head.startswith(b"PAR1"):
        return pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(_BATCH_ROWS)
    if head.startswith(b"ARROW1"):
        reader = pa.ipc.open_file(file)
        return map(reader.get_batch, range(reader.num_record_batches))
    return iter(pa.ipc.open_stream(file))


def _restorer(kind: Any) -> Callable[[Any], Any] | None:
    """Return a function that turns a value of this Arrow type back into plain JSON, or None if it needs no change."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads
    if pa.types.is_struct(kind):
        # All objects in a column share one schema, so Arrow has given each the keys of all the others, set to null.
        inner = {field.name: _restorer(field.type) for field in kind}
        return lambda value: {key: _apply(inner[key], item) for key, item in value.items() if item is not None}
    if pa.types.is_map(kind):
        fix_item = _restorer(kind.item_type)
        return lambda pairs: {key: _apply(fix_item, item) for key, item in pairs}
    if hasattr(kind, "value_field") and (fix := _restorer(kind.value_type)):
        return lambda items: [_apply(fix, item) for item in items]
    return None


def _apply(fix: Callable[[Any], Any] | None, value: Any) -> Any:
    return value if fix is None or value is None else fix(value)
