"""The worlds' truth against their own clicks, and against closed forms."""

from dataclasses import replace

import numpy as np
import pytest

from bayesclick.errors import DataError
from bayesclick.experiments.worlds import BOTS, RESULTS, WORLDS, simulate


@pytest.mark.parametrize("name", [name for name in WORLDS if name != "drift"])
def test_people_click_as_often_as_the_truth_says(name):
    world = simulate(name, 12_000, 30)
    people = ~world.by_bot
    expected = world.click_probabilities(world.log)[people]
    clicks = world.log["click"].to_numpy().reshape(-1, RESULTS)[people]
    for chosen in (expected > np.median(expected, 0), expected <= np.median(expected, 0)):
        errors = (clicks - expected) * chosen
        assert np.abs(errors.sum(0) / np.sqrt((errors**2).sum(0))).max() < 4
    top = world.log.loc[world.log["rank"] == 1, "doc"]
    np.testing.assert_allclose(expected[:, 0], world.truth["relevance"][top][people])


def test_the_truth_has_the_textbook_forms():
    pbm, dbn = simulate("pbm", 50, 5), simulate("dbn", 50, 5)
    attract = pbm.truth["relevance"].to_numpy()[pbm.log["doc"]].reshape(-1, RESULTS)
    np.testing.assert_allclose(pbm.expected_clicks(pbm.log), attract @ np.arange(1, 11) ** -0.7)
    shown = dbn.truth.take(dbn.log["doc"])[["relevance", "satisfaction"]].to_numpy()
    attract, satisfy = shown.T.reshape(2, -1, RESULTS)
    reached = (0.9 * (1 - attract * satisfy)).cumprod(1)[:, :-1]
    np.testing.assert_allclose(dbn.click_probabilities(dbn.log)[:, 1:], attract[:, 1:] * reached)


def test_under_drift_the_truth_is_that_of_the_last_day():
    world = simulate(replace(WORLDS["drift"], drift=0.3), 15_000, 3)
    errors = world.log["click"] - world.click_probabilities(world.log).ravel()
    by_day = errors.groupby([world.log["time"].dt.day, world.log["doc"]]).sum() ** 2
    assert by_day[1].sum() > by_day[15].sum() > 2 * by_day[30].sum()


def test_bots_have_their_own_ids_and_one_query_each():
    world = simulate("bots", 5000, 50)
    pages = world.log[world.log["rank"] == 1]
    assert np.array_equal(pages["user"] < BOTS, world.by_bot)
    assert 0.04 < world.by_bot.mean() < 0.06
    assert (pages[world.by_bot].groupby("user")["query"].nunique() == 1).all()


def test_a_better_candidate_wins_more_clicks():
    world = simulate("broken", 2000, 50)
    rankings = [world.reranked(world.candidate(noise)) for noise in (0.0, 1.0, 10.0)]
    best, good, poor = (world.expected_clicks(each).mean() for each in rankings)
    assert best > good > poor and world.inverted.sum() == 5


def test_an_unknown_world_is_refused():
    with pytest.raises(DataError, match="'pbm'"):
        simulate("PBM")
