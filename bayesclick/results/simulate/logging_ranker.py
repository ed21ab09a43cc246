"""The pages that a logging ranker would show, given its score for each query and document."""

from typing import Any

import numpy as np
import pandas as pd

from bayesclick.data.encoder import Encoder
from bayesclick.data.numbers import parse
from bayesclick.errors import DataError
from bayesclick.results.evaluate import labels as tables

_SCORES_AT_ONCE = 2_000_000


def scores_of(pairs: pd.DataFrame, scores: Any) -> np.ndarray:
    """[pair]: from a column's name, a `query, doc, score` table, or a value for each row."""
    if isinstance(scores, str):
        scores = tables.column_of(pairs, scores)
    elif isinstance(scores, pd.DataFrame):
        encoder, wanted = tables.keys_of(pairs, Encoder())
        keys, given = tables.keys_of(scores, encoder)[1], parse(tables.column_of(scores, "score"))
        first = tables.once_each(scores, keys, given.values)
        scores = pd.Series(given.values[first], keys[first]).reindex(wanted)
    if np.shape(scores) != (len(pairs),):
        raise DataError(
            f"Give a score for each of the {len(pairs):,} pairs, not {np.shape(scores)}."
        )
    values = parse(pd.Series(scores)).values.astype(float)
    if not np.isfinite(values).all():
        row = pairs.index[(~np.isfinite(values)).argmax()]
        raise DataError(f"The pair in row {row} has no finite score. Give one for every pair.")
    return values


def rankings(
    pairs: pd.DataFrame,
    scores: np.ndarray,
    pages: int,
    length: int,
    temperature: float,
    shuffle: float,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """See `Simulator.rankings`."""
    if not (0 <= temperature < np.inf and 0 <= shuffle <= 1):
        raise DataError("temperature must be 0 or more, and shuffle a share from 0 to 1.")
    ids = {
        name: tables.column_of(pairs, name)
        for name in ("query", "doc")
        if tables.has_column(pairs, name)
    }
    query = pd.factorize(ids["query"])[0] if "query" in ids else np.zeros(len(pairs), int)
    members = pd.Series(query).groupby(query).indices
    asked = rng.choice(list(members), pages)
    parts = []
    for code, own_pages in pd.Series(asked).groupby(asked).indices.items():
        rows = members[code]
        for page in np.array_split(own_pages, -(-len(own_pages) * len(rows) // _SCORES_AT_ONCE)):
            # Sorting by score plus Gumbel noise draws from the Plackett-Luce distribution.
            noisy = scores[rows] + temperature * rng.gumbel(size=(len(page), len(rows)))
            shown = rows[np.argsort(-noisy, axis=1, kind="stable")[:, :length]]
            shuffled = rng.random(len(page)) < shuffle
            shown[shuffled] = rng.permuted(shown[shuffled], axis=1)
            place, rank = np.indices(shown.shape).reshape(2, -1)
            parts.append([page[place], rank + 1, shown.ravel()])
    columns = np.hstack(parts)
    page, rank, row = columns[:, np.argsort(columns[0], kind="stable")]
    chosen = {name: values.take(row).array for name, values in ids.items()}
    return pd.DataFrame({"page": page} | chosen | {"rank": rank})
