"""Scores of predicted click probabilities, added up a chunk at a time."""

import numpy as np
import pandas as pd

from bayesclick.data.arrays import padded
from bayesclick.data.log import ClickLog

FLOOR = 1e-6  # no outcome is scored as less likely than this
_AUC_BINS = 1 << 18  # of log odds: the AUC of a stream needs no more memory than these
_DEEPEST = 1000


def log_chances(clicks: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log probability of each outcome, and whether it met the floor."""
    outcome = np.abs(~clicks - probabilities)
    return np.log(outcome.clip(FLOOR, 1 - FLOOR)), outcome < FLOOR


class MetricAccumulator:
    """Running sums behind `Posterior.score`."""

    def __init__(self) -> None:
        self.by_rank = np.zeros((2, _DEEPEST + 1))  # impressions, log-likelihood
        self.histogram = np.zeros(2 * _AUC_BINS)
        self.pages = self.floored_pages = 0
        self.squared_error = 0.0

    def add(self, log: ClickLog, probabilities: np.ndarray) -> None:
        assert log.click is not None
        likelihood, floored = log_chances(log.click, probabilities)
        rank = log.rank.clip(max=_DEEPEST).astype(np.intp)
        self.by_rank += [padded(np.bincount(rank, x), _DEEPEST + 1) for x in (None, likelihood)]
        self.pages += len(log)
        self.floored_pages += len(
            np.unique(np.searchsorted(log.starts, np.flatnonzero(floored), "right"))
        )
        self.squared_error += np.square(probabilities - log.click).sum()
        probabilities = probabilities.clip(FLOOR, 1 - FLOOR)
        odds = np.log(probabilities / (1 - probabilities)) / -np.log(FLOOR / 2)
        bins = ((odds + 1) * (_AUC_BINS / 2)).astype(np.intp)
        self.histogram += np.bincount(bins * 2 + log.click, minlength=len(self.histogram))

    def perplexity_by_rank(self) -> pd.Series:
        shown, likelihood = self.by_rank
        ranks = pd.Index(np.flatnonzero(shown), name="rank")
        return pd.Series(np.exp(-likelihood[ranks] / shown[ranks]), ranks, name="perplexity")

    def auc(self) -> float:
        skips, clicks = self.histogram.reshape(-1, 2).T
        pairs = skips.sum() * clicks.sum()
        return float((clicks * (skips.cumsum() - skips / 2)).sum() / pairs) if pairs else np.nan

    def scores(self) -> pd.Series:
        shown, likelihood = self.by_rank.sum(1)
        return pd.Series(
            {
                "log_likelihood": likelihood / shown,
                "perplexity": self.perplexity_by_rank().mean(),
                "auc": self.auc(),
                "rmse": (self.squared_error / shown) ** 0.5,
                "pages": self.pages,
                "impressions": shown,
                "floored_pages": self.floored_pages,
            }
        )
