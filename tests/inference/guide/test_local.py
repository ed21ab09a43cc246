"""A local block with a query intercept and slope, against dense Gaussian algebra."""

import numpy as np
import pytest

from bayesclick.data.encoded import pair_keys
from bayesclick.inference.guide.local import LocalBlock, Queries, QueryEffect


@pytest.mark.parametrize("effects", [0, 1, 2])
def test_a_local_block_equals_the_dense_gaussian(effects):
    rng, query = np.random.default_rng(effects), np.array([0, 0, 0, 1, 2, 2, 2, 2])
    sites, covariate, vector = rng.uniform(0, 9, 8), rng.normal(size=8), rng.normal(size=8)
    both = QueryEffect(3.0), QueryEffect(7.0, covariate)
    block = LocalBlock(Queries(pair_keys(query, np.arange(8))), sites, 2.0, both[:effects])
    parts = np.ones((8, 8)) / 3, np.outer(covariate, covariate) / 7
    prior = np.eye(8) / 2 + (query[:, None] == query) * sum(parts[:effects])
    covariance = np.linalg.inv(np.linalg.inv(prior) + np.diag(sites))

    np.testing.assert_allclose(block.prior_precision_times(vector), np.linalg.solve(prior, vector))
    np.testing.assert_allclose(block.solve(vector), covariance @ vector)
    np.testing.assert_allclose(block.variance, covariance.diagonal())
    np.testing.assert_allclose(np.cov(block.noise(100_000, rng).T), covariance, atol=0.01)
    ratio = np.linalg.slogdet(covariance)[1] - np.linalg.slogdet(prior)[1]
    assert block.log_det_ratio() == pytest.approx(ratio, abs=1e-5)
    total = sum(each.sum() for each in block.degrees_of_freedom())
    assert total == pytest.approx(covariance.diagonal() @ sites)
