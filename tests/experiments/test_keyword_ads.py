"""The keyword x ad protocol, against small cases that can be worked by eye."""

import numpy as np
import pandas as pd
import pytest

import bayesclick as bc
from bayesclick.experiments import keyword_ads
from bayesclick.models.mf import POSITION_RATES


@pytest.fixture(scope="module")
def cells():
    return keyword_ads.simulate()


def assert_ranked(cells):
    assert not cells.duplicated(["keyword", "ad"]).any()
    ordered = cells.sort_values(["keyword", "position"])
    assert (ordered["position"] == ordered.groupby("keyword").cumcount() + 1).all()
    assert (cells["ads"] == cells.groupby("keyword")["ad"].transform("size")).all()
    assert (cells["ctr"] == np.take(POSITION_RATES, cells["position"] - 1)).all()


def test_the_simulator_ranks_each_keywords_ads_and_is_seeded(cells):
    assert_ranked(cells)
    assert cells.equals(keyword_ads.simulate()) and not cells.equals(keyword_ads.simulate(seed=1))


def test_the_dense_matrix_has_three_cells_in_every_line_in_their_old_order(cells):
    dense = keyword_ads.dense(cells.assign(before=cells["position"]))
    assert_ranked(dense)
    assert dense["keyword"].value_counts().min() == dense["ad"].value_counts().min() == 3
    assert (dense.groupby("keyword")["before"].rank() == dense["position"]).all()


@pytest.mark.parametrize("seed", range(3))
def test_a_test_cell_has_its_own_row_and_column_and_training_cells_in_both(cells, seed):
    test = keyword_ads.split(cells, seed=seed)
    assert test.sum() == round(0.05 * len(cells))
    for name in ("keyword", "ad"):
        assert cells[name][test].is_unique and cells[name][test].isin(cells[name][~test]).all()
    assert (test != keyword_ads.split(cells, seed=seed + 1)).any()


def test_a_split_that_cannot_be_made_is_refused(cells):
    with pytest.raises(bc.DataError, match="Lower share"):
        keyword_ads.split(cells, 0.5)


def test_mean_of_means():
    train = pd.DataFrame({"keyword": list("aab"), "ad": list("xyy"), "ctr": [1.0, 0.6, 0.2]})
    asked = pd.DataFrame({"keyword": list("bac"), "ad": list("xyx")})
    np.testing.assert_allclose(keyword_ads.mean_of_means(train, asked), [0.6, 0.6, 0.8])


def test_metrics_sort_by_prediction_and_share_ties():
    cells = pd.DataFrame({"keyword": list("aaabb"), "position": [1, 2, 3, 1, 2]})
    cells["ctr"], test = [1, 0.8, 0.6, 1, 0.8], np.array([1, 0, 0, 1, 0], bool)
    found = keyword_ads.metrics(cells, test, np.array([0.2, 0.5, 0.9, 0.4, 0.4]))
    np.testing.assert_allclose(found, [0.5**0.5, (0 + 0.5) / 2, (2 + 0.5) / 2])


def test_descending_in_waves_equals_one_cell_at_a_time():
    rng = np.random.default_rng(0)
    (rows, columns), values = rng.integers(12, size=(2, 80)), rng.random(80)
    left, right = rng.random((2, 12, 2))
    u, v = left.copy(), right.copy()
    for i, j, value in list(zip(rows, columns, values, strict=True)) * 3:
        error = value - u[i] @ v[j]
        u[i], v[j] = (
            u[i] + 0.1 * (error * v[j] - 0.01 * u[i]),
            v[j] + 0.1 * (error * u[i] - 0.01 * v[j]),
        )
    keyword_ads.descend(left, right, rows, columns, values, 3, 0.1, 0.01)
    np.testing.assert_allclose([left, right], [u, v])


def test_a_predictor_sees_no_test_outcome(cells):
    def spy(train, asked):
        assert len(train) == len(cells) - round(0.05 * len(cells))
        assert list(asked) == ["keyword", "ad", "ads"]
        return np.full(len(asked), 0.5)

    assert keyword_ads.evaluate(cells, {"spy": spy}).shape == (20, 3)


def test_mf_beats_both_baselines_on_all_three_metrics(cells):
    predictors = {
        "means": keyword_ads.mean_of_means,
        "sgd": keyword_ads.point_estimate(),
        "mf": keyword_ads.bayesian(bc.MF(rank=2, features=["ads"])),
    }
    scores = keyword_ads.evaluate(cells, predictors, 3).groupby("predictor").mean()
    losses = scores * [1, -1, 1]
    assert (losses.idxmin() == "mf").all()
    assert scores.loc["mf", "rmse"] < 0.9 * scores.loc["means", "rmse"]
