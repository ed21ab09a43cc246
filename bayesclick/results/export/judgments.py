"""Integer grades from a posterior's relevance."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayesclick.errors import DataError
from bayesclick.inference.state import FitState
from bayesclick.results.estimates import propensity_table, relevance_table
from bayesclick.results.evaluate.labels import keys_of
from bayesclick.results.propensities import mean_click_ratios

USUAL_IMPRESSIONS = 10
_FEWEST = 2  # after one impression, a pair's relevance is nearly all prior
MOST_GRADES = 31  # LightGBM's gains end at grade 30


def judgments(
    fit: FitState, *, min_impressions: int | None = None, level: float = 0.9, **scale: Any
) -> pd.DataFrame:
    """See `Posterior.judgments`."""
    table = relevance_table(fit, level)
    if "clicks" not in table:
        raise DataError("Judgments need counts of clicks and impressions. Use relevance() instead.")
    unread = _unread(fit, table) if min_impressions is None and fit.model.of_pages else None
    return graded(table, unread, min_impressions=min_impressions, **scale)


def graded(
    table: pd.DataFrame,
    unread: np.ndarray | None = None,
    *,
    by: str = "mean",
    min_impressions: int | None = None,
    grades: int | None = None,
    per_query: bool = False,
    thresholds: Sequence[float] | None = None,
) -> pd.DataFrame:
    """A table of relevance with grades, without its thin pairs and those marked `unread`."""
    if by not in ("mean", "lower"):
        raise DataError(f"by= must be 'mean' or 'lower', not {by!r}.")
    if thresholds is not None and (grades is not None or per_query):
        raise DataError("thresholds= fixes the grades. Leave out grades= and per_query=.")
    shares = _shares_below(4 if grades is None else grades)
    cuts = None if thresholds is None else _checked(thresholds)

    if cuts is None and not table["clicks"].any():
        raise DataError("The log had no clicks, so there is nothing to grade by. Check click=.")
    table = table.assign(qid=pd.factorize(table["query"], use_na_sentinel=False)[0] + 1)
    table, report = _with_enough_data(table, min_impressions, unread)

    values = table[by].to_numpy()
    if per_query:
        ranked = table.groupby("qid")[by]
        standing = (ranked.rank(method="min") - 0.5) / ranked.transform("size")
        grade = np.searchsorted(shares, standing)
    else:
        cuts = _least_above(values, shares) if cuts is None else cuts
        grade = np.searchsorted(cuts, values, "right")
    table.insert(2, "grade", grade)
    table.attrs = {"report": report, "thresholds": None if cuts is None else cuts.tolist()}
    return table


def _unread(fit: FitState, table: pd.DataFrame) -> np.ndarray:
    """The pairs with no click that, at their usual ranks, were probably never even examined."""
    if fit.model.propensity_of_clicks:  # these need no draws, which would take most of the time
        ranks, ratios = mean_click_ratios(fit)
        by_rank = pd.Series(ratios, ranks)
    else:
        by_rank = propensity_table(fit).groupby("rank")["mean"].mean()
    shown = table["impressions"].to_numpy()
    unread = (table["clicks"] == 0).to_numpy() & (shown >= _FEWEST) & (shown * by_rank.min() < 1)
    if unread.any():
        pairs, keys = fit.guide.all_pairs(), keys_of(table[unread], fit.encoder)[1]
        impressions, _, log_ranks = pairs.counts[:3, np.searchsorted(pairs.keys, keys)]
        examined = np.interp(log_ranks / impressions, np.log(by_rank.index), by_rank)
        unread[unread] = impressions * examined < 1
    return unread


def _with_enough_data(
    table: pd.DataFrame, least: int | None, unread: np.ndarray | None
) -> tuple[pd.DataFrame, dict[str, int]]:
    shown = table["impressions"]
    if least is None:
        least = int(np.clip(shown.quantile(0.5, "lower"), _FEWEST, USUAL_IMPRESSIONS))
    enough = shown.to_numpy() >= least
    if not enough.any():
        raise DataError(
            f"No pair has {least:,} impressions; the most is {shown.max():,}. The relevance of a "
            "pair that is seldom shown is nearly all prior. To grade such pairs anyway, lower "
            "min_impressions=."
        )
    unread = enough & (False if unread is None else unread)
    if not (kept := enough & ~unread).any():
        raise DataError(
            "No pair was examined often enough to grade: their relevance is nearly all prior. To "
            "grade them anyway, pass min_impressions=1."
        )
    left_out = {f"with fewer than {least:,} impressions": ~enough, "likely never examined": unread}
    report = {
        f"pairs {reason}, left out (see min_impressions=)": int(marks.sum())
        for reason, marks in left_out.items()
        if marks.any()
    }
    return table[kept].reset_index(drop=True) if report else table, report


def _shares_below(grades: int) -> np.ndarray:
    """The share of the pairs that lies below each grade from 1."""
    if not isinstance(grades, int | np.integer) or not 2 <= grades <= MOST_GRADES:
        raise DataError(f"grades= must be a whole number from 2 to {MOST_GRADES}, not {grades!r}.")
    total = np.arange(grades, 0, -1).cumsum()
    return total[:-1] / total[-1]


def _least_above(values: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Thresholds that put these shares below them. A tie across one takes the lower grade."""
    # The best of very few pairs still gets the top grade.
    below = np.round(shares * len(values)).astype(np.intp).clip(1, max(len(values) - 1, 1))
    ordered = np.append(np.sort(values), np.nextafter(values.max(), np.inf))
    last = ordered[below - 1]
    following = ordered[np.searchsorted(ordered, last, "right")]
    return np.maximum((last + following) / 2, np.nextafter(last, np.inf))


def _checked(thresholds: Sequence[float]) -> np.ndarray:
    cuts = np.atleast_1d(thresholds)
    listed = cuts.dtype.kind in "iuf" and cuts.ndim == 1 and 0 < len(cuts) < MOST_GRADES
    if listed and (np.diff([0, *cuts]) >= 0).all() and cuts[-1] <= 1:
        return cuts.astype(float)
    raise DataError(
        f"thresholds= must be 1 to {MOST_GRADES - 1} rising values from 0 to 1, such as "
        f"0.05, 0.15, 0.4, not {thresholds!r}."
    )
