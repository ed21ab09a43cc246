"""Propensities and their intervals, against the simulated truth."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr

import bayesclick as bc
from bayesclick.distributions.page import Examined
from bayesclick.experiments.worlds import WORLDS, Users, simulate
from bayesclick.inference import stream
from bayesclick.inference.primitives import observe
from bayesclick.inference.terms import RANK
from bayesclick.results import propensities


class FreeRanks(bc.ClickModel):
    """PBM in which rank 1 need not be examined most."""

    coupling = "counts"
    propensity_of_clicks = True

    def program(self, pages):
        attract = self.chance("attractiveness", self.attraction, pages)
        examine = self.chance("examination", [RANK], pages)
        return observe("clicks", Examined(attract, examine, pages.shown), pages.clicks)


def test_a_propensity_of_clicks_can_exceed_one():
    read = np.array([0.7, 1, 0.6, 0.4, 0.6, 0.35, 0.3, 0.3, 0.2, 0.2])
    users = Users("", lambda rank, last, device: read[int(rank) - 1])
    table = FreeRanks().fit(simulate(users, 10_000, 10, shuffle=3).log).propensities()
    np.testing.assert_allclose(table["mean"], read / read[0], rtol=0.1)
    assert table["lower"][1] > 1.25 and table["sd"][0] < 1e-6


def test_intervals_include_the_noise_of_the_sample_of_pages(monkeypatch):
    monkeypatch.setattr(stream, "SAMPLE_RESULTS", 300)
    users, held = Users("", WORLDS["dbn"].reads, persistence=1.0), []
    for seed in range(8):
        world = simulate(users, 10_000, 10, shuffle=1.5, seed=seed)
        attract = world.truth["relevance"].to_numpy()[world.log["doc"]].reshape(-1, 10)
        true = (world.click_probabilities(world.log) / attract).mean(0)
        table = bc.SDBN().fit(world.log).propensities()
        held += [((table["lower"] <= true) & (true <= table["upper"]))[1:].mean()]
    assert np.mean(held) > 0.75


def test_a_widened_propensity_has_a_possible_sd():
    table = bc.PBM().fit(simulate("pbm", 150, 150, shuffle=0).log).propensities()
    assert (table["sd"] ** 2 <= table["mean"] * (1 - table["mean"])).all()
    assert (table["upper"] / table["lower"]).iloc[-1] > 5


@pytest.mark.parametrize("most", [1.0, np.inf])
def test_the_widened_summary_is_of_one_distribution(most):
    z = np.linspace(-8, 8, 40_001)
    weights, location = np.gradient(ndtr(z)), np.array([-3.0, -0.5, 0.4])
    values = np.exp(location + 0.8 * z[:, None]).clip(max=most)
    mean = weights @ values
    found = pd.DataFrame(propensities._log_normal(mean, np.full(3, 0.8), most, 0.9))
    np.testing.assert_allclose(found["sd"] ** 2, weights @ values**2 - mean**2, rtol=1e-3)
    ends = np.exp(location[:, None] + 0.8 * np.array([-1.6449, 1.6449])).clip(max=most)
    np.testing.assert_allclose(found[["lower", "upper"]], ends, rtol=1e-3)
