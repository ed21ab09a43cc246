"""Click models with a backbone or factors, on logs whose relevance is known for every pair."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr
from torch import nn

import bayesclick as bc

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FIELDS = ["intent", "category", "price"]
QUERIES, SHOWN, NEVER = 150, np.arange(20), np.arange(20, 30)


def described(rng):
    """Each query has 30 documents of its own, whose relevance follows from features."""
    query = np.arange(QUERIES).repeat(30)
    intent, category = rng.integers(0, 5, QUERIES)[query], rng.integers(0, 5, len(query))
    price = rng.normal(size=len(query))
    score = -0.4 + rng.normal(0, 0.6, (5, 5))[intent, category] - 0.3 * price
    score += rng.normal(0, 0.3, QUERIES)[query] + rng.normal(0, 0.3, len(query))
    columns = {"query": query, "doc": np.arange(len(query)), "intent": intent}
    return pd.DataFrame(columns | {"category": category, "price": price, "truth": ndtr(score)})


def shown(pairs, choices, pages, rng, chain=False):
    """Pages of six, from a ranker that knows a little. Users follow PBM, or a DBN's chain."""
    pool = 30 * rng.integers(0, QUERIES, (pages, 1)) + choices
    order = np.argsort(rng.normal(0, 1, pool.shape) - pairs.truth.to_numpy()[pool])[:, :6]
    rows = pairs.take(np.take_along_axis(pool, order, 1).ravel()).reset_index(drop=True)
    rows["page"], rows["rank"] = rows.index // 6, rows.index % 6 + 1
    attracted = (rng.random(len(rows)) < rows.pop("truth").to_numpy()).reshape(pages, 6)
    examined = rng.random((pages, 6)) < np.arange(1, 7) ** -0.7
    if chain:
        goes_on = rng.random((pages, 6)) < np.where(attracted, 0.9 * 0.5, 0.9)
        examined = np.c_[np.ones(pages), goes_on[:, :-1]].cumprod(1) > 0
    return rows.assign(click=(attracted & examined).ravel().astype(int))


RNG = np.random.default_rng(0)
PAIRS = described(RNG)
TRAIN, TEST = shown(PAIRS, SHOWN, 8000, RNG), shown(PAIRS, NEVER, 3000, RNG)
CANDIDATES = PAIRS[PAIRS.index % 30 >= 20]


def backbone(fields=FIELDS, **options):
    return bc.CTR("fm", fields=fields, options={"dim": 16}, **options)


def fit(model, log=TRAIN):
    return model.fit(log, progress=False)


def judged(post, candidates=CANDIDATES, pairs=PAIRS):
    """The error of the relevances, and the share of true ones within their intervals."""
    table = post.relevance(candidates=candidates).merge(pairs)
    error = np.sqrt(np.mean((table["mean"] - table.truth) ** 2))
    return error, table.truth.between(table.lower, table.upper).mean()


@pytest.fixture(scope="module")
def post():
    return fit(bc.PBM(backbone=backbone()))


def test_on_pairs_never_shown_it_predicts_clicks_better_than_either_part(post):
    parts = bc.PBM(), backbone(), backbone([*FIELDS, "rank"]), backbone([*FIELDS, "rank", "query"])
    best = max(fit(model).score(TEST)["log_likelihood"] for model in parts)
    assert post.score(TEST)["log_likelihood"] > best + 0.002


def test_relevance_is_corrected_for_position_and_its_intervals_cover(post):
    (error, cover), (_, shown_cover) = judged(post), judged(post, None)
    assert error < 0.6 * judged(fit(bc.PBM()))[0]
    assert 0.85 < cover < 0.95 and 0.85 < shown_cover < 0.95
    table = post.relevance(candidates=CANDIDATES)
    assert len(table) == len(CANDIDATES) and not table.impressions.any()
    assert table["mean"].mean() == pytest.approx(CANDIDATES.truth.mean(), abs=0.02)
    np.testing.assert_allclose(post.propensities()["mean"], np.arange(1, 7) ** -0.7, atol=0.03)


def test_intervals_cover_on_a_sparse_log_with_ids_among_the_fields():
    post = fit(bc.PBM(backbone=backbone([*FIELDS, "Query", "doc"])), TRAIN[:12_000])
    assert 0.83 < judged(post)[1] < 0.97


def test_an_unseen_feature_value_widens_the_interval_and_still_covers(post):
    blind = CANDIDATES.assign(category="new")
    known, unknown = (post.relevance(candidates=x).sd.mean() for x in (CANDIDATES, blind))
    assert unknown > 1.2 * known and 0.85 < judged(post, blind)[1] < 0.97


def test_a_candidate_does_not_depend_on_the_others(post):
    together = post.relevance(candidates=CANDIDATES).set_index("doc")
    for doc in CANDIDATES.doc[::400]:
        alone = post.relevance(candidates=PAIRS[PAIRS.doc == doc]).set_index("doc")
        np.testing.assert_allclose(alone, together.loc[[doc]], atol=1e-6)


def test_an_update_is_close_to_one_fit_and_leaves_the_old_posterior_alone(post):
    old = fit(post.model, TRAIN[:6000])
    before = judged(old)
    error, cover = judged(old.update(TRAIN[6000:], progress=False))
    assert judged(old) == before
    assert error < min(before[0], 1.08 * judged(post)[0]) and 0.85 < cover < 0.95
    assert judged(post.update(TRAIN[:6], progress=False))[0] < 1.02 * judged(post)[0]


def test_it_is_saved_and_loaded(post, tmp_path):
    post.save(tmp_path / "pbm")
    loaded = bc.load(tmp_path / "pbm")
    assert judged(loaded) == judged(post) and judged(loaded, None) == judged(post, None)
    np.testing.assert_array_equal(loaded.predict(TEST), post.predict(TEST))


def test_it_goes_to_arviz_and_is_displayed(post):
    draws = post.to_arviz(TEST[:60], draws=40, max_pairs=5000).posterior["relevance"]
    assert float(draws.mean()) == pytest.approx(post.relevance()["mean"].mean(), abs=0.005)
    assert "point estimates" in post._repr_html_()


def test_an_own_module_serves_as_a_backbone(tmp_path):
    class Slope(nn.Linear):
        def forward(self, codes, numbers):
            return super().forward(numbers)[:, 0]

    model = bc.PBM(backbone=bc.CTR(lambda *_: Slope(1, 1), fields="price", learning_rate=0.05))
    fit(model).save(tmp_path / "own")
    table = bc.load(tmp_path / "own", model=model).relevance(candidates=CANDIDATES).merge(PAIRS)
    slopes = [np.polyfit(table.price, table[name], 1)[0] for name in ("mean", "truth")]
    assert slopes[0] == pytest.approx(slopes[1], abs=0.02)


def test_a_chain_model_takes_a_backbone_with_cl4ctr():
    rng = np.random.default_rng(1)
    train, test = (shown(PAIRS, x, 4000, rng, chain=True) for x in (SHOWN, NEVER))
    models = bc.DBN(backbone=backbone(contrastive=bc.CL4CTR())), bc.DBN()
    composed, alone = (fit(model, train).score(test)["log_likelihood"] for model in models)
    assert composed > alone + 0.02


def test_factors_judge_pairs_never_shown():
    rng = np.random.default_rng(2)
    query = np.arange(QUERIES).repeat(30)
    doc = np.concatenate([rng.choice(60, 30, replace=False) for _ in range(QUERIES)])
    score = (rng.normal(0, 0.7, (QUERIES, 2))[query] * rng.normal(0, 0.7, (60, 2))[doc]).sum(1)
    truth = ndtr(-0.4 + score + rng.normal(0, 0.2, len(doc)))
    pairs = pd.DataFrame({"query": query, "doc": doc, "truth": truth})
    log, candidates = shown(pairs, SHOWN, 12_000, rng, chain=True), pairs[pairs.index % 30 >= 20]
    fits = [fit(bc.DBN(factors=rank, fixed={"satisfaction": 0.5}), log) for rank in (2, 0)]
    (error, cover), (plain_error, _) = (judged(x, candidates, pairs) for x in fits)
    assert error < 0.6 * plain_error and 0.83 < cover < 0.96


def test_what_a_backbone_cannot_use_is_refused(post):
    for model, message in (
        (bc.CTR(), "Name the backbone's columns"),
        (backbone(["rank"]), "accounts for the position"),
        (backbone(numeric=["price"]), "bc.ClickLog"),
        (backbone(negative_rate=0.5), "negative_rate"),
    ):
        with pytest.raises(bc.DataError, match=message):
            bc.PBM(backbone=model)
    with pytest.raises(bc.DataError, match="'price'"):
        post.relevance(candidates=CANDIDATES.drop(columns="price"))
