"""What a log says of position bias by its design alone: from pairs that moved between ranks.

Clicks fall with rank because of position, and because the ranker puts better documents higher.
A model can also tell the two apart by the assumed shape of its prior, and on a sparse log that
assumption outweighs the evidence. These figures need no such assumption.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_ndtr

from bayesclick.inference.team import Team

_BINS_PER_LOG_RANK, _BINS = 8, 64
_SATURATION = 10  # impressions at which a pair counts half, so that head queries do not decide
_TYPICAL_SPREAD = 1.15  # pairs differ, which flattens the slope of their average click rate
_PAIRS_PER_PRECISION = 50  # the pull of the prior's shape grows with the number of pairs


class Decay(NamedTuple):
    """The slope of log examination against log rank, and its inverse variance."""

    slope: float
    information: float


def decay(counts: np.ndarray, team: Team) -> Decay:
    """How much higher a pair's clicks lie than its impressions. `counts` is `Pairs.counts`."""
    shown, clicks, total, squares, at_clicks = counts
    mean = total / shown.clip(1)
    variance = squares / shown.clip(1) - mean**2
    moved = variance > 1e-5
    sums = (at_clicks - clicks * mean)[moved].sum(), (clicks * variance)[moved].sum()
    shift, information = team.sum(np.array(sums))
    return Decay(float(np.clip(shift / max(information, 1), -3, 0)), float(information))


def ranker_slope(counts: np.ndarray, team: Team) -> tuple[float, float]:
    """A prior mean and scale for the usual rank's slope: the fall in clicks that `decay` leaves."""
    position, (shown, clicks, total, *_) = decay(counts, team), counts
    usual, voice = total / shown.clip(1), shown / (shown + _SATURATION)
    bins = (usual * _BINS_PER_LOG_RANK).astype(np.intp).clip(max=_BINS - 1)
    values = shown > 0, voice, voice * usual, voice * clicks / shown.clip(1)
    pairs, weight, log_rank, rate = team.sum(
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
