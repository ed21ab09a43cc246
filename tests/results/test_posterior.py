import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import CLICK_MODELS, known
from scipy.special import ndtr
from scipy.stats import mannwhitneyu

import bayesclick as bc
from bayesclick.data.readers import source as source_module
from bayesclick.results import summaries

COLUMNS = ["query", "doc", "mean", "sd", "lower", "upper", "impressions", "clicks"]


@pytest.fixture(scope="module")
def log():
    return known("DBN", 1500)[0]


@pytest.fixture(scope="module")
def post(log):
    return bc.DBN().fit(log)


def test_relevance_has_each_pair_once_with_its_counts(post, log):
    table = post.relevance()
    counts = log.groupby(["query", "doc"])["click"].agg(impressions="size", clicks="sum")
    assert list(table) == list(post.estimates("satisfaction")) == COLUMNS
    pd.testing.assert_frame_equal(
        table.set_index(["query", "doc"])[list(counts)].sort_index(), counts
    )
    pd.testing.assert_frame_equal(
        post.relevance(query="3"), table.query("query == 3").reset_index(drop=True)
    )
    assert (post.relevance(0.5)["upper"] < table["upper"]).all()


def test_predictions_follow_the_input_order_in_tables_and_streams(post, log, tmp_path, monkeypatch):
    expected, shuffled = post.predict(log), log.sample(frac=1, random_state=0)
    shuffled.to_csv(tmp_path / "log.csv", index=False)
    for source in (shuffled, tmp_path / "log.csv"):
        np.testing.assert_allclose(post.predict(source), expected[shuffled.index])
    monkeypatch.setattr(source_module.chunks, "__defaults__", (2000,))
    assert len(list(source_module.chunks(tmp_path / "log.csv"))) > 1
    np.testing.assert_allclose(post.predict(tmp_path / "log.csv"), expected[shuffled.index])
    np.testing.assert_allclose(post.predict(iter([log[:600], log[600:]])), expected)


def test_scores_equal_their_definitions(post, log):
    chances, clicks = post.predict(log), log["click"] > 0
    each = pd.Series(np.log(np.where(clicks, chances, 1 - chances)))
    wins = mannwhitneyu(chances[clicks], chances[~clicks]).statistic
    for source in (log, [log[:600], log[600:]]):
        score = post.score(source)
        assert score["log_likelihood"] == pytest.approx(each.mean())
        assert score["perplexity"] == pytest.approx(
            np.exp(-each.groupby(log["rank"]).mean()).mean()
        )
        assert score["auc"] == pytest.approx(wins / clicks.sum() / (~clicks).sum(), abs=1e-5)


def test_cascade_counts_what_it_cuts_and_floors(log):
    clicks, post = log.groupby("page")["click"].sum(), bc.Cascade().fit(log)
    assert list(post.report.values()) == [(clicks - 1).clip(0).sum()]
    assert post.score(log)["floored_pages"] == (clicks > 1).sum()
    assert post.relevance()["impressions"].sum() == len(log)


def test_ids_come_back_as_they_went_in_and_match_across_types(post, log):
    as_text = log.astype({"query": str, "doc": str})
    np.testing.assert_array_equal(post.predict(as_text), post.predict(log))
    np.testing.assert_allclose(bc.DBN().fit(as_text).predict(log), post.predict(log), atol=0.03)
    odd = pd.DataFrame({"page": 1, "query": "NA", "doc": ["007", "7", "7.0"], "click": [1, 0, 0]})
    table = post.update(odd).relevance(query="NA")
    assert table["doc"].tolist()[0] == "007" and set(table["doc"]) == set(odd["doc"])


def test_an_unseen_pair_gets_a_wide_answer_and_no_credit_for_a_proposed_rank(log):
    post = bc.PBM().fit(known("PBM", 6000, skill=2.0)[0])
    new = pd.DataFrame({"page": 1, "query": "new", "doc": list("abcdef")})
    looks = post.propensities()["mean"]
    proposed = post.predict(new, conditional=False, logged=False) / looks
    logged = post.predict(new, conditional=False) / looks
    np.testing.assert_allclose(proposed, proposed[0], rtol=1e-3)
    assert logged[0] > 1.5 * logged[5]
    assert post.relevance(candidates=new)["sd"].min() > post.relevance()["sd"].median()


def test_features_keep_the_kind_and_scale_of_the_first_fit(log):
    rich = log.assign(
        price=np.where(log["doc"] % 9 == 0, np.nan, log["doc"] * 1.5), hour=log["page"] % 4
    )
    post = bc.GCM(user="hour", doc="price").fit(rich)
    expected = post.predict(rich)
    np.testing.assert_allclose(post.predict(rich[:60]), expected[:60])
    np.testing.assert_allclose(post.predict(rich.astype({"hour": float})), expected)
    np.testing.assert_allclose(post.predict(rich.astype({"hour": str})), expected)
    assert np.isfinite(post.predict(rich.assign(hour=None, price=np.nan))).all()
    assert post.weights().query("feature == 'price'")["value"].tolist()[:2] == ["per sd", None]
    with pytest.raises(bc.DataError, match="'price' is numeric, but holds 'cheap'"):
        post.predict(rich.assign(price="cheap"))
    with pytest.raises(bc.DataError, match="needs the feature column 'hour'"):
        post.predict(log)


def test_a_feature_with_many_values_is_learned_and_its_evidence_grows_with_ids_alone():
    rng, log = np.random.default_rng(0), known("PBM", 12_000)[0]
    visitor = rng.integers(800, size=12_000).repeat(6)
    log = log.assign(visitor=visitor, click=log["click"] * (visitor % 2))
    post = bc.GCM(user="visitor").fit(log[:36_000]).update(log[36_000:])
    chances = post.predict(log, conditional=False)
    assert chances[visitor % 2 == 0].mean() < 0.15 * chances[visitor % 2 == 1].mean()
    assert post.state.guide.settled.cross_precision[0].nnz < 25 * len(post.relevance())


def test_summaries_equal_monte_carlo():
    rng = np.random.default_rng(0)
    scores = {name: (rng.normal(-0.5, 1, 8), rng.uniform(0.01, 0.5, 8)) for name in "rs"}
    r, s = (
        ndtr(rng.normal(mean, variance**0.5, (200_000, 8))) for mean, variance in scores.values()
    )
    product = summaries.of_function(lambda chances: chances["r"] * chances["s"], scores, 0.9)
    for found, draws in ((summaries.of_probit(*scores["r"], 0.9), r), (product, r * s)):
        for name, expected in summaries.of_draws(draws, 0.9).items():
            np.testing.assert_allclose(found[name], expected, rtol=0.05, atol=1e-3)


def assert_sound(post, log):
    for conditional in (True, False):
        chances = post.predict(log, conditional)
        assert chances.shape == (len(log),) and ((chances >= 0) & (chances <= 1)).all()
    for table in (post.relevance(), post.propensities()):
        assert np.isfinite(table[COLUMNS[2:6]].to_numpy()).all()
        assert (table["lower"] <= table["upper"]).all()
    assert post.converged and np.isfinite(post.score(log)["log_likelihood"])


SHAPES = {
    "one result": lambda log: log[:1],
    "one page": lambda log: log[:6],
    "no clicks": lambda log: log.assign(click=0),
    "only clicks": lambda log: log.assign(click=1),
    "one document": lambda log: log.assign(doc="only"),
    "one-off queries": lambda log: log.assign(query=log["page"]),
    "long pages": lambda log: log.assign(
        page=log.index // 50, query=1, click=log.index % 150 < 70
    ).drop(columns="rank"),
    "deep ranks": lambda log: log.assign(rank=log["rank"] ** 5),
}


@pytest.mark.parametrize("name", CLICK_MODELS)
@pytest.mark.parametrize("shape", SHAPES)
def test_extreme_logs_give_sound_answers(name, shape, log):
    log = SHAPES[shape](log[:1200])
    post = getattr(bc, name)().fit(log, force=True)
    assert_sound(post, log)
    if shape in ("no clicks", "only clicks"):
        top = post.predict(log)[log["rank"] == 1]
        assert np.abs(top - log["click"][0]).mean() < 0.02


results = st.tuples(st.sampled_from("abcd"), st.integers(1, 3), st.integers(0, 2))
pages = st.tuples(st.sampled_from(["q", "NA", "7"]), st.lists(results, min_size=1, max_size=7))


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(CLICK_MODELS), st.lists(pages, min_size=2, max_size=8))
def test_any_log_can_be_fitted_and_updated(name, pages):
    rows = [(n, query, *result) for n, (query, page) in enumerate(pages) for result in page]
    log = pd.DataFrame(rows, columns=["page", "query", "doc", "rank", "click"])
    log["rank"] = log.groupby("page")["rank"].cumsum()
    post = getattr(bc, name)().fit(log.query("page == 0"), force=True).update(log.query("page > 0"))
    assert_sound(post, log)
    assert post.relevance()["clicks"].sum() == (log["click"] > 0).sum()
