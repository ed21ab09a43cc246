import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtri
from workflow_fits import MODELS, assert_rates, fitted, repeated, split, untidy

import bayesclick as bc

VISITS = 4000
TWO = pd.DataFrame({"doc": ["a", "b"], "attractiveness": 0.5, "satisfaction": 0.5})


def rates(log, column="click"):
    return log.to_pandas()[column].to_numpy().reshape(VISITS, -1).mean(0)


@pytest.mark.parametrize("name", MODELS)
def test_rates_match_the_predictions_in_input_order(name):
    post, frame = fitted(name), untidy()
    chances = post.predict(frame, conditional=False, logged=False)
    for hidden in (False, True):
        assert_rates(rates(post.simulate(repeated(frame, VISITS), hidden=hidden)), chances, VISITS)


def test_a_seed_decides_the_clicks_and_the_old_ones_do_not():
    post, frame = fitted("ubm"), untidy(40)
    clicks = post.simulate(frame, seed=1).click
    assert (post.simulate(frame.drop(columns="click"), seed=1).click == clicks).all()
    assert (post.simulate(frame, seed=2).click != clicks).any()


def test_chunks_whose_page_ids_start_again_stay_apart():
    frame = untidy()
    log = fitted("dbn").simulate(iter([frame, frame]))
    assert len(log) == 12 and list(log.to_pandas()["doc"]) == list(frame["doc"]) * 2


def test_joint_draws_vary_as_much_as_the_posterior_is_unsure():
    post = fitted("pbm")
    pair = post.relevance().nlargest(1, "sd")
    pages = bc.ClickLog(repeated(pair[["query", "doc"]].assign(page=0), VISITS))
    joint = [post.simulate(pages, seed, joint=True).click.mean() for seed in range(80)]
    assert np.std(joint) == pytest.approx(pair["sd"].item(), rel=0.25)


@pytest.mark.parametrize("fixed", [{}, {"satisfaction": 0.5}])
def test_the_dbns_patterns_and_hidden_states(fixed):
    users = bc.Simulator(bc.DBN(fixed=fixed), TWO, gamma=0.8)
    log = users.simulate(repeated(TWO[["doc"]].assign(page=0), VISITS), hidden=True)
    patterns = np.bincount(log.click.reshape(-1, 2) @ [2, 1]) / VISITS
    assert_rates(patterns, np.array([0.3, 0.2, 0.4, 0.1]), VISITS)
    assert_rates(rates(log, "was_examined"), np.array([1, 0.6]), VISITS)
    assert_rates(rates(log, "was_satisfied"), np.array([0.25, 0.15]), VISITS)
    seen = log.features
    assert (log.click == seen["was_examined"] & seen["was_attractive"]).all()
    assert not (seen["was_satisfied"].values[::2] & seen["was_examined"].values[1::2]).any()


def test_examination_by_rank_and_by_last_click():
    pages = pd.DataFrame({"page": [0, 0, 0, 1], "doc": list("abab"), "rank": [1, 3, 4, 2]})
    pbm = bc.Simulator(bc.PBM(), TWO, examination=[0.9, 0.5, 0.2])
    np.testing.assert_allclose(pbm.truth(pages)["click_chance"], [0.45, 0.1, 0.1, 0.25])
    ubm = bc.Simulator(bc.UBM(), TWO, examination=lambda rank, last: 1 / (rank - last))
    after_click, after_skip = 1 / 4 + 3 / 4 / 3, 1 / 6 + 5 / 6 / 4
    exact = np.array([0.5, (1 / 2 + 1 / 3) / 4, (after_click + after_skip) / 4, 0.25])
    np.testing.assert_allclose(ubm.truth(pages)["click_chance"], exact)
    assert_rates(rates(ubm.simulate(repeated(pages, VISITS))), exact, VISITS)


def test_labels_become_chances_by_the_stated_rule():
    labels = pd.DataFrame({"query": 7, "doc": list("abc"), "grade": [0, 1, 2]})
    truth = bc.Simulator.from_labels(bc.SDBN(), labels).truth(labels.assign(page=0, query="7"))
    np.testing.assert_allclose(truth["attractiveness"], [0.1, 0.4, 1])
    np.testing.assert_allclose(truth["satisfaction"], [0, 0.25, 0.75])


@pytest.mark.parametrize("name", MODELS)
def test_a_world_is_the_same_whatever_is_asked_and_in_whichever_order(name):
    frame = untidy()
    for make in (
        lambda: bc.Simulator.from_posterior(fitted(name), 3),
        lambda: bc.Simulator.from_prior(MODELS[name], 3),
    ):
        users, other = make(), make()
        chances = users.truth(frame)["click_chance"]
        assert_rates(rates(other.simulate(repeated(frame, VISITS))), chances, VISITS)
        part = frame[frame["page"] % 2 == 0][::-1]
        np.testing.assert_allclose(other.truth(part)["click_chance"], chances[part.index], 1e-4)


@pytest.mark.parametrize("name", ["pbm", "gcm"])
def test_worlds_are_draws_from_the_posterior(name):
    post, frame = fitted(name), untidy(4)
    worlds = [bc.Simulator.from_posterior(post, seed).truth(frame) for seed in range(60)]
    chances = np.array([world["click_chance"] for world in worlds])
    gaps = chances.mean(0) - post.predict(frame, conditional=False, logged=False)
    assert (np.abs(gaps) < 5 * chances.std(0) / np.sqrt(60)).all()
    spread = post.expected_clicks(frame, draws=1000)["sd"]["proposed"]
    assert chances.sum(1).std() / 4 == pytest.approx(spread, rel=0.3)


def test_the_prior_has_its_stated_scales():
    model = bc.Cascade(
        priors={"attractiveness": (-1, 1e-4), "attractiveness.pair": 0.3}, usual_rank=False
    )
    ids = {"page": np.arange(20_000) // 10, "query": np.arange(20_000) // 10}
    truth = bc.Simulator.from_prior(model).truth(
        pd.DataFrame(ids | {"doc": np.arange(20_000) % 10})
    )
    scores = ndtri(truth["attractiveness"].to_numpy()).reshape(-1, 10)
    assert scores.mean() == pytest.approx(-1, abs=0.04)
    assert scores.var(1, ddof=1).mean() == pytest.approx(0.3**2, rel=0.04)
    assert scores.mean(1).var() == pytest.approx(0.5**2 + 0.3**2 / 10, rel=0.1)


@pytest.mark.parametrize("name", ["dbn", "gcm"])
def test_one_page_at_a_time_has_the_same_rates(name):
    page = split()[1].take([0]).to_pandas()[:3]
    users = bc.Simulator.from_posterior(fitted(name))
    features = {"device": page["device"][0], "category": page["category"], "price": page["price"]}
    clicks = [users.page(page["query"][0], page["doc"], **features) for _ in range(600)]
    assert_rates(np.mean(clicks, 0), users.truth(page)["click_chance"], 600)


def test_a_page_of_certain_users_without_a_query():
    users = bc.Simulator(bc.Cascade(), TWO.assign(attractiveness=[0, 1]))
    assert [list(users.page(None, docs)) for docs in (["a", "b"], ["b", "b"])] == [[0, 1], [1, 0]]


def test_bad_parameters_are_refused():
    users = bc.Simulator(bc.SDBN(), TWO)
    for message, call in [
        ("needs \\['continuation'\\]", lambda: bc.Simulator(bc.DBN(), TWO)),
        ("no 'gama'", lambda: bc.Simulator(bc.DBN(), TWO, gama=0.9)),
        ("Row 1 has the attr", lambda: bc.Simulator(bc.SDBN(), TWO.assign(attractiveness=[0, 2]))),
        ("from_posterior", lambda: bc.Simulator(fitted("dbn"), TWO)),
        ("document 'c'", lambda: users.page(None, ["a", "c"])),
        ("docs must list", lambda: users.page(None, "a")),
        ("2 values for 1", lambda: users.page(None, ["a"], price=[1, 2])),
        ("'device'", lambda: bc.Simulator.from_prior(MODELS["gcm"]).page("q", ["a"])),
        ("0 to 1", lambda: bc.Simulator(bc.PBM(), TWO, examination=np.add).page(None, ["a", "b"])),
    ]:
        with pytest.raises(bc.DataError, match=message):
            call()
