"""A small update of a large matrix moves only its own keywords, and ends where a whole one does."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr

import bayesclick as bc


def cells(count, ads, likelihood):
    rng = np.random.default_rng(0)
    left, right = rng.normal(0, 0.5, (800, 2)), rng.normal(0, 0.5, (ads, 3))
    keyword, ad = rng.integers(800, size=count), rng.integers(ads, size=count)
    rate = ndtr(-1 + right[ad, 2] / 2 + (left[keyword] * right[ad, :2]).sum(1))
    table, clicks = pd.DataFrame({"keyword": keyword, "ad": ad}), rng.binomial(100, rate)
    if likelihood == "gaussian":
        return table.assign(ctr=clicks / 100), rate
    return table.assign(impressions=100, clicks=clicks), rate


@pytest.mark.parametrize(
    ("ads", "likelihood"), [(100, "binomial"), (700, "binomial"), (700, "gaussian")]
)
def test_new_keywords_and_ads_are_learned_without_the_other_cells(
    ads, likelihood, monkeypatch, tmp_path
):
    monkeypatch.setattr("bayesclick.inference.stream._replay_buffer", lambda *_: None)
    table, rate = cells(32_000, ads, likelihood)
    new, held_out = (table["keyword"] < 8) | (table["ad"] < 2), table.index % 2 == 1
    post = bc.MF().fit(table[~new & ~held_out], progress=False)
    whole = post.update(table[new & ~held_out], progress=False)
    monkeypatch.setattr(bc.MF, "always_whole", 1000)
    local = post.update(table[new & ~held_out], progress=False)
    touched = table.loc[new & ~held_out, "keyword"].nunique() / 800
    assert 0 < len(local.state.guide.recent) < 1.5 * touched * len(post.state.guide.settled)

    local.save(tmp_path / "local")
    for rows in (new & held_out, ~new & held_out):
        found, wanted = (x.predict_interval(table[rows][:500]) for x in (local, whole))
        errors = [np.std(x["mean"] - rate[rows][:500]) for x in (found, wanted)]
        assert errors[0] < 1.05 * errors[1]
        assert found["sd"].mean() == pytest.approx(wanted["sd"].mean(), rel=0.07)
    np.testing.assert_allclose(bc.load(tmp_path / "local").predict(table), local.predict(table))
