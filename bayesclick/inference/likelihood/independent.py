"""Likelihoods that are a sum over results: log p(page) = sum_i log p(outcome_i | eta_i).

No two results share a term of the Hessian, so autograd gives the whole curvature exactly.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from bayesclick.inference.guide.sites import Curvature
from bayesclick.inference.likelihood.base import Normal
from bayesclick.inference.likelihood.batching import (
    RESULTS_A_RULE,
    RULE_SAMPLE,
    PatternIndex,
    Patterns,
    Run,
    one_pattern,
    unique_patterns,
)
from bayesclick.inference.likelihood.derivatives import Block
from bayesclick.inference.likelihood.keys import Keys
from bayesclick.inference.likelihood.quadrature import Order, wide_first
from bayesclick.inference.likelihood.sparse import (
    LEAST_PROBIT_PRECISION,
    SparseEvaluation,
    SparseLikelihood,
)
from bayesclick.inference.terms import LinearPredictor


class IndependentLikelihood(SparseLikelihood):
    """Any outcome with one row each: a click, a count, a rate or a position."""

    linear = False
    batch_share = 0.5

    def _regroup(self, reads: frozenset[str]) -> None:
        self.rows = replace(self.rows, starts=np.arange(self.rows.starts[-1] + 1))

    def _order(self, shown: np.ndarray) -> np.ndarray:
        return np.arange(len(shown))

    def _runs(self, shown: np.ndarray) -> Iterator[Run]:
        shown = shown.take(self.rows.columns["pair"])
        order, size = self._order(shown), RESULTS_A_RULE // 2
        for start in range(0, len(order), size):
            which = order[start : start + size]
            yield Run(which, 1, Order.for_results(shown.take(which[RULE_SAMPLE])))

    def _patterns(self, predictor: LinearPredictor, keys: Callable[[], Keys]) -> Patterns:
        if predictor.constant:
            return one_pattern(self.rows, self.batches)
        spans = (batch.pages.which for batch in self.batches)
        return self.rows, [PatternIndex(slice(which[0], which[-1] + 1)) for which in spans]

    @cached_property
    def _blocks(self) -> list[Block]:
        """Each predictor with itself, and with every other that is not local."""
        return [
            (predictor.name, other.name)
            for i, predictor in enumerate(self.predictors)
            for other in self.predictors[i:]
            if other is predictor or not other.local
        ]

    def __call__(self, guide: Normal, for_curvature: bool = False) -> SparseEvaluation:
        return self._evaluate(guide, self._blocks if for_curvature else ())

    def curvature(self, evaluation: SparseEvaluation) -> Curvature:
        blocks = evaluation.derivatives.curvature
        if missing := [block for block in self._blocks if block not in blocks]:
            blocks = blocks | self._differentiate(evaluation.moments, missing).curvature
        return self._assembled(evaluation.local_precision, blocks)


class CountedLikelihood(IndependentLikelihood):
    """Clicks that are independent given the last click, as in PBM and UBM.

    Results with the same covariates and outcome are evaluated once, and weighted by their count.
    """

    linear = True
    least_precision = LEAST_PROBIT_PRECISION

    def _regroup(self, reads: frozenset[str]) -> None:
        self.rows, self.repeats = Keys(self.rows, reads).counted()

    def _order(self, shown: np.ndarray) -> np.ndarray:
        return wide_first(shown)

    def _patterns(self, predictor: LinearPredictor, keys: Callable[[], Keys]) -> Patterns:
        return unique_patterns(keys(), self.batches)

    def _patterns_of_block(self, k: str, j: str) -> tuple[np.ndarray, np.ndarray]:
        return super()._patterns_of_block(k, j) if k == j else (self._inverse(k), self._inverse(j))

    def _inverse(self, name: str) -> np.ndarray:
        """Each result's pattern, in the order of the batches."""
        indexes = [batch.patterns[name] for batch in self.batches]
        parts = [x.inverse.cpu().numpy() + x.span.start for x in indexes if x.inverse is not None]
        return np.concatenate([np.zeros(0, np.int32), *parts])
