"""Tables as CSV, TSV or Parquet, written a part at a time."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from bayesclick.data.columns import is_text
from bayesclick.data.parsing.spelling import is_formula
from bayesclick.data.readers.paths import suffix_of
from bayesclick.errors import DataError
from bayesclick.files import replacing
from bayesclick.results.export.listing import TEXT, joined, writing

ESCAPED = "cells that a spreadsheet would run as a formula, written after an apostrophe"


def table_format(path: str | os.PathLike[str]) -> str:
    """The format that a file's name implies."""
    format = suffix_of(Path(path)).removeprefix(".")
    if format in ("csv", "tsv") or Path(path).suffix.lower() == ".parquet":
        return format
    raise DataError(f"Cannot write a table to {path}. End its name in .csv, .tsv or .parquet.")


def write_table(
    parts: Iterable[pd.DataFrame | pa.Table],
    path: str | os.PathLike[str],
    format: str | None = None,
) -> dict[str, int]:
    """Write `parts` as one table, atomically. Returns counts of what was rewritten."""
    format, tables = format or table_format(path), _alike(map(_as_arrow, parts))
    first = next(tables)
    if format == "parquet":
        with replacing(path) as draft, pa.parquet.ParquetWriter(draft, first.schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table)
        return {}

    report: Counter[str] = Counter()
    separator = "\t" if format == "tsv" else ","
    options = pa.csv.WriteOptions(include_header=False, delimiter=separator)
    names = _inert(pa.array(first.column_names, TEXT), report).to_pylist()
    with writing(Path(path)) as stream:
        header = pd.DataFrame(columns=names).to_csv(index=False, sep=separator, lineterminator="\n")
        stream.write(header.encode())
        for table in chain([first], tables):
            columns = [_inert(column, report) for column in table.columns]
            pa.csv.write_csv(pa.table(columns, table.column_names), stream, options)
    return dict(+report)


def _as_arrow(part: pd.DataFrame | pa.Table) -> pa.Table:
    table = part if isinstance(part, pa.Table) else pa.Table.from_pandas(part, preserve_index=False)
    plain = [c.cast(c.type.value_type) if pa.types.is_dictionary(c.type) else c for c in table]
    return pa.table(plain, table.column_names)


def _alike(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """One schema for all. Where there are several, ids are text, since a later one's may be."""
    opening = list(islice(tables, 2))
    if len(opening) == 1:
        yield opening.pop()
        return
    schema = pa.schema(
        field.with_type(TEXT) if field.name in ("page", "query", "doc") else field
        for field in opening[0].schema
    )
    for table in chain((opening.pop(0) for _ in range(2)), tables):
        try:
            yield table.cast(schema)
        except (pa.ArrowException, ValueError) as error:
            raise DataError(
                f"The log's columns change part of the way through ({error}). "
                "Give every file the same columns and types."
            ) from None


def _inert(column: pa.Array | pa.ChunkedArray, report: Counter[str]) -> pa.Array | pa.ChunkedArray:
    """Text that a spreadsheet shows as text."""
    if pa.types.is_nested(column.type):
        column = pa.array([None if x is None else str(x) for x in column.to_pylist()], TEXT)
    if not is_text(column):
        return column
    risky = is_formula(column)
    if not pc.any(risky).as_py():
        return column
    report[ESCAPED] += pc.sum(risky).as_py()
    column = column.cast(TEXT)
    return pc.if_else(risky, joined("'", column), column)
