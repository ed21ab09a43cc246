"""From a table's columns to a log's checked arrays, sorted by page and then by rank."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from bayesclick.data.arrays import ranges
from bayesclick.data.columns import Roles, RowError, counts, flags, ranks, to_arrow, to_chunks
from bayesclick.data.ids import Ids, encode, read_ids
from bayesclick.data.parsing.features import typed_features
from bayesclick.data.parsing.grouping import Layout, arrange, query_of_pages
from bayesclick.errors import DataError

_STANDARD_NAMES = ("page", "query", "doc", "rank", "click", "satisfied")


class Rankings(NamedTuple):
    """What each page showed. Ranks count from 1; the input's counted from `first_rank`."""

    layout: Layout
    query: Ids
    doc: Ids
    rank: np.ndarray
    first_rank: int


def read_rankings(columns: dict[str, Any], roles: Roles, first_rank: int | None) -> Rankings:
    """The pages that the rows make up."""
    if not len(columns[str(roles.doc)]):
        raise DataError("The log is empty: it has no rows. Give one row for each result shown.")

    def ids(name: Any) -> pa.Array:
        return read_ids(to_chunks(columns[name]), name)

    # Numbering the documents takes as long as all the rest, and Arrow lets other threads run.
    with ThreadPoolExecutor(1) as pool:
        numbering = pool.submit(lambda: encode(ids(roles.doc)))
        written = _parsed(columns, roles.rank, ranks)
        layout = arrange(ids(roles.page), written)
        if roles.query is None:
            query = Ids(np.zeros(len(layout.page_ids), np.int32), pa.array([""], pa.large_string()))
        else:
            query = query_of_pages(ids(roles.query), layout)
        docs = numbering.result()
    doc = Ids(layout.sorted(docs.codes), docs.values)
    return Rankings(layout, query, doc, *_from_one(written, first_rank, layout))


def _from_one(
    written: np.ndarray | None, first_rank: int | None, layout: Layout
) -> tuple[np.ndarray, int]:
    if written is None:
        lengths = np.diff(layout.starts)
        rank = ranges(np.ones(len(lengths), int), lengths + 1).astype(np.int32)
        return rank, 1 if first_rank is None else first_rank
    lowest = min(int(written.min()), 1)
    first_rank = lowest if first_rank is None else first_rank
    if lowest < first_rank:
        raise RowError(int(written.argmin()), "the rank is 0, but first_rank is 1. Pass 0.")
    if first_rank == 0:
        written += 1
    return layout.sorted(written), first_rank


def read_clicks(
    columns: dict[str, Any],
    roles: Roles,
    long_dwell: float | None,
    layout: Layout,
    report: dict[str, int],
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Which results were clicked, and which of those were seen to satisfy."""

    def count(reason: str, faults: np.ndarray) -> None:
        if found := int(np.count_nonzero(faults)):
            report[reason] = found

    clicks = _parsed(columns, roles.click, counts)
    satisfied = _parsed(columns, roles.satisfied, partial(flags, least=long_dwell))
    if clicks is None:
        return None, None
    count("click counts above 1, read as one click", clicks > 1)
    click = layout.sorted(clicks > 0)
    if satisfied is None:
        return click, None
    satisfied = layout.sorted(satisfied)
    count("satisfied results with no click, not counted", satisfied & ~click)
    return click, satisfied & click


def read_features(
    columns: dict[str, Any],
    roles: Roles,
    categorical: str | Sequence[str],
    numeric: str | Sequence[str],
    report: dict[str, int],
) -> pd.DataFrame:
    """The columns that play no other part, in input order."""
    taken = [getattr(roles, role) for role in _STANDARD_NAMES]
    others = {name: column for name, column in columns.items() if name not in taken}
    features = typed_features(others, len(columns[str(roles.doc)]), categorical, numeric, report)
    features.columns = pd.Index([_feature_name(name, columns) for name in others], dtype=object)
    return features


def _feature_name(name: str, columns: dict[str, Any]) -> str:
    """A feature may not hide a standard column in `ClickLog.to_pandas`."""
    if name in _STANDARD_NAMES:
        while name in columns:
            name += "_"
    return name


def _parsed(columns: dict[str, Any], name: str | None, parse: Any) -> Any:
    return None if name is None else parse(to_arrow(columns[name]), name)
