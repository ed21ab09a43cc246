"""Getting a log, or a stream of logs, from whatever the user has."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import pandas as pd
import pyarrow as pa

from bayesclick.data.log import ClickLog
from bayesclick.data.readers.chunking import chunked, whole
from bayesclick.data.readers.formats import open_batches
from bayesclick.errors import DataError

CHUNK_ROWS = 5_000_000

Location: TypeAlias = (
    str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | pd.DataFrame | pa.Table
)


@dataclass(frozen=True, eq=False)
class Scan:
    """A log on disk, with the options for reading it. Each loop over it reads it afresh."""

    path: Location
    format: str | None
    options: dict[str, Any]

    def read(self) -> ClickLog:
        """The whole log, in memory."""
        return whole(open_batches(self.path, self.format, self.options))

    def chunks(self, rows: int = CHUNK_ROWS) -> Iterator[ClickLog]:
        """Logs of whole pages and about `rows` rows each; the same ones for the same files."""
        if rows < 1:
            raise DataError(f"A chunk needs one row or more, not {rows}.")
        return chunked(open_batches(self.path, self.format, self.options), rows)

    def __iter__(self) -> Iterator[ClickLog]:
        return self.chunks()


def read_log(path: Location, format: str | None = None, **options: Any) -> ClickLog:
    """Read a log into memory.

    Parameters
    ----------
    path : str, path or list
        A file, a folder or a glob, or a list of those, read as one log. Text may be compressed
        (.gz, .bz2, .xz, .zst).
    format : str, optional
        ``csv``, ``tsv``, ``parquet``, ``feather``, ``jsonl``, ``ubi``, ``metarank``, ``yandex``,
        ``yandex-personalized`` or ``clickmodels``. Only the last three must be named.
    **options
        Those of `ClickLog`, such as ``page="search_id"``, and:

        - ``clicks``: a second table or path, of clicks, to join to the impressions in `path`.
        - ``features``: the only other columns to keep.
        - ``encoding``, ``separator``, ``decimal``, ``quoted``: how text is written.
        - ``click_actions``, ``satisfied_actions``: for ``ubi`` and ``metarank``.
        - ``impression_actions``, ``application``: for ``ubi``.
        - ``region``: make it part of the query, for ``yandex`` and ``clickmodels``.

    Returns
    -------
    ClickLog
        Its `report` counts whatever was repaired or dropped.

    Raises
    ------
    DataError
        Naming the file, the row or column, and the fix.
    """
    return Scan(path, format, options).read()


def scan_log(path: Location, format: str | None = None, **options: Any) -> Scan:
    """Name a log that may be larger than memory, to be read in chunks when it is used.

    It takes the arguments of `read_log`, and its result goes wherever a log does.
    """
    open_batches(path, format, options)  # a wrong path or option fails now, not hours later
    return Scan(path, format, options)


def _as_scan(source: str | os.PathLike[str] | Scan, options: dict[str, Any]) -> Scan:
    scan = source if isinstance(source, Scan) else Scan(source, None, {})
    merged = {**scan.options, **options}
    return Scan(scan.path, merged.pop("format", scan.format), merged)


def chunks(source: Any, rows: int = CHUNK_ROWS, **options: Any) -> Iterator[ClickLog]:
    """The logs in `source`, one at a time.

    A log or a table is one chunk, and a path or a scan is streamed in chunks of about `rows` rows.
    An iterable of any of those is read once, as its chunks are asked for. Each chunk's
    `source_rows` count through the whole of `source`.
    """
    if isinstance(source, ClickLog | pd.DataFrame | pa.Table | pa.RecordBatch):
        yield (source if isinstance(source, ClickLog) else ClickLog(source, **options)).placed(0)
    elif isinstance(source, str | os.PathLike | Scan):
        yield from _as_scan(source, options).chunks(rows)
    elif isinstance(source, Iterable) and not isinstance(source, bytes | dict):
        yield from _chained(source, rows, options)
    else:
        raise DataError(f"Expected a log, a table or a path, not {type(source).__name__}.")


def _chained(parts: Iterable[Any], rows: int, options: dict[str, Any]) -> Iterator[ClickLog]:
    done, last = 0, None
    for part in parts:
        is_table = isinstance(part, pd.DataFrame | pa.Table | pa.RecordBatch)
        if is_table and not len(part):
            continue
        first = done
        for log in chunks(part, rows, **options):
            if is_table and log.first_rank == 0:  # a later table may happen to lack the top rank
                options = {"first_rank": 0, **options}
            if is_table and last == (log.page_ids[0].as_py(), log.rank[0] - 1):
                log.report = {**log.report, "pages cut in two between chunks": 1}
            last = log.page_ids[-1].as_py(), log.rank[-1]
            yield log.shifted(first)
            done += len(log.rank)
    if not done:
        raise DataError("The log is empty: its iterator gave no rows. It may be used up already.")
