"""For each query, the clicks that a better page would win over its usual one."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import gammaln, ndtr, stdtrit

from bayesclick.data.arrays import padded, page_hashes, ranges, run_starts
from bayesclick.data.encoded import DAY, LENGTHS, EncodedLog, queries_of
from bayesclick.errors import DataError, whole_number
from bayesclick.inference.guide.predictive import PosteriorPredictive
from bayesclick.inference.guide.sites import PairSites
from bayesclick.inference.state import FitState
from bayesclick.inference.visitors.history import HISTORY
from bayesclick.results import summaries
from bayesclick.results.decisions import relevance_of
from bayesclick.results.draws import available, groups
from bayesclick.results.rankers import outcomes

_BUSIEST, _BLOCK = 200, 5000  # queries: the first always get all the draws
_QUERIES_IN_ALL_DRAWS, _FEWEST_DRAWS = 100_000, 10
_DRAWS_A_VISIT = 4  # a mean needs fewer kinds of visit than a spread needs draws
_NOT_OF_A_VISIT = {"pair", "rank", "click", "satisfied", "count", DAY, LENGTHS, *HISTORY}


class TwoPages(NamedTuple):
    """Each query's usual page and its better page, as places among `pairs`, query after query.

    Attributes
    ----------
    starts
        [query + 1]: where each query's results begin in `usual` and `better`.
    searches
        How many pages each query has had.
    """

    pairs: PairSites
    starts: np.ndarray
    usual: np.ndarray
    better: np.ndarray
    searches: np.ndarray
    relevance: summaries.Summary

    @property
    def queries(self) -> np.ndarray:
        return queries_of(self.pairs.keys[self.usual[self.starts[:-1]]])


def two_pages(fit: FitState, level: float) -> TwoPages:
    if not fit.model.of_pages:
        raise DataError(f"{fit.model!r} does not model pages. Fit a click model.")
    pairs = fit.guide.all_pairs()
    starts = run_starts(query := queries_of(pairs.keys))
    sizes = np.diff(np.r_[starts, len(pairs)])
    searches, lengths = _searches(fit, pairs, starts)
    lengths = lengths.clip(1, sizes)
    on_page = np.arange(len(pairs)) - np.repeat(starts, sizes) < np.repeat(lengths, sizes)

    usual_rank = pairs.usual_rank(np.inf)
    usual = np.lexsort((usual_rank, -pairs.counts[0], query))[on_page]
    usual = usual[np.lexsort((usual_rank[usual], query[usual]))]
    relevance = relevance_of(fit, pairs.keys, level)
    better = np.lexsort((-relevance["mean"], query))[on_page]
    return TwoPages(pairs, np.r_[0, lengths.cumsum()], usual, better, searches, relevance)


def _searches(fit: FitState, pairs: PairSites, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each query's pages and their usual length.

    Totals and files of version 1 have no count of pages. They are then worked out from the pairs: a
    page of n results has the mean log rank log(n!) / n, and shows a document only once.
    """
    shown, log_ranks = np.add.reduceat(pairs.counts[[0, 2]], starts, 1)
    candidates = np.arange(1, np.diff(np.r_[starts, len(pairs)]).max() + 1)
    lengths = np.interp(log_ranks / shown, gammaln(candidates + 1) / candidates, candidates)
    lengths = np.minimum(lengths, shown / np.maximum.reduceat(pairs.counts[0], starts))
    queries = queries_of(pairs.keys[starts])
    results, pages, length, _ = (
        padded(x, queries[-1] + 1)[queries] for x in fit.memory.page_counts
    )
    counted = (results > shown - 0.5) & (pages > 0)
    found = np.where(counted, [pages, length], np.rint([shown / lengths, lengths])).astype(np.int64)
    return found[0].clip(1), found[1]


def opportunities(
    fit: FitState, level: float = 0.9, draws: int = 200, seed: int = 0
) -> pd.DataFrame:
    """See `Posterior.opportunities`."""
    summaries.half_width(level)
    draws, seed = available(fit.guide, draws), whole_number("seed", seed, 0)
    return table_of(fit, two_pages(fit, level), level, draws, seed).reset_index(drop=True)


def table_of(fit: FitState, pages: TwoPages, level: float, draws: int, seed: int) -> pd.DataFrame:
    """The same, indexed by each query's place in `pages`."""
    differs = np.logical_or.reduceat(pages.usual != pages.better, pages.starts[:-1])
    busiest = np.flatnonzero(differs)[np.argsort(-pages.searches[differs], kind="stable")]
    fewer = min(max(_QUERIES_IN_ALL_DRAWS // max(len(busiest), 1), _FEWEST_DRAWS), draws)
    mean, sd, reach = np.zeros((3, len(differs)))
    for i, block in enumerate(np.split(busiest, np.arange(_BUSIEST, len(busiest), _BLOCK))):
        if len(block):
            count = fewer if i else draws
            mean[block], sd[block] = _gains(fit, pages, block, count, seed)
            # Student's t allows for the error of a standard deviation from few draws.
            reach[block] = sd[block] * stdtrit(count - 1, ndtr(summaries.half_width(level)))
    table = pd.DataFrame(
        {
            "query": fit.encoder.ids("query", pages.queries),
            "pages": pages.searches,
            "mean": mean,
            "sd": sd,
            "lower": mean - reach,
            "upper": mean + reach,
            "total": mean * pages.searches,
        }
    )
    return table.sort_values("total", ascending=False, kind="stable")


def _gains(
    fit: FitState, pages: TwoPages, queries: np.ndarray, draws: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """The posterior mean and standard deviation of the gain a page, for some queries."""
    visits, shares = _visits(fit, max(draws // _DRAWS_A_VISIT, 1), seed)
    rows = _rows(fit, pages, np.tile(queries, len(visits)), np.repeat(visits, len(queries)))
    by_row = outcomes.at_means(fit, PosteriorPredictive(fit.guide, rows, logged=False), False)
    better, usual = np.add.reduceat(by_row[0], rows.starts[:-1]).reshape(2, len(visits), -1)

    rows = _rows(fit, pages, queries, np.full(len(queries), visits[shares.argmax()]))
    predictive, drawn = PosteriorPredictive(fit.guide, rows, logged=False), []
    for _, count, key in groups(predictive.marginals, draws, seed):
        answer = predictive.draws(count, np.random.default_rng(key))
        clicks = outcomes.at_draws(fit, predictive, answer, count, False)[0]
        drawn.append(np.subtract(*np.split(clicks, 2, -1)))
    return shares @ (better - usual), np.concatenate(drawn).std(0, ddof=1)


def _visit_columns(fit: FitState) -> dict[str, np.ndarray]:
    """The sampled pages' features that no pair supplies: the user's, and the places'."""
    assert fit.sample is not None
    others = {*_NOT_OF_A_VISIT, *fit.guide.pair_feature_names}
    return {name: x for name, x in fit.sample.global_codes().items() if name not in others}


def _visits(fit: FitState, most: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Sampled pages whose features stand for the log's visits, and the share of each."""
    assert fit.sample is not None
    if not (columns := _visit_columns(fit)):
        return np.zeros(1, int), np.ones(1)
    hashes = page_hashes(columns.values(), fit.sample.starts)
    _, firsts, counts = np.unique(hashes, return_index=True, return_counts=True)
    if len(firsts) > most:
        chosen = np.random.default_rng(seed).choice(len(firsts), most, p=counts / counts.sum())
        chosen, counts = np.unique(chosen, return_counts=True)
        firsts = firsts[chosen]
    return firsts, counts / counts.sum()


def _rows(fit: FitState, pages: TwoPages, queries: np.ndarray, visits: np.ndarray) -> EncodedLog:
    """These queries' better pages and then their usual ones, each with a sampled visit."""
    assert fit.sample is not None
    firsts, ends = pages.starts[queries], pages.starts[queries + 1]
    results, lengths = ranges(firsts, ends), ends - firsts
    pair = np.r_[pages.better[results], pages.usual[results]]
    place = np.tile(results - np.repeat(firsts, lengths), 2)
    visit = np.tile(np.repeat(visits, lengths), 2)
    sampled = np.minimum(fit.sample.starts[visit] + place, fit.sample.starts[visit + 1] - 1)
    columns = {name: values[sampled] for name, values in _visit_columns(fit).items()}
    columns |= {name: values[pair] for name, values in pages.pairs.pair_features.items()}
    columns |= {"pair": pages.pairs.keys[pair], "rank": (place + 1).astype(np.int32)}
    # As for relevance, each is the first page of its session.
    columns |= {k: np.zeros(len(pair), np.float32) for k in HISTORY if k in fit.sample.columns}
    return EncodedLog.from_global_codes(columns | {LENGTHS: np.tile(lengths, 2)})
