"""The usual rank's prior, on logs whose rankings never change."""

import numpy as np
import pandas as pd
import pytest

import bayesclick as bc


@pytest.mark.parametrize(("model", "noise"), [(bc.PBM, 0.25), (bc.PBM, 100.0), (bc.UBM, 0.25)])
def test_rare_queries_with_fixed_rankings_do_not_turn_relevance_upside_down(model, noise):
    rng, rank, query = np.random.default_rng(0), np.arange(1, 11), np.arange(6000) // 3
    truth = rng.beta(2, 8, (2000, 10))
    truth = np.take_along_axis(truth, np.argsort(-rng.normal(truth, noise)), 1)
    log = pd.DataFrame(
        {
            "page": np.arange(6000).repeat(10),
            "query": query.repeat(10),
            "doc": (10 * query[:, None] + rank - 1).ravel(),
            "click": (rng.random((6000, 10)) < truth[query] * rank**-0.6).ravel(),
        }
    )
    found = model().fit(log).relevance().sort_values("doc")
    by_rank = found["mean"].to_numpy().reshape(-1, 10).mean(0)
    assert by_rank[-1] < by_rank[0] + 0.05
    assert pd.Series(truth.ravel()).between(*found[["lower", "upper"]].to_numpy().T).mean() > 0.8
