"""Taking in one chunk. `fit` and `update` are both this."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bayesclick.data.encoded import EncodedLog
from bayesclick.inference.collective import Collective
from bayesclick.inference.components.hooks import FitHooks
from bayesclick.inference.guide.gaussian import Guide
from bayesclick.inference.guide.marginals import Marginals
from bayesclick.inference.guide.rank_prior import UsualRanks, ranker_slope
from bayesclick.inference.guide.sites import Curvature, GaussianSites, PairSites, widened
from bayesclick.inference.guide.variables import Precisions, Variables
from bayesclick.inference.likelihood import LIKELIHOODS
from bayesclick.inference.optim.elbo import ELBO
from bayesclick.inference.optim.newton import NewtonSystem
from bayesclick.inference.optim.step import Optimum
from bayesclick.inference.options import MOST_PASSES, FitOptions
from bayesclick.inference.program.base import Program
from bayesclick.inference.terms import USUAL_RANK, Feature

_ALWAYS_WHOLE = 200_000  # up to this many known pairs, every update moves them all
_LARGE_PAGES, _LARGE_RESULTS = 60_000, 600_000  # a first chunk with either starts from a sample
_WARM_UP_SHARE = 12
_WARM_UP_RUN = 48  # a query's pages are sampled about this many at a time, so few pairs take part


class Updated(NamedTuple):
    guide: Guide
    elbo: list[float]
    converged: bool
    left_out: dict[str, int]


def update(
    guide: Guide, model: Program, rows: EncodedLog, options: FitOptions, discount: float = 1.0
) -> Updated:
    """The guide after seeing `rows`, with the earlier evidence multiplied by `discount`."""
    collective, rng = options.collective, np.random.default_rng(options.seed)
    rows = guide.completed(rows, learning=True)
    hooks = model if isinstance(model, FitHooks) else FitHooks()
    before = hooks.restated(replace(guide, samples=None), rows)
    guide = before.reaching(rows, model.predictors(tuple(rows.columns)))
    guide = replace(
        guide, components={k: part.discounted(discount) for k, part in guide.components.items()}
    )

    # Learning the scales moves every pair, so among many it waits until the work is in proportion.
    known, arriving, pages = collective.all_reduce(
        np.array([len(guide.settled), rows.starts[-1], len(rows)])
    )
    pending = int(guide.pending + arriving)
    separable = discount == 1 and not len(guide.weights.diagonal) and not guide.components
    whole = not separable or bool(known <= max(_ALWAYS_WHOLE, 4 * pending))
    old_pairs = guide.all_pairs().including(rows.keys) if whole else guide.pairs_near(rows.keys)
    pairs, shown = _counted(old_pairs, guide, rows)
    if whole and any(predictor.term(USUAL_RANK.name) for predictor in guide.predictors):
        guide = guide.anchored(*ranker_slope(pairs.counts, collective))
    variables = Variables(
        guide.predictors, guide.weights, pairs, collective=collective, components=guide.components
    )
    stored = old = _stored(guide, old_pairs, discount)
    if not whole:
        old = _with_other_queries(stored, before, Marginals(guide, old_pairs), collective)

    large = pages >= _LARGE_PAGES or arriving >= _LARGE_RESULTS
    large = large and options.passes > 1 and not guide.components
    start = (
        _warmed_up(guide, model, rows, options, rng) if large and not len(before.weights) else guide
    )
    warm = large and (start is not guide or discount * guide.exposed >= arriving / 2)

    usable, left_out = model.usable(rows)
    likelihood = LIKELIHOODS[model.coupling](model, usable, variables, rng, options.device)
    exposed = float(discount * guide.exposed + arriving)
    share = arriving / max(exposed, 1) if start is guide else 0.0
    elbo = ELBO(likelihood, old, whole, start.precisions, share)
    exposure = collective.all_reduce(likelihood.exposure())
    earlier = old_pairs if start is guide else start.settled
    point, precisions = _starting_point(guide, start, variables)
    parameters = elbo.initial_parameters(point, precisions, shown, exposure[1], earlier)
    optimum, elbo = hooks.maximise(elbo, parameters, usable, options, rng, warm)

    guide = replace(
        guide,
        exposure=discount * guide.exposure + exposure,
        exposed=exposed,
        pending=0 if whole else pending,
    )
    guide = _learned(guide, elbo.variables, stored, optimum, whole)
    return Updated(guide, optimum.values, optimum.converged, left_out)


def _starting_point(
    guide: Guide, start: Guide, variables: Variables
) -> tuple[np.ndarray, Precisions]:
    """The means and learned scales of `start`, which is `guide` or a rough fit from it."""
    pairs = variables.pairs
    if start is not guide:
        pairs = replace(
            start.settled.including(pairs.keys),
            counts=pairs.counts,
            pair_features=pairs.pair_features,
        )
    learned = {table: start.precisions[table] for table in variables.learned}
    point = np.r_[Marginals(start, pairs).totals.ravel(), start.mean]
    return point, start.precisions | guide.precisions | learned


def _learned(
    guide: Guide, variables: Variables, stored: GaussianSites, optimum: Optimum, whole: bool
) -> Guide:
    """The guide with the chunk's evidence added, and the weights where they optimum."""
    pairs, slope, curvature = _evidence(variables, stored, optimum)
    guide = replace(
        guide,
        components=variables.components,
        precisions=optimum.parameters.precisions,
        mean=variables.split(optimum.parameters.mean)[1].copy(),
        variance=optimum.system.variance,
        dense=guide.weights.dense,
        covariance_factor=optimum.system.covariance_factor,
        precision_mean=slope,
        curvature=curvature,
    )
    if not whole:
        return replace(guide, recent=guide.recent.overridden_by(pairs))
    usual = UsualRanks.of(pairs, variables.collective)
    return replace(guide, settled=pairs, recent=pairs.take(np.arange(0)), usual_ranks=usual)


def _warmed_up(
    guide: Guide, model: Program, rows: EncodedLog, options: FitOptions, rng: np.random.Generator
) -> Guide:
    """A rough fit to a sample of the pages, which takes the long first steps cheaply."""
    query = rows.column("query", rows.starts[:-1])
    runs = -(-np.bincount(query) // _WARM_UP_RUN).take(query)
    run = (rng.spawn(1)[0].random(len(rows)) * runs).astype(int)
    sample = np.flatnonzero((query // options.collective.size + run) % _WARM_UP_SHARE == 0)
    rough = replace(options, passes=MOST_PASSES, tolerance=5 * options.tolerance)
    return update(guide, model, rows.take(sample), rough).guide


def _stored(guide: Guide, pairs: PairSites, discount: float) -> GaussianSites:
    """The evidence so far about these pairs and the shared weights, discounted."""
    cross = tuple(
        discount * widened(x, len(pairs), len(guide.weights)) for x in pairs.cross_precision
    )
    curvature = Curvature(discount * pairs.local_precision, cross, discount * guide.curvature)
    return GaussianSites(
        discount * np.r_[pairs.precision_mean.ravel(), guide.precision_mean], curvature
    )


def _counted(old: PairSites, guide: Guide, rows: EncodedLog) -> tuple[PairSites, np.ndarray]:
    """The pairs with the chunk's counts and features added, and its impressions of each."""
    added = np.zeros_like(old.counts)
    added[:, np.searchsorted(old.keys, rows.keys)] = rows.pair_counts()
    pairs = old.described_by(rows, guide.pair_feature_names, unseen_only=False)
    return replace(pairs, counts=old.counts + added), added[0]


def _with_other_queries(
    stored: GaussianSites, before: Guide, marginals: Marginals, collective: Collective
) -> GaussianSites:
    """The touched queries' evidence, with all the others folded into the shared weights' part.

    That part is whatever makes the old posterior come out again.
    """
    guide, variables = marginals.guide, replace(marginals.variables, collective=collective)
    size, known = len(guide.weights), len(before.weights)
    touched = replace(stored.curvature, shared=sparse.csr_array((size, size)))
    system = NewtonSystem(variables, touched, guide.precisions)
    precision, inverse_root = np.diag(system.prior), np.linalg.inv(guide.covariance_factor)
    precision[:known, :known] = inverse_root.T @ inverse_root
    others = (precision - system.schur) / collective.size

    point = np.r_[marginals.totals.ravel(), guide.mean]
    gradient = variables.split(
        variables.local_prior(point, marginals.local_blocks)[1] - touched @ point
    )[1]
    gradient -= system.prior * (guide.mean - guide.weights.prior_mean) / collective.size
    slope = np.r_[stored.precision_mean[: len(point) - size], others @ guide.mean - gradient]
    return GaussianSites(slope, replace(touched, shared=sparse.csr_array(others)))


def _evidence(
    variables: Variables, stored: GaussianSites, optimum: Optimum
) -> tuple[PairSites, np.ndarray, sparse.csr_array]:
    """The stored quadratic plus the chunk's: its pairs, and its shared slope and curvature."""
    new, weights = optimum.curvature, variables.weights
    # Cross terms of something like a user's address would grow with the pages, and not the ids.
    of_user = weights.each(isinstance(t, Feature) and t.of_user for t in weights.terms.values())
    loose = np.zeros(len(weights))
    loose[weights.diagonal] = of_user[weights.diagonal]
    if loose.any():
        kept = sparse.diags_array(1 - loose, format="csr")
        shared = kept @ new.shared @ kept + sparse.diags_array(loose * new.shared.diagonal())
        new = Curvature(
            new.local_precision,
            tuple(x @ kept for x in new.cross_precision),
            sparse.csr_array(shared),
        )
    local, shared = variables.split(
        stored.precision_mean + optimum.gradient + new @ optimum.expansion_point
    )
    total = stored.curvature + new
    pairs = replace(
        variables.pairs,
        precision_mean=local,
        local_precision=total.local_precision.clip(0),
        cross_precision=total.cross_precision,
    )
    return pairs, shared.copy(), total.shared
