"""Relevance that drifts: each pair's total takes a random walk, with the variance q a day.

A Gaussian site about a total, with the gradient g and the precision h, says less about the total
d days later:

    (g, h) -> (g, h) / (1 + h q d).

Adding each period's site in turn, and diffusing in between, is the Kalman filter in information
form (Anderson and Moore 1979). The filter's innovations give the marginal likelihood of q, which is
kept on a grid and summed over all the chunks.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bayesclick.inference.guide.sites import Curvature, GaussianSites, scale_rows

VARIANCES = np.r_[0, 1e-5 * 2.0 ** np.arange(14)]
"""The grid of q. Saved files hold a log-likelihood for each, so it never changes."""

_LOG_ODDS_OF_NO_DRIFT = 5.0
# The sites are linearised, which makes the filter too sure. Extra process noise is the usual cure.
_INFLATION = 1.6


@dataclass(frozen=True)
class Drift:
    """The days of a log, and each predictor's log-likelihood of `VARIANCES`.

    The sites describe `day`. The walk has run since `first_day`.
    """

    day: float | None = None
    first_day: float | None = None
    log_likelihoods: dict[str, list[float]] = field(default_factory=dict)

    def variance(self, predictor: str) -> float:
        """Zero, unless the log is clearly for drift; then the most likely q."""
        values = np.array(self.log_likelihoods.get(predictor, [0.0]))
        if values.max() - values[0] < _LOG_ODDS_OF_NO_DRIFT:
            return 0.0
        best = int(values.argmax())
        if not 1 < best < len(values) - 1:
            return float(VARIANCES[best])
        below, peak, above = values[best - 1 : best + 2]  # a parabola in log q through these
        return float(VARIANCES[best] * 2 ** ((above - below) / (4 * peak - 2 * above - 2 * below)))

    def process_noise(self, predictor: str) -> float:
        """The variance a day by which the filter diffuses the sites."""
        return _INFLATION * self.variance(predictor)

    def prior_precision(self, predictor: str, learned: float) -> float:
        """The pairs' prior precision now, from the one that was `learned` over all the days.

        The walk has spread the pairs further since. That part saturates at the learned variance,
        because relevance does not spread without end.
        """
        if self.day is None or self.first_day is None:
            return learned
        walked = self.variance(predictor) * (self.day - self.first_day) * learned
        return learned / (1 + walked / (1 + walked))


class Period(NamedTuple):
    """One period's site about each pair's total, at the point where the fit ended.

    `lag` is how many days the walk takes from the previous period to this one.
    """

    lag: float
    gradient: np.ndarray
    precision: np.ndarray


def log_likelihoods(periods: list[Period], mean: np.ndarray, variance: float) -> np.ndarray:
    """Of each of `VARIANCES`, for totals that start with this prior."""
    total, grid = np.zeros(len(VARIANCES)), VARIANCES[:, None]
    means, variances = mean + 0 * grid, variance + 0 * grid
    for lag, gradient, precision in periods:
        variances = variances + grid * lag
        innovation, gain = gradient - precision * means, 1 + precision * variances
        terms = (gradient + innovation) * means + innovation**2 * variances / gain - np.log(gain)
        total += terms.sum(1) / 2
        variances = variances / gain
        means = means + variances * innovation
    return total - total[0]


def filtered(periods: list[Period], variance: float) -> tuple[np.ndarray, np.ndarray]:
    """The gradient and the precision of all periods' sites, as of the last."""
    gradient = precision = np.zeros_like(periods[0].gradient)
    for period in periods:
        kept = 1 / (1 + precision * (variance * period.lag))
        gradient, precision = gradient * kept + period.gradient, precision * kept + period.precision
    return gradient, precision


def diffused(
    sites: GaussianSites, k: int, kept: np.ndarray, shift: np.ndarray | float = 0.0
) -> GaussianSites:
    """The sites after noise, and then a `shift`, is added to local predictor k's totals.

    `kept` is the share of each total's precision that the noise leaves. What the old totals said of
    the shared weights through their cross precision moves into the weights' own site.
    """
    old, vector = sites.curvature, sites.precision_mean.copy()
    local = vector[: old.local_precision.size].reshape(old.local_precision.shape)
    precision, cross = old.local_precision.copy(), list(old.cross_precision)
    lost = np.divide(1 - kept, precision[k], out=np.zeros_like(kept), where=precision[k] > 0)
    shared = old.shared - cross[k].T @ scale_rows(cross[k], lost)
    vector[local.size :] += cross[k].T @ (kept * shift - lost * local[k])
    precision[k] *= kept
    local[k] = local[k] * kept + precision[k] * shift
    cross[k] = scale_rows(cross[k], kept)
    return GaussianSites(vector, Curvature(precision, tuple(cross), sparse.csr_array(shared)))
