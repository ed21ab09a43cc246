import numpy as np
import pandas as pd
import pytest

import bayesclick as bc
from bayesclick.example import example_labels


@pytest.fixture(scope="module")
def frame():
    return bc.example_log().to_pandas()


def test_a_seed_gives_one_log_and_another_seed_another():
    first, again, other = (bc.example_log(200, seed).to_pandas() for seed in (1, 1, 2))
    pd.testing.assert_frame_equal(first, again)
    assert len(first) == 2000
    assert not first["click"].equals(other["click"])


def test_the_labels_are_the_truth_behind_the_clicks(frame):
    top = frame[frame["rank"] == 1].merge(example_labels(), on=["query", "doc"], validate="m:1")
    assert len(top) == 20_000
    rates = top.groupby(pd.qcut(top["attractiveness"], 4))[["click", "attractiveness"]].mean()
    np.testing.assert_allclose(rates["click"], rates["attractiveness"], atol=0.025)


def test_every_feature_matters(frame):
    deep = frame[frame["rank"] > 5].groupby("device")["click"].mean()
    assert deep["desktop"] > 1.5 * deep["phone"]
    top = frame[frame["rank"] == 1]
    by_hour, by_category = (top.groupby(name)["click"].mean() for name in ("hour", "category"))
    assert by_hour[21] > by_hour[9] + 0.1
    assert by_category["premium"] > by_category["accessory"] + 0.1
    premium = frame[frame["category"] == "premium"]
    assert premium["click"].corr(premium["price"]) < -0.03


def test_visitors_add_columns_and_change_nothing_else(frame):
    log = bc.example_log(visitors=True)
    pd.testing.assert_frame_equal(log.to_pandas()[frame.columns], frame)
    pages = log.to_pandas().query("rank == 1")
    assert (pages["time"].dt.hour == pages["hour"]).all()
    sessions = pages.groupby("session")
    assert (sessions[["user", "device", "hour"]].nunique() == 1).all(axis=None)
    assert 1.5 < sessions.size().mean() < 2.5 and sessions.ngroups > pages["user"].nunique()
    assert log.times().max() < bc.example_log(100, seed=1, visitors=True).times().min()


def test_no_pages_is_refused():
    with pytest.raises(bc.DataError, match="pages"):
        bc.example_log(0)
