"""The local tier of one head: a Gaussian over pairs' totals, tied together within each query.

A total is its centre (bias and usual rank), plus its query's weight, plus its own. The query's
weight is integrated out, so every operation is linear in the number of pairs. Arrays have the
pair as their last dimension.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from bayesclick.data.arrays import run_starts
from bayesclick.data.encoded import queries_of


class Queries:
    """The runs of pairs that share a query."""

    def __init__(self, keys: np.ndarray) -> None:
        self.starts = run_starts(queries_of(keys))
        self.bounds = np.r_[self.starts, len(keys)]
        self.sizes = np.diff(self.bounds)

    def sum(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.starts, -1)

    def spread(self, values: np.ndarray) -> np.ndarray:
        return np.repeat(values, self.sizes, -1)

    def summing(self, factors: np.ndarray) -> sparse.csr_array:
        """[query, pair]: the matrix that sums `factors` times a value over each query."""
        shape = (len(self.starts), len(factors))
        index = sparse.get_index_dtype(maxval=len(factors))
        cells = factors, np.arange(len(factors), dtype=index), self.bounds.astype(index)
        return sparse.csr_array(cells, shape)


@dataclass(frozen=True)
class LocalBlock:
    """Given the shared weights: the prior's two precisions, and each pair's `evidence`.

    `doubt` is the variance of the pairs' prior means, where factors are part of those. `overlap`
    is the share of their evidence about a query that its pairs have in common: in a chain, a page
    with no click says little of how attractive they all are.
    """

    queries: Queries
    evidence: np.ndarray
    pair_precision: float
    query_precision: float
    prior_mean_variance: np.ndarray | float = 0.0
    overlap: float = 0.0

    @cached_property
    def conditional_variance(self) -> np.ndarray:
        """A total's variance, given its query's weight."""
        return 1 / (self.evidence + self.pair_precision)

    @cached_property
    def shrinkage(self) -> np.ndarray:
        """How far a total moves when its prior mean moves by one."""
        return self.pair_precision * self.conditional_variance

    @cached_property
    def query_conditional_variance(self) -> np.ndarray:
        """A query weight's variance if its pairs' evidence did not overlap."""
        return 1 / (self.query_precision + self.queries.sum(self.evidence * self.shrinkage))

    @cached_property
    def query_variance(self) -> np.ndarray:
        if not self.overlap:
            return self.query_conditional_variance
        common = self.overlap * self.queries.sum(self.evidence * self.shrinkage**2)
        return 1 / (1 / self.query_conditional_variance - common)

    @cached_property
    def variance(self) -> np.ndarray:
        return self.conditional_variance + self.shrinkage**2 * (
            self.queries.spread(self.query_variance) + self.prior_mean_variance
        )

    def split(self, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Totals less their centres, as the most likely query weights and pair weights."""
        shrunk = self.queries.sizes + self.query_precision / self.pair_precision
        query = self.queries.sum(offsets) / shrunk
        return query, offsets - self.queries.spread(query)

    def pull(self, offsets: np.ndarray) -> np.ndarray:
        """The prior's precision matrix times `offsets`."""
        return self.pair_precision * self.split(offsets)[1]

    def solve(self, slope: np.ndarray) -> np.ndarray:
        """The covariance matrix times `slope`."""
        query = self.queries.sum(self.shrinkage * slope) * self.query_conditional_variance
        return self.conditional_variance * slope + self.shrinkage * self.queries.spread(query)

    def noise(self, draws: int, rng: np.random.Generator) -> np.ndarray:
        """[draw, pair]: joint deviations from the mean."""
        query = rng.standard_normal((draws, len(self.query_variance))) * self.query_variance**0.5
        own = rng.standard_normal((draws, len(self.conditional_variance))) * np.sqrt(
            self.conditional_variance + self.shrinkage**2 * self.prior_mean_variance
        )
        return own + self.shrinkage * self.queries.spread(query)

    def log_narrowing(self) -> float:
        """The log determinant of the covariance, over the prior's."""
        query = np.log(self.query_precision * self.query_conditional_variance).sum()
        return float(np.log(self.shrinkage, dtype=np.float32).sum(dtype=float) + query)

    def determined(self) -> tuple[np.ndarray, np.ndarray]:
        """How much of each pair's own weight, and of each query's, the evidence has fixed."""
        learned = 1 - self.shrinkage
        by_query = self.queries.spread(self.pair_precision * self.query_variance)
        return learned * (1 - learned * by_query), 1 - self.query_precision * self.query_variance

    def tugs(self, query: np.ndarray, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How the prior's pull on each total grows with the pair and query log precisions."""
        ratio = self.query_precision / self.pair_precision
        by_query = self.queries.spread(-self.query_precision * query / (self.queries.sizes + ratio))
        return -self.pair_precision * own - by_query, by_query
