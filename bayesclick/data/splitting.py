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
    pages, sizes = np.arange(len(query)), np.bincount(query)
    within = np.empty(len(query))
    within[np.argsort(query, kind="stable")] = ranges(np.zeros_like(sizes), sizes)
    # Each query rounds its share of pages differently, so that rare queries are held out too.
    mixed = np.argsort((within + (query + 1) * _GOLDEN_RATIO % 1) / sizes[query], kind="stable")

    def known(order: np.ndarray) -> int:
        trained = np.bincount(query[order[:-held_out]], minlength=len(sizes))
        return int(np.count_nonzero(trained[query[order[-held_out:]]]))

    distinct = np.count_nonzero(sizes)
    grouped = len(run_starts(query)) - distinct < _MOST_RETURNS * (len(query) - distinct)
    # Rows in a few long stretches count too, if most pages need not have an unknown query.
    if not (grouped or known(mixed) > max(2 * known(pages), held_out / 2)):
        return pages
    return np.r_[np.sort(mixed[:-held_out]), np.sort(mixed[-held_out:])]
