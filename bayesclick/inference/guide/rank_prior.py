"""What a log says of position bias by its design alone: from pairs that moved between ranks.

Clicks fall with rank because of position, and because the ranker puts better documents higher.
A model can also tell the two apart by the assumed shape of its prior, and on a sparse log that
assumption outweighs the evidence: it can make the lowest results the most relevant. The pull of
that shape grows with the number of pairs, so the precision of the prior found here does too.

With x the log rank, the decay d of log examination in x is estimated by one scoring step from 0,

    d = sum over clicks of (x - the pair's mean x) / sum over clicks of the pair's variance of x.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_ndtr

from bayesclick.data.pair_stats import PRIOR_SLOPE_SD, rank_variance
from bayesclick.inference.collective import Collective
from bayesclick.inference.guide.sites import PairSites

_BINS_PER_LOG_RANK, _BINS = 8, 64
_RANKERS_SHARE = 0.25  # of the fall in clicks with rank, where rankings never change
_PAIRS_PER_PRECISION = (10, 50)  # where the decay is unknown, and where it is known
_FEWEST_PAIRS = 50


class Decay(NamedTuple):
    """The slope of log examination against log rank, and its inverse variance."""

    slope: float
    information: float


def decay(counts: np.ndarray, collective: Collective) -> Decay:
    """How much higher a pair's clicks lie than its impressions. `counts` is `PairSites.counts`."""
    (shown, clicks, total, _, at_clicks), variance = counts, rank_variance(counts)
    sums = (
        (at_clicks - clicks * total / shown.clip(1))[variance > 0].sum(),
        (clicks * variance).sum(),
    )
    shift, information = collective.all_reduce(np.array(sums))
    return Decay(float(np.clip(shift / max(information, 1), -3, 0)), float(information))


def ranker_slope(counts: np.ndarray, collective: Collective) -> tuple[float, float]:
    """A prior mean and scale for the usual rank's slope: the fall in clicks that `decay` leaves.

    As far as too few pairs moved to show the decay, the ranker gets a fixed share of the fall.
    """
    position, (shown, clicks, total, *_) = decay(counts, collective), counts
    usual = total / shown.clip(1)
    bins = (usual * _BINS_PER_LOG_RANK).astype(np.intp).clip(max=_BINS - 1)
    values = shown > 0, usual, clicks / shown.clip(1)
    pairs, log_rank, rate = collective.all_reduce(
        np.array([np.bincount(bins, x, _BINS) for x in values])
    )
    log_rank, count = log_rank / pairs.clip(1), pairs.sum()
    if count < _FEWEST_PAIRS:
        return 0.0, 1.0

    def slope_beside(decay: float) -> float:
        """By Poisson regression of the pairs' click rates on their usual ranks."""

        def loss(line: np.ndarray) -> float:
            log_rate = log_ndtr(line[0] + line[1] * log_rank) + decay * log_rank
            return ((pairs * np.exp(log_rate) - rate * log_rate).sum() + line @ line / 2) / count

        return minimize(loss, np.zeros(2), tol=1e-7).x[1]

    known = position.information / (position.information + PRIOR_SLOPE_SD**-2)
    slope = known * slope_beside(position.slope) + (1 - known) * _RANKERS_SHARE * slope_beside(0)
    precision = count / np.interp(known, (0, 1), _PAIRS_PER_PRECISION)
    return float(slope * precision / (1 + precision)), float((1 + precision) ** -0.5)


class UsualRanks(NamedTuple):
    """What to expect of the usual rank of a pair never shown.

    Attributes
    ----------
    mean, variance
        Over the known pairs, centred as the term is.
    reliability
        How far to believe one showing: the share of the variance in log rank that is between pairs.
    """

    mean: float = 0.0
    variance: float = 0.0
    reliability: float = 1.0

    @classmethod
    def of(cls, pairs: PairSites, collective: Collective) -> "UsualRanks":
        usual, shown = pairs.usual_rank(0), pairs.counts[0]
        moments = [(weight * usual**k).sum() for weight in (shown > 0, shown) for k in range(3)]
        within = (shown * rank_variance(pairs.counts)).sum()
        count, total, squares, *weighted, within = collective.all_reduce(
            np.array([*moments, within])
        )
        mean, between = total / max(count, 1), weighted[2] - weighted[1] ** 2 / max(weighted[0], 1)
        reliability = max(between, 0) / (max(between, 0) + within) if within else 1.0
        return cls(
            float(mean), float(max(squares / max(count, 1) - mean**2, 0)), float(reliability)
        )
