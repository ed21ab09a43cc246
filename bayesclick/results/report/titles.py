"""Documents' titles, from a catalogue."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayesclick.data.encoded import docs_of
from bayesclick.errors import DataError
from bayesclick.inference.state import FitState
from bayesclick.results.evaluate.labels import column_of, keys_of
from bayesclick.results.rankers.scores import table_of


def titles_of(fit: FitState, catalogue: Any, docs: pd.Series) -> list[str | None]:
    """The title of each of the posterior's `docs`, or None. Of several, the first is taken.

    `catalogue` is a table or a file with `doc` and `title`, or a mapping from one to the other.
    """
    if catalogue is None:
        return [None] * len(docs)
    if isinstance(catalogue, Mapping | pd.Series):
        catalogue = pd.DataFrame(list(catalogue.items()), columns=["doc", "title"])
    table = table_of(fit, catalogue)
    table = pd.DataFrame({name: column_of(table, name) for name in ("doc", "title")}).dropna()
    table = table[table["title"].astype(str).str.strip() != ""]
    known = fit.encoder.vocabularies["doc"]
    codes = _codes(fit, table["doc"])
    if not (codes < len(known)).any():
        raise DataError(
            "The catalogue has a title for none of the log's documents. Write the ids as the log "
            f"does, such as {known.values[0].as_py()!r}."
        )
    titles = dict(zip(codes[::-1].tolist(), table["title"].astype(str)[::-1], strict=True))
    return [titles.get(code) for code in _codes(fit, docs).tolist()]


def _codes(fit: FitState, docs: pd.Series) -> np.ndarray:
    if not len(docs):
        return np.zeros(0, int)
    return docs_of(keys_of(docs.to_frame("doc").reset_index(drop=True), fit.encoder)[1])
