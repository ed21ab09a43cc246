"""Each model is the program that its card describes, and runs under Pyro's own tools."""

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from oracle import CLICK_MODELS, chance_of, known, patterns
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal

import bayesclick as bc
from bayesclick.inference.primitives import run

LENGTH = 4


def every_pattern(lengths):
    pages = [clicks for length in lengths for clicks in patterns(length)]
    rows = [(n, i, i + 1, click) for n, page in enumerate(pages) for i, click in enumerate(page)]
    return pages, pd.DataFrame(rows, columns=["page", "doc", "rank", "click"])


def definition(name, c):
    """(attract, after a click, after a skip) at (place, last click), from named chances `c`."""
    r = c["attractiveness"]
    one = np.ones_like(r)
    top = np.arange(LENGTH)[:, None] == 0
    tables = {
        "PBM": lambda: (r * np.where(top, 1, c["examination"]), one, one),
        "UBM": lambda: (r * np.where(top, 1, c["examination"]), one, one),
        "Cascade": lambda: (r, 0 * one, one),
        "DCM": lambda: (r, c["continuation"], one),
        "CCM": lambda: (r, c["alpha2"] * (1 - r) + c["alpha3"] * r, c["alpha1"]),
        "SDBN": lambda: (r, 1 - c["satisfaction"], one),
        "DBN": lambda: (r, c["continuation"] * (1 - c["satisfaction"]), c["continuation"]),
        "GCM": lambda: (r, c["after_click"], c["after_skip"]),
    }
    return [lambda i, last, table=table: table[i, last] for table in tables[name]()]


@pytest.mark.parametrize("name", CLICK_MODELS)
def test_likelihood_equals_enumeration_on_ragged_pages(name):
    model, rng, chances = getattr(bc, name)(), np.random.default_rng(0), {}
    pages, frame = every_pattern([1, 2, LENGTH])

    def answer(predictor, _):
        remembers = any("last_click" in term.reads for term in predictor.terms)
        shape = (1 if predictor.constant else LENGTH, LENGTH + 1 if remembers else 1)
        table = np.broadcast_to(rng.uniform(0.1, 0.9, shape), (LENGTH, LENGTH + 1))
        chances[predictor.name], table = table, torch.tensor(table)
        if remembers:
            return lambda last, results: table[torch.arange(LENGTH)[results], last]
        return table[None, :, 0]

    batch = model.pages(frame.drop(columns="click"), torch.float64)
    clicks = torch.tensor(np.array([np.pad(page, (0, LENGTH - len(page))) for page in pages]))
    found = run(model, batch, answer)["clicks"].distribution.log_prob(clicks.double()).exp()
    np.testing.assert_allclose(found, [chance_of(p, *definition(name, chances)) for p in pages])
    assert float(found.sum()) == pytest.approx(3)


@pytest.mark.parametrize("name", CLICK_MODELS)
def test_runs_under_predictive_svi_and_nuts(name):
    model, frame = getattr(bc, name)(), known(name, 30, queries=2, length=3)[0]
    pages, rankings = model.pages(frame), model.pages(frame.drop(columns="click"))
    with torch.random.fork_rng(), pyro.get_param_store().scope():
        torch.manual_seed(0)
        for parallel in (False, True):
            clicks = Predictive(model, num_samples=7, parallel=parallel)(rankings)["clicks"]
            assert clicks.shape == (7, 30, 3) and set(clicks.unique().tolist()) == {0, 1}

        guide = AutoNormal(model)
        svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.1}), Trace_ELBO())
        losses = [svi.step(pages) for _ in range(25)]
        assert np.mean(losses[-5:]) < np.mean(losses[:3])

        mcmc = MCMC(NUTS(model, max_tree_depth=2), 3, 3, disable_progbar=True)
        mcmc.run(pages)
        assert mcmc.get_samples()["attractiveness.pair"].isfinite().all()


@pytest.mark.parametrize("name", ["UBM", "GCM"])
def test_sampling_under_pyro_matches_the_marginals_and_ignores_the_clicks(name):
    model, frame = getattr(bc, name)(), known(name, 4, queries=2, length=4)[0]
    with torch.random.fork_rng():
        torch.manual_seed(1)
        first = poutine.trace(model).get_trace(model.pages(frame))
        flipped = model.pages(frame.assign(click=1 - frame["click"]))
        second = poutine.trace(poutine.replay(model, first)).get_trace(flipped)
        page = second.nodes["clicks"]["fn"]
        np.testing.assert_allclose(page.mean, first.nodes["clicks"]["fn"].mean)
        np.testing.assert_allclose(page.sample((40_000,)).mean(0), page.mean, atol=0.012)


def test_priors_and_fixed_chances_are_used():
    log = known("DBN", 300)[0]
    sure = bc.DBN(priors={"gamma": (0.0, 1e-3), "attractiveness.pair": 0.123}).fit(log)
    assert sure.estimates("continuation")["mean"].item() == pytest.approx(0.5, abs=0.005)
    assert sure.state.guide.precisions["attractiveness.pair"] == pytest.approx(0.123**-2)

    fixed = bc.DBN(gamma=1.0).fit(log)
    assert fixed.estimates("gamma").iloc[0].tolist() == [1, 0, 1, 1]
    np.testing.assert_allclose(fixed.predict(log), bc.SDBN().fit(log).predict(log), atol=0.01)

    given = [1, 0.5, 0.25]
    table = bc.PBM(fixed={"examination": given}).fit(log).propensities()
    np.testing.assert_allclose(table["mean"], [*given, 0.25, 0.25, 0.25], rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"gamma": 1.5}, "from 0 to 1"),
        ({"fixed": {"lambda": 0.5}}, "no 'lambda' to fix"),
        ({"priors": {"attract": 1}}, "attractiveness.pair"),
        ({"priors": {"gamma": (0, -1)}}, "positive sd"),
    ],
)
def test_bad_settings_are_named(options, words):
    with pytest.raises(bc.DataError, match=words):
        bc.DBN(**options)
