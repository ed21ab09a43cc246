"""Tables whose rows stand alone (a keyword and an ad; one impression), as pages of one result."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bayesclick.data.columns import RowError, columns_of, find, listed
from bayesclick.data.features import typed_features
from bayesclick.data.log import ClickLog
from bayesclick.errors import DataError


def tables(source: Any) -> Iterator[pd.DataFrame | pa.Table | ClickLog]:
    """The tables in a table, a path, or an iterable of those."""
    if isinstance(source, pd.DataFrame | pa.Table | ClickLog):
        yield source
    elif isinstance(source, Iterable) and not isinstance(source, str | bytes | dict):
        for part in source:
            yield from tables(part)
    else:
        raise DataError(f"Expected a table, not {type(source).__name__}.")


def cell_logs(
    source: Any,
    roles: dict[str, str],
    categorical: Sequence[str] = (),
    numeric: Sequence[str] = (),
) -> Iterator[ClickLog]:
    """`roles` names the columns that play `query`, `doc` or `click`. All others are features."""
    done = 0
    for table in tables(source):
        log = table if isinstance(table, ClickLog) else _as_log(table, roles, categorical, numeric)
        yield log.placed(done)
        done += len(log.rank)


def _as_log(
    table: pd.DataFrame | pa.Table,
    roles: dict[str, str],
    categorical: Sequence[str],
    numeric: Sequence[str],
) -> ClickLog:
    columns = columns_of(table)
    names: dict[str, Any] = dict.fromkeys(("query", "doc", "rank", "click", "time", "satisfied"))
    for role, wanted in roles.items():
        names[role] = find(wanted, list(columns))
        if names[role] is None and role != "click":
            raise DataError(
                f"There is no column {wanted!r}. The columns are: {listed(list(columns))}."
            )
    played = {name: columns.pop(name) for name in names.values() if name is not None}
    played = {
        k: v.to_pandas() if isinstance(v, pa.ChunkedArray) else v.array for k, v in played.items()
    }
    frame = pd.DataFrame(played | {" page": np.arange(len(table)), " doc": 0})
    log = ClickLog(frame, **names | {"page": " page", "doc": names["doc"] or " doc"})
    log.features = typed_features(columns, len(table), categorical, numeric)
    return log


def numbers(
    log: ClickLog, name: str, low: float, high: float, whole: bool = False
) -> np.ndarray | None:
    """A feature column that must hold numbers from `low` to `high`; None if there is none."""
    found = find(name, list(log.features))
    if found is None:
        return None
    given = log.features[found]
    plain = given.astype(object) if isinstance(given.dtype, pd.CategoricalDtype) else given
    values = pd.to_numeric(plain, errors="coerce").to_numpy(float, na_value=np.nan)
    bad = ~((values >= low) & (values <= high)) | (whole & (values != values.round()))
    if bad.any():
        row, kind = int(bad.argmax()), "whole number" if whole else "number"
        problem = f"{found!r} is {given.iloc[[row]].tolist()[0]!r}. Give a {kind} from {low:,g} to {high:,g}."
        raise RowError(int(log.source_rows[row]), problem)
    return values
