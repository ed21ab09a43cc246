import numpy as np
import pandas as pd
import pytest
from workflow_fits import fitted, repeated, split, untidy

import bayesclick as bc
from bayesclick.results import decisions


@pytest.mark.parametrize("name", ["dbn", "gcm"])
def test_the_chance_of_being_better_is_that_of_joint_draws(name):
    post = fitted(name)
    drawn = post.to_arviz(query="tent", draws=8000).posterior["relevance"]
    first, second = post.relevance(query="tent")["doc"][1:3]
    share = float((drawn.sel(pair=f"tent | {first}") > drawn.sel(pair=f"tent | {second}")).mean())
    chance = post.chance_better("tent", first, second)
    assert chance == pytest.approx(share, abs=0.03)
    assert chance + post.chance_better("tent", second, first) == pytest.approx(1)
    assert post.chance_better("tent", first, first) == 0.5


@pytest.mark.parametrize("model", [bc.PBM(), bc.GCM(doc=["doc", "price"])])
def test_unseen_ids_get_their_prior(model):
    post = model.fit(bc.example_log(200), passes=3)
    assert post.chance_better("new", "this", "that") == pytest.approx(0.5, abs=0.03)
    assert 0.5 < post.chance_better("tent", post.relevance(query="tent")["doc"][0], "new") < 1


def test_a_log_without_queries_and_ids_written_either_way():
    frame = pd.DataFrame({"page": range(40), "doc": [7, 8] * 20, "click": [1, 0] * 20})
    assert bc.PBM().fit(frame).chance_better(None, "7", 8) > 0.99


@pytest.mark.parametrize("by", ["lower", "mean"])
@pytest.mark.parametrize("name", ["dbn", "gcm"])
def test_ranking_by_a_column_of_the_relevance_table(name, by):
    table = fitted(name).relevance(0.8, query="tent").sort_values(by, ascending=False)
    ranking = fitted(name).rank(query="tent", by=by, level=0.8, top=5)
    assert list(ranking["doc"]) == list(table["doc"][:5])
    assert list(ranking["rank"]) == [1, 2, 3, 4, 5]
    np.testing.assert_allclose(ranking["score"], table[by][:5])


def test_thompson_sampling_leads_with_each_document_as_often_as_it_is_best():
    post = fitted("dbn")
    data = post.to_arviz(query="tent", draws=8000)
    places = data.posterior["relevance"].values.argmax(-1).ravel()
    best = pd.Series(data.constant_data["doc"].values[places])
    leaders = post.rank(repeated(post.rank(query="tent"), 1000), top=1)["doc"]
    gaps = leaders.value_counts(True).sub(best.value_counts(True), fill_value=0)
    assert gaps.abs().max() < 0.05 and leaders.nunique() > 3


def test_a_reordered_page_keeps_its_documents_features_and_ranks():
    frame = untidy(20)
    ranking = fitted("gcm").rank(frame)
    for columns in (["page", "query", "doc", "price"], ["page", "rank"]):
        assert sorted(ranking[columns].values.tolist()) == sorted(frame[columns].values.tolist())
    assert "click" not in ranking
    assert (ranking.groupby("page")["score"].diff().dropna() <= 0).all()
    pd.testing.assert_frame_equal(ranking, fitted("gcm").rank(frame))
    assert not ranking["doc"].equals(fitted("gcm").rank(frame, seed=1)["doc"])


@pytest.mark.parametrize("name", ["ubm", "dbn", "gcm"])
def test_expected_clicks_are_the_sum_of_the_predictions(name):
    post, frame = fitted(name), untidy(20)
    proposed = post.rank(frame, by="mean", of="attractiveness")
    table = post.expected_clicks(proposed, frame, draws=1000)
    sums = [post.predict(x, conditional=False, logged=False).sum() / 20 for x in (proposed, frame)]
    np.testing.assert_allclose(table["mean"], [*sums, sums[0] - sums[1]], atol=0.012)


def test_a_page_counts_as_often_as_it_is_shown_and_its_features_tell_it_apart():
    post, page = fitted("gcm"), split()[1].take([0]).to_pandas().astype({"device": str})
    other = page.assign(page=-1, device="phone" if page["device"][0] != "phone" else "desktop")
    mixed = pd.concat([repeated(page, 3), other])
    one, two = post.expected_clicks(page, other)["mean"][:2]
    assert abs(one - two) > 0.01
    assert post.expected_clicks(mixed, page)["mean"]["proposed"] == pytest.approx(
        (3 * one + two) / 4
    )


def test_shared_uncertainty_cancels_in_the_difference():
    frame = untidy()
    table = fitted("pbm").expected_clicks(frame, frame)
    assert table["sd"]["proposed"] > 0.01 and table["sd"]["difference"] < 1e-6
    assert table["chance_best"]["proposed"] == 0.5


def test_the_logged_order_is_by_usual_rank_unless_it_is_given():
    usual = split()[0].to_pandas().query("query == 'tent'")
    docs = np.log(usual["rank"]).groupby(usual["doc"]).mean().sort_values().index[:5].tolist()
    page = pd.DataFrame({"page": 0, "query": "tent", "doc": [*docs, "new"]})
    table = fitted("pbm").expected_clicks(page[::-1])
    pd.testing.assert_frame_equal(table, fitted("pbm").expected_clicks(page[::-1], page))


def test_a_log_that_cannot_judge_a_reordering_says_so():
    frame = repeated(pd.DataFrame({"page": 0, "doc": list("abc"), "click": [1, 0, 1]}), 20)
    with pytest.warns(UserWarning, match="cannot separate"):
        bc.PBM().fit(frame).expected_clicks(frame[::-1])


def test_bad_questions_are_refused():
    post = fitted("dbn")
    for message, ask in [
        ("by must be", lambda: post.rank(by="luck")),
        ("not both", lambda: post.rank(untidy(), query="tent")),
        ("no query", lambda: post.rank(query="nothing")),
        ("'continuation' for each pair", lambda: post.rank(of="continuation")),
        ("one id", lambda: post.chance_better("tent", ["a"], "b")),
        ("draws must be", lambda: post.expected_clicks(untidy(), draws=0)),
        ("needs query=", lambda: post.relevance("tent")),
        ("level must", lambda: post.expected_clicks(untidy(), level=90)),
    ]:
        with pytest.raises(bc.DataError, match=message):
            ask()


def test_a_common_querys_pages_do_not_set_the_draws_of_rare_ones(monkeypatch):
    page = np.arange(600).repeat(3)
    table = pd.DataFrame({"page": page, "query": (page - 300).clip(0), "doc": np.arange(1800) % 3})
    post = bc.PBM().fit(table.assign(click=page % 4 == table["doc"]), progress=False)
    numbers, draws = [], decisions._draws

    def counted(*arguments):
        numbers.append((values := draws(*arguments)).size)
        return values

    monkeypatch.setattr(decisions, "_draws", counted)
    assert len(post.rank(table)) == len(table)
    assert sum(numbers) < 2 * len(table)
