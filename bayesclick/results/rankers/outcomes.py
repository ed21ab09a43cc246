"""The clicks and the purchases that each result of a page is expected to get."""

from dataclasses import replace

import numpy as np
import torch

from bayesclick.data.pages import Pages
from bayesclick.inference.guide.predictive import PosteriorPredictive
from bayesclick.inference.primitives import Substitution, run
from bayesclick.inference.program.replay import Replay
from bayesclick.inference.state import FitState
from bayesclick.results.prediction import distributions, probabilities_in


def knows_purchases(fit: FitState) -> bool:
    """Whether the model was fitted with a `satisfied` column that it used."""
    without = {predictor.name for predictor in fit.model.predictors()}
    fitted = {predictor.name for predictor in fit.guide.predictors}
    return fit.model.of_pages and not fit.model.own_sites and not fitted <= without


def at_means(fit: FitState, predictive: PosteriorPredictive, purchases: bool) -> np.ndarray:
    """[outcome, row]: the posterior mean of each result's clicks, and perhaps its purchases."""
    if fit.model.averaged:
        return probabilities_in(fit, predictive, conditional=False)[None]
    values = np.empty((1 + purchases, predictive.rows.starts[-1]))
    for pages, clicks in distributions(fit, predictive, predictive.means, torch.float32):
        for k, each in enumerate(_outcomes(fit, pages, clicks.mean, predictive.means, purchases)):
            pages.unpad(each, values[k])
    return values


def at_draws(
    fit: FitState,
    predictive: PosteriorPredictive,
    answer: Substitution,
    count: int,
    purchases: bool,
) -> np.ndarray:
    """[outcome, draw, page]: the same for whole pages, under each of `answer`'s draws."""
    values = np.empty((1 + purchases, count, len(predictive.rows)))
    for pages, clicks in distributions(fit, predictive, answer, torch.float32, count):
        for k, each in enumerate(_outcomes(fit, pages, clicks.mean, answer, purchases)):
            values[k][:, pages.which] = (each * (pages.shown > 0)).sum(-1).numpy()
    return values


def _outcomes(
    fit: FitState, pages: Pages, clicks: torch.Tensor, answer: Substitution, purchases: bool
) -> list[torch.Tensor]:
    if not purchases:
        return [clicks]
    assert not isinstance(answer, Replay)
    # A program observes `satisfied` given the clicks, so with every result clicked, the mean of
    # that site is the probability that a click satisfies.
    everywhere = np.ones(pages.rows.starts[-1], bool)
    clicked = replace(pages, rows=pages.rows.adding(click=everywhere, satisfied=everywhere))
    return [clicks, clicks * run(fit.model, clicked, answer)["satisfied"].distribution.mean]
