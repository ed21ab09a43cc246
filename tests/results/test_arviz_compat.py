"""These run on both lines of ArviZ, and need neither torch nor the rest of the package."""

import matplotlib
import numpy as np
import pytest
from scipy.stats import norm

from bayesclick.results import arviz_compat

matplotlib.use("agg")
az = arviz_compat._arviz()


@pytest.fixture
def data():
    rng, dims = np.random.default_rng(0), ("chain", "draw")
    groups = {
        "posterior": {
            "relevance": ((*dims, "pair"), rng.normal([0.2, 0.7], 0.01, (4, 100, 2))),
            "continuation": (dims, rng.normal(0.9, 0.01, (4, 100))),
        },
        "log_likelihood": {"clicks": ((*dims, "page"), rng.normal(-2, 0.1, (4, 100, 3)))},
        "observed_data": {"clicks": (("result",), np.array([0, 1, 0, 0], np.int8))},
        "constant_data": {"doc": (("pair",), np.array(["NA", "чай"], object))},
    }
    labels = {"pair": np.array(["007 | NA", "007 | чай"], object), "page": np.array([7, 3, 5])}
    return arviz_compat.container(groups, labels, {"model": "DBN()"})


def test_each_group_has_its_own_coordinates(data):
    assert data.constant_data["doc"].sel(pair="007 | NA") == "NA"
    assert list(data.log_likelihood["page"].values) == [7, 3, 5]
    assert set(data.observed_data.coords) == {"result"}
    assert data.posterior.attrs["model"] == "DBN()"


def test_arviz_takes_the_container_as_it_is(data):
    means = az.summary(data)["mean"].astype(float)
    assert means["relevance[007 | чай]"] == pytest.approx(0.7, abs=0.01)
    assert len(az.loo(data, pointwise=True)["pareto_k"]) == 3
    assert set(az.compare({"a": data, "b": data}).index) == {"a", "b"}
    assert az.plot_forest(data, var_names=["relevance"]) is not None


def test_loo_pit_takes_the_clicks_of_a_page_and_loo_still_needs_no_name():
    rng, dims = np.random.default_rng(0), ("chain", "draw")
    seen, drawn = rng.normal(size=60), rng.normal(size=(4, 200, 60))
    mean = rng.normal(0, 0.05, (4, 200))
    groups = {
        "posterior": {"mean": (dims, mean)},
        "log_likelihood": {"clicks": ((*dims, "page"), norm.logpdf(seen, mean[..., None]))},
        "posterior_predictive": {"clicks_per_page": ((*dims, "page"), drawn)},
        "observed_data": {
            "clicks": (("result",), np.zeros(99)),
            "clicks_per_page": (("page",), seen),
        },
    }
    data = arviz_compat.container(groups, {}, {})
    if arviz_compat._old_line():
        pit = az.loo_pit(data, y="clicks_per_page")
    else:
        pit = az.loo_pit(data, var_names="clicks_per_page")["clicks_per_page"]
        assert az.plot_loo_pit(data, var_names="clicks_per_page") is not None
    np.testing.assert_allclose(pit, norm.cdf(seen), atol=0.07)
    assert len(az.loo(data, pointwise=True)["pareto_k"]) == 60
    assert len(az.compare({"a": data, "b": data})) == 2


def test_loo_matches_the_exact_answer_for_a_normal_mean():
    rng = np.random.default_rng(0)
    seen = rng.standard_normal(30)
    means = rng.normal(seen.mean(), 30**-0.5, (4000, 1))
    exact = norm.logpdf(seen, (seen.sum() - seen) / 29, np.sqrt(1 + 1 / 29))
    result = arviz_compat.loo(norm.logpdf(seen, means))
    np.testing.assert_allclose(result.elpd, exact, atol=0.03)
    assert not result.doubtful.any()


def test_loo_doubts_a_heavy_tail_and_not_a_constant():
    heavy = -3 * np.random.default_rng(0).exponential(size=1000)
    result = arviz_compat.loo(np.c_[heavy, np.full(1000, -2.0)])
    assert list(result.doubtful) == [True, False]
    assert result.elpd[1] == -2


@pytest.mark.parametrize("pages", [2_000, 200_000])
@pytest.mark.parametrize("shift", [0, -2000])
def test_stacking_finds_the_best_mixture(pages, shift):
    rng = np.random.default_rng(0)
    seen = rng.normal(np.where(rng.random(pages) < 0.3, -1, 1))
    density = norm.pdf(seen, np.array([[-1], [4], [1]]))
    best = np.full(3, 1 / 3)
    for _ in range(150):  # expectation maximisation
        best *= (density / (best @ density)).mean(1)
    weights = arviz_compat.stacking_weights(np.log(density) + shift)
    np.testing.assert_allclose(weights, best, atol=0.005)


def test_a_search_that_stopped_at_its_start_is_finished():
    density = np.array([[1, 1, 1, 0], [0, 0, 0, 1], [0.1, 0.1, 0.1, 0.1]])
    weights = arviz_compat._finished(np.full(3, 1 / 3), density)
    np.testing.assert_allclose(weights, [0.75, 0.25, 0], atol=1e-5)


def test_stacking_of_one_model_or_of_equals():
    assert list(arviz_compat.stacking_weights(np.full((1, 5), -1.0))) == [1]
    np.testing.assert_allclose(arviz_compat.stacking_weights(np.full((2, 5), -1.0)), 0.5)
