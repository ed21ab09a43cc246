"""The workflow on posteriors that are not a plain click model's variational fit."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from workflow_fits import assert_rates, repeated

import bayesclick as bc

PAGES = bc.example_log(4000).to_pandas().eval("ctr = 0.3 / rank")
TRAIN, TEST = PAGES[:2800], PAGES[-200:]
CELLS = pd.DataFrame({"keyword": np.arange(160) // 8, "ad": np.arange(160) % 8, "impressions": 50})
CELLS["clicks"] = np.random.default_rng(0).binomial(50, 0.1 + CELLS["ad"] / 20)
CELLS["ctr"] = CELLS["clicks"] / 50
KINDS = {
    "factors": (bc.DBN(factors=2), TRAIN, TEST),
    "backbone": (bc.PBM(backbone=bc.CTR("fm", fields=["category", "price"])), TRAIN, TEST),
    "crf": (bc.CRF("quadratic", base="ctr"), TRAIN, TEST),
    "ctr": (bc.CTR("fm", fields=["device", "category"]), TRAIN, TEST),
    "binomial": (bc.MF(likelihood="binomial"), CELLS[:140], CELLS[140:]),
    "gaussian": (bc.MF(likelihood="gaussian"), CELLS[:140], CELLS[140:]),
}


@cache
def fitted(kind):
    model, train, _ = KINDS[kind]
    return model.fit(train, passes=10, progress=False)


@pytest.mark.parametrize("kind", KINDS)
def test_arviz_and_compare_agree_on_each_pages_likelihood(kind):
    post, test = fitted(kind), KINDS[kind][2]
    draws = post.to_arviz(test, draws=2000, max_pairs=2000).log_likelihood["clicks"]
    elpd = float(np.log(np.exp(draws).mean(("chain", "draw"))).sum())
    assert bc.compare({kind: post}, test)["elpd"][kind] == pytest.approx(elpd, abs=1)
    assert type(post.model).__name__ in post._repr_html_()


@pytest.mark.parametrize("kind", ["factors", "backbone", "crf", "ctr"])
def test_simulated_rates_match_the_predictions(kind):
    post, pages = fitted(kind), TEST[:30]
    clicks = post.simulate(repeated(pages, 2000)).click.reshape(2000, -1).mean(0)
    assert_rates(clicks, post.predict(pages, conditional=False, logged=False), 2000)


def test_a_backbone_ranks_and_simulates_unseen_documents_by_their_features():
    post, page = fitted("backbone"), TEST[:10].assign(query="new", doc=list("abcdefghij"))
    alone = post.predict(page.assign(page=range(10), rank=1), conditional=False, logged=False)
    np.testing.assert_allclose(
        post.rank(page, by="mean")["score"], np.sort(alone)[::-1], atol=0.005
    )
    worlds = [bc.Simulator.from_posterior(post, seed).truth(page) for seed in range(30)]
    assert np.mean([x["attractiveness"] for x in worlds]) == pytest.approx(alone.mean(), abs=0.08)


@pytest.mark.parametrize("kinds", [("ctr", "mf", "crf"), ("ctr", "mf")])
def test_every_model_of_single_clicks_is_compared_on_a_click_log(kinds):
    mf = bc.MF(0).fit(bc.ClickLog(TRAIN.drop(columns="ctr")))
    posts = {kind: mf if kind == "mf" else fitted(kind) for kind in kinds}
    test = TEST.sample(frac=1, random_state=0)
    table = bc.compare(posts, bc.ClickLog(test), baseline=True)
    for kind, post in posts.items():
        expected = post.score(bc.ClickLog(test))["log_likelihood"]
        assert table["log_likelihood"][kind] == pytest.approx(expected, abs=0.01)
    in_order = bc.compare(posts, bc.ClickLog(TEST), baseline=True)
    np.testing.assert_allclose(table["se"], in_order["se"], rtol=0.05)


def test_ctr_models_with_different_fields_are_compared():
    posts = {"ctr": fitted("ctr"), "lr": bc.CTR("lr", fields=["rank"]).fit(TRAIN)}
    for source in (TEST, iter([TEST[:50], TEST[50:]])):
        found = bc.compare(posts, source)["log_likelihood"]
        for name, post in posts.items():
            assert found[name] == pytest.approx(post.score(TEST)["log_likelihood"], abs=0.002)


def test_different_outcomes_are_not_compared_and_rates_are_not_clicks():
    with pytest.raises(bc.DataError, match="same outcome"):
        bc.compare({kind: fitted(kind) for kind in ("binomial", "gaussian")}, CELLS)
    with pytest.raises(bc.DataError, match="same outcome"):
        bc.compare({kind: fitted(kind) for kind in ("factors", "gaussian")}, TEST)
    for job in ("simulate", "check", "calibration", "perplexity_by_rank"):
        with pytest.raises(bc.DataError, match="single clicks"):
            getattr(fitted("gaussian"), job)(CELLS)


def test_nuts_gives_its_own_chains_and_each_seed_another_draw():
    log = TRAIN[:100]
    post = bc.Cascade().fit(log, method="nuts", chains=2, draws=10, warmup=5, progress=False)
    data, table = post.to_arviz(log), post.relevance()
    drawn = data.posterior["relevance"].sel(pair=list(table["query"] + " | " + table["doc"]))
    assert drawn.shape[:2] == (2, 10)
    np.testing.assert_allclose(drawn.mean(("chain", "draw")), table["mean"], rtol=1e-5)
    page = log[:10]
    ranked = {post.rank(page, seed=seed)["score"].max() for seed in range(6)}
    worlds = [bc.Simulator.from_posterior(post, seed).truth(page) for seed in range(6)]
    assert len(ranked) > 2 and len({world["attractiveness"][0] for world in worlds}) > 2
