"""Each outcome distribution against SciPy, quadrature, or its own sampler."""

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.special import expit

from bayesclick.distributions.outcomes import Counts, Field, Logistic, Positions, Rates


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def field_parts(size, seed, spread=0.4):
    rng = np.random.default_rng(seed)
    free = rng.normal(0, spread, (size, size))
    return rng.normal(size=size), np.tril(free, -1) + np.diag(np.exp(np.diag(free)))


def field(pull, factor, sd=0.5**0.5, shown=None):
    shown = np.ones(len(pull)) if shown is None else shown
    return Field(tensor(pull)[None], tensor(factor), tensor(np.log(sd)), tensor(shown)[None])


def positions(score, bend=0.0, log_sd=-0.3, dtype=torch.float64):
    parts = score, log_sd, [1.0, 0.2, -0.9], bend, [1.0, 0.7, 0.5, 0.2], np.ones_like(score)
    return Positions(*(torch.tensor(x, dtype=dtype) for x in parts))


@pytest.mark.parametrize("seed", range(3))
def test_the_fields_normaliser_matches_quadrature_of_its_energy(seed):
    rng, (_, factor) = np.random.default_rng(seed), field_parts(2, seed)
    m, v = rng.normal(size=(2, 2))
    skew = np.array([[0, 0.7], [-0.7, 0]])  # no energy depends on this part of W
    coupling = factor @ factor.T - np.eye(2) + skew
    axis = np.linspace(-15, 15, 601)
    y = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    energy = ((y - m) ** 2).sum(1) + ((y @ coupling) * y).sum(1) + y @ v
    log_z = np.log(np.exp(-energy).sum() * (axis[1] - axis[0]) ** 2)
    found = field(m - v / 2, factor).log_prob(tensor(y))
    np.testing.assert_allclose(found, -energy - log_z, atol=1e-6)


@pytest.mark.parametrize(("length", "coupled"), [(1, 4), (3, 4), (4, 4), (4, 2), (1, 2)])
def test_a_short_or_long_block_is_the_gaussian_of_its_part_of_q(length, coupled):
    (pull, _), (_, factor) = field_parts(4, 0), field_parts(coupled, 1)
    q = np.eye(4)
    q[:coupled, :coupled] = factor @ factor.T
    covariance = np.linalg.inv(q[:length, :length])
    truth = stats.multivariate_normal(covariance @ pull[:length], 0.3**2 * covariance)
    block, y = field(pull, factor, 0.3, 1.0 * (np.arange(4) < length)), np.array([0.1, -1, 2, 0.5])
    assert block.log_prob(tensor(y)).item() == pytest.approx(truth.logpdf(y[:length]))
    np.testing.assert_allclose(block.mean[0, :length], truth.mean)
    generator = torch.Generator().manual_seed(0)
    draws = torch.cat([block.draw(generator) for _ in range(3000)])[:, :length].numpy()
    np.testing.assert_allclose(np.cov(draws.T), truth.cov, atol=0.1 * truth.cov.max())


def test_clicks_counts_and_rates_match_scipy_and_ignore_padding():
    x, shown = np.array([[-2.0, 0.3, 9.0]]), tensor([[1, 1, 0]])
    found = Logistic(tensor(x), shown).log_prob(tensor([[1, 0, 0]]))
    assert found.item() == pytest.approx(stats.bernoulli(expit(x[0, :2])).logpmf([1, 0]).sum())
    found = Rates(tensor(x), tensor(-1.0), shown).log_prob(tensor([[-1.5, 0, 0]]))
    assert found.item() == pytest.approx(stats.norm(x[0, :2], np.exp(-1)).logpdf([-1.5, 0]).sum())
    chances, trials, clicks = [0.02, 0.4, 0.9], [10**9, 7, 0], [20_001_000, 7, 0]
    found = Counts(tensor([chances]), tensor([trials])).log_prob(tensor([clicks]))
    assert found.item() == pytest.approx(stats.binom(trials, chances).logpmf(clicks).sum(), 1e-5)


def test_positions_are_an_ordered_probit():
    chances = positions([[0.4]]).log_prob(tensor([[1], [2], [3], [4]])).exp()
    truth = -np.diff(stats.norm(0.4).cdf(np.exp(0.3) * np.array([np.inf, 1.0, 0.2, -0.9, -np.inf])))
    np.testing.assert_allclose(chances, truth)


@pytest.mark.parametrize("bend", [-3.0, 0.0, 0.6])
def test_the_chances_mean_and_sampler_of_positions_agree(bend):
    chances = positions([[-0.2]], bend).log_prob(tensor([[1], [2], [3], [4]])).exp()
    many = positions(np.full((20_000, 1), -0.2), bend)
    drawn = many.draw(torch.Generator().manual_seed(0))
    assert chances.sum().item() == pytest.approx(1)
    assert many.mean[0].item() == pytest.approx((chances @ many.rates).item())
    np.testing.assert_allclose(np.bincount(drawn[:, 0].long())[1:] / 20_000, chances, atol=0.012)


def test_unlikely_positions_keep_their_accuracy_in_single_precision():
    far = positions([[-4.0], [4.0], [60.0]], log_sd=0.0, dtype=torch.float32)
    far.predictor.requires_grad_()
    found = far.log_prob(torch.tensor([[1.0], [4.0], [3.0]]))
    np.testing.assert_allclose(found.detach()[:2], stats.norm.logcdf([-5, -4.9]), rtol=1e-4)
    assert torch.autograd.grad(found.sum(), far.predictor)[0].isfinite().all()
