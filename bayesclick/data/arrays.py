"""Small NumPy tools for numbering and grouping rows."""

from collections.abc import Iterable

import numpy as np
import pandas as pd


def unique_inverse(
    keys: np.ndarray, bounds: tuple[int, int] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct values of integer `keys`, and each key's place among them.

    `bounds` are the least and the greatest key, if those are known already.
    """
    if not len(keys):
        return keys, keys.astype(np.int32)
    low, high = bounds or (int(keys.min()), int(keys.max()))
    if high - low < 16 * len(keys):
        low = 0 if 0 <= low <= len(keys) else low  # a longer table costs less than a subtraction
        keys = np.subtract(keys, low, dtype=np.int64) if low else keys
        seen = np.zeros(high - low + 1, bool)
        seen[keys] = True
        values, places = np.flatnonzero(seen), np.empty(len(seen), np.int32)
        if len(values) == len(seen):
            return values + low, keys.astype(np.int32)
        places[values] = np.arange(len(values), dtype=np.int32)
        return values + low, places.take(keys)
    codes, values = pd.factorize(keys)
    order, places = np.argsort(values), np.empty(len(values), np.int32)
    places[order] = np.arange(len(values), dtype=np.int32)
    return values[order], places.take(codes)


def representatives(places: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` groups, the last position that belongs to it."""
    positions = np.empty(count, np.int64)
    positions[places] = np.arange(len(places))
    return positions


def ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """`arange(start, stop)` for each pair, joined."""
    sizes = stops - starts
    rows = np.repeat(stops - sizes.cumsum(), sizes)
    rows += np.arange(len(rows))
    return rows


def run_starts(ordered: np.ndarray) -> np.ndarray:
    """Where each run of equal values begins."""
    return np.flatnonzero(np.r_[True, ordered[1:] != ordered[:-1]][: len(ordered)])


def has_repeats(values: np.ndarray) -> bool:
    """Whether any value comes twice. Sorting tells that several times sooner than hashing does."""
    ordered = np.sort(values)
    return bool((ordered[1:] == ordered[:-1]).any())


def page_hashes(columns: Iterable[np.ndarray], starts: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each page, the same for pages that have the same rows in the same order."""
    place = np.arange(starts[-1]) - np.repeat(starts[:-1], np.diff(starts))
    table = pd.DataFrame(dict(enumerate([place, *columns])), copy=False)
    by_row = pd.util.hash_pandas_object(table, index=False).to_numpy()
    return np.add.reduceat(pd.util.hash_array(by_row), starts[:-1])


def padded(values: np.ndarray, size: int) -> np.ndarray:
    """`values` with zeros added to make `size`."""
    return np.concatenate([values, np.zeros(size - len(values), values.dtype)])
