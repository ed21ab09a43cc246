from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from workflow_fits import fitted, split

import bayesclick as bc
from bayesclick.experiments.worlds import simulate
from bayesclick.inference.memory.memory import Memory


def usual_pages(log, length=10):
    pairs = log.assign(log_rank=np.log(log["rank"])).groupby(["query", "doc"], observed=True)
    pairs = pairs["log_rank"].agg(["size", "mean"]).reset_index()
    top = pairs.sort_values(["size", "mean"], ascending=[False, True]).groupby("query").head(length)
    top = top.sort_values(["query", "mean"])
    return top.assign(page=top["query"], rank=top.groupby("query").cumcount() + 1)[
        ["page", "query", "doc", "rank"]
    ]


def test_upside_down_queries_come_first_and_the_intervals_hold_the_truth():
    world = simulate("broken", 30_000, queries=60, seed=1)
    post = bc.UBM().fit(world.log)
    table = post.opportunities()
    assert list(table) == ["query", "pages", "mean", "sd", "lower", "upper", "total"]
    assert table["total"].is_monotonic_decreasing
    assert world.inverted[table.nlargest(3, "mean")["query"]].sum() >= 2

    table = table.set_index("query").sort_index()
    better = post.rank(by="mean", top=10).assign(page=lambda x: x["query"])
    better, usual = (
        world.expected_clicks(x.assign(device="phone")) for x in (better, usual_pages(world.log))
    )
    assert ((table["lower"] <= better - usual) & (better - usual <= table["upper"])).mean() > 0.7
    assert np.corrcoef(table["mean"], better - usual)[0, 1] > 0.6
    assert table["pages"].tolist() == world.log.groupby("query")["page"].nunique().tolist()
    np.testing.assert_allclose(table["total"], table["mean"] * table["pages"])


def test_the_gain_is_averaged_over_the_logs_visits():
    post, log = fitted("gcm"), split()[0].to_pandas().astype({"query": str, "doc": str})
    best = post.opportunities().iloc[0]
    features = log[log["query"] == best["query"]].drop_duplicates("doc")[
        ["doc", "category", "price"]
    ]
    better = post.rank(query=best["query"], by="mean", top=10)
    usual, gain = usual_pages(log[log["query"] == best["query"]]), 0
    for device, share in log["device"].value_counts(normalize=True).items():
        pages = (x.merge(features).assign(device=device) for x in (better, usual))
        gain += share * np.subtract(*(post.predict(x, False, logged=False).sum() for x in pages))
    assert best["mean"] == pytest.approx(gain, rel=0.03)


def ragged(lengths, first=0):
    pages = [(first + i, rank) for i, length in enumerate(lengths) for rank in range(length)]
    log = pd.DataFrame(pages, columns=["page", "place"]).assign(query="q")
    doc = (log["place"] + log["page"] % 2) % 6
    return log.assign(doc=doc, click=(doc == 3) & (log["page"] % 3 > 0)).drop(columns="place")


def test_a_page_is_as_long_as_most_of_the_querys_pages():
    post = bc.PBM().fit(ragged([6] * 10 + [2] * 5)).update(ragged([4] * 40, 100), force=True)
    assert post.opportunities()["pages"].item() == 55
    assert post.to_html().count("<li><span>") == 2 * 4


def test_without_a_count_of_pages_it_is_worked_out_from_the_pairs():
    post = fitted("pbm")
    forgetful = bc.Posterior(replace(post.state, memory=Memory()))
    pd.testing.assert_frame_equal(forgetful.opportunities(), post.opportunities())


def test_a_page_that_cannot_be_bettered_gains_exactly_nothing():
    log = pd.DataFrame({"page": range(40), "doc": "a", "click": np.arange(40) % 2})
    assert bc.PBM().fit(log).opportunities().iloc[0, 1:].tolist() == [40, 0, 0, 0, 0, 0]
