"""Taking in one chunk. `fit` and `update` are both this."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bayesclick.data.rows import Rows
from bayesclick.inference.belief import Belief
from bayesclick.inference.dense import DenseSweep
from bayesclick.inference.evidence import Curvature, Pairs
from bayesclick.inference.guide import Guide
from bayesclick.inference.lessons import settle_with_parts
from bayesclick.inference.newton import System
from bayesclick.inference.popularity import recounted
from bayesclick.inference.program import Program
from bayesclick.inference.rank_effects import UsualRanks, ranker_slope
from bayesclick.inference.settle import MOST_PASSES, Quadratic, Settled, Settler
from bayesclick.inference.sweep import Sweep
from bayesclick.inference.team import Team
from bayesclick.inference.terms import USUAL_RANK, Feature
from bayesclick.inference.unknowns import Unknowns
from bayesclick.inference.work import Work

_ALWAYS_WHOLE = 200_000  # up to this many known pairs, every update moves them all
_WARM_UP_FROM, _WARM_UP_SHARE = 60_000, 12  # a first chunk this large starts from a sample's fit


class Absorbed(NamedTuple):
    guide: Guide
    elbo: list[float]
    converged: bool
    left_out: dict[str, int]


def absorb(guide: Guide, model: Program, rows: Rows, work: Work, keep: float = 1.0) -> Absorbed:
    """The guide after seeing `rows`, with the earlier evidence multiplied by `keep`."""
    team, rng = work.team, np.random.default_rng(work.seed)
    rows, before = guide.completed(rows, learning=True), replace(guide, samples=None)
    before = recounted(before, rows)
    guide = before.reaching(rows, model.heads(tuple(rows.columns)))
    guide = replace(guide, parts={k: part.discounted(keep) for k, part in guide.parts.items()})
    known, arriving, pages = team.sum(np.array([len(guide.settled), rows.starts[-1], len(rows)]))
    # Learning the scales moves every pair, so among many it waits until the work is in proportion.
    pending = int(guide.pending + arriving)
    whole = bool(
        known <= max(_ALWAYS_WHOLE, 4 * pending)
        or keep < 1
        or len(guide.weights.many)
        or guide.parts
    )
    old_pairs = guide.all_pairs().including(rows.keys) if whole else guide.pairs_near(rows.keys)
    pairs, shown = _counted(old_pairs, guide, rows)
    if whole and any(head.term(USUAL_RANK.name) for head in guide.heads):
        guide = guide.anchored(*ranker_slope(pairs.counts, team))
    unknowns = Unknowns(guide.heads, guide.weights, pairs, team=team, parts=guide.parts)
    belief = Belief(guide, replace(old_pairs, traits=pairs.traits))
    stored = Quadratic(
        keep * np.r_[old_pairs.slope.ravel(), guide.slope],
        Curvature(
            keep * old_pairs.own, tuple(keep * x for x in belief.cross), keep * guide.curvature
        ),
    )
    old = stored if whole else _with_other_queries(stored, before, belief, team)

    start = guide
    if not len(before.weights) and pages >= _WARM_UP_FROM and work.passes > 1 and not guide.parts:
        sample = np.sort(
            rng.spawn(1)[0].choice(len(rows), len(rows) // _WARM_UP_SHARE, replace=False)
        )
        rough = replace(work, passes=MOST_PASSES, tolerance=5 * work.tolerance)
        start = absorb(
            replace(guide, settled=before.settled), model, rows.take(sample), rough
        ).guide
        belief = Belief(
            start,
            replace(start.settled.including(pairs.keys), counts=pairs.counts, traits=pairs.traits),
        )
    else:
        belief = Belief(guide, pairs)  # new pairs start at the centre that their usual rank gives

    usable, left_out = model.usable(rows)
    sweep = (DenseSweep if model.coupling == "dense" else Sweep)(
        model, usable, unknowns, rng, work.device
    )
    exposure = team.sum(sweep.exposure())
    settler = Settler(sweep, old, learn_scales=whole)
    point = np.r_[belief.totals.ravel(), start.mean]
    precisions = guide.precisions | {table: start.precisions[table] for table in unknowns.learned}
    state = settler.first_state(
        point, precisions, shown, exposure[1], old_pairs if start is guide else start.settled
    )
    settled, settler = settle_with_parts(settler, state, usable, work, rng)

    pairs, slope, curvature = _evidence(unknowns, stored, settled)
    guide = replace(
        guide,
        parts=settler.unknowns.parts,
        precisions=settled.state.precisions,
        mean=unknowns.split(settled.state.point)[1].copy(),
        variance=settled.system.variance,
        few=guide.weights.few,
        root=settled.system.root,
        slope=slope,
        curvature=curvature,
        exposure=keep * guide.exposure + exposure,
        exposed=float(keep * guide.exposed + arriving),
    )
    if whole:
        nothing, usual = pairs.take(np.arange(0)), UsualRanks.of(pairs, team)
        guide = replace(guide, settled=pairs, recent=nothing, usual_ranks=usual, pending=0)
    else:
        guide = replace(guide, recent=guide.recent.overridden_by(pairs), pending=pending)
    return Absorbed(guide, settled.elbo, settled.converged, left_out)


def _counted(old: Pairs, guide: Guide, rows: Rows) -> tuple[Pairs, np.ndarray]:
    """The pairs with the chunk's counts and document features added, and its impressions of each."""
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
    """The stored quadratic with the chunk's added: its pairs, and its shared slope and curvature."""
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
