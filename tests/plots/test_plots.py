import io
import subprocess
import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from workflow_fits import fitted, split

import bayesclick as bc
from bayesclick.example import example_labels

matplotlib.use("agg")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

AWKWARD = ["$5 to $\\nope{", "<b>&", "_чай", "τσάι"]


@pytest.fixture(autouse=True)
def drawn_without_touching_the_settings():
    pyplot.close(pyplot.figure())  # choosing a backend is matplotlib's own doing
    before = dict(matplotlib.rcParams)
    yield
    for number in pyplot.get_fignums():
        pyplot.figure(number).savefig(io.BytesIO(), format="raw", dpi=30)
    pyplot.close("all")
    assert dict(matplotlib.rcParams) == before


def texts(labels):
    return [label.get_text() for label in labels]


def test_relevance_shows_the_table():
    table, ax = (
        fitted("dbn").relevance(query="tent")[:5],
        bc.plots.relevance(fitted("dbn"), "tent", top=5),
    )
    assert texts(ax.get_yticklabels()) == list(table["doc"])
    np.testing.assert_allclose(ax.lines[0].get_xdata(), table["mean"])
    bars = np.array(ax.collections[0].get_segments())[..., 0]
    np.testing.assert_allclose(bars, table[["lower", "upper"]])
    assert "best 5 of" in ax.get_xlabel()


def test_curves_show_their_tables():
    post, test = fitted("dbn"), split()[1]
    for ax, values in [
        (bc.plots.propensities(post), post.propensities()["mean"]),
        (bc.plots.elbo(post), post.elbo),
        (bc.plots.calibration(post, test), post.calibration(test)["observed"]),
        (bc.plots.perplexity_by_rank(post, test), post.perplexity_by_rank(test)),
        (bc.plots.check(post, test, draws=5)[0], post.check(test, draws=5)["observed"][:10]),
    ]:
        np.testing.assert_allclose(ax.lines[-1].get_ydata(), values)


def test_rows_show_their_tables():
    post, labels = fitted("gcm"), example_labels()
    table = bc.compare({"gcm": post}, split()[1].take(slice(50)), baseline=True)
    weights = post.weights().query("score == 'after_skip' and feature == 'device'")
    for ax, values in [
        (bc.plots.comparison(table), table["elpd_diff"]),
        (bc.plots.ndcg(post, labels), post.ndcg(labels)["ndcg"]),
        (bc.plots.weights(post, "device")[2], weights.sort_values("value")["mean"]),
    ]:
        np.testing.assert_allclose(ax.lines[-1].get_xdata(), values)


def test_the_grid_has_a_row_for_each_last_click():
    grid = bc.plots.examination(fitted("ubm"), ax=pyplot.subplots()[1]).images[0].get_array()
    table = fitted("ubm").estimates("examination")
    np.testing.assert_allclose(grid[table["last_click"], table["rank"] - 1], table["mean"])


def test_ids_stay_text():
    frame = pd.DataFrame({"page": 0, "query": AWKWARD[0], "doc": AWKWARD, "click": [1, 0, 0, 0]})
    post = bc.GCM(doc="doc").fit(frame, passes=3)
    assert set(texts(bc.plots.relevance(post).get_yticklabels())) == set(AWKWARD)
    assert f"doc: {AWKWARD[0]}" in texts(bc.plots.weights(post)[0].get_yticklabels())
    ax = bc.plots.perplexity_by_rank(dict.fromkeys(AWKWARD, post), iter([frame]))
    assert texts(ax.get_legend().get_texts()) == AWKWARD


def test_a_log_without_clicks_can_be_drawn():
    frame = pd.DataFrame({"page": [0], "doc": ["a"], "click": [0]})
    post = bc.PBM().fit(frame, force=True)
    assert list(bc.plots.calibration(post, frame).lines[-1].get_ydata()) == [0]
    assert len(bc.plots.check(post, frame)) == 3


def test_a_picture_that_the_model_does_not_have_is_refused():
    with pytest.raises(bc.DataError, match="last click"):
        bc.plots.examination(fitted("pbm"))
    with pytest.raises(bc.DataError, match="has weights for"):
        bc.plots.weights(fitted("gcm"), "colour")
    with pytest.raises(bc.DataError, match="compare"):
        bc.plots.comparison({"dbn": fitted("dbn")})


def test_matplotlib_and_arviz_are_imported_only_when_needed():
    code = (
        "import sys, bayesclick as bc; bc.plots, bc.DBN, bc.compare;"
        "print({'arviz', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_gcm_without_features_shows_the_weights_that_it_has():
    post = bc.GCM().fit(split()[1], passes=2)
    shown = {text.partition(":")[0] for text in texts(bc.plots.weights(post)[0].get_yticklabels())}
    assert shown == set(post.weights()["feature"])


@pytest.mark.parametrize(("worst", "scale"), [(-300, "linear"), (-4000, "symlog")])
def test_one_poor_model_does_not_hide_the_gaps_between_the_others(worst, scale):
    table = pd.DataFrame({"elpd_diff": [0, -60, -100, worst], "dse": 10, "weight": 0.25})
    assert bc.plots.comparison(table).get_xscale() == scale


def test_a_long_legend_stands_beside_the_curves():
    ax = bc.plots.elbo(dict.fromkeys("abcdefgh", fitted("pbm")))
    ax.figure.canvas.draw()
    assert ax.get_legend().get_window_extent().x0 >= ax.get_window_extent().x1
