"""A guide made from draws of a program's sample sites, with no default fit behind it.

The draws answer for all that the log showed. For anything else, such as a new document of a known
query, each pair gets the Gaussian site that matches its draws. If its total t has the prior mean m
and the prior precision p, and v is the variance of t given m, the site has

    precision = 1 / v - p,    precision_mean = (precision + p) E[t] - p E[m].
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bayesclick.data.encoded import EncodedLog, last_click_ranks
from bayesclick.inference.collective import Collective
from bayesclick.inference.guide.draws import Samples
from bayesclick.inference.guide.gaussian import Guide
from bayesclick.inference.guide.rank_prior import UsualRanks, ranker_slope
from bayesclick.inference.terms import PAIR, USUAL_RANK, LinearPredictor, Term

Sites = Mapping[str, np.ndarray]
"""[chain, draw, ...] for each sample site."""


def before_fitting(predictors: tuple[LinearPredictor, ...], rows: EncodedLog) -> Guide:
    """The prior over all that `rows` reach, as the default fit sets it, with the rows' counts."""
    guide, alone = Guide.prior(predictors).reaching(rows), Collective()
    pairs = guide.settled.including(rows.keys)
    pairs = pairs.described_by(rows, guide.pair_feature_names, unseen_only=False)
    pairs = replace(pairs, counts=rows.pair_counts())
    if any(predictor.term(USUAL_RANK.name) for predictor in predictors):
        guide = guide.anchored(*ranker_slope(pairs.counts, alone))
    rows = rows.adding(last_click=last_click_ranks(rows))
    return replace(
        guide,
        settled=pairs,
        recent=pairs.take(np.arange(0)),
        usual_ranks=UsualRanks.of(pairs, alone),
        exposure=guide.weights.exposure(guide.predictors, rows, rows.columns.get("count")),
        exposed=float(pairs.counts[0].sum()),
    )


def matched(guide: Guide, rows: EncodedLog, sites: Sites, chains: int, draws: int) -> Guide:
    """`guide`, from `before_fitting`, with these draws. `rows` carry their pairs' usual ranks."""

    def weights(predictor: LinearPredictor, term: Term) -> np.ndarray:
        table = predictor.table(term)
        scale = term.scale or sites[f"{table}_precision"][..., None] ** -0.5
        return term.mean + scale * sites[table]

    def at_pairs(predictor: LinearPredictor, term: Term) -> np.ndarray:
        places, multiplier = term.lookup(rows.by_pair.__getitem__)
        values = weights(predictor, term)[..., slice(1) if places is None else places]
        return values if multiplier is None else values * multiplier

    precisions = {
        table: 1 / float(np.mean(1 / sites[f"{table}_precision"]))
        if f"{table}_precision" in sites
        else fixed
        for table, fixed in guide.precisions.items()
    }
    local = [predictor for predictor in guide.predictors if predictor.local]
    shared = np.empty((chains, draws, len(guide.weights)))
    totals = np.empty((chains, draws, len(local), len(rows.keys)), np.float32)
    site_precision, site_precision_mean = np.empty((2, len(local), len(rows.keys)))
    for predictor in guide.predictors:
        for term in (*predictor.centre_terms, *predictor.direct_terms):
            members = guide.weights.find(predictor.table(term), term.levels(rows))
            shared[..., members] = weights(predictor, term)
    for k, predictor in enumerate(local):
        outside = {PAIR.name, *(term.name for term in predictor.direct_terms)}
        inside = [at_pairs(predictor, t) for t in predictor.terms if t.name not in outside]
        prior_mean = sum(inside, np.zeros(totals[:, :, k].shape, np.float32))
        totals[:, :, k] = prior_mean + weights(predictor, predictor.term(PAIR.name) or PAIR)
        site_precision[k], site_precision_mean[k] = _site(
            totals[:, :, k], prior_mean, precisions[predictor.table(PAIR)]
        )

    variance, dense = shared.var((0, 1)).clip(1e-12), guide.weights.dense
    centred = (shared - shared.mean((0, 1)))[..., dense].reshape(chains * draws, len(dense))
    # Some weight on the diagonal keeps it invertible when the weights outnumber the draws.
    covariance = 0.95 * centred.T @ centred / len(centred) + 0.05 * np.diag(variance[dense])
    return replace(
        guide,
        precisions=precisions,
        settled=replace(
            guide.settled, local_precision=site_precision, precision_mean=site_precision_mean
        ),
        mean=shared.mean((0, 1)),
        variance=variance,
        dense=dense,
        covariance_factor=np.linalg.cholesky(covariance),
        samples=Samples(shared, totals, {}),
    )


def _site(
    total: np.ndarray, prior_mean: np.ndarray, prior_precision: float
) -> tuple[np.ndarray, np.ndarray]:
    means = [x.mean((0, 1), float) for x in (total, prior_mean)]
    covariance = (total * prior_mean).mean((0, 1), float) - means[0] * means[1]
    explained = covariance**2 / prior_mean.var((0, 1), float).clip(1e-6)
    precision = (1 / (total.var((0, 1), float) - explained).clip(1e-6) - prior_precision).clip(0)
    return precision, (precision + prior_precision) * means[0] - prior_precision * means[1]
