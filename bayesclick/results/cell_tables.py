"""The click rate of each cell of a matrix, whatever scale its score is on."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from bayesclick.data.encoded import Rows
from bayesclick.data.pages import Pages
from bayesclick.errors import DataError
from bayesclick.inference.primitives import run
from bayesclick.inference.state import Fit
from bayesclick.inference.terms import Head
from bayesclick.results.pair_tables import pair_table

_NODES, _SHARES = np.polynomial.hermite_e.hermegauss(7)
_SHARES /= _SHARES.sum()


def cell_table(fit: Fit, level: float, query: object, candidates: object) -> pd.DataFrame:
    """`Posterior.relevance` for a model whose rate rises with the score of its one local head."""
    if candidates is not None:
        raise DataError("For cells that the table did not have, use predict or predict_interval.")
    (head,) = (head for head in fit.guide.heads if head.local)
    table = pair_table(fit, (head.name,), fit.model.relevance, level, query)
    if head.link == "probit":
        return table
    rates = _rates(fit, table["mean"].to_numpy() + _NODES[:, None] * table["sd"].to_numpy())
    mean = (_SHARES[:, None] * rates).sum(0)
    sd = np.sqrt((_SHARES[:, None] * (rates - mean) ** 2).sum(0))
    lower, upper = _rates(fit, table[["lower", "upper"]].to_numpy().T).clip(0, 1)
    # Rates and positions come with no counts of impressions or clicks.
    table = table.drop(columns=["impressions", "clicks"])
    return table.assign(mean=mean.clip(0, 1), sd=sd, lower=lower, upper=upper)


def _rates(fit: Fit, scores: np.ndarray) -> np.ndarray:
    """The program's mean outcome at [draw, cell] scores, with its constants at their means."""
    guide, count = fit.guide, scores.shape[1]
    assert fit.sample is not None
    fixed = {k: np.broadcast_to(fit.sample.columns[k][0], count) for k in fit.model.columns}

    def answer(head: Head, _: Pages) -> Any:
        if head.local:
            return torch.tensor(scores)[..., None]
        return torch.tensor(guide.mean[guide.weights.members(head.table(head.terms[0]))])[None]

    pages = Pages(Rows(np.arange(count + 1), fixed, {}), np.arange(count), torch.float64)
    return run(fit.model, pages, answer)["clicks"].distribution.mean[..., 0].numpy()
