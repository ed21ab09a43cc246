"""Getting a log, or a stream of logs, from whatever the user has."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from bayesclick.data.log import ClickLog
from bayesclick.errors import DataError

CHUNK_ROWS = 5_000_000


def read_log(path: str | os.PathLike[str], format: str | None = None, **options: Any) -> ClickLog:
    """Read a CSV or Parquet file."""
    read = pa.parquet.read_table if str(path).endswith(".parquet") else pa.csv.read_csv
    return ClickLog(read(path), **options)


def as_log(source: Any, **options: Any) -> ClickLog:
    """A `ClickLog`, from one, from a table, or from a path."""
    if isinstance(source, ClickLog):
        return source
    if isinstance(source, str | os.PathLike):
        return read_log(source, **options)
    return ClickLog(source, **options)


def chunks(source: Any, rows: int = CHUNK_ROWS, **options: Any) -> Iterator[ClickLog]:
    """The logs in `source`, one at a time."""
    if isinstance(source, ClickLog | pd.DataFrame | pa.Table | str | os.PathLike):
        yield as_log(source, **options)
    elif isinstance(source, Iterable):
        for part in source:
            yield as_log(part, **options)
    else:
        raise DataError(f"Expected a log, a table or a path, not {type(source).__name__}.")
