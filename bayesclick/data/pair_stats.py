"""Whether a log's changes of rank can separate position from relevance."""

import numpy as np

PRIOR_SLOPE_SD = 0.35  # of log examination against log rank, where the log says nothing
_WELL_KNOWN_SLOPE_SD = 0.1

INSEPARABLE = (
    "Too few clicked documents change rank in this log, so it cannot separate position from "
    "relevance. The propensities, and comparisons between ranks, rest on the model's assumptions."
)


def rank_variance(counts: np.ndarray) -> np.ndarray:
    """The variance of each pair's log rank, from `EncodedLog.pair_counts`: 0 if it never moved."""
    shown, total, squares = counts[0].clip(1), counts[2], counts[3]
    variance = squares / shown - (total / shown) ** 2
    return np.where(variance > 1e-5, variance, 0.0)


def slope_sd(counts: np.ndarray) -> float:
    """How well documents that moved between ranks fix the decay of log examination with log rank.

    Each click on a pair carries as much as the variance of that pair's log rank.
    """
    return float((counts[1] @ rank_variance(counts) + PRIOR_SLOPE_SD**-2) ** -0.5)


def separable(counts: np.ndarray) -> bool:
    """Whether that decay is known well."""
    return slope_sd(counts) < _WELL_KNOWN_SLOPE_SD
