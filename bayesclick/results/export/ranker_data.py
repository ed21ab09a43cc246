"""What a learning-to-rank library trains on: weights for raw clicks, or grades in groups."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from bayesclick.data.columns import decoded, find, is_text, listed, to_arrow
from bayesclick.data.encoded import EncodedLog
from bayesclick.data.ids import comparable, encode
from bayesclick.data.log import ClickLog
from bayesclick.data.pages import batches
from bayesclick.data.vocabulary import Vocabulary
from bayesclick.errors import DataError
from bayesclick.inference.program.replay import click_distribution
from bayesclick.inference.state import FitState
from bayesclick.results.export.judgments import judgments
from bayesclick.results.prediction import BATCH_RESULTS, predictive_of

LARGEST_GROUP = 10_000  # LightGBM refuses a query with more rows
_NOT_IN_A_NAME = r'[\s",:\[\]{}]'  # LightGBM refuses these, or rewrites them


def click_weights(fit: FitState, log: Any, *, clip: float | None) -> pd.DataFrame:
    """See `Posterior.click_weights`."""
    if not fit.model.of_pages:
        raise DataError(f"{fit.model!r} has no propensities. Fit a click model, such as PBM.")
    if clip is not None and not clip >= 1:
        raise DataError(f"clip= is the largest weight, so it must be 1 or more, not {clip}.")
    parts = []
    for chunk in fit.chunks(log):
        table = chunk.to_pandas().filter(["page", "query", "doc", "rank", "click"])
        propensity = np.empty(len(table))
        propensity[slice(None) if chunk.order is None else chunk.order] = _propensities(fit, chunk)
        weight = 1 / propensity.clip(np.finfo(np.float32).tiny)
        limited = weight.clip(max=clip) if clip else weight
        table = table.assign(propensity=propensity, weight=limited, clipped=limited < weight)
        parts.append(table.set_axis(np.sort(chunk.source_rows)))
    return pd.concat(parts).sort_index().reset_index(drop=True)


def _propensities(fit: FitState, log: ClickLog) -> np.ndarray:
    predictive = predictive_of(fit, log, logged=True)

    def click_probabilities(rows: EncodedLog) -> np.ndarray:
        probabilities = np.empty(len(log.rank))
        for pages in batches(rows, BATCH_RESULTS, torch.float64):
            pages.unpad(click_distribution(fit.model, pages, predictive.means).mean, probabilities)
        return probabilities

    rows = predictive.rows.without("click")
    each_at_top = replace(
        rows.adding(rank=np.ones_like(log.rank)),
        starts=np.arange(len(log.rank) + 1),
        reach=rows.deepest,
    )
    return click_probabilities(rows) / click_probabilities(each_at_top)


@dataclass(frozen=True, eq=False, repr=False)
class RankerData:
    """Rows in query blocks, for `lightgbm.Dataset(data.features, data.label, group=data.group)`.

    Attributes
    ----------
    features
        The user's columns, without `query` and `doc`. Text is categories, and times are seconds.
    label
        Each row's grade.
    group
        The size of each block of rows.
    pairs
        Each row's line of `Posterior.judgments`.
    report
        Counts of what was left out, by reason.
    """

    features: pd.DataFrame
    label: np.ndarray
    group: np.ndarray
    pairs: pd.DataFrame
    report: dict[str, int]

    def __repr__(self) -> str:
        title = (
            f"RankerData: {len(self.label):,} rows in {len(self.group):,} groups, "
            f"{self.features.shape[1]} features"
        )
        return "\n  ".join([title, *(f"{n:,} {reason}" for reason, n in self.report.items())])


def ranker_data(fit: FitState, features: pd.DataFrame | None = None, **grading: Any) -> RankerData:
    """See `Posterior.ranker_data`."""
    pairs = judgments(fit, **grading)
    report = dict(pairs.attrs["report"])
    source = np.arange(len(pairs))
    if features is None:
        features = pd.DataFrame(index=pairs.index)
    else:
        features, source = _matched(features, pairs, fit.encoder.vocabularies["query"].folded)
        unused = len(features) - len(np.unique(source[source >= 0]))
        report["rows of features with no judgment, left out"] = unused
        report["pairs with no features, left out"] = int((source < 0).sum())
        pairs, source = pairs[source >= 0], source[source >= 0]

    varied = (pairs.groupby("qid")["grade"].transform("nunique") > 1).to_numpy()
    report["pairs of queries with only one grade, left out"] = int((~varied).sum())
    if not varied.any():
        raise DataError(
            "No query has pairs of two grades, so a ranker has nothing to learn. "
            "Use more pages, more grades=, or per_query=True."
        )
    pairs, source = pairs[varied], source[varied]

    # LightGBM breaks tied scores by row order, so rows that came best first would flatter it.
    order = np.lexsort((np.random.default_rng(0).random(len(pairs)), pairs["qid"]))
    pairs = pairs.take(order).reset_index(drop=True)
    sizes = np.unique(pairs["qid"], return_counts=True)[1]
    report[f"queries of over {LARGEST_GROUP:,} pairs, split into groups at random"] = int(
        (sizes > LARGEST_GROUP).sum()
    )
    features = _for_lightgbm(features, report)
    return RankerData(
        features.take(source[order]).reset_index(drop=True),
        pairs["grade"].to_numpy(),
        _within_limit(sizes),
        pairs,
        {reason: count for reason, count in report.items() if count},
    )


def _matched(
    features: pd.DataFrame, pairs: pd.DataFrame, folded: bool
) -> tuple[pd.DataFrame, np.ndarray]:
    """The features without their ids, and each pair's row among them, or -1."""
    if not isinstance(features, pd.DataFrame):
        raise DataError(f"features must be a DataFrame, not {type(features).__name__}.")
    features = features.reset_index([n for n in features.index.names if n in ("query", "doc")])
    names = list(map(str, features.columns))
    keys = {role: name for role in ("query", "doc") if (name := find(role, names))}
    if "doc" not in keys:
        raise DataError(f"The features need a column 'doc'. Their columns are {listed(names)}.")

    ours, theirs = np.zeros(len(pairs), np.int64), np.zeros(len(features), np.int64)
    for role, name in keys.items():
        known = Vocabulary.empty(folded=folded and role == "query")
        known, our_codes = _numbered(known, to_arrow(pairs[role]), role)
        known, their_codes = _numbered(known, to_arrow(features[name]), name)
        ours, theirs = ours * len(known) + our_codes, theirs * len(known) + their_codes
    index = pd.Index(theirs)
    if not index.is_unique:
        twice = features[list(keys.values())][index.duplicated()].head(1).to_dict("records")[0]
        raise DataError(f"The features have two rows for {twice}. Keep one.")
    source = index.get_indexer(ours)
    if (source < 0).all():
        example = pairs[list(keys)].head(1).to_dict("records")[0]
        raise DataError(f"No judged pair has features. Use the log's ids, such as {example}.")
    return features.drop(columns=list(keys.values())), source


def _for_lightgbm(features: pd.DataFrame, report: dict[str, int]) -> pd.DataFrame:
    """The features with names and types that LightGBM takes: numbers, and pandas categories."""
    columns: dict[str, pd.Series] = {}
    for given, column in features.items():
        name = re.sub(_NOT_IN_A_NAME, "_", str(given)) or "_"
        while name in columns:
            name += "_"
        if name != str(given):
            report[f"column renamed for LightGBM: {str(given)!r} is {name!r}"] = 1
        columns[name] = _number_or_category(column, str(given))
    return pd.DataFrame(columns, features.index)


def _number_or_category(column: pd.Series, name: str) -> pd.Series:
    if isinstance(column.dtype, pd.CategoricalDtype) or (
        isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf"
    ):
        return column
    values = decoded(to_arrow(column))
    if pa.types.is_nested(values.type):
        raise DataError(f"The feature {name!r} holds lists. Give LightGBM a column for each value.")
    if pa.types.is_date(values.type) or pa.types.is_timestamp(values.type):
        times = pd.to_datetime(values.to_pandas(), utc=True)
        return (times - pd.Timestamp(0, tz="UTC")).dt.total_seconds().set_axis(column.index)
    if pa.types.is_duration(values.type):
        return values.to_pandas().dt.total_seconds().set_axis(column.index)
    try:
        numbers = None if is_text(values) else values.cast(pa.float64(), safe=False)
    except pa.ArrowException:
        numbers = None
    typed = values.to_pandas().astype("category") if numbers is None else numbers.to_pandas()
    return typed.set_axis(column.index)


def _numbered(known: Vocabulary, column: pa.Array, name: str) -> tuple[Vocabulary, np.ndarray]:
    """Codes by the log's own rule for ids, under which 7 and "7" are one."""
    ids = encode(comparable(column, name))
    known, codes = known.extend(ids.values)
    return known, codes[ids.codes]


def _within_limit(sizes: np.ndarray) -> np.ndarray:
    """Each size, or near-equal parts of one that is too large."""
    parts = -(-sizes // LARGEST_GROUP)
    place = np.arange(parts.sum()) - np.repeat(parts.cumsum() - parts, parts)
    return (np.repeat(sizes, parts) + place) // np.repeat(parts, parts)
