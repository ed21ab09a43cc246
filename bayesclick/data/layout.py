"""Grouping a table's rows into pages, each in rank order."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bayesclick.data.columns import RowError, is_text, shown
from bayesclick.data.ids import Ids, as_values, changes, encode

MAX_PAGE_LENGTH = 1000


@dataclass(frozen=True)
class Layout:
    """Where each page starts once the rows are sorted, and the order that sorts them."""

    starts: np.ndarray
    page_ids: pa.Array
    order: np.ndarray | None

    def source_row(self, row: int) -> int:
        """The input row of a sorted row."""
        return row if self.order is None else int(self.order[row])

    def page_at(self, row: int) -> str:
        """The id of a sorted row's page, for a message."""
        return shown(self.page_ids[int(np.searchsorted(self.starts, row, "right")) - 1])


def spans(firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The runs ``first, first + 1, ...`` of the given lengths, end to end."""
    offsets = np.repeat(firsts - (np.cumsum(lengths) - lengths), lengths)
    offsets += np.arange(len(offsets))
    return offsets


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """The offsets of consecutive runs, and the end of the last."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def runs(column: pa.Array) -> np.ndarray:
    """The offsets of a column's runs of equal ids, and its length."""
    return np.flatnonzero(np.concatenate([[True], changes(column), [True]]))


def arrange(page: pa.Array, rank: np.ndarray | None) -> Layout:
    """Sort rows by their page's first appearance, then by rank, or as they come without one."""
    starts = runs(page)
    heads = as_values(page.take(starts[:-1]))
    ids = None if _increasing(heads) else encode(heads)
    if ids is None or len(ids.values) == len(heads):
        layout = Layout(starts, heads, None)
        _refuse_long_pages(layout)
        if rank is None or not _within_pages(rank[1:] <= rank[:-1], starts).any():
            return layout
        page_of_row = np.repeat(np.arange(len(heads)), np.diff(starts))
    else:
        ids = _by_first_appearance(ids)
        heads, page_of_row = ids.values, np.repeat(ids.codes, np.diff(starts))
        starts = starts_of(np.bincount(page_of_row))

    key = page_of_row.astype(np.int64)
    if rank is not None:
        key *= int(rank.max()) + 1
        key += rank
    layout = Layout(starts, heads, stable_order(key))
    _refuse_long_pages(layout)
    if rank is not None:
        _refuse_shared_ranks(layout, rank[layout.order])
    return layout


def stable_order(key: np.ndarray) -> np.ndarray:
    """A stable argsort of non-negative integers."""
    bits = len(key).bit_length()
    if int(key.max(initial=0)).bit_length() + bits > 63:
        return np.argsort(key, kind="stable")
    # Sorting values is vectorised and argsort is not, so the row number rides in the low bits.
    packed = key.astype(np.int64) << bits
    packed |= np.arange(len(key))
    packed.sort()
    packed &= (1 << bits) - 1
    return packed


def query_of_pages(query: pa.Array, layout: Layout) -> Ids:
    """One query a page, from one a row."""
    if layout.order is not None:
        query = query.take(layout.order)
    differs = _within_pages(changes(query), layout.starts)
    if differs.any():
        row = int(differs.argmax()) + 1
        raise RowError(
            layout.source_row(row),
            f"page {layout.page_at(row)} has two queries, {shown(query[row - 1])} and "
            f"{shown(query[row])}. A page is one list of results: give each its own page id.",
        )
    return encode(query.take(layout.starts[:-1]))


def _increasing(ids: pa.Array) -> bool:
    return not is_text(ids) and bool((ids.to_numpy()[1:] > ids.to_numpy()[:-1]).all())


def _by_first_appearance(ids: Ids) -> Ids:
    if is_text(ids.values):  # hashing numbers them in that order already
        return ids
    first = np.full(len(ids.values), len(ids.codes))
    np.minimum.at(first, ids.codes, np.arange(len(ids.codes)))
    order = stable_order(first)
    renumbered = np.empty(len(order), np.int32)
    renumbered[order] = np.arange(len(order))
    return Ids(renumbered[ids.codes], ids.values.take(order))


def _within_pages(neighbours: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Clear, in flags on neighbouring rows, those that compare two pages."""
    neighbours[starts[1:-1] - 1] = False
    return neighbours


def _refuse_long_pages(layout: Layout) -> None:
    lengths = np.diff(layout.starts)
    if lengths.max() > MAX_PAGE_LENGTH:
        row = int(layout.starts[lengths.argmax()])
        raise RowError(
            layout.source_row(row),
            f"page {layout.page_at(row)} has {lengths.max():,} results, past the limit of "
            f"{MAX_PAGE_LENGTH:,}. Check that page= names the id of one list of results.",
        )


def _refuse_shared_ranks(layout: Layout, rank: np.ndarray) -> None:
    shared = _within_pages(rank[1:] == rank[:-1], layout.starts)
    if shared.any():
        row = int(shared.argmax()) + 1
        raise RowError(
            layout.source_row(row),
            f"page {layout.page_at(row)} has two results at rank {rank[row]} "
            f"({shared.sum():,} such rows). Remove repeated rows, or give each list of results "
            "its own page id.",
        )
