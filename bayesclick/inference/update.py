"""Taking in one chunk. `fit` and `update` are both this."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bayesclick.data.encoded import Rows
from bayesclick.inference.collective import Team
from bayesclick.inference.components.alternate import settle_with_parts
from bayesclick.inference.components.popularity import recounted
from bayesclick.inference.guide.gaussian import Guide
from bayesclick.inference.guide.marginals import Belief
from bayesclick.inference.guide.rank_prior import UsualRanks, ranker_slope
from bayesclick.inference.guide.sites import Curvature, Pairs, Quadratic, widened
from bayesclick.inference.guide.variables import Precisions, Unknowns
from bayesclick.inference.likelihood.dense import DenseSweep
from bayesclick.inference.likelihood.sparse import Sweep
from bayesclick.inference.optim.newton import System
from bayesclick.inference.optim.step import Settled, Settler
from bayesclick.inference.options import MOST_PASSES, Work
from bayesclick.inference.program.base import Program
from bayesclick.inference.terms import USUAL_RANK, Feature

_ALWAYS_WHOLE = 200_000  # up to this many known pairs, every update moves them all
_LARGE_PAGES, _LARGE_RESULTS = 60_000, 600_000  # a first chunk with either starts from a sample
_WARM_UP_SHARE = 12
_WARM_UP_RUN = 48  # a query's pages are sampled about this many at a time, so few pairs take part


class Absorbed(NamedTuple):
    guide: Guide
    elbo: list[float]
    converged: bool
    left_out: dict[str, int]


def absorb(guide: Guide, model: Program, rows: Rows, work: Work, keep: float = 1.0) -> Absorbed:
    """The guide after seeing `rows`, with the earlier evidence multiplied by `keep`."""
    team, rng = work.team, np.random.default_rng(work.seed)
    rows = guide.completed(rows, learning=True)
    before = recounted(replace(guide, samples=None), rows)
    guide = before.reaching(rows, model.heads(tuple(rows.columns)))
    guide = replace(guide, parts={k: part.discounted(keep) for k, part in guide.parts.items()})

    # Learning the scales moves every pair, so among many it waits until the work is in proportion.
    known, arriving, pages = team.sum(np.array([len(guide.settled), rows.starts[-1], len(rows)]))
    pending = int(guide.pending + arriving)
    separable = keep == 1 and not len(guide.weights.many) and not guide.parts
    whole = not separable or bool(known <= max(_ALWAYS_WHOLE, 4 * pending))
    old_pairs = guide.all_pairs().including(rows.keys) if whole else guide.pairs_near(rows.keys)
    pairs, shown = _counted(old_pairs, guide, rows)
    if whole and any(head.term(USUAL_RANK.name) for head in guide.heads):
        guide = guide.anchored(*ranker_slope(pairs.counts, team))
    unknowns = Unknowns(guide.heads, guide.weights, pairs, team=team, parts=guide.parts)
    stored = old = _stored(guide, old_pairs, keep)
    if not whole:
        old = _with_other_queries(stored, before, Belief(guide, old_pairs), team)

    large = pages >= _LARGE_PAGES or arriving >= _LARGE_RESULTS
    large = large and work.passes > 1 and not guide.parts
    start = (
        _warmed_up(guide, model, rows, work, rng) if large and not len(before.weights) else guide
    )
    warm = large and (start is not guide or keep * guide.exposed >= arriving / 2)

    usable, left_out = model.usable(rows)
    sweep = (DenseSweep if model.coupling == "dense" else Sweep)(
        model, usable, unknowns, rng, work.device
    )
    settler, exposure = Settler(sweep, old, whole, warm), team.sum(sweep.exposure())
    earlier = old_pairs if start is guide else start.settled
    point, precisions = _starting_point(guide, start, unknowns)
    state = settler.first_state(point, precisions, shown, exposure[1], earlier)
    settled, settler = settle_with_parts(settler, state, usable, work, rng)

    guide = replace(
        guide,
        exposure=keep * guide.exposure + exposure,
        exposed=float(keep * guide.exposed + arriving),
        pending=0 if whole else pending,
    )
    guide = _learned(guide, settler.unknowns, stored, settled, whole)
    return Absorbed(guide, settled.elbo, settled.converged, left_out)


def _starting_point(
    guide: Guide, start: Guide, unknowns: Unknowns
) -> tuple[np.ndarray, Precisions]:
    """The means and learned scales of `start`, which is `guide` or a rough fit from it."""
    pairs = unknowns.pairs
    if start is not guide:
        pairs = replace(
            start.settled.including(pairs.keys), counts=pairs.counts, traits=pairs.traits
        )
    learned = {table: start.precisions[table] for table in unknowns.learned}
    point = np.r_[Belief(start, pairs).totals.ravel(), start.mean]
    return point, start.precisions | guide.precisions | learned


def _learned(
    guide: Guide, unknowns: Unknowns, stored: Quadratic, settled: Settled, whole: bool
) -> Guide:
    """The guide with the chunk's evidence added, and the weights where they settled."""
    pairs, slope, curvature = _evidence(unknowns, stored, settled)
    guide = replace(
        guide,
        parts=unknowns.parts,
        precisions=settled.state.precisions,
        mean=unknowns.split(settled.state.point)[1].copy(),
        variance=settled.system.variance,
        few=guide.weights.few,
        root=settled.system.root,
        slope=slope,
        curvature=curvature,
    )
    if not whole:
        return replace(guide, recent=guide.recent.overridden_by(pairs))
    usual = UsualRanks.of(pairs, unknowns.team)
    return replace(guide, settled=pairs, recent=pairs.take(np.arange(0)), usual_ranks=usual)


def _warmed_up(
    guide: Guide, model: Program, rows: Rows, work: Work, rng: np.random.Generator
) -> Guide:
    """A rough fit to a sample of the pages, which takes the long first steps cheaply."""
    query = rows.column("query", rows.starts[:-1])
    runs = -(-np.bincount(query) // _WARM_UP_RUN).take(query)
    run = (rng.spawn(1)[0].random(len(rows)) * runs).astype(int)
    sample = np.flatnonzero((query // work.team.size + run) % _WARM_UP_SHARE == 0)
    rough = replace(work, passes=MOST_PASSES, tolerance=5 * work.tolerance)
    return absorb(guide, model, rows.take(sample), rough).guide


def _stored(guide: Guide, pairs: Pairs, keep: float) -> Quadratic:
    """The evidence so far about these pairs and the shared weights, discounted."""
    cross = tuple(keep * widened(x, len(pairs), len(guide.weights)) for x in pairs.cross)
    curvature = Curvature(keep * pairs.own, cross, keep * guide.curvature)
    return Quadratic(keep * np.r_[pairs.slope.ravel(), guide.slope], curvature)


def _counted(old: Pairs, guide: Guide, rows: Rows) -> tuple[Pairs, np.ndarray]:
    """The pairs with the chunk's counts and features added, and its impressions of each."""
    added = np.zeros_like(old.counts)
    added[:, np.searchsorted(old.keys, rows.keys)] = rows.pair_counts()
    pairs = old.described_by(rows, guide.trait_names, unseen_only=False)
    return replace(pairs, counts=old.counts + added), added[0]


def _with_other_queries(stored: Quadratic, before: Guide, belief: Belief, team: Team) -> Quadratic:
    """The touched queries' evidence, with all the others folded into the shared weights' part.

    That part is whatever makes the old posterior come out again.
    """
    guide, unknowns = belief.guide, replace(belief.unknowns, team=team)
    size, known = len(guide.weights), len(before.weights)
    touched = replace(stored.curvature, shared=sparse.csr_array((size, size)))
    system = System(unknowns, touched, guide.precisions)
    precision, inverse_root = np.diag(system.prior), np.linalg.inv(guide.root)
    precision[:known, :known] = inverse_root.T @ inverse_root
    others = (precision - system.block) / team.size

    point = np.r_[belief.totals.ravel(), guide.mean]
    gradient = unknowns.split(unknowns.local_prior(point, belief.tiers)[1] - touched @ point)[1]
    gradient -= system.prior * (guide.mean - guide.weights.prior_mean) / team.size
    slope = np.r_[stored.slope[: len(point) - size], others @ guide.mean - gradient]
    return Quadratic(slope, replace(touched, shared=sparse.csr_array(others)))


def _evidence(
    unknowns: Unknowns, stored: Quadratic, settled: Settled
) -> tuple[Pairs, np.ndarray, sparse.csr_array]:
    """The stored quadratic plus the chunk's: its pairs, and its shared slope and curvature."""
    new, weights = settled.curvature, unknowns.weights
    # Cross terms of something like a user's address would grow with the pages, and not the ids.
    of_user = weights.each(isinstance(t, Feature) and t.of_user for t in weights.terms.values())
    loose = np.zeros(len(weights))
    loose[weights.many] = of_user[weights.many]
    if loose.any():
        kept = sparse.diags_array(1 - loose, format="csr")
        shared = kept @ new.shared @ kept + sparse.diags_array(loose * new.shared.diagonal())
        new = Curvature(new.own, tuple(x @ kept for x in new.cross), sparse.csr_array(shared))
    local, shared = unknowns.split(stored.slope + settled.gradient + new @ settled.anchor)
    total = stored.curvature + new
    pairs = replace(unknowns.pairs, slope=local, own=total.own.clip(0), cross=total.cross)
    return pairs, shared.copy(), total.shared
