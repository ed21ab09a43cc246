"""Fits to logs whose parameters are known."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from oracle import ALPHAS, CLICK_MODELS, GAMMA, browse, coverage, examination, known, table
from scipy.special import ndtr

import bayesclick as bc

PAGES = 20_000


@cache
def fitted(name):
    return getattr(bc, name)().fit(known(name, PAGES)[0])


@pytest.mark.parametrize("name", CLICK_MODELS)
def test_intervals_of_attractiveness_cover(name):
    post = fitted(name)
    found = post.estimates("attractiveness").merge(known(name, PAGES)[1])
    assert post.converged
    assert 0.85 < coverage(found, found["attractiveness"]) < 0.95


@pytest.mark.parametrize(
    ("name", "quantity", "truth"),
    [
        ("PBM", "examination", examination(6)),
        ("DBN", "continuation", [GAMMA]),
        ("CCM", "continuation", ALPHAS),
        ("DCM", "continuation", np.linspace(0.7, 0.3, 6)[:5]),
    ],
)
def test_shared_chances_are_recovered(name, quantity, truth):
    found = fitted(name).estimates(quantity)[: len(truth)]
    assert (np.abs(found["mean"] - np.array(truth)) <= 3.5 * found["sd"]).all()
    assert found["sd"].max() < 0.03


@pytest.mark.parametrize(("name", "truth"), [("DBN", [GAMMA]), ("CCM", ALPHAS)])
def test_a_sparse_log_biases_neither_the_query_scale_nor_the_shared_chances(name, truth):
    rng, pages, queries = np.random.default_rng(0), 15_000, 5000
    query = rng.integers(queries, size=pages)
    doc = query[:, None] * 12 + np.argsort(rng.random((pages, 12)))[:, :10]
    r = ndtr(rng.normal(-0.6, 0.35, (queries, 1)) + rng.normal(0, 0.5, (queries, 12))).ravel()[doc]
    after_click = GAMMA * 0.5 if name == "DBN" else ALPHAS[1] * (1 - r) + ALPHAS[2] * r
    post = getattr(bc, name)().fit(table(query, doc, browse(rng, r, after_click, truth[0])))
    found = post.estimates("continuation")
    assert (np.abs(found["mean"] - np.array(truth)) < 3 * found["sd"]).all()
    assert post.state.guide.precisions["attractiveness.query"] ** -0.5 == pytest.approx(
        0.35, abs=0.08
    )


def test_gcm_settles_on_many_queries_of_middling_size():
    log = known("DBN", 40_000, queries=400, length=10)[0]
    train, test = log[:360_000], log[360_000:]
    gcm, dbn = (model.fit(train, progress=False) for model in (bc.GCM(), bc.DBN()))
    assert gcm.converged
    assert gcm.score(test)["log_likelihood"] > dbn.score(test)["log_likelihood"] - 5e-4


def test_ubm_examination_follows_the_last_click():
    grid = fitted("UBM").estimates("examination")
    truth = examination(6)[grid["rank"] - grid["last_click"] - 1]
    assert len(grid) == 21 and np.abs(grid["mean"] - truth).max() < 0.09


def test_dbn_relevance_is_attraction_times_satisfaction():
    found = fitted("DBN").relevance().merge(known("DBN", PAGES)[1])
    assert 0.85 < coverage(found, found["attractiveness"] * found["satisfaction"]) < 0.96


@pytest.mark.parametrize("name", CLICK_MODELS)
def test_unconditional_predictions_match_simulated_rates_and_ignore_clicks(name):
    post, log = fitted(name), known(name, PAGES)[0]
    chances = post.predict(log.drop(columns="click"), conditional=False)
    np.testing.assert_array_equal(chances, post.predict(log.assign(click=1), conditional=False))
    simulated = post.simulate(log).to_pandas()["click"]
    for clicks in (simulated, log["click"]):
        assert (clicks - chances).groupby(log["rank"]).mean().abs().max() < 0.012


def test_gcm_recovers_user_and_document_effects_in_each_score():
    rng, pages, length = np.random.default_rng(0), 30_000, 5
    query = rng.integers(40, size=pages)
    doc = query[:, None] * 12 + np.argsort(rng.random((pages, 12)))[:, :length]
    phone, video = rng.random((pages, 1)) < 0.4, (rng.random(480) < 0.5)[doc]
    price = rng.normal(size=480)[doc]
    planted = {
        "attractiveness": (0.4, -0.5, 0.3),
        "after_click": (-0.6, 0.5, 0),
        "after_skip": (0.5, 0.4, -0.2),
    }
    chances = (
        ndtr(bias + by_user * phone + by_kind * video + by_price * price)
        for bias, (by_user, by_kind, by_price) in zip((-0.5, 0, 0.7), planted.values(), strict=True)
    )
    log = table(query, doc, browse(rng, *chances)).assign(
        device=np.where(phone, "phone", "desk").repeat(length),
        kind=np.where(video, "video", "text").ravel(),
        price=100 + 20 * price.ravel(),
    )
    post = bc.GCM(user="device", doc=["kind", "price"]).fit(log)
    weights = post.weights().set_index(["score", "value"])["mean"].sort_index()
    for score, truth in planted.items():
        w = weights[score]
        found = w["phone"] - w["desk"], w["video"] - w["text"], w["per sd"]
        np.testing.assert_allclose(found, truth, atol=0.1)

    # Relevance is the click chance at rank 1, averaged over the users.
    first = log.drop_duplicates("doc").set_index("doc")
    base = -0.5 - 0.5 * (first["kind"] == "video") + 0.3 * (first["price"] - 100) / 20
    truth = 0.6 * ndtr(base) + 0.4 * ndtr(base + 0.4)
    assert (post.relevance().set_index("doc")["mean"] - truth).abs().mean() < 0.015


def test_a_ranking_that_never_varies_gives_wide_propensities_and_says_so():
    post = bc.PBM().fit(known("PBM", PAGES, queries=300, shuffle=0.0)[0])
    assert coverage(post.propensities(), examination(6)) == 1
    assert any("cannot separate position" in note for note in post.notes)
    assert not fitted("PBM").notes


@pytest.mark.parametrize("skill", [0.0, -0.6])
def test_a_poor_ranker_earns_no_trust(skill):
    log, truth = known("PBM", 8000, queries=300, skill=skill)

    def error(model):
        found = model.fit(log).relevance().merge(truth)
        return (found["mean"] - found["attractiveness"]).abs().mean()

    assert error(bc.PBM()) < 1.01 * error(bc.PBM(usual_rank=False))


def test_observed_satisfaction_sharpens_dbn():
    rng, pages = np.random.default_rng(0), 6000
    query = rng.integers(30, size=pages)
    doc = query[:, None] * 8 + np.argsort(rng.random((pages, 8)))[:, :5]
    attract, satisfy = rng.uniform(0.1, 0.5, 240), rng.uniform(0.05, 0.95, 240)
    content = rng.random(doc.shape) < satisfy[doc]
    clicks = browse(rng, attract[doc], GAMMA * ~content, GAMMA)
    bought = clicks & content & (rng.random(doc.shape) < 0.7)
    log, truth = table(query, doc, clicks), pd.DataFrame({"doc": range(240), "truth": satisfy})

    with_signs = bc.DBN().fit(log.assign(satisfied=bought.ravel()))
    found = [x.estimates("satisfaction").merge(truth) for x in (with_signs, bc.DBN().fit(log))]
    sharp, plain = ((x["mean"] - x["truth"]).abs().mean() for x in found)
    assert sharp < 0.75 * plain and coverage(found[0], found[0]["truth"]) > 0.82
    assert with_signs.estimates("signal_if_satisfied")["mean"].item() == pytest.approx(
        0.7, abs=0.06
    )
    assert with_signs.update(log.assign(page=-1 - log["page"])).score(log)["log_likelihood"] > -0.5
