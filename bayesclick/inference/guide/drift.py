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


@dataclass(frozen=True)
class Drift:
    """The `day` that the sites describe, and each predictor's log-likelihood of `VARIANCES`."""

    day: float | None = None
    log_likelihoods: dict[str, list[float]] = field(default_factory=dict)

    def variance(self, predictor: str) -> float:
        """Zero, unless the log is clearly for drift; then the posterior mean of q."""
        values = np.array(self.log_likelihoods.get(predictor, [0.0]))
        if values.max() - values[0] < _LOG_ODDS_OF_NO_DRIFT:
            return 0.0
        return float(np.average(VARIANCES, weights=np.exp(values - values.max())))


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
