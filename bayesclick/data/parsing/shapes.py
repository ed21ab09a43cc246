"""Bringing a table of any shape to the long form: one row a result, each with a page id."""

from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesclick.data import numbers
from bayesclick.data.columns import Roles, RowError, find, listed, require, to_arrow
from bayesclick.data.ids import as_values, comparable
from bayesclick.data.parsing import lists, totals
from bayesclick.errors import DataError

# The page ids that are made here, under names that no user's column has.
LONE_ROW, LIST_NUMBER, JOINED_KEY = "\0row", "\0list", "\0key"


class LongForm(NamedTuple):
    """The columns, the names of their roles, and each row's place in the table, if it moved."""

    columns: dict[str, Any]
    roles: Roles
    source_rows: np.ndarray | None


def long_form(
    columns: dict[str, Any],
    roles: Roles,
    report: Counter[str],
    first_page: int = 0,
    are_totals: bool | None = None,
) -> LongForm:
    """The long form of a table. Pages without ids are numbered from `first_page`.

    `are_totals` keeps a later batch of a log to what its first batch was found to hold.
    """
    rows: np.ndarray | None = None
    numbered = LONE_ROW if roles.page is None else None
    if roles.impressions not in (None, "impressions"):
        require(str(roles.impressions), list(columns), "Name the right one with impressions=.")
    if (results := lists.column_of_results(columns, roles)) is not None:
        if roles.impressions not in (None, "impressions"):
            raise DataError("impressions= needs one row for each total, but this table has lists.")
        roles = replace(lists.with_usual_names(columns, roles), impressions=None)
        unnamed = roles.page is None or (roles.page == "page" and not find("page", list(columns)))
        numbered = LIST_NUMBER if unnamed else None
        columns, rows = lists.explode(columns, roles, results, report)
    elif (of_totals := totals.roles_of_totals(columns, roles, are_totals)) is not None:
        roles, numbered = of_totals, LONE_ROW
        columns, rows = _without_totals(columns, roles, report)
    else:
        roles = replace(roles, impressions=None)
        if {"query_no", "url_md5"} <= set(columns):  # Baidu-ULTR's parts, as they are on disk
            roles = lists.with_usual_names(columns, roles)
        elif numbered and find("ctr", list(columns)):  # a report of rates has total rows too
            columns, rows = _without_totals(columns, roles, report)
    if numbered:
        numbering = np.arange(row_count(columns)) if rows is None else rows
        columns = columns | {numbered: pa.array(numbering + first_page)}
        return LongForm(columns, replace(roles, page=numbered), rows)
    if isinstance(roles.page, tuple):
        try:
            columns = columns | {JOINED_KEY: _joined_key(columns, roles.page)}
        except RowError as error:
            raise error.among(rows) from None
        roles = replace(roles, page=JOINED_KEY)
    return LongForm(columns, roles, rows)


def row_count(columns: dict[str, Any]) -> int:
    """The length of a table that is given as its columns."""
    return len(next(iter(columns.values()), ()))


def _without_totals(
    columns: dict[str, Any], roles: Roles, report: Counter[str]
) -> tuple[dict[str, Any], np.ndarray | None]:
    """A report without its total rows, nor those that have no position because nothing showed."""
    surplus = totals.total_rows(columns, roles)
    report["total rows, left out"] += int(surplus.sum())
    if roles.impressions and roles.rank in columns:
        shown, unreadable, _ = numbers.parse(columns[roles.impressions], kind="count")
        empty = to_arrow(columns[roles.impressions]).is_null().to_numpy(zero_copy_only=False)
        unseen = ~(surplus | unreadable | empty) & (np.nan_to_num(shown) == 0)
        if roles.click in columns:
            unseen &= ~(numbers.parse(columns[str(roles.click)], kind="count").values > 0)
        report["rows with no impressions, left out"] += int(unseen.sum())
        surplus |= unseen
    if not surplus.any():
        return columns, None
    rows = np.flatnonzero(~surplus)
    return {
        name: column.iloc[rows] if isinstance(column, pd.Series) else to_arrow(column).take(rows)
        for name, column in columns.items()
    }, rows


def _joined_key(columns: dict[str, Any], wanted: tuple[str, ...]) -> pa.Array:
    """One id from several columns, as ``tea|7``. No two keys give the same id."""
    parts = []
    for each in wanted:
        name = require(each, list(columns), f"Correct page=[{listed(wanted)}].")
        text = as_values(comparable(to_arrow(columns[name]), name)).cast(pa.large_string())
        parts.append(pc.replace_substring(pc.replace_substring(text, "\\", "\\\\"), "|", "\\|"))
    return pc.binary_join_element_wise(*parts, pa.scalar("|", pa.large_string()))
