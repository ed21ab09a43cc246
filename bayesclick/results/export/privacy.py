"""The queries that must not leave the team: people type their addresses into search boxes."""

import numpy as np
import pandas as pd

from bayesclick.errors import DataError
from bayesclick.inference.state import FitState

PRIVATE = "queries searched once or by one user"


def private_queries(fit: FitState) -> pd.Series:
    """The queries that were searched once, or only by one identified user.

    Whatever is made for people outside the team leaves these out, unless `include_private=True`.
    """
    queries = fit.encoder.ids("query", np.flatnonzero(fit.searches.private))
    return queries[queries.ne("").fillna(False).to_numpy(bool)].reset_index(drop=True)


def without_private(judgments: pd.DataFrame, private: pd.Series) -> pd.DataFrame:
    """The judgments of the other queries, with a count of what was left out in their report."""
    hidden = judgments["query"].isin(private).to_numpy()
    if hidden.all():
        raise DataError(
            f"Nothing is left to write: all {len(hidden):,} graded pairs are of {PRIVATE}, which "
            "may hold personal details. To export them anyway, pass include_private=True."
        )
    if not hidden.any():
        return judgments
    kept = judgments[~hidden].reset_index(drop=True)
    left_out = {f"pairs of {PRIVATE}, left out (see include_private=)": int(hidden.sum())}
    kept.attrs = judgments.attrs | {"report": judgments.attrs["report"] | left_out}
    return kept
