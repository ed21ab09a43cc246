"""What a log says of position bias by its design alone: from pairs that moved between ranks.

Clicks fall with rank because of position, and because the ranker puts better documents higher.
A model can also tell the two apart by the assumed shape of its prior, and on a sparse log that
assumption outweighs the evidence. These figures need no such assumption.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_ndtr

from bayesclick.data.pair_stats import rank_variance
from bayesclick.inference.collective import Collective
from bayesclick.inference.guide.sites import PairSites

_BINS_PER_LOG_RANK, _BINS = 8, 64
_SATURATION = 10  # impressions at which a pair counts half, so that head queries do not decide
_TYPICAL_SPREAD = 1.15  # pairs differ, which flattens the slope of their average click rate
_PAIRS_PER_PRECISION = 50  # the pull of the prior's shape grows with the number of pairs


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
    """A prior mean and scale for the usual rank's slope: the fall in clicks that `decay` leaves."""
    position, (shown, clicks, total, *_) = decay(counts, collective), counts
    usual, voice = total / shown.clip(1), shown / (shown + _SATURATION)
    bins = (usual * _BINS_PER_LOG_RANK).astype(np.intp).clip(max=_BINS - 1)
    values = shown > 0, voice, voice * usual, voice * clicks / shown.clip(1)
    pairs, weight, log_rank, rate = collective.all_reduce(
        np.array([np.bincount(bins, x, _BINS) for x in values])
    )
    precision = min(4 * position.information, pairs.sum() / _PAIRS_PER_PRECISION)
    if precision < 1:
        return 0.0, 1.0
    log_rank = log_rank / weight.clip(1e-9)

    def loss(line: np.ndarray) -> float:
        log_rate = log_ndtr(line[0] + line[1] * log_rank) + position.slope * log_rank
        return (
            (weight * np.exp(log_rate) - rate * log_rate).sum() + line @ line / 2
        ) / weight.sum()

    slope = minimize(loss, np.zeros(2), tol=1e-7).x[1] * _TYPICAL_SPREAD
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
