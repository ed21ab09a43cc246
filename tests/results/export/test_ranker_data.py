from decimal import Decimal
from types import SimpleNamespace

import lightgbm
import numpy as np
import pandas as pd
import pytest

import bayesclick as bc

QUERIES, DOCS, PAGES = 150, 8, 15_000
EXAMINATION = 1 / np.arange(1, DOCS + 1)


@pytest.fixture(scope="module")
def world():
    """`quality` sets relevance, while the old ranker mostly follows `fame`."""
    rng = np.random.default_rng(0)
    quality, fame = rng.normal(size=(2, QUERIES, DOCS))
    truth = 1 / (1 + np.exp(1 - 0.7 * quality))
    query = rng.integers(QUERIES, size=(PAGES, 1))
    doc = np.argsort(-(fame + 0.2 * quality)[query[:, 0]] - 0.5 * rng.normal(size=(PAGES, DOCS)))
    click = rng.random(doc.shape) < truth[query, doc] * EXAMINATION
    log = pd.DataFrame({"doc": doc.ravel(), "click": click.ravel(), "query": query.repeat(DOCS)})
    log = log.assign(page=log.index // DOCS, rank=log.index % DOCS + 1)
    index = pd.MultiIndex.from_product([range(QUERIES), range(DOCS)], names=["query", "doc"])
    features = pd.DataFrame({"quality": quality.ravel(), "fame": fame.ravel()}, index)
    return SimpleNamespace(log=log, truth=truth, features=features, post=bc.PBM().fit(log))


def test_a_ranker_on_judgments_beats_one_on_click_rates(world):
    new = np.random.default_rng(1).normal(size=(500, DOCS, 2))
    gains, discount = 1 / (1 + np.exp(1 - 0.7 * new[..., 0])), 1 / np.log2(np.arange(2, 5))

    def ndcg(features, label, group):
        settings = {"objective": "lambdarank", "num_leaves": 7, "num_threads": 1, "verbose": -1}
        ranker = lightgbm.train(settings, lightgbm.Dataset(features, label, group=group), 30)
        scores = ranker.predict(new.reshape(-1, 2), num_threads=1).reshape(gains.shape)
        found = np.take_along_axis(gains, np.argsort(-scores)[:, :3], 1)
        return (found @ discount / (-np.sort(-gains)[:, :3] @ discount)).mean()

    rates = world.log.groupby(["query", "doc"])["click"].mean()
    raw = np.searchsorted(rates.quantile([0.4, 0.7, 0.9]), rates)
    data = world.post.ranker_data(world.features)
    ours = ndcg(data.features, data.label, data.group)
    assert ours > 0.97
    assert ours > ndcg(world.features, raw, [DOCS] * QUERIES) + 0.03


def test_rows_line_up_whatever_the_features_order_and_id_types(world):
    features = world.features.reset_index().astype({"doc": str}).sample(frac=0.9, random_state=0)
    data = world.post.ranker_data(features.rename(columns={"query": "Query"}))
    expected = world.features.loc[pd.MultiIndex.from_frame(data.pairs[["query", "doc"]])]
    np.testing.assert_array_equal(data.features, expected)
    np.testing.assert_array_equal(data.label, data.pairs["grade"])
    np.testing.assert_array_equal(
        np.unique(data.pairs["qid"]).repeat(data.group), data.pairs["qid"]
    )
    assert data.report["pairs with no features, left out"] == 120
    assert len(data.label) + sum(data.report.values()) == QUERIES * DOCS
    assert (data.pairs.groupby("qid")["grade"].nunique() > 1).all()
    assert abs(data.pairs.groupby("qid").cumcount().corr(data.pairs["grade"])) < 0.1


def test_features_of_documents_serve_every_query(world):
    data = world.post.ranker_data(pd.DataFrame({"doc": range(9), "twice": range(0, 18, 2)}))
    np.testing.assert_array_equal(data.features["twice"], 2 * data.pairs["doc"])
    assert data.report["rows of features with no judgment, left out"] == 1


def test_a_huge_query_is_split_into_groups_that_lightgbm_takes():
    rows = np.arange(20_002)
    post = bc.PBM().fit(pd.DataFrame({"page": rows // 2, "doc": rows, "click": rows % 3 == 0}))
    assert post.ranker_data(min_impressions=1).group.tolist() == [6667, 6667, 6668]


def test_lightgbm_takes_the_columns_of_a_real_catalogue(world):
    days = pd.to_timedelta(range(DOCS), "D")
    features = pd.DataFrame(
        {
            "doc": range(DOCS),
            "brand": list("aabbccd") + [None],  # noqa: RUF005
            "price, in [$]": [Decimal("1.5") * doc for doc in range(DOCS)],
            "in stock": pd.array([True, None] * 4, "boolean"),
            "in_stock": pd.array([1, None] * 4, "Int64"),
            "added": pd.Timestamp(0, tz="UTC") + days,
            "age": days,
            7: 0.5,
        }
    )
    data = world.post.ranker_data(features)
    rows = lightgbm.Dataset(data.features, data.label, group=data.group)
    ranker = lightgbm.train({"objective": "lambdarank", "num_threads": 1, "verbose": -1}, rows, 2)
    assert ranker.feature_name() == list(data.features) and data.features.shape[1] == 7
    np.testing.assert_allclose(data.features["price__in__$_"], 1.5 * data.pairs["doc"])
    np.testing.assert_allclose(data.features["added"], 86_400 * data.pairs["doc"])
    assert sum("renamed" in reason for reason in data.report) == 3
    with pytest.raises(bc.DataError, match="'tags' holds lists"):
        world.post.ranker_data(features.assign(tags=[["a"]] * DOCS))


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"sku": [1]}, "need a column 'doc'"),
        ({"doc": [1, 1]}, "two rows for {'doc': 1}"),
        ({"doc": ["001"]}, "No judged pair"),
        ({"doc": [1]}, "nothing to learn"),
    ],
)
def test_bad_features(world, features, message):
    with pytest.raises(bc.DataError, match=message):
        world.post.ranker_data(pd.DataFrame(features))


def test_weights_undo_position_bias_and_keep_the_input_order(world):
    log = world.log.sample(frac=1, random_state=0).reset_index(drop=True)
    table = world.post.click_weights(log)
    np.testing.assert_array_equal(table[["page", "doc"]], log[["page", "doc"]])
    np.testing.assert_allclose(table["propensity"], EXAMINATION[log["rank"] - 1], rtol=0.15)
    low = table[table["rank"] > 3]
    truth = world.truth[low["query"], low["doc"]].mean()
    assert (low["click"] * low["weight"]).mean() == pytest.approx(truth, rel=0.1)


def test_weights_are_clipped_and_marked_across_chunks(world):
    log = world.log.head(80).drop(columns="click")
    table = world.post.click_weights(iter([log[:40], log[40:]]), clip=2.5)
    np.testing.assert_allclose(table["weight"], np.minimum(1 / table["propensity"], 2.5))
    np.testing.assert_array_equal(table["clipped"], log["rank"] > 2)
    with pytest.raises(bc.DataError, match="1 or more"):
        world.post.click_weights(log, clip=0.1)


def test_a_chain_models_propensity_depends_on_the_results_above(world):
    post = bc.Cascade().fit(world.log.head(8000))
    page = world.log.head(DOCS)
    attract = post.relevance(query=page["query"][0]).set_index("doc")["mean"][page["doc"]]
    expected = np.r_[1, np.cumprod(1 - attract.to_numpy())[:-1]]
    np.testing.assert_allclose(post.click_weights(page)["propensity"], expected, rtol=0.01)


def test_only_click_models_give_weights():
    rows = pd.DataFrame({"click": [0, 1, 0, 1], "device": list("abab")})
    with pytest.raises(bc.DataError, match="no propensities"):
        bc.CTR("fm").fit(rows, passes=1).click_weights(rows)
