from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from workflow_fits import fitted, split, untidy

import bayesclick as bc
from bayesclick.example import example_labels
from bayesclick.results.evaluate.labels import _dcg


def test_the_observed_statistics_are_the_logs_own():
    frame = untidy(60)
    table = fitted("ubm").check(frame, draws=20).set_index(["statistic", "value"])["observed"]
    pages = frame.assign(last=frame["rank"] * frame["click"]).groupby("page")
    for name, expected in {
        "click rate": frame.groupby("rank")["click"].mean(),
        "clicks per page": pages["click"].sum().value_counts(True),
        "last click": pages["last"].max().value_counts(True),
    }.items():
        assert table[name].sub(expected, fill_value=0).abs().max() < 1e-12


def test_the_maker_passes_and_a_wrong_model_fails():
    test = split()[1]
    assert fitted("dbn").check(test)["inside"].mean() > 0.75
    wrong = fitted("cascade").check(test).set_index(["statistic", "value"])
    assert wrong.loc[("clicks per page", 2), ["upper", "inside"]].tolist() == [0, False]


def test_a_long_log_is_checked_on_a_sample_that_is_counted():
    assert set(fitted("pbm").check(split()[1], max_results=1000, draws=10)["pages"]) == {100}


def test_calibration_is_that_of_sorted_predictions():
    post, test = fitted("dbn"), split()[1].to_pandas()
    table = post.calibration(iter([test[:3000], test[3000:]]), bins=5)
    test["predicted"] = post.predict(test)
    exact = test.groupby(pd.qcut(test["predicted"], 5))[["predicted", "click"]].mean()
    np.testing.assert_allclose(table[["predicted", "observed"]], exact, atol=0.003)
    assert table["impressions"].sum() == len(test)
    assert table["observed"].between(table["lower"], table["upper"]).all()


@pytest.mark.parametrize("conditional", [True, False])
def test_perplexity_by_rank(conditional):
    frame = untidy(40)
    chance = np.abs(1 - frame["click"] - fitted("dbn").predict(frame, conditional))
    exact = 2 ** -np.log2(chance).groupby(frame["rank"]).mean()
    np.testing.assert_allclose(
        fitted("dbn").perplexity_by_rank(frame, conditional=conditional), exact
    )


@pytest.mark.parametrize("seed", range(5))
def test_ties_are_averaged_over_every_order(seed):
    gains, scores = np.random.default_rng(seed).integers(3, size=(2, 2, 5)).astype(float)
    exact = [
        np.mean(
            [
                gain[list(order[:3])] @ (1 / np.log2([2, 3, 4]))
                for order in permutations(range(5))
                if (np.diff(score[list(order)]) <= 0).all()
            ]
        )
        for gain, score in zip(gains, scores, strict=True)
    ]
    np.testing.assert_allclose(
        _dcg(np.arange(2).repeat(5), gains.ravel(), scores.ravel(), 3), exact
    )


def test_ndcg_by_hand():
    docs, clicks = [1, 2] * 30, [0, 1] * 30
    frame = pd.DataFrame({"page": np.arange(30).repeat(2), "doc": docs, "click": clicks})
    labels = pd.DataFrame({"Doc": ["2", "1", "unshown"], "stars": [2, 1, 2]})
    table = bc.PBM().fit(frame).ndcg(labels, grade="stars")
    logged = (1 + 3 / np.log2(3)) / (3 + 1 / np.log2(3))
    np.testing.assert_allclose(table["ndcg"], [1, logged, 1])
    assert table.loc["model", ["queries", "pairs", "unused_labels"]].tolist() == [1, 2, 1]


def test_the_model_beats_the_logged_order_on_the_example():
    table = fitted("dbn").ndcg(example_labels().sample(frac=1, random_state=0))
    assert table["gain"]["model"] > 2 * table["gain_se"]["model"] > 0


def test_bad_labels_are_refused():
    labels = example_labels()
    for message, bad in [
        ("no column 'grade'", labels.drop(columns="grade")),
        ("Row 0 has the grade good", labels.assign(grade="good")),
        ("two values", pd.concat([labels, labels[:1].assign(grade=9)])),
        ("No pair", labels.assign(query="other " + labels["query"])),
    ]:
        with pytest.raises(bc.DataError, match=message):
            fitted("dbn").ndcg(bad)


def test_the_display_shows_ids_as_text():
    frame = pd.DataFrame({"page": 0, "query": "<b>", "doc": ["<script>", "$чай$"], "click": [1, 0]})
    shown = bc.DBN().fit(frame)._repr_html_()
    assert "&lt;script&gt;" in shown and "<script>" not in shown and "$чай$" in shown
    assert "continuation" in shown and "cannot separate" in shown


def test_labels_may_be_a_file(tmp_path):
    labels, post = example_labels(), fitted("dbn")
    labels.to_parquet(tmp_path / "labels.parquet")
    labels.to_csv(tmp_path / "labels.csv", sep=";", index=False)
    for name in ("labels.parquet", "labels.csv"):
        pd.testing.assert_frame_equal(post.ndcg(tmp_path / name), post.ndcg(labels))
    frame = pd.DataFrame({"page": [0, 0], "doc": ["007", "7"], "click": [1, 0]})
    (tmp_path / "labels.csv").write_text("doc,grade\n007,1\n7,0\n")
    assert bc.PBM().fit(frame).ndcg(tmp_path / "labels.csv")["pairs"]["model"] == 2
