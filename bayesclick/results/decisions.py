"""Questions that only a posterior answers. All use joint draws, so that shared weights cancel."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
import torch

from bayesclick.data.arrays import page_hashes, run_starts
from bayesclick.data.encoded import EncodedLog, concatenate, docs_of, pair_keys, queries_of
from bayesclick.data.encoder import last_values
from bayesclick.data.vocabulary import as_ids
from bayesclick.errors import DataError, whole_number
from bayesclick.inference.guide.predictive import PosteriorPredictive
from bayesclick.inference.program import inputs
from bayesclick.inference.state import FitState
from bayesclick.results import pair_tables, propensities, summaries
from bayesclick.results.draws import available, groups, marginals_of, pair_scores, pair_values
from bayesclick.results.prediction import distributions

if TYPE_CHECKING:
    from bayesclick.results.posterior import Posterior

Traits = Mapping[str, np.ndarray]

_BLOCK_PAIRS = 8192
_THOMPSON_DRAWS = 1024  # a query with more pages than this uses its draws again


def chance_better(
    post: "Posterior",
    query: object,
    doc: object,
    other: object,
    *,
    of: str = "relevance",
    draws: int = 10_000,
    seed: int = 0,
) -> float:
    """The chance that `doc` is more relevant to `query` than `other` is.

    A tie counts a half. An id never seen gets its prior. In a log without queries, `query` is None.

    Parameters
    ----------
    of
        What to compare: "relevance", or a chance such as "attractiveness".
    """
    fit, names = post.state, pair_scores(post.state, of)
    queries = _codes(fit, "query", ["" if query is None else query])
    keys, places = np.unique(
        pair_keys(queries, _codes(fit, "doc", [doc, other])), return_inverse=True
    )
    first, second = _draws(fit, keys, {}, names, available(fit.guide, draws), seed)[:, places].T
    return _share_won(first - second)


def _share_won(margins: np.ndarray) -> float:
    return float((np.sign(margins) + 1).mean() / 2)


def _codes(fit: FitState, name: str, ids: list[object]) -> np.ndarray:
    if any(pd.api.types.is_list_like(x) or pd.isna(x) for x in ids):
        raise DataError(f"Give one id for each {name}, not {ids}.")
    encoded = as_ids(pd.Series(ids, dtype=object)).dictionary_encode()
    return fit.encoder.vocabularies[name].extend(encoded.dictionary)[1][encoded.indices.to_numpy()]


def _draws(
    fit: FitState,
    keys: np.ndarray,
    pair_features: Traits,
    names: tuple[str, ...],
    draws: int,
    seed: int,
) -> np.ndarray:
    """[draw, key]: of relevance, or of one chance."""
    marginals, values = marginals_of(fit, keys, pair_features), np.empty((draws, len(keys)))
    places = np.searchsorted(marginals.pairs.keys, keys)
    for which, count, key in groups(marginals, draws, seed):
        drawn = marginals.draw(count, np.random.default_rng(key))
        values[which] = pair_values(fit, names, pair_tables.pair_chances(marginals, *drawn, places))
    return values


def rank(
    post: "Posterior",
    log: Any = None,
    *,
    query: object = None,
    by: Literal["thompson", "lower", "mean"] = "thompson",
    of: str = "relevance",
    top: int | None = None,
    level: float = 0.9,
    seed: int = 0,
) -> pd.DataFrame:
    """Put documents in order, best first.

    Parameters
    ----------
    log
        Pages to reorder. Each keeps its own documents, with their features, and its own ranks.
    query
        Without a log: make a page of every known document for this query, or these, or for all.
    by
        "thompson" orders each page by a draw of its own, so a document leads as often as it is
        likely to be the best. "lower" plays safe, by the lower end of the interval of `level`.
    of
        What to order by: "relevance", or a chance such as "attractiveness".
    top
        Keep only this many results of each page.

    Returns
    -------
    The columns `page, query, doc, rank`, any features, and the `score` that gave the order. It goes
    as it is to `simulate` and `expected_clicks`.
    """
    if by not in ("thompson", "lower", "mean"):
        raise DataError(f"by must be 'thompson', 'lower' or 'mean', not {by!r}.")
    if log is not None and query is not None:
        raise DataError("Give a log to reorder or a query to rank for, not both.")
    fit, names = post.state, pair_scores(post.state, of)
    if log is None:
        rows, table = _known_pairs(fit, query)
    else:
        log = inputs.whole(fit.model, log).take(slice(None))  # its table is now in sorted order
        pair_features = tuple(name for name in fit.guide.pair_feature_names if name in log.features)
        rows, table = fit.encoder.encode(log, pair_features)[1], log.to_pandas()
    if by == "thompson":
        score = _thompson(fit, rows, names, whole_number("seed", seed, 0))
    else:
        parts = [
            _summary(fit, keys, pair_features, names, level)[by]
            for _, keys, pair_features in _blocks(rows)
        ]
        score = np.concatenate(parts)[rows.columns["pair"]]
    order = np.lexsort((-score, inputs.page_of_rows(rows)))
    moved = table.drop(columns=["click", "satisfied"], errors="ignore").take(order)
    table = moved.reset_index(drop=True).assign(rank=table["rank"])
    name = "score"
    while name in table:
        name += "_"
    table = table.assign(**{name: score[order]})
    if top is None:
        return table
    return table.groupby("page").head(whole_number("top", top, 1)).reset_index(drop=True)


def _known_pairs(fit: FitState, query: object) -> tuple[EncodedLog, pd.DataFrame]:
    """A page for each query, as rows and as a table."""
    keys = (fit.guide.all_pairs() if query is None else pair_tables.pairs_of(fit, query)).keys
    starts, pair = np.r_[run_starts(queries_of(keys)), len(keys)], np.arange(len(keys))
    page = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    table = {
        "page": page,
        "query": fit.encoder.ids("query", queries_of(keys)),
        "doc": fit.encoder.ids("doc", docs_of(keys)),
        "rank": pair - starts[page] + 1,
    }
    return EncodedLog.of_pairs(starts, {"pair": pair}, {"pair": keys}), pd.DataFrame(table)


def _blocks(rows: EncodedLog) -> Iterator[tuple[slice, np.ndarray, Traits]]:
    """Runs of whole queries among the rows' pairs, with their keys and features."""
    starts = run_starts(queries_of(rows.keys))
    bounds = np.r_[starts[run_starts(starts // _BLOCK_PAIRS)], len(rows.keys)]
    pair_features = last_values(
        rows, tuple(rows.columns.keys() - {"pair", "rank", "click", "satisfied"})
    )
    for block in map(slice, bounds[:-1], bounds[1:]):
        yield (
            block,
            rows.keys[block],
            {name: values[block] for name, values in pair_features.items()},
        )


def _summary(
    fit: FitState, keys: np.ndarray, pair_features: Traits, names: tuple[str, ...], level: float
) -> summaries.Summary:
    marginals, predictors = (
        marginals_of(fit, keys, pair_features),
        [fit.guide.predictor(name) for name in names],
    )
    summary = pair_tables.summary_of(marginals, predictors, fit.model.relevance, level)
    return {name: x[np.searchsorted(marginals.pairs.keys, keys)] for name, x in summary.items()}


def _thompson(fit: FitState, rows: EncodedLog, names: tuple[str, ...], seed: int) -> np.ndarray:
    """A score a row. The n-th page of a query takes the n-th draw."""
    pair, rng = rows.columns["pair"], np.random.default_rng(seed)
    queries = pd.Series(rows.column("query", rows.starts[:-1]))
    turn = np.repeat(queries.groupby(queries).cumcount().to_numpy(), np.diff(rows.starts))
    order, score = np.argsort(pair), np.empty(len(pair))
    ordered = pair[order]
    for block, keys, pair_features in _blocks(rows):
        inside = order[slice(*np.searchsorted(ordered, [block.start, block.stop]))]
        count = available(fit.guide, int(np.clip(turn[inside].max() + 1, 2, _THOMPSON_DRAWS)))
        values = _draws(fit, keys, pair_features, names, count, int(rng.integers(2**62)))
        if count == fit.guide.draws:  # all of NUTS's come in order, whatever the seed
            rng.shuffle(values)
        score[inside] = values[turn[inside] % count, pair[inside] - block.start]
    return score


def expected_clicks(
    post: "Posterior",
    rankings: Any,
    logged: Any = None,
    *,
    level: float = 0.9,
    draws: int = 200,
    seed: int = 0,
) -> pd.DataFrame:
    """The clicks a page that proposed `rankings` would get, beside the logged ones.

    Both are judged by the same draws, and a document is no more relevant for being promoted.

    Parameters
    ----------
    logged
        The rankings to compare with. By default the same pages, with their documents in the order
        of their usual ranks in the training log, and those never shown last.

    Returns
    -------
    The rows `proposed`, `logged` and `difference`, with `mean, sd, lower, upper`. The column
    `chance_best` is how likely each of the two is to get more clicks than the other.
    """
    fit = post.state
    summaries.half_width(level)
    encoder, proposed = fit.model.encode(fit.encoder, inputs.whole(fit.model, rankings))
    if logged is None and not fit.model.of_pages:
        raise DataError(f"{fit.model!r} keeps no usual ranks. Give the logged rankings too.")
    if logged is None:
        other = _in_usual_order(fit, proposed)
    else:
        other = fit.model.encode(encoder, inputs.whole(fit.model, logged))[1]
    both = concatenate([rows.without("click", "satisfied") for rows in (proposed, other)])
    both, kinds = _distinct_pages(both)
    sides = np.split(kinds, [len(proposed)])
    shares = np.stack([np.bincount(x, minlength=len(both)) / len(x) for x in sides], 1)
    predictive, draws = (
        PosteriorPredictive(fit.guide, both, logged=False),
        available(fit.guide, draws),
    )
    totals = np.zeros((draws, 2))
    for which, count, key in groups(predictive.marginals, draws, seed):
        answer = predictive.draws(count, np.random.default_rng(key))
        for pages, clicks in distributions(fit, predictive, answer, torch.float32, count):
            each = (clicks.mean * pages.shown).sum(-1).numpy()
            totals[which] += np.einsum("...p,ps->...s", each, shares[pages.which])
    gain = totals[:, 0] - totals[:, 1]
    wins = _share_won(gain.round(6))
    if fit.model.of_pages and not propensities.separable(fit):
        warnings.warn(propensities.INSEPARABLE, stacklevel=2)
    table = summaries.of_draws(np.c_[totals, gain], level) | {
        "chance_best": [wins, 1 - wins, np.nan]
    }
    return pd.DataFrame(table, pd.Index(["proposed", "logged", "difference"], name="ranking"))


def _distinct_pages(rows: EncodedLog) -> tuple[EncodedLog, np.ndarray]:
    """One page of each kind, and each page's kind. A busy query shows the same list many times."""
    hashes = page_hashes(rows.columns.values(), rows.starts)
    _, firsts, kinds = np.unique(hashes, return_index=True, return_inverse=True)
    return rows.take(firsts), kinds


def _in_usual_order(fit: FitState, rows: EncodedLog) -> EncodedLog:
    pairs = fit.guide.pairs_near(rows.keys)
    usual = pairs.usual_rank(np.inf)[np.searchsorted(pairs.keys, rows.keys)]
    order = np.lexsort((usual[rows.columns["pair"]], inputs.page_of_rows(rows)))
    moved = {name: values[order] for name, values in rows.columns.items() if name != "rank"}
    return replace(rows, columns=rows.columns | moved)
