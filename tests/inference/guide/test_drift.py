"""The random walk's filter, against dense Gaussian algebra."""

import numpy as np
from scipy import sparse, stats

from bayesclick.inference.guide import drift
from bayesclick.inference.guide.sites import Curvature, GaussianSites


def test_the_filter_gives_the_walks_marginal_likelihood_and_last_posterior():
    rng, lags = np.random.default_rng(0), np.array([0, 1.0, 3.0, 2.0])
    precision, seen, prior = rng.uniform(5, 50, 4), rng.normal(0, 0.3, 4), 0.4
    each = zip(lags, precision * seen, precision, strict=True)
    periods = [drift.Period(lag, np.array([g]), np.array([h])) for lag, g, h in each]
    elapsed = np.minimum.outer(lags.cumsum(), lags.cumsum())

    def density(q):
        return stats.multivariate_normal.logpdf(
            seen, [0.1] * 4, prior + q * elapsed + np.diag(1 / precision)
        )

    expected = [density(q) - density(0) for q in drift.VARIANCES]
    np.testing.assert_allclose(
        drift.log_likelihoods(periods, np.array([0.1]), prior), expected, atol=1e-8
    )
    ago = lags.sum() - lags.cumsum()
    inverse = np.linalg.inv(0.02 * np.minimum.outer(ago, ago) + np.diag(1 / precision))
    np.testing.assert_allclose(
        np.ravel(drift.filtered(periods, 0.02)), [inverse.sum(0) @ seen, inverse.sum()]
    )


def test_diffusing_a_site_adds_variance_to_the_totals_alone():
    rng, (pairs, weights) = np.random.default_rng(1), (3, 2)
    local, cross = (
        rng.uniform(2, 5, (1, pairs)),
        sparse.csr_array(rng.normal(size=(pairs, weights))),
    )
    curvature = Curvature(local, (cross,), sparse.csr_array(9 * np.eye(weights)))
    sites = GaussianSites(rng.normal(size=pairs + weights), curvature)
    added, shift = rng.uniform(0, 1, pairs), rng.normal(size=pairs)

    def moments(each):
        covariance = np.linalg.inv([each.curvature @ unit for unit in np.eye(pairs + weights)])
        return covariance @ each.precision_mean, covariance

    (mean, covariance), after = (
        moments(sites),
        drift.diffused(sites, 0, 1 / (1 + local[0] * added), shift),
    )
    np.testing.assert_allclose(moments(after)[0], mean + np.r_[shift, 0, 0])
    np.testing.assert_allclose(moments(after)[1], covariance + np.diag(np.r_[added, 0, 0]))
