"""How alike the results of a page are."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import sparse

from bayesclick.data.columns import require
from bayesclick.data.log import ClickLog
from bayesclick.errors import DataError

# Scripts that are written without spaces give a token a character.
_TOKEN = re.compile(
    r"[\u3040-\u30ff\u3400-\u9fff\u0e00-\u0e7f]|[^\W\u3040-\u30ff\u3400-\u9fff\u0e00-\u0e7f]+"
)


def similarity_to_others(log: ClickLog, text: str, vectors: Sequence[str]) -> np.ndarray:
    """Each result's cosine with the others on its page, summed: of `vectors`, or else of words."""
    page = np.repeat(np.arange(len(log)), np.diff(log.starts))
    if vectors:
        unit = _vectors(log, vectors)
        lengths = np.sqrt(np.einsum("rd,rd->r", unit, unit))
        unit /= np.where(lengths > 0, lengths, 1)[:, None]
        sums = np.add.reduceat(unit, log.starts[:-1])
        return np.einsum("rd,rd->r", unit, sums[page]) - (lengths > 0)
    words = _words(_column(log, text))
    counts = np.diff(words.indptr)
    row = np.repeat(np.arange(len(page)), counts)
    word_on_page, share = (
        pd.factorize(page[row] * words.shape[1] + words.indices)[0],
        counts[row] ** -0.5,
    )
    others = np.bincount(word_on_page, share)[word_on_page] - share
    return np.bincount(row, share * others, len(page)).astype(float)


def _column(log: ClickLog, name: str) -> pd.Series:
    advice = "Similarity needs it; name yours with text= or vectors=."
    return log.features[require(name, list(log.features), advice)]


def _words(texts: pd.Series) -> sparse.csr_array:
    codes, distinct = pd.factorize(texts)
    tokens = [sorted(set(_TOKEN.findall(str(text).casefold()))) for text in distinct] + [[]]
    words, vocabulary = pd.factorize(np.array([word for each in tokens for word in each], object))
    cells = np.ones(len(words)), words, np.cumsum([0, *map(len, tokens)])
    return sparse.csr_array(cells, (len(tokens), len(vocabulary) + 1))[codes]


def _vectors(log: ClickLog, columns: Sequence[str]) -> np.ndarray:
    parts = [_column(log, name).tolist() for name in columns]
    problem = f"{list(columns)} must hold finite numbers, or vectors of one length, in every row."
    try:
        values = np.column_stack([np.array(part, float) for part in parts])
    except (TypeError, ValueError):
        raise DataError(problem) from None
    if not np.isfinite(values).all():
        raise DataError(problem)
    return values
