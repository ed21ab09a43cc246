"""Telling the features of a place on the page, such as a grid's cell, from those of a document."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from bayesclick.data.log import ClickLog
from bayesclick.errors import DataError
from bayesclick.inference.program.inputs import page_of_rows
from bayesclick.inference.state import FitState

_SAMPLED_PAGES = 3000
_DOCUMENTS_A_PLACE = 2  # with fewer on average, any feature would look like the place's


def place_features(fit: FitState, log: ClickLog, named: str | Sequence[str] | None) -> list[str]:
    """The features that stay where they are when the log's documents move.

    Unless they are `named`, those are the features that the rank determines, alone or together with
    one feature of the page, such as its device. One that the model reads as a document's, and that
    never differs within a pair, moves all the same.
    """
    if named is not None:
        names = [named] if isinstance(named, str) else list(named)
        if unknown := [name for name in names if name not in log.features]:
            raise DataError(f"The log has no feature {unknown[0]!r}. It has {list(log.features)}.")
        return names
    if log.features.columns.empty:
        return []
    log = log.take(slice(None, None, -(-len(log) // _SAMPLED_PAGES)))
    page = page_of_rows(log)
    pair = _together(log.query.codes[page], log.doc.codes)
    codes = {str(name): _codes(column) for name, column in log.features.items()}
    of_page = {name: x for name, x in codes.items() if _determines(page, x)}
    layouts = [np.zeros_like(page), np.diff(log.starts)[page], *of_page.values()]
    places = [_together(layout, log.rank) for layout in layouts]
    places = [x for x in places if _count(_together(x, pair)) >= _DOCUMENTS_A_PLACE * _count(x)]
    return [
        name
        for name, values in codes.items()
        if name not in of_page
        and any(_determines(place, values) for place in places)
        and not (name in fit.guide.pair_feature_names and _determines(pair, values))
    ]


def _codes(column: pd.Series) -> np.ndarray:
    hashable = column.map(repr) if column.dtype == object else column  # a cell may hold a list
    return pd.factorize(hashable, use_na_sentinel=False)[0]


def _together(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A code from 0 for each combination."""
    return pd.factorize(first.astype(np.int64) * (int(second.max()) + 1) + second)[0]


def _count(codes: np.ndarray) -> int:
    return int(codes.max()) + 1


def _determines(groups: np.ndarray, values: np.ndarray) -> bool:
    return _count(_together(groups, values)) == _count(groups)
