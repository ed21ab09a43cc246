import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp
from workflow_fits import fitted, split, untidy

import bayesclick as bc
from bayesclick.results.evaluate import page_scores
from bayesclick.results.evaluate.comparison import BASELINE, standard_error


@pytest.fixture(scope="module")
def table():
    posteriors = {name: fitted(name) for name in ("pbm", "cascade", "dbn")}
    return bc.compare(posteriors, split()[1], baseline=True)


def test_the_maker_comes_first(table):
    assert list(table.index) == ["dbn", "pbm", BASELINE, "cascade"]
    np.testing.assert_allclose(table["elpd_diff"], table["elpd"] - table["elpd"]["dbn"])
    assert table["dse"]["dbn"] == 0 and table["elpd_diff"]["pbm"] < -2 * table["dse"]["pbm"]
    assert table["weight"].sum() == pytest.approx(1, abs=1e-5) and table["weight"]["dbn"] > 0.7


def test_cascades_floor_is_counted_as_score_counts_it(table):
    score, clicks = (
        fitted("cascade").score(split()[1]),
        split()[1].to_pandas().groupby("page")["click"],
    )
    assert table["floored_pages"].to_dict() == dict.fromkeys(table.index, 0) | {
        "cascade": (clicks.sum() > 1).sum()
    }
    assert table["log_likelihood"]["cascade"] == pytest.approx(score["log_likelihood"], abs=0.002)


@pytest.mark.parametrize("name", ["pbm", "ccm", "gcm"])
def test_pages_are_scored_as_by_many_independent_draws(name):
    frame = untidy(20)
    draws = fitted(name).to_arviz(frame, query="tent", draws=8000).log_likelihood["clicks"].values
    fit = fitted(name).state
    elpd = page_scores.held_out(fit, fit.model.encode(fit.encoder, bc.ClickLog(frame))[1], 0)[
        "elpd"
    ]
    np.testing.assert_allclose(elpd, logsumexp(draws, (0, 1)) - np.log(8000), atol=0.06)


def test_the_baseline_never_sees_the_page_that_it_scores():
    frame = pd.DataFrame({"page": [1, 2, 3], "query": "tent", "doc": "x", "click": [1, 0, 0]})
    elpd = bc.compare({"dbn": fitted("dbn")}, frame, baseline=True)["elpd"][BASELINE]
    assert elpd == pytest.approx(np.log(0.5 / 3) + 2 * np.log(1.5 / 3))


def test_the_standard_error_is_that_of_resampled_queries():
    rng, query = np.random.default_rng(0), np.arange(200).repeat(25)
    logs = rng.standard_normal((400, 200))[:, query] + rng.standard_normal((400, len(query)))
    errors = [standard_error(values, query) for values in logs]
    assert np.mean(errors) == pytest.approx(logs.sum(1).std(), rel=0.1)
    assert standard_error(np.array([1.0, 3.0]), np.zeros(2, int)) == pytest.approx(2)


def test_an_iterator_is_read_once_and_gives_the_same_table(table):
    test = split()[1]
    parts = (test.take(part).to_pandas() for part in (slice(250), slice(250, None)))
    streamed = bc.compare({name: fitted(name) for name in ("pbm", "dbn")}, parts)
    columns = ["elpd", "se", "elpd_diff", "dse"]
    np.testing.assert_allclose(streamed[columns], table[columns][:2], atol=2)


def test_loo_is_below_the_fit_in_sample_and_counts_its_doubts():
    log = bc.example_log(150)
    posteriors = {"pbm": bc.PBM().fit(log)}
    with pytest.warns(UserWarning, match="unreliable"):
        loo = bc.compare(posteriors, log, method="loo")
    with pytest.warns(UserWarning, match="fitted on"):
        in_sample = bc.compare(posteriors, log)
    assert loo["elpd"]["pbm"] < in_sample["elpd"]["pbm"] - 5
    assert loo["doubtful_pages"]["pbm"] > 0


def test_what_cannot_be_scored_on_the_same_pages_is_refused():
    frame, both = split()[1].to_pandas(), {"dbn": fitted("dbn"), "gcm": fitted("gcm")}
    for message, arguments, options in [
        ("'gcm' cannot be scored.*device", (both, frame.drop(columns="device")), {}),
        ("no click column", (both, frame.drop(columns="click")), {}),
        ("very log", ({"dbn": fitted("dbn")}, frame[:50]), {"method": "loo"}),
        ("Fit it first", ({"dbn": bc.DBN()}, frame), {}),
        ("by name", ([fitted("dbn")], frame), {}),
        ("method must be", (both, frame), {"method": "waic"}),
    ]:
        with pytest.raises(bc.DataError, match=message):
            bc.compare(*arguments, **options)
