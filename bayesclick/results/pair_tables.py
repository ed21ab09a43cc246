"""Tables with a row for each query and document."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import ndtr

from bayesclick.data.encoded import docs_of, queries_of
from bayesclick.data.log import ClickLog
from bayesclick.data.vocabulary import as_ids
from bayesclick.errors import DataError
from bayesclick.inference.guide.gaussian import blocks
from bayesclick.inference.guide.marginals import Marginals, average_user
from bayesclick.inference.guide.sites import PairSites
from bayesclick.inference.state import FitState
from bayesclick.inference.terms import Feature, LinearPredictor
from bayesclick.results import summaries

_BLOCK = 16_384


def pair_table(
    fit: FitState,
    names: tuple[str, ...],
    combine: Callable[[Mapping[str, np.ndarray]], np.ndarray],
    level: float,
    queries: object = None,
    candidates: ClickLog | None = None,
) -> pd.DataFrame:
    """`combine` of some local predictors' probabilities, by query and then best first."""
    guide, encoder, wanted = fit.guide, fit.encoder, None
    if candidates is None:
        pairs = guide.all_pairs() if queries is None else pairs_of(fit, queries)
    else:
        parts_read = {
            name
            for predictor in guide.predictors
            for t in predictor.component_terms
            for name in t.reads
        }
        encoder, rows = encoder.encode(candidates, tuple(guide.pair_feature_names))
        pairs, wanted = guide.pairs_near(rows.keys), rows.keys
        pairs = pairs.described_by(rows, parts_read & {*guide.pair_feature_names}, unseen_only=True)
        pairs = pairs.described_by(
            rows, {*guide.pair_feature_names} - parts_read, unseen_only=False
        )
        guide = guide.reaching(pairs.rows)
    predictors, parts = [guide.predictor(name) for name in names], []
    for block in blocks(pairs, _BLOCK):
        marginals = Marginals(guide, block)
        summary = summary_of(marginals, predictors, combine, level)
        order = np.lexsort((-summary["mean"], queries_of(block.keys)))
        order = order if wanted is None else order[np.isin(block.keys[order], wanted)]
        impressions, clicks = block.counts[:2].round().astype(np.int64)
        columns = summary | {"impressions": impressions, "clicks": clicks, "key": block.keys}
        parts.append({name: values[order] for name, values in columns.items()})
    table = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    keys, ids = table.pop("key"), encoder.ids
    named = {"query": ids("query", queries_of(keys)), "doc": ids("doc", docs_of(keys))}
    return pd.DataFrame(named | table, copy=False)


def summary_of(
    marginals: Marginals,
    predictors: list[LinearPredictor],
    combine: Callable[[Mapping[str, np.ndarray]], np.ndarray],
    level: float,
) -> summaries.Summary:
    if marginals.guide.draws:
        drawn = marginals.draw(marginals.guide.draws, np.random.default_rng(0))
        probabilities = pair_probabilities(marginals, *drawn, np.arange(len(marginals.pairs)))
        return summaries.of_draws(
            combine({h.name: probabilities[h.name] for h in predictors}), level
        )
    scores = {predictor.name: _moments(marginals, predictor) for predictor in predictors}
    if len(predictors) > 1:
        return summaries.of_function(combine, scores, level)
    return summaries.of_link(predictors[0].link, *scores[predictors[0].name], level)


def pairs_of(fit: FitState, queries: object) -> PairSites:
    asked = pd.Series(queries if pd.api.types.is_list_like(queries) else [queries], dtype=object)
    ids, known = as_ids(asked).unique(), fit.encoder.vocabularies["query"]
    codes = known.extend(ids)[1]
    if not len(codes) or codes.max() >= len(known):
        missing = ids.filter(codes >= len(known)).to_pylist()
        raise DataError(f"The log had no query {missing[:5]}. `relevance()` lists those it had.")
    return fit.guide.pairs_of(np.unique(codes))


class AtTop(NamedTuple):
    """What a pair's total lacks of its linear predictor at rank 1, averaged over the log's users.

    The predictor is `(total + (design + user) @ weights) * flatten`.
    """

    design: sparse.csr_array  # [pair, weight]
    user: np.ndarray  # [weight]: the average user
    flatten: float  # users differ, which pulls their average probability towards a half


def at_top(marginals: Marginals, predictor: LinearPredictor) -> AtTop:
    guide, pairs = marginals.guide, marginals.pairs
    others = [t for t in predictor.direct_terms if not (isinstance(t, Feature) and t.of_user)]
    user, variance = average_user(guide, predictor)
    design = guide.weights.design(predictor, others, pairs.rows, pairs.rows.column, len(pairs))
    return AtTop(design, user, (1 + variance) ** -0.5)


def _moments(marginals: Marginals, predictor: LinearPredictor) -> summaries.Moments:
    design, user, flatten = at_top(marginals, predictor)
    mean, variance = marginals.marginal(marginals.local_predictors.index(predictor), design, user)
    return mean * flatten, variance * flatten**2


def pair_probabilities(
    marginals: Marginals, shared: np.ndarray, totals: list[np.ndarray], places: np.ndarray
) -> Mapping[str, np.ndarray]:
    """[draw, place] for each local predictor: its probability at rank 1."""
    probabilities = {}
    for predictor, total in zip(marginals.local_predictors, totals, strict=True):
        design, user, flatten = at_top(marginals, predictor)
        scores = total[:, places] + (design[places] @ shared.T).T + (shared @ user)[:, None]
        probabilities[predictor.name] = (
            ndtr(scores * flatten) if predictor.link == "probit" else scores
        )
    return probabilities
