"""A pair's probabilities at rank 1, averaged over the log's users.

Most are Phi(x) for the pair's linear predictor x. A model may instead report its click probability
there, a + (b - a) Phi(x), whose floor a and ceiling b depend on shared weights. Those trade off
against x, so their uncertainty is moved into x by the delta method before an interval is made.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import ndtr

from bayesclick.data.encoded import EncodedLog
from bayesclick.inference.guide.gaussian import Guide
from bayesclick.inference.guide.marginals import (
    Gaussian,
    Marginals,
    average_user,
    impressions_of,
    shared_means,
)
from bayesclick.inference.program.base import Program
from bayesclick.inference.terms import Covariate, Feature, LinearPredictor, RankByLayout

ATTRACTIVENESS = "attractiveness"
_FINITE_DIFFERENCE = 1e-5


class AtTop(NamedTuple):
    """What a pair's total lacks of its linear predictor at rank 1, on a session's first page.

    The predictor is `(total + (design + user) @ weights) * flatten`.
    """

    design: sparse.csr_array  # [pair, weight]
    user: np.ndarray  # [weight]: the average user
    flatten: float  # users differ, which pulls their average probability towards a half


def at_top(marginals: Marginals, predictor: LinearPredictor) -> AtTop:
    guide, pairs = marginals.guide, marginals.pairs
    of_result = [
        term
        for term in predictor.direct_terms
        if not (isinstance(term, Covariate) or (isinstance(term, Feature) and term.of_user))
    ]
    user, variance = average_user(guide, predictor)
    design = guide.weights.design(predictor, of_result, pairs.rows, pairs.rows.column, len(pairs))
    return AtTop(design, user, (1 + variance) ** -0.5)


class ClickRange:
    """The floor and the ceiling of a model's click probability at rank 1."""

    def __init__(self, model: Program, guide: Guide) -> None:
        self.model, self.guide = model, guide
        factors = [each for each in guide.predictors if each.name in model.factors_at_top]
        self.designs = {each.name: _shared_at_top(guide, each) for each in factors}
        used = (design.indices for design, _ in self.designs.values())
        self.weights = np.unique(np.concatenate([np.zeros(0, int), *used]))

    def __call__(self, shared: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """[2, draw], for [draw, weight] values of some `weights`, which include its own."""
        values = {
            name: shares @ ndtr(design[:, weights] @ shared.T)
            for name, (design, shares) in self.designs.items()
        }
        return np.array([np.broadcast_to(x, len(shared)) for x in self.model.click_range(values)])

    def linearised(self) -> tuple[np.ndarray, sparse.csr_array]:
        """Both at the weights' means, and their [2, weight] gradient."""
        mean, size = shared_means(self.guide), len(self.weights)
        points = mean[self.weights] + _FINITE_DIFFERENCE * np.eye(size + 1, size)
        values, gradient = self(points, self.weights), np.zeros((2, len(mean)))
        gradient[:, self.weights] = (values[:, :-1] - values[:, -1:]) / _FINITE_DIFFERENCE
        return values[:, -1], sparse.csr_array(gradient)


def _shared_at_top(guide: Guide, predictor: LinearPredictor) -> tuple[sparse.csr_array, np.ndarray]:
    """A shared predictor's design at rank 1 in each layout, and the layouts' shares of the log."""
    columns: dict[str, np.ndarray] = {}
    shares: np.ndarray = np.ones(1)
    levels = {}
    for term in predictor.terms:
        if isinstance(term, RankByLayout):
            members = guide.weights.members(predictor.table(term))
            layouts = term.layouts(guide.weights.codes[members])
            shares = np.bincount(layouts, impressions_of(guide, members))
            levels[term.layout] = np.flatnonzero(shares)
            shares = shares[shares > 0] / shares.sum()
            columns[term.layout] = np.arange(len(shares))
    top = np.ones(len(shares), np.int32)
    columns |= {"rank": top, "last_click": 0 * top}
    rows = EncodedLog(np.arange(len(top) + 1), columns, levels)
    return guide.weights.design(predictor, predictor.terms, rows, rows.column, len(top)), shares


def moments(
    model: Program, marginals: Marginals, predictor: LinearPredictor
) -> tuple[Gaussian, tuple[float, float]]:
    """The Gaussian x of each pair, and the floor and ceiling between which Phi(x) is reported."""
    k, (design, user, flatten) = (
        marginals.local_predictors.index(predictor),
        at_top(marginals, predictor),
    )
    if predictor.name != ATTRACTIVENESS or not model.factors_at_top:
        mean, variance = marginals.marginal(k, design, user)
        return Gaussian(mean * flatten, variance * flatten**2), (0.0, 1.0)
    (floor, ceiling), gradient = ClickRange(model, marginals.guide).linearised()
    weights = shared_means(marginals.guide)
    mean = (marginals.totals[k] + design @ weights + user @ weights) * flatten
    spread = np.sqrt(1 + marginals.local_blocks[k].variance * flatten**2)
    probability = ndtr(mean / spread)
    slope = (ceiling - floor) * np.exp(-((mean / spread) ** 2) / 2) / (spread * np.sqrt(2 * np.pi))
    factors = np.c_[1 - probability, probability] / (slope * flatten).clip(1e-4)[:, None]
    variance = marginals.marginal(k, design + sparse.csr_array(factors) @ gradient, user).variance
    return Gaussian(mean, variance * flatten**2), (floor, ceiling)


class PairProbabilities:
    """Turns draws into some pairs' probabilities at rank 1, for each local predictor.

    Attributes
    ----------
    weights
        The shared weights that those depend on, besides the pairs' totals.
    """

    def __init__(self, model: Program, marginals: Marginals, places: np.ndarray) -> None:
        self._places, self._range = places, ClickRange(model, marginals.guide)
        self._at_top = {each: at_top(marginals, each) for each in marginals.local_predictors}
        used = [np.r_[x.design[places].indices, x.user.nonzero()[0]] for x in self._at_top.values()]
        self.weights = np.unique(np.concatenate([self._range.weights, *used]))

    def __call__(self, shared: np.ndarray, totals: list[np.ndarray]) -> dict[str, np.ndarray]:
        """[draw, place], for draws of `weights` and of all totals."""
        result, places, weights = {}, self._places, self.weights
        for (predictor, top), total in zip(self._at_top.items(), totals, strict=True):
            values = total[:, places] + (top.design[places][:, weights] @ shared.T).T
            values += (shared @ top.user[weights])[:, None]
            probit = predictor.link == "probit"
            result[predictor.name] = ndtr(values * top.flatten) if probit else values
        if self._range.model.factors_at_top:
            floor, ceiling = self._range(shared, weights)[..., None]
            result[ATTRACTIVENESS] = floor + (ceiling - floor) * result[ATTRACTIVENESS]
        return result


def pair_probabilities(
    model: Program,
    marginals: Marginals,
    shared: np.ndarray,
    totals: list[np.ndarray],
    places: np.ndarray,
) -> Mapping[str, np.ndarray]:
    """[draw, place] for each local predictor: its probability at rank 1, from `Marginals.draw`."""
    probabilities = PairProbabilities(model, marginals, places)
    return probabilities(shared[:, probabilities.weights], totals)
