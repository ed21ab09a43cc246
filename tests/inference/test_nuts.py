import numpy as np
import pandas as pd
import pytest
import torch
from oracle import known
from scipy.special import ndtr

import bayesclick as bc


def test_draws_match_quadrature_where_the_gaussian_guide_cannot():
    """One pair with no click in 30 showings has a skewed posterior."""
    log = pd.DataFrame({"page": range(30), "doc": "a", "click": 0})
    priors = {f"attractiveness.{term}": 1e-3 for term in ("bias", "query")} | {
        "attractiveness.pair": 2
    }
    model = bc.Cascade(usual_rank=False, priors=priors)
    post = model.fit(log, method="nuts", draws=400, warmup=30, chains=1, force=True)

    score = np.linspace(-10, 4, 4001)
    density = np.exp(-(score**2) / 8) * ndtr(-score) ** 30
    density /= density.sum()
    drawn = post.state.guide.samples.totals.ravel()
    assert drawn.mean() == pytest.approx(density @ score, abs=0.2)
    assert drawn.std() == pytest.approx(
        np.sqrt(density @ score**2 - (density @ score) ** 2), rel=0.2
    )
    assert post.relevance()["mean"].item() == pytest.approx(density @ ndtr(score), rel=0.35)


@pytest.mark.parametrize("name", ["PBM", "DBN"])
def test_the_default_fit_agrees_with_nuts(name, tmp_path):
    log, model = known(name, 600, queries=4, length=3)[0], getattr(bc, name)()
    state = torch.get_rng_state()
    exact = model.fit(log, method="nuts", draws=100, warmup=25)
    both = model.fit(log).relevance().merge(exact.relevance(), on="doc")

    assert torch.equal(state, torch.get_rng_state())
    assert ((both["mean_x"] - both["mean_y"]).abs() / both["sd_y"]).mean() < 0.25
    assert 0.8 < (both["sd_x"] / both["sd_y"]).median() < 1.25
    assert exact.sampler_diagnostics["r_hat"] < 1.5 and not exact.sampler_diagnostics["divergences"]

    exact.save(tmp_path / "post")
    loaded, unseen = bc.load(tmp_path / "post"), log.assign(doc=log["doc"] + 5)
    pd.testing.assert_frame_equal(loaded.relevance(), exact.relevance())
    np.testing.assert_array_equal(loaded.predict(unseen), exact.predict(unseen))
    assert loaded.to_arviz(unseen).posterior.sizes["chain"] == 2
    assert not loaded.update(unseen).sampler_diagnostics


def test_a_large_log_is_refused():
    with pytest.raises(bc.DataError, match="NUTS takes up to"):
        bc.PBM().fit(pd.DataFrame({"page": range(300_000), "doc": 1, "click": 0}), method="nuts")
