"""A day that is unlike the days before is refused, and ordinary change is not."""

import numpy as np
import pandas as pd
import pytest

import bayesclick as bc

TRUTH = np.random.default_rng(0).uniform(0.1, 0.6, (60, 6))


def day(number, pages=1500, rate=1.0, queries=range(30)):
    rng = np.random.default_rng(number)
    query, doc = rng.choice(queries, (pages, 1)), rng.random((pages, 6)).argsort()
    click = rng.random(doc.shape) < rate * TRUTH[query, doc] / np.arange(1, 7)
    table = pd.DataFrame({"page": np.arange(pages).repeat(6) + 10_000 * number})
    table = table.assign(query=query.repeat(6), doc=doc.ravel(), rank=table.index % 6 + 1)
    satisfied = click.ravel() & (rng.random(len(table)) < 0.3)
    return table.assign(click=click.ravel(), satisfied=satisfied)


@pytest.fixture(scope="module")
def post():
    return bc.PBM().fit(day(0))


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (day(1, rate=0), "got 0 clicks"),
        (day(1, rate=0.15), "were expected"),
        (day(1, rate=0, queries=range(30, 60)), "0.00% of its results"),
        (day(1).query("click"), "were expected"),
        (day(1, queries=range(30, 60)).query("click"), "100.00% of its results"),
        (day(1).assign(satisfied=False), "0 of its clicks satisfied"),
        (day(1).assign(rank=lambda x: 7 - x["rank"]), "run backwards"),
        (day(1).drop(columns="query"), "no queries"),
        ([day(1), day(2, rate=0), day(3)], "got 0 clicks"),
        ([day(i, 10, rate=0) for i in range(1, 40)], "got 0 clicks"),
    ],
)
def test_a_broken_day_is_refused_unless_forced(post, broken, cause):
    with pytest.raises(bc.DataError, match=f"unlike those before it.*{cause}.*force=True"):
        post.update(broken)
    assert post.update(broken, force=True, passes=2).state.pages > post.state.pages


@pytest.mark.parametrize(
    "usual",
    [
        day(1, 750, rate=0.5),
        day(1, rate=2),
        day(1, rate=0.25, queries=range(30, 60)),
        day(1).query("rank > 3"),
        day(1, 1, rate=0),
        day(1, 1, rate=100),
        day(1, 25, rate=0),
    ],
)
def test_a_weekend_new_queries_and_small_updates_pass(post, usual):
    assert post.update(usual, passes=2).state.pages == 1500 + usual["page"].nunique()


def test_slow_drift_and_a_forced_change_become_usual(post, tmp_path):
    drifted = post
    for i, rate in enumerate([0.6, 0.35, 0.2, 0.12], 1):
        drifted = drifted.update(day(i, 2000, rate), passes=2)
    assert drifted.update(day(9), passes=2).state.pages == 11_000
    post.update(day(1, 600, rate=0.1), force=True).save(tmp_path / "post")
    assert bc.load(tmp_path / "post").update(day(2, 3000, rate=0.1), passes=2).state.pages == 5100


def totals(table):
    by_rank = table.groupby(["query", "doc", "rank"], as_index=False)
    return by_rank.agg(impressions=("click", "size"), clicks=("click", "sum"))


def cells(table):
    return totals(table).groupby(["query", "doc"], as_index=False)[["impressions", "clicks"]].sum()


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (bc.PBM(), totals),
        (bc.MF(keyword="query", ad="doc", rank=0), cells),
        (bc.CTR("lr", fields=["doc", "rank"], epochs=1), lambda table: table),
    ],
)
def test_totals_cells_and_rows_are_judged_alike(model, shape):
    post = model.fit(shape(day(0)))
    assert post.update(shape(day(1, 750, rate=0.5))).state.pages > post.state.pages
    with pytest.raises(bc.DataError, match="unlike"):
        post.update(shape(day(1, rate=0)))


def test_a_few_totals_are_judged_but_one_is_not():
    first = cells(day(0, 4000, queries=[0]))
    post = bc.MF(keyword="query", ad="doc", rank=0).fit(first)
    assert post.update(first[:1].assign(clicks=0)).state.pages == 7
    with pytest.raises(bc.DataError, match="unlike"):
        post.update(first.assign(clicks=0))


@pytest.mark.parametrize("unfit", [day(1, 100).query("click"), day(1, 100, rate=0)])
def test_a_first_log_of_only_clicks_or_none_is_refused(unfit):
    with pytest.raises(bc.DataError, match="not fit to model"):
        bc.DBN().fit(unfit)
