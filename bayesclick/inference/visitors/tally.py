"""Counts by hash, in a table of bounded size."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

MOST_KEYS = 200_000


@dataclass(frozen=True)
class Tally:
    """Some counts for each of `keys`, with the keys that were counted last at the end.

    Attributes
    ----------
    counts
        [key, column]. The first column counts pages.
    """

    keys: np.ndarray
    counts: np.ndarray

    @classmethod
    def empty(cls, columns: int) -> "Tally":
        return cls(np.zeros(0, np.uint32), np.zeros((0, columns), np.int64))

    @property
    def pages(self) -> np.ndarray:
        return self.counts[:, 0]

    def adding(self, keys: np.ndarray, *marks: np.ndarray) -> tuple["Tally", np.ndarray]:
        """With a page for each of `keys`, and its `marks`; and each page's place in the result."""
        places, distinct = pd.factorize(keys)
        columns = [np.bincount(places), *(np.bincount(places, mark) for mark in marks)]
        counts = np.stack(columns, 1).astype(np.int64)
        found = pd.Index(distinct).get_indexer(self.keys)
        counts[found[found >= 0]] += self.counts[found >= 0]
        rest = np.flatnonzero(found < 0)
        grown = Tally(np.r_[self.keys[rest], distinct], np.r_[self.counts[rest], counts])
        return grown, len(rest) + places

    def bounded(self) -> "Tally":
        """At most `MOST_KEYS`: half are the latest, and half have the most pages of the rest."""
        if len(self.keys) <= MOST_KEYS:
            return self
        half = MOST_KEYS // 2
        busiest = np.sort(np.argsort(self.pages[:-half], kind="stable")[-half:])
        kept = np.r_[busiest, len(self.keys) - half : len(self.keys)]
        return Tally(self.keys[kept], self.counts[kept])
