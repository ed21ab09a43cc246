"""Scoring a posterior on a log, a chunk at a time."""

from typing import Any

import numpy as np
import pandas as pd

from bayesclick.data.encoded import Rows
from bayesclick.errors import DataError
from bayesclick.inference.guide.predictive import Scene
from bayesclick.inference.state import Fit
from bayesclick.results.evaluate.metrics import Tally
from bayesclick.results.prediction import chances_in, predictive, scene_of


def score(fit: Fit, source: Any) -> pd.Series:
    """See `Posterior.score`."""
    tallies, sums = {"": Tally(), "base_": Tally()}, pd.Series(dtype=float)
    for log in fit.model.chunks(source):
        scene = scene_of(fit, log, logged=True)
        if "click" not in scene.rows.columns:
            raise DataError(fit.model.no_outcome)
        predictions = {"": chances_in(fit, scene, conditional=True)}
        if (base := fit.model.baseline(scene.rows)) is not None:
            predictions["base_"] = base
        if fit.model.measures_rates(scene.rows):
            observed, found = _rates(fit, scene)
            shown = scene.rows.columns.get("count", np.ones(len(observed))) > 0  # or it has no rate
            found["rows"] = shown.sum()
            for prefix, chances in predictions.items():
                found[f"{prefix}rmse"] = np.square(chances - observed)[shown].sum()
        else:
            observed, found = scene.rows.columns["click"], {}
            for prefix, chances in predictions.items():
                tallies[prefix].add(log, chances)
        for prefix, chances in predictions.items() if base is not None else ():
            hits, found["contests"] = _precision_at_1(scene.rows, chances, observed)
            found[f"{prefix}precision_at_1"] = hits
        sums = sums.add(pd.Series(found, dtype=float), fill_value=0)

    contests = sums.pop("contests") if "contests" in sums else 1
    for name in sums.index:
        if name.endswith("precision_at_1"):
            sums[name] = sums[name] / contests if contests else np.nan
        elif name != "rows":
            sums[name] = (sums[name] / sums["rows"]) ** (0.5 if name.endswith("rmse") else 1)
    parts = [tallies[""].scores()] if tallies[""].pages else []
    if tallies["base_"].pages:
        parts.append(
            tallies["base_"].scores()[["log_likelihood", "auc", "rmse"]].add_prefix("base_")
        )
    return pd.concat([*parts, sums])


def _rates(fit: Fit, scene: Scene) -> tuple[np.ndarray, dict[str, float]]:
    """Each row's outcome as a click rate, and the log-likelihood of them all."""
    observed, total = np.empty(scene.rows.starts[-1]), 0.0
    for pages, outcome, shares in predictive(fit, scene):
        pages.unpad(outcome.rate(pages.clicks), observed)
        each = outcome.log_prob(pages.clicks)
        total += float((each if shares is None else (each.T + shares.log()).logsumexp(1)).sum())
    return observed, {"log_likelihood": total}


def _precision_at_1(rows: Rows, predicted: np.ndarray, observed: np.ndarray) -> tuple[float, int]:
    """Among pages with a click: how often the result predicted best did best. Ties share."""
    starts, lengths = rows.starts[:-1], np.diff(rows.starts)
    most = np.maximum.reduceat(observed, starts)
    chosen = predicted == np.repeat(np.maximum.reduceat(predicted, starts), lengths)
    hit = chosen & (observed == np.repeat(most, lengths))
    shares = np.add.reduceat(hit, starts, dtype=float) / np.add.reduceat(
        chosen, starts, dtype=float
    )
    return float(shares[most > 0].sum()), int((most > 0).sum())
