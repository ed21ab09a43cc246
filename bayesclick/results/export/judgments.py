"""Integer grades from a posterior's relevance."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from bayesclick.errors import DataError
from bayesclick.inference.state import FitState
from bayesclick.results.estimates import relevance_table

USUAL_EVIDENCE = 10
MOST_GRADES = 31  # LightGBM's gains end at grade 30


def judgments(
    fit: FitState,
    *,
    by: str = "mean",
    min_impressions: int | None = None,
    grades: int | None = None,
    per_query: bool = False,
    thresholds: Sequence[float] | None = None,
    level: float = 0.9,
) -> pd.DataFrame:
    """See `Posterior.judgments`."""
    if by not in ("mean", "lower"):
        raise DataError(f"by= must be 'mean' or 'lower', not {by!r}.")
    if thresholds is not None and (grades is not None or per_query):
        raise DataError("thresholds= fixes the grades. Leave out grades= and per_query=.")
    shares = _shares_below(4 if grades is None else grades)
    cuts = None if thresholds is None else _checked(thresholds)

    table = relevance_table(fit, level)
    if "clicks" not in table:
        raise DataError("Judgments need counts of clicks and impressions. Use relevance() instead.")
    if cuts is None and not table["clicks"].any():
        raise DataError("The log had no clicks, so there is nothing to grade by. Check click=.")
    table["qid"] = pd.factorize(table["query"], use_na_sentinel=False)[0] + 1
    table, report = _with_evidence(table, min_impressions)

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


def _with_evidence(table: pd.DataFrame, least: int | None) -> tuple[pd.DataFrame, dict[str, int]]:
    if least is None:
        least = min(USUAL_EVIDENCE, int(table["impressions"].quantile(0.5, "lower")))
    enough = table["impressions"].to_numpy() >= least
    if enough.all():
        return table, {}
    if not enough.any():
        raise DataError(
            f"No pair has {least:,} impressions; the most is {table['impressions'].max():,}. "
            "Lower min_impressions=."
        )
    reason = f"pairs with fewer than {least:,} impressions, left out (see min_impressions=)"
    return table[enough].reset_index(drop=True), {reason: int((~enough).sum())}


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
