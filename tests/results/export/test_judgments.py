import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bayesclick as bc
from bayesclick.results.export.judgments import graded


def believing(means, query="q", impressions=20, clicks=1, lower=None):
    table = pd.DataFrame({"query": query, "doc": range(len(means)), "mean": means})
    table = table.assign(lower=means if lower is None else lower)
    return table.assign(impressions=impressions, clicks=clicks)


def test_shares_are_as_stated():
    post = believing(np.linspace(0.9, 0.1, 100))
    assert np.bincount(graded(post)["grade"]).tolist() == [40, 30, 20, 10]
    assert np.bincount(graded(post, grades=2)["grade"]).tolist() == [67, 33]


@pytest.mark.parametrize("rate", [0.03, 0.3])
def test_grades_are_spread_and_true_at_any_click_rate(rate):
    rng, pages = np.random.default_rng(0), 12_000
    truth = rng.uniform(0, 1, (10, 10)) ** 2 * rate * 3 / 0.9
    query, doc = rng.integers(10, size=(pages, 1)), rng.random((pages, 10)).argsort()
    click = rng.random((pages, 10)) < truth[query, doc] * np.linspace(1, 0.8, 10)
    log = pd.DataFrame({"doc": doc.ravel(), "click": click.ravel()})
    log = log.assign(page=np.arange(pages).repeat(10), query=query.repeat(10))
    table = bc.PBM().fit(log).judgments()
    assert np.bincount(table["grade"]).tolist() == [40, 30, 20, 10]
    true = pd.Series(truth[table["query"], table["doc"]])
    assert true.corr(table["grade"]) > 0.9


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from([0, 1e-9, 0.1, 0.2, 0.5, 0.7, 0.99]), min_size=1), st.integers(2, 8)
)
def test_grades_follow_relevance_and_their_thresholds_repeat_them(means, grades):
    post = believing(np.array(means, float))
    for per_query in (True, False):
        table = graded(post, grades=grades, per_query=per_query)
        assert table.groupby("mean")["grade"].nunique().max() == 1
        assert table.sort_values("mean")["grade"].is_monotonic_increasing
        assert table["grade"].between(0, grades - 1).all()
    again = graded(post, thresholds=table.attrs["thresholds"])
    assert again["grade"].equals(table["grade"])


def test_the_better_of_two_gets_the_top_grade_and_equals_get_none():
    assert graded(believing([0.5, 0.1]))["grade"].tolist() == [3, 0]
    assert graded(believing([0.2] * 5))["grade"].tolist() == [0] * 5


def test_thresholds_and_the_lower_bound():
    post = believing([0.4, 0.3, 0.05], lower=[0.01, 0.25, 0.04])
    assert graded(post, thresholds=[0.05, 0.2, 0.4])["grade"].tolist() == [3, 2, 1]
    assert graded(post, thresholds=[0.05, 0.2, 0.4], by="lower")["grade"].tolist() == [0, 2, 0]


def test_per_query_ignores_how_easy_a_query_is():
    means = np.r_[np.linspace(0.9, 0.5, 10), np.linspace(0.09, 0.05, 10)]
    table = graded(believing(means, np.repeat(["easy", "hard"], 10)), per_query=True)
    assert table["grade"].tolist() == [3, 2, 2, 1, 1, 1, 0, 0, 0, 0] * 2


@pytest.mark.parametrize(
    ("impressions", "least", "kept"),
    [
        ([50, 40, 10, 9], None, 3),
        ([4, 3, 3, 1], None, 3),
        ([2, 1, 1, 1], None, 1),
        ([1] * 4, 1, 4),
        ([5, 4, 3, 2], 5, 1),
    ],
)
def test_thin_pairs_are_left_out_and_counted(impressions, least, kept):
    table = graded(believing([0.4, 0.3, 0.2, 0.1], "q", impressions), min_impressions=least)
    assert table["doc"].tolist() == list(range(kept))
    assert sum(table.attrs["report"].values()) == 4 - kept


def test_pairs_shown_once_get_no_grade_unless_asked():
    rows = np.arange(2000)
    log = pd.DataFrame(
        {"page": rows // 10, "query": rows // 10, "doc": rows, "click": rows % 7 == 0}
    )
    post = bc.DBN().fit(log)
    with pytest.raises(bc.DataError, match=r"nearly all prior.*min_impressions"):
        post.judgments()
    assert len(post.judgments(min_impressions=1)) == 2000


def test_pairs_shown_where_no_one_reads_get_no_grade():
    rng, pages = np.random.default_rng(0), np.arange(3000)
    rank = np.tile(np.arange(1, 9), len(pages))
    doc = np.c_[rng.random((len(pages), 4)).argsort(), np.tile([4, 5, 6, 7], (len(pages), 1))]
    log = pd.DataFrame({"page": pages.repeat(8), "query": pages.repeat(8) // 12, "rank": rank})
    log = log.assign(doc=doc.ravel(), click=rng.random(len(log)) < np.where(rank < 5, 0.4, 0))
    post = bc.PBM().fit(log)
    assert set(post.judgments()["doc"]) == {0, 1, 2, 3}
    assert list(post.judgments().attrs["report"].values()) == [1000]
    assert len(post.judgments(min_impressions=1)) == 2000


def test_a_query_keeps_its_number_through_updates_and_filters():
    def day(queries):
        rows = [(p, q, d, d == "a") for p, q in enumerate(queries) for d in "ab"]
        return pd.DataFrame(rows, columns=["page", "query", "doc", "click"])

    first = bc.PBM().fit(day(["m"] + ["z"] * 5))
    numbers = first.judgments().groupby("query")["qid"].first()
    later = first.update(day(["a"] * 5)).judgments(min_impressions=2)
    assert later.groupby("query")["qid"].first().to_dict() == {"z": numbers["z"], "a": 3}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "upper"}, "by="),
        ({"grades": 1}, "grades="),
        ({"thresholds": [0.4, 0.1]}, "rising"),
        ({"thresholds": [1, 2, 3]}, "from 0 to 1"),
        ({"thresholds": [np.nan]}, "rising"),
        ({"thresholds": [0.1], "per_query": True}, "Leave out"),
        ({"min_impressions": 21}, "the most is 20"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(bc.DataError, match=message):
        graded(believing([0.2, 0.1]), **options)


def test_no_clicks_give_no_grades():
    with pytest.raises(bc.DataError, match="no clicks"):
        graded(believing([0.2, 0.1], clicks=0))
