import numpy as np
import pandas as pd
import pytest

from bayesclick.data.log import ClickLog


def log_of(queries, **columns):
    return ClickLog(
        pd.DataFrame({"page": range(len(queries)), "query": queries, "doc": 1, **columns})
    )


@pytest.mark.parametrize("columns", [{}, {"time": "2024-01-31"}])
@pytest.mark.parametrize("strays", [0, 50])
def test_rows_grouped_by_query_lose_the_last_pages_of_each_query(columns, strays):
    queries = np.repeat(np.arange(10), 100)
    queries[:strays] = np.arange(strays) % 2  # no longer sorted, but nearly
    train, test = log_of(queries, **columns).split(0.25)
    assert len(test) == 250
    held, kept = (x.to_pandas().groupby("query")["page"] for x in (test, train))
    assert (abs(held.size() / np.bincount(queries) - 0.25) < 0.02).all()
    assert (held.min() > kept.max()).all()


def test_rare_queries_are_held_out_in_their_share():
    test = log_of(np.r_[np.zeros(400, int), np.arange(1, 401)]).split(0.25)[1]
    assert 90 < np.count_nonzero(test.to_pandas()["query"]) < 110


@pytest.mark.parametrize("kinds", [20, 1500])
def test_a_log_in_its_natural_order_loses_its_last_pages(kinds):
    rng = np.random.default_rng(0)
    queries = rng.integers(kinds, size=1000).repeat(rng.choice([1, 1, 1, 2], 1000))[:1000]
    assert log_of(queries).split(0.25)[1].page_ids.to_pylist() == list(range(750, 1000))
