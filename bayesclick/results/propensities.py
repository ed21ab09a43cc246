"""How likely each rank is to be examined, and whether the log can tell."""

import numpy as np
import pandas as pd
import torch

from bayesclick.data import pair_stats
from bayesclick.data.arrays import unique_inverse
from bayesclick.data.pair_stats import INSEPARABLE as INSEPARABLE
from bayesclick.inference.guide.predictive import PosteriorPredictive
from bayesclick.inference.state import FitState
from bayesclick.results import summaries
from bayesclick.results.prediction import distributions

_DRAWS = 200


def separable(fit: FitState) -> bool:
    return pair_stats.separable(fit.guide.all_pairs().counts)


def widened(fit: FitState, table: pd.DataFrame, level: float) -> pd.DataFrame:
    """Examination by rank, no surer than the log's changes of rank allow.

    The model alone can be surer, from the assumed shape of the prior; the data do not support that.
    """
    log_sd = pair_stats.slope_sd(fit.guide.all_pairs().counts) * np.log(table["rank"])
    reach = np.exp(summaries.half_width(level) * log_sd)
    return table.assign(
        sd=np.maximum(table["sd"], table["mean"] * log_sd),
        lower=np.minimum(table["lower"], table["mean"] / reach),
        upper=np.maximum(table["upper"], (table["mean"] * reach).clip(upper=1)),
    )


def averaged_over_pages(fit: FitState, level: float) -> pd.DataFrame:
    """Where examination depends on the results above: its mean over the log's kind of page."""
    assert fit.sample is not None
    predictive = PosteriorPredictive(fit.guide, fit.sample, logged=True)
    examined = np.empty((_DRAWS, fit.sample.starts[-1]))
    answer = predictive.draws(_DRAWS, np.random.default_rng(0))
    for pages, clicks in distributions(fit, predictive, answer, torch.float32, _DRAWS):
        pages.unpad(clicks.marginals()[1].expand(_DRAWS, -1, -1), examined)
    ranks, place = unique_inverse(fit.sample.columns["rank"])
    draws = np.array([np.bincount(place, draw) for draw in examined]) / np.bincount(place)
    return pd.DataFrame({"rank": ranks} | summaries.of_draws(draws / draws[:, :1], level))
