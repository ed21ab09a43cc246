"""Scoring a posterior on a log, a chunk at a time."""

from typing import Any

import numpy as np
import pandas as pd

from bayesclick.data.encoded import EncodedLog
from bayesclick.errors import DataError
from bayesclick.inference.guide.predictive import PosteriorPredictive
from bayesclick.inference.state import FitState
from bayesclick.results.evaluate.metrics import MetricAccumulator
from bayesclick.results.prediction import averaged_distributions, predictive_of, probabilities_in


def score(fit: FitState, source: Any) -> pd.Series:
    """See `Posterior.score`."""
    accumulators, sums = (
        {"": MetricAccumulator(), "base_": MetricAccumulator()},
        pd.Series(dtype=float),
    )
    for log in fit.chunks(source):
        predictive = predictive_of(fit, log, logged=True)
        if "click" not in predictive.rows.columns:
            raise DataError(fit.model.no_outcome)
        predictions = {"": probabilities_in(fit, predictive, conditional=True)}
        if (base := fit.model.baseline(predictive.rows)) is not None:
            predictions["base_"] = base
        totals = "count" in predictive.rows.columns
        if rates := fit.model.measures_rates(predictive.rows):
            observed, found = _rates(fit, predictive)
            shown = (
                predictive.rows.columns.get("count", np.ones(len(observed))) > 0
            )  # or it has no rate
            found["rows"] = shown.sum()
            for prefix, probabilities in predictions.items():
                found[f"{prefix}rmse"] = np.square(probabilities - observed)[shown].sum()
            if totals:  # the plain names are for single impressions, as with every other model
                found = {f"row_{k}" if k != "rows" else k: x for k, x in found.items()}
        else:
            observed, found = predictive.rows.columns["click"], {}
        if totals or not rates:
            for prefix, probabilities in predictions.items():
                accumulators[prefix].add(log, probabilities)
        for prefix, probabilities in predictions.items() if base is not None else ():
            hits, found["contests"] = _precision_at_1(predictive.rows, probabilities, observed)
            found[f"{prefix}precision_at_1"] = hits
        sums = sums.add(pd.Series(found, dtype=float), fill_value=0)

    contests = sums.pop("contests") if "contests" in sums else 1
    for name in sums.index:
        if name.endswith("precision_at_1"):
            sums[name] = sums[name] / contests if contests else np.nan
        elif name != "rows":
            sums[name] = (sums[name] / sums["rows"]) ** (0.5 if name.endswith("rmse") else 1)
    parts = [accumulators[""].scores()] if accumulators[""].pages else []
    if accumulators["base_"].pages:
        parts.append(
            accumulators["base_"].scores()[["log_likelihood", "auc", "rmse"]].add_prefix("base_")
        )
    return pd.concat([*parts, sums])


def _rates(fit: FitState, predictive: PosteriorPredictive) -> tuple[np.ndarray, dict[str, float]]:
    """Each row's outcome as a click rate, and the log-likelihood of them all."""
    observed, total = np.empty(predictive.rows.starts[-1]), 0.0
    for pages, outcome, shares in averaged_distributions(fit, predictive):
        pages.unpad(outcome.rate(pages.clicks), observed)
        each = outcome.log_prob(pages.clicks)
        total += float((each if shares is None else (each.T + shares.log()).logsumexp(1)).sum())
    return observed, {"log_likelihood": total}


def _precision_at_1(
    rows: EncodedLog, predicted: np.ndarray, observed: np.ndarray
) -> tuple[float, int]:
    """Among pages with a click: how often the result predicted best did best. Ties share."""
    starts, lengths = rows.starts[:-1], np.diff(rows.starts)
    most = np.maximum.reduceat(observed, starts)
    chosen = predicted == np.repeat(np.maximum.reduceat(predicted, starts), lengths)
    hit = chosen & (observed == np.repeat(most, lengths))
    shares = np.add.reduceat(hit, starts, dtype=float) / np.add.reduceat(
        chosen, starts, dtype=float
    )
    return float(shares[most > 0].sum()), int((most > 0).sum())
