"""The likelihood of pages whose results depend on one another, as in a cascade."""

from collections.abc import Callable, Iterator

import numpy as np

from bayesclick.data.pages import Pages, batches
from bayesclick.inference.guide.sites import Curvature
from bayesclick.inference.likelihood.batching import (
    RESULTS_A_RULE,
    RULE_SAMPLE,
    Patterns,
    Run,
    one_pattern,
    unique_patterns,
)
from bayesclick.inference.likelihood.keys import Keys
from bayesclick.inference.likelihood.quadrature import Order, page_order
from bayesclick.inference.likelihood.sparse import Moments, SparseEvaluation, SparseLikelihood
from bayesclick.inference.terms import LinearPredictor

_FINITE_DIFFERENCE = 0.02  # well above float32's noise, and short of any bend in the link


class ChainLikelihood(SparseLikelihood):
    """Each page is one event, whose probability is linear in each result's probabilities."""

    def _runs(self, shown: np.ndarray) -> Iterator[Run]:
        for pages in batches(self.rows, RESULTS_A_RULE, key=page_order(self.rows, shown)):
            some = Pages(self.rows, pages.which[RULE_SAMPLE])
            pairs = some.column("pair") if some.mask is None else some.column("pair")[some.mask]
            yield Run(pages.which, pages.depth, Order.for_results(shown.take(pairs), True))

    def _patterns(self, predictor: LinearPredictor, keys: Callable[[], Keys]) -> Patterns:
        if predictor.constant:
            return one_pattern(self.rows, self.batches)
        return unique_patterns(keys(), self.batches, predictor.at_clicks)

    def __call__(
        self, mean: np.ndarray, variance: np.ndarray, for_curvature: bool = False
    ) -> SparseEvaluation:
        return self._evaluate(mean, variance)

    def curvature(self, evaluation: SparseEvaluation) -> Curvature:
        blocks = dict(evaluation.derivatives.curvature)
        # A weight that a page's results share has cross terms among them: move it in all at once.
        for i, other in enumerate(self.predictors):
            if other.local:
                continue
            j, (mean, sd) = other.name, evaluation.moments[other.name]
            moved = self._differentiate(evaluation.moments | {j: (mean + _FINITE_DIFFERENCE, sd)})
            for k in (each.name for each in self.predictors[0 if other.constant else i : i + 1]):
                change = evaluation.derivatives.gradient[k] - moved.gradient[k]
                blocks[k, j] = change / _FINITE_DIFFERENCE
        return self._assembled(evaluation.local_precision, blocks)

    def difference_step(self, direction: np.ndarray) -> float:
        """How far to go along a direction for a finite difference."""
        largest = max(self.variables.collective.all_gather(np.abs(direction).max()))
        return _FINITE_DIFFERENCE / largest

    def shifted(self, moments: Moments, step: np.ndarray) -> Moments:
        return {
            k: (mean + self._eta(k, step, self.designs), sd) for k, (mean, sd) in moments.items()
        }

    def curvature_times(self, evaluation: SparseEvaluation, direction: np.ndarray) -> np.ndarray:
        """The exact curvature times a direction, with every cross term between pairs."""
        step = self.difference_step(direction)
        moved = self._differentiate(self.shifted(evaluation.moments, step * direction))
        return (evaluation.gradient - self._gradient(moved.gradient)) / step
