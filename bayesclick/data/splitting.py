"""Which pages to hold out of a log that has no times."""

import numpy as np

from bayesclick.data.arrays import ranges, run_starts

_GOLDEN_RATIO = (5**0.5 - 1) / 2
_MOST_RETURNS = 0.1  # of a grouped log's repeated queries, the share that come back after others


def order_without_times(query: np.ndarray, held_out: int) -> np.ndarray:
    """An order of the pages, given as their query codes, whose last `held_out` are to be held out.

    It is the log's own, unless the rows were grouped by query. That would hold out whole queries,
    so the last pages of each query are taken instead.
    """
    sizes = np.bincount(query)
    distinct = np.count_nonzero(sizes)
    returns, repeats = len(run_starts(query)) - distinct, len(query) - distinct
    if returns >= _MOST_RETURNS * repeats:
        return np.arange(len(query))
    within = np.empty(len(query))
    within[np.argsort(query, kind="stable")] = ranges(np.zeros_like(sizes), sizes)
    # Each query rounds its share of pages differently, so that rare queries are held out too.
    mixed = np.argsort((within + (query + 1) * _GOLDEN_RATIO % 1) / sizes[query], kind="stable")
    return np.r_[np.sort(mixed[:-held_out]), np.sort(mixed[-held_out:])]
