"""Tables with one row a page, whose results are held in lists."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesclick.data.arrays import ranges
from bayesclick.data.columns import Roles, RowError, decoded, find, to_arrow
from bayesclick.errors import DataError

# The names that CLAX, Baidu-ULTR and plain English give to such columns.
_USUAL_NAMES = {
    "query": ("query_id",),
    "doc": ("docs", "doc_ids", "url_md5", "query_doc_ids"),
    "rank": ("ranks", "position", "positions"),
    "click": ("clicks",),
}


def is_list(kind: pa.DataType) -> bool:
    """Whether a type is one of Arrow's lists."""
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def column_for(role: str, roles: Roles, names: Sequence[str]) -> str | None:
    """The column of a table of lists that plays a role."""
    wanted = getattr(roles, role)
    tried = [wanted, *_USUAL_NAMES.get(role, ())] if wanted == role else [wanted]
    return next((match for name in tried if name and (match := find(name, names))), None)


def holds_lists(columns: dict[str, Any], roles: Roles) -> bool:
    """Whether the documents come as a list a row."""
    name = column_for("doc", roles, list(columns))
    if name is None:
        return False
    column = columns[name]
    if not isinstance(column, pd.Series):
        return is_list(column.type)
    known = column.head(1000).dropna()
    return len(known) > 0 and isinstance(known.iloc[0], list | np.ndarray)


def explode(
    columns: dict[str, Any], roles: Roles, first_page: int, report: Counter[str]
) -> tuple[dict[str, pa.Array], np.ndarray]:
    """One row a result, and the row that each came from. Rows without a page id are numbered."""
    found = {column_for(role, roles, list(columns)): role for role in vars(roles)}
    arrays = {
        getattr(roles, found[name]) if name in found else name: _as_array(column, name)
        for name, column in columns.items()
    }
    lengths = _lengths(arrays[roles.doc])
    parents = np.repeat(np.arange(len(lengths)), lengths)
    report["pages with no results, left out"] += int(np.count_nonzero(lengths == 0))
    long = {}
    if roles.page == "page" and "page" not in arrays:
        long["page"] = pa.array(parents + first_page)
    for name, array in arrays.items():
        if not is_list(array.type):
            long[name] = decoded(array).take(parents)
            continue
        own = _lengths(array)
        unequal = own != lengths
        if name in vars(roles).values() and unequal.any():
            row = int(unequal.argmax())
            raise RowError(
                row,
                f"the list in column {name!r} has {own[row]} entries for {lengths[row]} "
                "documents. Give one entry a document.",
            )
        if (unequal & (own > 0)).any() or pa.types.is_nested(array.type.value_type):
            report[f"column left out because it is not one value a result: {name}"] = 1
        elif unequal.any():
            firsts = np.cumsum(own) - own
            entries = ranges(firsts, firsts + lengths)
            long[name] = array.flatten().take(pa.array(entries, mask=unequal[parents]))
        else:
            long[name] = array.flatten()
    return long, parents


def _lengths(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def _as_array(column: Any, name: str) -> pa.Array:
    array = to_arrow(column)
    as_text = isinstance(column, pd.Series) and column.dtype == object and not is_list(array.type)
    if as_text and any(isinstance(cell, list | np.ndarray) for cell in column):
        raise DataError(f"The lists in column {name!r} mix types. Make every entry one type.")
    return array
