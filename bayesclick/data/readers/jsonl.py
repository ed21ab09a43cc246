"""JSON Lines: one object for each result shown, or one for each page, with lists."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from bayesclick.data.batches import ORIGIN, Reading
from bayesclick.data.lists import column_for
from bayesclick.data.readers.database import as_block, database, fetch, scalar
from bayesclick.data.readers.records import records
from bayesclick.errors import DataError

_MOST_KEYS = 1000


def read(
    path: Path, reading: Reading, choose: Callable[[list[str]], list[str]]
) -> Iterator[pa.Table]:
    """Batches of records, numbered by line."""
    with database() as connection:
        for table in records(path, reading.encoding, connection):
            as_block(connection, table)
            try:
                seen = json.loads(
                    scalar(connection, "SELECT json_group_structure(text::JSON) FROM block")
                )
                if not isinstance(seen, dict) or not 0 < len(seen) <= _MOST_KEYS:
                    raise DataError(f"{path} needs records with 1 to {_MOST_KEYS:,} keys in all.")
                ids = [
                    column_for(role, reading.roles, list(seen)) for role in ("page", "query", "doc")
                ]
                shape = {
                    key: _shape(seen[key], key in ids, key, reading) for key in choose(list(seen))
                }
                query = "SELECT line, from_json(text, ?) AS record FROM block"
                for batch in fetch(connection, query, json.dumps(shape or {"none": "VARCHAR"})):
                    fields = batch["record"].flatten()
                    names = [field.name for field in batch["record"].type]
                    yield pa.table([*fields, batch["line"]], [*names, ORIGIN])
            except (duckdb.ProgrammingError, duckdb.DataError, RecursionError) as error:
                reason = str(error).splitlines()[0][:200]
                raise DataError(f"{path} cannot be read as a table of records: {reason}") from None


def _shape(seen: Any, is_id: bool, key: str, reading: Reading) -> Any:
    """The types to read, from those seen. Text holds what no narrower type holds exactly."""
    if isinstance(seen, list):
        return [_shape(seen[0], is_id, key, reading)]
    if isinstance(seen, dict) and 0 < len(seen) <= _MOST_KEYS:
        ids = (reading.roles.page, reading.roles.query, reading.roles.doc)
        return {name: _shape(kind, name in ids, name, reading) for name, kind in seen.items()}
    if seen in ("VARCHAR", "BOOLEAN", "BIGINT", "UBIGINT") or (seen == "DOUBLE" and not is_id):
        return seen
    if seen != "NULL":
        reading.spelled.add(key)
    return "VARCHAR"
