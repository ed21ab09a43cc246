"""Parquet, and Arrow's own files (Feather)."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from bayesclick.data.parsing.lists import is_list
from bayesclick.data.readers.base import ORIGIN, Reading
from bayesclick.data.readers.paths import unreadable
from bayesclick.data.readers.prefetch import ahead

_BATCH_ROWS = 1 << 19
_BATCH_PAGES = 1 << 15


def read(
    path: Path, reading: Reading, choose: Callable[[list[str]], list[str]]
) -> Iterator[pa.Table]:
    """Batches of a Parquet file, with rows numbered from 1."""
    try:
        with pa.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            schema = file.schema_arrow
            columns = choose(_useful(schema, reading))
            lists = any(is_list(field.type) for field in schema if field.name in columns)
            size = _BATCH_PAGES if lists else _BATCH_ROWS
            yield from ahead(_numbered(file.iter_batches(size, columns=columns)))
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise unreadable(path, error) from None


def read_feather(
    path: Path, reading: Reading, choose: Callable[[list[str]], list[str]]
) -> Iterator[pa.Table]:
    """Batches of a Feather file, with rows numbered from 1."""
    try:
        with pa.OSFile(str(path)) as stream:
            file = pa.ipc.open_file(stream)
            columns = choose(_useful(file.schema, reading))
            parts = range(file.num_record_batches)
            yield from _numbered(file.get_batch(part).select(columns) for part in parts)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise unreadable(path, error) from None


def _useful(schema: pa.Schema, reading: Reading) -> list[str]:
    """Every column but a saved pandas index, and lists of lists such as embeddings."""
    names = []
    for field in schema:
        if is_list(field.type) and is_list(field.type.value_type):
            reading.report[
                f"column left out because it is not one value a result: {field.name}"
            ] = 1
        elif not field.name.startswith("__index_level_"):
            names.append(field.name)
    return names


def _numbered(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    row = 1
    for batch in batches:
        # A damaged file can hold bad text, or offsets that point anywhere.
        batch.validate(full=True)
        table = pa.table(batch).replace_schema_metadata()
        yield table.append_column(ORIGIN, [np.arange(row, row + len(batch))])
        row += len(batch)
