"""Users whose clicks are too uniform to be a person's.

A page is of up to two `KINDS`, by its number of clicks. For each kind, let p be a user's
probability of making any other page. People differ, so p ~ Beta(a, b), whose mean and variance are
estimated from the log by the method of moments. A user with x such pages among n is a bot if

    x / n < mean / 10    and    P(X <= x) < 0.0001,  X ~ BetaBinomial(n, a, b).

The first condition spares an id whose many pages prove only a modest difference. The second spares
users with few pages, and it adapts to logs in which people differ greatly.
"""

import numpy as np
from scipy.special import betaln

KINDS = ("no click", "one click", "several clicks", "clicks on most results")

_RARER = 10
_FALSE_ALARMS = 1e-4
_LEAST_SPREAD = 0.6  # the sd of people's log odds is taken to be at least this


def kinds_of(clicks: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """For each of the `KINDS`, which pages are of it."""
    return [clicks == 0, clicks == 1, clicks > 1, (clicks > 1) & (2 * clicks > lengths)]


def are_bots(pages: np.ndarray, of_kind: np.ndarray, shared: np.ndarray) -> np.ndarray:
    """[user]: from each user's pages, and the [user, kind] counts of their kinds.

    In the estimate of what people do, each user counts once, but each page of a `shared` id does.
    """
    pages, bots = pages.astype(float), np.zeros(len(pages), bool)
    voices = np.where(shared, pages, 1.0)
    for others in pages - of_kind.T:
        # Bots would pass for variety among people, so the estimate leaves the suspects out.
        mean = float(np.average(others / pages, weights=voices))
        suspects = _too_few(others, pages, mean, correlation=0.0)
        if suspects.any():
            mean = float(np.average(others / pages, weights=voices * ~suspects))
            people = ~suspects & ~shared & (pages > 1)
            correlation = _correlation(others[people], pages[people], mean)
            bots |= suspects & _too_few(others, pages, mean, correlation)
    return bots


def _correlation(count: np.ndarray, pages: np.ndarray, mean: float) -> float:
    """Between two pages of one user, where `count` of each user's `pages` are marked."""
    if not len(pages) or not 0 < mean < 1:
        return 0.0
    both = count * (count - 1) / (pages * (pages - 1))
    return float(np.mean(both - 2 * mean * count / pages + mean**2) / (mean * (1 - mean)))


def _too_few(count: np.ndarray, pages: np.ndarray, mean: float, correlation: float) -> np.ndarray:
    """Whether each `count` is both far and significantly below `mean` times `pages`."""
    far = _RARER * count < mean * pages
    if not far.any():
        return far
    mean = min(mean, 1 - 1e-6)
    correlation = np.clip(correlation, _LEAST_SPREAD**2 * mean * (1 - mean), 0.99)
    a, b = np.array([mean, 1 - mean]) * (1 / correlation - 1)
    x, n = count[far], pages[far]

    def log_pmf(k: np.ndarray | int) -> np.ndarray:
        return betaln(k + a, n - k + b) - betaln(a, b) - betaln(k + 1, n - k + 1) - np.log(n + 1)

    # So far below the mean, the tail's largest term is at one of its ends. That bounds its sum.
    far[far] = np.log(x + 1) + np.maximum(log_pmf(0), log_pmf(x)) < np.log(_FALSE_ALARMS)
    return far
