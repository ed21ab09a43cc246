"""Any page gives a finite fit, and a fit that is not finite goes no further."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import bayesclick as bc
from bayesclick.distributions.page import Examined
from bayesclick.inference import storage
from bayesclick.inference.primitives import observe

USUAL = bc.example_log(300).to_pandas()[["page", "query", "doc", "rank", "click"]]


@pytest.mark.parametrize("model", [bc.DBN, bc.CCM, bc.GCM])
def test_one_deep_click_gives_a_finite_fit_update_and_prediction(model):
    rank = np.arange(1, 151)
    deep = pd.DataFrame({"page": -1, "query": "tent", "doc": rank.astype(str), "rank": rank})
    deep["click"] = (rank == 149).astype(int)
    before = model().fit(USUAL)
    for post in (model().fit(pd.concat([USUAL, deep])), before.update(deep, discount=0.9)):
        assert post.converged and post.relevance()["sd"].gt(0).all()
        assert post.score(USUAL).log_likelihood > before.score(USUAL).log_likelihood - 0.03
    assert np.isfinite(before.predict(deep)).all()


@pytest.mark.parametrize("factor", [0.0, 3.0])
def test_a_fit_that_is_not_finite_is_an_error(factor):
    class Impossible(bc.ClickModel):
        def program(self, pages):
            attract = factor * self.chance("attractiveness", self.attraction, pages)
            return observe("clicks", Examined(attract, 1.0, pages.shown), pages.clicks)

    with pytest.raises(bc.DataError, match="not finite"):
        Impossible().fit(USUAL, passes=3)


def test_a_posterior_that_is_not_finite_is_not_saved(tmp_path):
    fit = bc.PBM().fit(USUAL).state
    broken = replace(fit, guide=replace(fit.guide, mean=fit.guide.mean * np.nan))
    with pytest.raises(bc.DataError, match="not finite"):
        storage.write(broken, tmp_path / "post")
    assert not list(tmp_path.iterdir())
