import re

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr, ndtri
from workflow_fits import MODELS, fitted, split, untidy

import bayesclick as bc
from bayesclick.results import arviz_compat, draws

SAMPLE = ("chain", "draw")


@pytest.mark.parametrize("name", MODELS)
def test_draws_agree_with_the_relevance_table(name):
    table = fitted(name).relevance(query=["tent", "kettle"])
    data = fitted(name).to_arviz(query=["tent", "kettle"], draws=4000)
    drawn = data.posterior["relevance"].sel(pair=list(table["query"] + " | " + table["doc"]))
    assert list(data.constant_data["doc"].sel(pair=drawn["pair"]).values) == list(table["doc"])
    np.testing.assert_allclose(
        (drawn.mean(SAMPLE) - table["mean"].values) / drawn.std(), 0, atol=0.1
    )
    np.testing.assert_allclose(drawn.std(SAMPLE), table["sd"], rtol=0.12)


def test_shared_chances_and_weights_agree_with_their_tables():
    for name, variable, table in [
        ("dbn", "continuation", fitted("dbn").estimates("continuation")),
        ("pbm", "examination", fitted("pbm").estimates("examination")[1:]),
        ("ubm", "examination", fitted("ubm").estimates("examination")[1:]),
        ("gcm", "weights", fitted("gcm").weights()),
    ]:
        means = fitted(name).to_arviz(query="tent").posterior[variable].mean(SAMPLE).values
        assert (np.abs(means - table["mean"]) < 0.25 * table["sd"]).all()


@pytest.mark.parametrize("at_once", [draws.NUMBERS_AT_ONCE, 10_000])
def test_the_likelihood_comes_from_the_posterior_groups_own_draws(at_once, monkeypatch):
    monkeypatch.setattr(draws, "NUMBERS_AT_ONCE", at_once)
    page = split()[0].take([5]).to_pandas()
    data = fitted("pbm").to_arviz(page, draws=40)
    attract = data.posterior["attractiveness"].sel(pair=list(page["query"] + " | " + page["doc"]))
    examine = np.pad(data.posterior["examination"], [(0, 0), (0, 0), (1, 0)], constant_values=1)
    exact = np.log(np.abs(1 - page["click"].values - attract.values * examine)).sum(-1)
    np.testing.assert_allclose(data.log_likelihood["clicks"][..., 0], exact, atol=1e-4)


@pytest.mark.parametrize("name", ["cascade", "ubm", "gcm"])
def test_pages_keep_their_ids_and_clicks(name):
    frame = untidy(30)
    data = fitted(name).to_arviz(frame, query="tent")
    ids = {name: data.constant_data[f"result_{name}"].values for name in ("page", "rank", "doc")}
    seen = pd.DataFrame(ids | {"clicks": data.observed_data["clicks"]}).set_index(["page", "rank"])
    given = frame.set_index(["page", "rank"]).loc[seen.index]
    assert (seen["clicks"] == given["click"]).all() and (seen["doc"] == given["doc"]).all()
    totals = data.observed_data["clicks_per_page"].to_series()
    assert totals.to_dict() == frame.groupby("page")["click"].sum().to_dict()
    assert np.isfinite(data.log_likelihood["clicks"]).all()
    expected = fitted(name).predict(frame, conditional=False).mean()
    assert float(data.posterior_predictive["clicks"].mean()) == pytest.approx(expected, abs=0.01)


@pytest.mark.filterwarnings("ignore:Estimated shape")
def test_arviz_takes_it_as_it_is():
    az, log = arviz_compat._arviz(), split()[0].take(slice(100))
    data = {name: fitted(name).to_arviz(log, query="tent") for name in ("cascade", "dbn")}
    assert "continuation" in az.summary(data["dbn"]).index
    assert az.compare(data).index[0] == "dbn"


def test_a_large_fit_is_cut_by_the_stated_rule():
    test, limits = split()[1], {"max_pairs": 20, "max_results": 500, "draws": 8}
    with pytest.warns(UserWarning, match="20 most-shown of .* 50 of 600 pages"):
        whole = fitted("dbn").to_arviz(test, **limits)
        parts = fitted("pbm").to_arviz(
            iter([test.take(slice(99)), test.take(slice(99, None))]), **limits
        )
    assert list(whole.log_likelihood["page"].values) == list(parts.log_likelihood["page"].values)
    table = fitted("dbn").relevance()
    kept = (table["query"] + " | " + table["doc"]).isin(whole.posterior["pair"].values)
    assert table["impressions"][kept].min() >= table["impressions"][~kept].max()


def test_ids_that_would_share_a_label_stay_apart():
    frame = pd.DataFrame(
        {"page": [1, 2], "query": ["a | b", "a"], "doc": ["c", "b | c"], "click": 1}
    )
    assert len(set(bc.PBM().fit(frame, force=True).to_arviz(frame).posterior["pair"].values)) == 2


def test_the_prior_and_the_learned_scales_are_there():
    rng = np.random.default_rng(0)
    cells = pd.DataFrame({"keyword": np.arange(3000) // 10, "ad": rng.integers(200, size=3000)})
    rate = ndtr(
        -1.5 + rng.normal(0, 0.4, 300)[cells["keyword"]] + rng.normal(0, 0.2, 200)[cells["ad"]]
    )
    cells = cells.assign(impressions=500, clicks=rng.binomial(500, rate))
    data = bc.MF(0).fit(cells, progress=False).to_arviz(query=0)
    scales = data.posterior["learned_scale"].sel(term=["ctr.query", "ctr.doc"])
    np.testing.assert_allclose(scales.mean(SAMPLE), [0.4, 0.2], rtol=0.15)
    np.testing.assert_allclose(scales.std(SAMPLE), [0.4 / 600**0.5, 0.2 / 400**0.5], rtol=0.3)

    data = fitted("dbn").to_arviz(query="tent", draws=2000)
    assert set(data.prior.data_vars) == set(data.posterior.data_vars)
    (gamma,) = (x for x in bc.DBN().predictors() if x.name == "continuation")
    drawn = ndtri(data.prior["continuation"].values)
    assert (drawn.mean(), drawn.std()) == pytest.approx(
        (gamma.terms[0].mean, gamma.terms[0].scale), abs=0.08
    )
    assert (data.prior["relevance"].std(SAMPLE) > data.posterior["relevance"].std(SAMPLE)).all()


def test_loo_pit_gives_a_value_for_each_page():
    data = fitted("dbn").to_arviz(split()[0].take(slice(50)), query="tent")
    assert np.shape(arviz_compat._arviz().loo_pit(data, y="clicks_per_page")) == (50,)


def test_draws_that_would_not_fit_in_memory_are_refused_with_their_size(monkeypatch):
    log = bc.example_log(200)
    post = bc.PBM().fit(log, progress=False)
    monkeypatch.setattr("bayesclick.results.arviz_data.memory_limit", lambda: 2**23)
    with pytest.raises(bc.DataError, match=r"1,000,000 draws would take [\d.]+ GiB") as refusal:
        post.to_arviz(log, draws=1_000_000)
    most = int(re.search(r"at most (\d+)", str(refusal.value))[1]) // 4 * 4
    data = post.to_arviz(log, draws=most)
    groups = ("posterior", "prior", "log_likelihood", "posterior_predictive")
    size = sum(x.nbytes for group in groups for x in data[group].data_vars.values())
    assert size == pytest.approx(2**22, rel=0.05)
