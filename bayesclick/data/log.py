"""A validated log of result pages and their clicks."""

import copy
import html
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from bayesclick.data.arrays import ranges
from bayesclick.data.columns import Roles, RowError, columns_of
from bayesclick.data.parsing.grouping import starts_of
from bayesclick.data.parsing.lists import explode, holds_lists
from bayesclick.data.parsing.results import read_clicks, read_features, read_rankings
from bayesclick.data.parsing.times import chronological
from bayesclick.errors import DataError


class ClickLog:
    """Pages of ranked results, with their clicks and features.

    Parameters
    ----------
    frame : pandas.DataFrame or pyarrow.Table
        One row for each result shown, in any order; or one row a page, with lists.
        Columns not named below are features.
    page, doc : str
        The columns with the id of the list of results, and of the document.
    query : str or None
        Without it, the log has one query.
    rank : str or None
        Positions from 0 or from 1. Without it, a page's rows are in rank order.
    click : str or None
        Click counts. Without it, the log holds rankings to predict or simulate.
    time : str or None
        A feature that `split` follows. ``timestamp`` is also found by default.
    satisfied : str or None
        Marks the clicks that were seen to satisfy, as by a purchase.
    categorical, numeric : sequence of str
        Exceptions to the rule that features of floats, and no others, are numeric.
    first_rank : {0, 1}, optional
        The top position. By default 0 if any rank in the log is 0, and otherwise 1.
    long_dwell : float, optional
        Read the `satisfied` column as dwell times, and count this long or longer as satisfied.

    Attributes
    ----------
    starts : numpy.ndarray
        Row offsets, shape (pages + 1,). Rows are sorted by page, then by rank.
    page_ids : pyarrow.Array
        Shape (pages,).
    query, doc : Ids
        One query a page, and one document a row.
    rank, click, satisfied : numpy.ndarray
        Shape (rows,). Ranks count from 1. The other two are boolean, or None.
    order : numpy.ndarray or None
        The input row of each sorted row, or None if the input was sorted.
    features : pandas.DataFrame
        The other columns, in sorted order. Floats are numeric, and the rest categorical.
    report : dict
        Counts of what was repaired or dropped, by reason.

    Examples
    --------
    >>> frame = pd.DataFrame({"search": [1, 1, 2], "sku": ["a", "b", "a"], "click": [0, 1, 0]})
    >>> len(ClickLog(frame, page="search", doc="sku"))
    2
    """

    def __init__(
        self,
        frame: pd.DataFrame | pa.Table,
        *,
        page: str = "page",
        query: str | None = "query",
        doc: str = "doc",
        rank: str | None = "rank",
        click: str | None = "click",
        time: str | None = "time",
        satisfied: str | None = "satisfied",
        categorical: str | Sequence[str] = (),
        numeric: str | Sequence[str] = (),
        first_rank: int | None = None,
        long_dwell: float | None = None,
    ) -> None:
        if first_rank not in (None, 0, 1):
            raise DataError(f"first_rank must be 0 or 1, not {first_rank!r}.")
        columns = columns_of(frame)
        roles = Roles(page, query, doc, rank, click, time, satisfied)
        repairs: Counter[str] = Counter()
        parents = None
        if holds_lists(columns, roles):
            columns, parents = explode(columns, roles, 0, repairs)
        roles = roles.found_in(list(columns))
        if long_dwell is not None and roles.satisfied is None:
            raise DataError("long_dwell= needs the column of dwell times. Name it with satisfied=.")
        self.report: dict[str, int] = dict(+repairs)
        try:
            layout, self.query, self.doc, self.rank, self.first_rank = read_rankings(
                columns, roles, first_rank
            )
            self.click, self.satisfied = read_clicks(
                columns, roles, long_dwell, layout, self.report
            )
            features = read_features(columns, roles, categorical, numeric, self.report)
        except RowError as error:
            row = error.row if parents is None else parents[error.row]
            raise RowError(row, error.problem) from None
        self.starts, self.page_ids, self.order = layout.starts, layout.page_ids, layout.order
        self.features = _rows_of(features, self.order)
        self._time = roles.time if roles.time in self.features else None
        self._stream_rows: np.ndarray | int = 0

    def __len__(self) -> int:
        """The number of pages."""
        return len(self.starts) - 1

    @property
    def source_rows(self) -> np.ndarray:
        """Each sorted row's position in the input; for a streamed chunk, in the whole input."""
        rows = np.arange(len(self.rank)) if self.order is None else self.order
        if isinstance(self._stream_rows, int):
            return rows + self._stream_rows
        return self._stream_rows[rows]

    def placed(self, rows: np.ndarray | int) -> "ClickLog":
        """This log as a chunk of a stream: its input rows lie at `rows`, or start there."""
        log = copy.copy(self)
        log._stream_rows = rows
        return log

    def shifted(self, rows: int) -> "ClickLog":
        """This chunk, with `rows` more input rows before it."""
        return self.placed(self._stream_rows + rows)

    def to_pandas(self) -> pd.DataFrame:
        """The long table: standard column names, ranks from 1, and rows in input order.

        Its rows line up with the result of ``Posterior.predict``.
        """
        page_of_row = np.repeat(np.arange(len(self)), np.diff(self.starts))
        columns = {
            "page": self.page_ids.take(page_of_row).to_pandas(),
            "query": self.query.take(page_of_row).decode().to_pandas(),
            "doc": self.doc.decode().to_pandas(),
            "rank": self.rank.astype(np.int64),
        }
        for name, marks in (("click", self.click), ("satisfied", self.satisfied)):
            if marks is not None:
                columns[name] = marks.astype(np.int64)
        frame = pd.DataFrame({**columns, **dict(self.features.items())})
        if self.order is None:
            return frame
        sorted_row = np.empty_like(self.order)
        sorted_row[self.order] = np.arange(len(self.order))
        return _rows_of(frame, sorted_row)

    def split(self, fraction: float = 0.25) -> tuple["ClickLog", "ClickLog"]:
        """Hold out the last `fraction` of the pages: the latest, if the log has times.

        Returns
        -------
        train, test : ClickLog
        """
        if not 0 < fraction < 1:
            raise DataError(f"The fraction to hold out must lie between 0 and 1, not {fraction}.")
        if len(self) < 2:
            raise DataError("A log of one page cannot be split. Give two pages or more.")
        held_out = min(max(round(fraction * len(self)), 1), len(self) - 1)
        pages = np.arange(len(self))
        if self._time is not None:
            pages = chronological(self.features[self._time], self.starts)
        return self.take(pages[:-held_out]), self.take(pages[-held_out:])

    def take(self, pages: np.ndarray | Sequence[int] | slice) -> "ClickLog":
        """The pages at these positions, in this order, which becomes the input order."""
        chosen = np.arange(len(self))[pages] if isinstance(pages, slice) else np.asarray(pages)
        chosen = np.flatnonzero(chosen) if chosen.dtype == bool else chosen.astype(np.int64)
        firsts, ends = self.starts[:-1][chosen], self.starts[1:][chosen]
        rows = ranges(firsts, ends)
        log = self.placed(0)
        log.starts, log.order, log.report = starts_of(ends - firsts), None, dict(self.report)
        log.page_ids = self.page_ids.take(np.where(chosen < 0, chosen + len(self), chosen))
        log.query, log.doc, log.rank = self.query.take(chosen), self.doc.take(rows), self.rank[rows]
        log.click = None if self.click is None else self.click[rows]
        log.satisfied = None if self.satisfied is None else self.satisfied[rows]
        log.features = _rows_of(self.features, rows)
        return log

    def with_clicks(self, click: np.ndarray, **features: np.ndarray) -> "ClickLog":
        """The same rankings with other clicks, and perhaps more features, in sorted row order."""
        log = copy.copy(self)
        log.click, log.satisfied, log.report = np.asarray(click, bool), None, {}
        if log.click.shape != self.rank.shape:
            raise DataError(f"Expected clicks of shape {self.rank.shape}, not {log.click.shape}.")
        if features:
            log.features = self.features.assign(**features)
        return log

    def _summary(self) -> str:
        sizes = {
            "pages": len(self),
            "impressions": len(self.rank),
            "queries": np.count_nonzero(np.bincount(self.query.codes)),
            "documents": np.count_nonzero(np.bincount(self.doc.codes)),
        }
        if self.click is not None:
            sizes["clicks"] = np.count_nonzero(self.click)
        return ", ".join(f"{size:,} {name}" for name, size in sizes.items())

    def _notes(self) -> list[str]:
        notes = [f"{count:,} {reason}" for reason, count in self.report.items()]
        names = ", ".join(self.features.columns)
        return [f"features: {names}", *notes] if names else notes

    def __repr__(self) -> str:
        return "\n  ".join([f"ClickLog: {self._summary()}", *self._notes()])

    def _repr_html_(self) -> str:
        notes = "".join(f"<li>{html.escape(note)}</li>" for note in self._notes())
        head = self.take(slice(10)).to_pandas().head(10).to_html(index=False, border=0)
        # The classes stop a notebook from typesetting ids that hold a dollar sign.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><b>ClickLog</b>: {self._summary()}</p><ul>{notes}</ul>{head}</div>"
        )


def _rows_of(frame: pd.DataFrame, rows: np.ndarray | None) -> pd.DataFrame:
    if rows is None:
        return frame
    if frame.columns.empty:
        return pd.DataFrame(index=pd.RangeIndex(len(rows)))
    return frame.take(rows).reset_index(drop=True)
