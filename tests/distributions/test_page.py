import numpy as np
import pytest
import torch
from oracle import chance_of, patterns

from bayesclick.distributions.page import Chain, Examined

KINDS = ("chain", "remembering chain", "examined", "remembering examined")


def case(kind, length, padding=0, seed=0):
    """A distribution, and the three functions of (place, last click) that define it."""
    depth = length + padding
    tables = torch.tensor(np.random.default_rng(seed).uniform(0.05, 0.95, (3, depth, depth + 1)))
    if "remembering" not in kind:
        tables = tables[..., :1].expand_as(tables)

    def given(table):
        if "remembering" not in kind:
            return table[None, :, 0]
        return lambda last, results: table[torch.arange(depth)[results], last]

    shown = (torch.arange(depth) < length).double()[None]
    r, a, b = (lambda i, last, table=table: float(table[i, last]) for table in tables)
    if "chain" in kind:
        return Chain(*map(given, tables), shown), (r, a, b)
    always = lambda *_: 1.0  # noqa: E731
    seen = lambda i, last: r(i, last) * a(i, last)  # noqa: E731
    return Examined(given(tables[0]), given(tables[1]), shown), (seen, always, always)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("length", "padding"), [(1, 0), (1, 2), (4, 0), (3, 2), (6, 1)])
def test_likelihood_and_both_predictions_equal_enumeration(kind, length, padding):
    page, definition = case(kind, length, padding, seed=length)
    every = patterns(length)
    truth = np.array([chance_of(clicks, *definition) for clicks in every])
    padded = torch.tensor(np.pad(every, ((0, 0), (0, padding)))).double()

    assert truth.sum() == pytest.approx(1)
    np.testing.assert_allclose(page.log_prob(padded).exp(), truth)
    np.testing.assert_allclose(page.mean[0], np.pad(truth @ every, (0, padding)), atol=1e-12)
    conditional = page.conditional(padded).expand_as(padded).numpy()
    for clicks, chances in zip(every, conditional, strict=True):
        for i in range(length):
            alike = (every[:, :i] == clicks[:i]).all(1)
            assert chances[i] == pytest.approx(truth[alike] @ every[alike, i] / truth[alike].sum())


@pytest.mark.parametrize("kind", KINDS)
def test_sampler_matches_the_likelihood(kind):
    page, definition = case(kind, 4, padding=1)
    visits = page.visit((100_000,), torch.Generator().manual_seed(0))
    clicks = visits.clicked[:, 0].numpy()
    truth = np.array([chance_of(each, *definition) for each in patterns(4)])
    found = np.bincount(clicks[:, :4] @ [8, 4, 2, 1], minlength=16) / len(clicks)

    assert not clicks[:, 4].any()
    assert (np.abs(found - truth) < 4.5 * np.sqrt(truth / len(clicks))).all()
    np.testing.assert_allclose(visits.examined.double().mean(0), page.marginals()[1], atol=0.007)


def test_the_worked_dbn_example():
    page = Chain(torch.full((2,), 0.5), 0.8 * 0.5, 0.8, torch.ones(2))
    chances = page.log_prob(torch.tensor(patterns(2)).float()).exp()
    np.testing.assert_allclose(chances, [0.3, 0.2, 0.4, 0.1], rtol=1e-6)


def test_written_out_derivatives_equal_finite_differences():
    generator = torch.Generator().manual_seed(0)
    chances = [(0.1 + 0.8 * torch.rand(16, 4, generator=generator)).double() for _ in range(3)]
    clicks, shown = torch.tensor(patterns(4)).double(), torch.ones(16, 4).double()
    chances = [x.requires_grad_() for x in chances]
    assert torch.autograd.gradcheck(lambda *x: Chain(*x, shown).log_prob(clicks), chances)


@pytest.mark.parametrize("length", [50, 1000])
@pytest.mark.parametrize("click_every", [1, 7, 10_000])
@pytest.mark.parametrize("after_skip", [1.0, 0.9])
def test_long_pages_stay_finite_in_single_precision(length, click_every, after_skip):
    attract = torch.full((length,), 0.6, requires_grad=True)
    clicks = (torch.arange(1, length + 1) % click_every == 0).float()
    page = Chain(attract, 0.5, after_skip, torch.ones(length))
    value = page.log_prob(clicks)
    (gradient,) = torch.autograd.grad(value, attract)

    assert value.isfinite() and gradient.isfinite().all() and page.mean.isfinite().all()
    if after_skip == 1 and not clicks.any():
        assert value.item() == pytest.approx(length * np.log(0.4), rel=1e-5)
        np.testing.assert_allclose(gradient, -1 / 0.4, rtol=1e-4)


@pytest.mark.parametrize("length", [80, 1000])
def test_a_click_at_the_foot_of_a_long_page_has_its_closed_form(length):
    attract, after_skip = (torch.full((length,), x, requires_grad=True) for x in (0.6, 0.8))
    clicks = (torch.arange(length) == length - 2).float()
    page = Chain(attract, 0.5, after_skip, torch.ones(length))
    value = page.log_prob(clicks)
    by_attract, by_after_skip = torch.autograd.grad(value, (attract, after_skip))

    assert value.item() == pytest.approx((length - 2) * np.log(0.32) + np.log(0.6 * 0.7), rel=1e-5)
    np.testing.assert_allclose(by_attract[:-2], -1 / 0.4, rtol=1e-5)
    np.testing.assert_allclose(by_after_skip[:-2], 1 / 0.8, rtol=1e-5)
    assert page.conditional(clicks)[-1].item() == pytest.approx(0.5 * 0.6)


def test_a_second_click_is_impossible_in_a_cascade():
    page = Chain(torch.full((4,), 0.5), 0.0, 1.0, torch.ones(4))
    clicks = torch.tensor([1.0, 0, 1, 0])
    assert page.log_prob(clicks) == -np.inf
    np.testing.assert_allclose(page.conditional(clicks), [0.5, 0, 0, 0], atol=1e-12)
