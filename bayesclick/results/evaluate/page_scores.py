"""The log-likelihood of whole pages: for each draw, and averaged over the posterior."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from bayesclick.data.encoded import EncodedLog
from bayesclick.data.pages import Pages
from bayesclick.distributions.base import PageDistribution
from bayesclick.inference.guide.predictive import PosteriorPredictive
from bayesclick.inference.state import FitState
from bayesclick.results import arviz_compat
from bayesclick.results.draws import available, page_blocks
from bayesclick.results.evaluate.metrics import FLOOR
from bayesclick.results.prediction import distributions

_FEWEST_DRAWS, _MOST_DRAWS, _LOO_DRAWS = 32, 256, 500
_RESULTS_IN_ALL_DRAWS = 16_000_000


def log_likelihood(clicks: Any, pages: Pages) -> tuple[Tensor, np.ndarray]:
    """[draw, page] under a distribution, and which pages it calls impossible.

    On those, each outcome's probability is floored as `Posterior.score` floors it.
    """
    observed = pages.clicks
    assert observed is not None
    exact = clicks.log_prob(observed)
    impossible = ~exact.isfinite()
    if impossible.any() and isinstance(clicks, PageDistribution):
        outcomes = (1 - observed - clicks.conditional(observed)).abs().clamp_min(FLOOR)
        exact = torch.where(impossible, (outcomes.log() * pages.shown).sum(-1), exact)
    return exact, impossible.reshape(-1, len(pages)).any(0).numpy()


def held_out(fit: FitState, rows: EncodedLog, seed: int) -> dict[str, np.ndarray]:
    """For each page: `elpd`, which is log E[p(page)] over joint draws, and `floored_pages`."""
    draws = int(np.clip(_RESULTS_IN_ALL_DRAWS // int(rows.starts[-1]), _FEWEST_DRAWS, _MOST_DRAWS))
    elpd, floored = np.empty(len(rows)), np.empty(len(rows), bool)
    for which, values, impossible in _blocks(fit, rows, draws, seed, stratified=True):
        elpd[which] = torch.from_numpy(values).logsumexp(0).numpy() - np.log(len(values))
        floored[which] = impossible
    return {"elpd": elpd, "floored_pages": floored}


def left_out(fit: FitState, rows: EncodedLog, seed: int) -> dict[str, np.ndarray]:
    """The same by PSIS-LOO on the training log, with `doubtful_pages`."""
    elpd, (floored, doubtful) = np.empty(len(rows)), np.empty((2, len(rows)), bool)
    for which, values, impossible in _blocks(fit, rows, _LOO_DRAWS, seed, stratified=False):
        elpd[which], doubtful[which] = arviz_compat.loo(values.astype(float))
        floored[which] = impossible
    return {"elpd": elpd, "floored_pages": floored, "doubtful_pages": doubtful}


def _blocks(
    fit: FitState, rows: EncodedLog, draws: int, seed: int, stratified: bool
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Some pages' places in the log, their [draw, page] log-likelihoods, and which are floored."""
    draws, rng = available(fit.guide, draws), np.random.default_rng(seed)
    for which in page_blocks(rows, draws):
        predictive = PosteriorPredictive(fit.guide, rows.take(which), logged=True)
        normals = _Strata(rng.bit_generator) if stratified and not fit.guide.chains else None
        values, floored = np.empty((draws, len(which)), np.float32), np.empty(len(which), bool)
        for pages, clicks in distributions(
            fit, predictive, predictive.draws(draws, rng, normals), torch.float32, draws
        ):
            each, floored[pages.which] = log_likelihood(clicks, pages)
            values[:, pages.which] = each.numpy()
        yield which, values, floored


class _Strata(np.random.Generator):
    """A Latin hypercube: down each column, one value from each equally likely slice of a normal.

    An average over 32 such draws is worth hundreds of independent ones.
    """

    def standard_normal(self, size: Any) -> np.ndarray:  # type: ignore[override]
        middles = ndtri((np.arange(size[0]) + 0.5) / size[0])
        values = np.tile(middles / middles.std(), (size[1], 1))
        return self.permuted(values, axis=1, out=values).T
