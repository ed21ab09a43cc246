"""Taking in one chunk. `fit` and `update` are both this."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse

from bayesclick.data.encoder import last_values
from bayesclick.data.rows import Rows
from bayesclick.inference.belief import Belief
from bayesclick.inference.evidence import Curvature, Pairs
from bayesclick.inference.guide import Guide
from bayesclick.inference.newton import System
from bayesclick.inference.program import Program
from bayesclick.inference.settle import MOST_PASSES, TOLERANCE, Quadratic, Settled, Settler
from bayesclick.inference.sweep import Sweep
from bayesclick.inference.team import Team
from bayesclick.inference.terms import Feature
from bayesclick.inference.unknowns import Unknowns

_ALWAYS_WHOLE = 200_000  # up to this many known pairs, every update moves them all
_WARM_UP_FROM, _WARM_UP_SHARE = 60_000, 12  # a first chunk this large starts from a sample's fit


@dataclass(frozen=True)
class Work:
    """How to run: the seed, a cap on passes, the device, the processes, and a call for each pass."""

    seed: tuple[int, ...] = (0,)
    passes: int = MOST_PASSES
    tolerance: float = TOLERANCE
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    team: Team = field(default_factory=Team)
    tick: Callable[[], object] = lambda: None


class Absorbed(NamedTuple):
    guide: Guide
    elbo: list[float]
    converged: bool
    left_out: dict[str, int]


def absorb(guide: Guide, model: Program, rows: Rows, work: Work, keep: float = 1.0) -> Absorbed:
    """The guide after seeing `rows`, with the earlier evidence multiplied by `keep`."""
    team, rng = work.team, np.random.default_rng([*work.seed, work.team.rank])
    before, guide = guide, guide.reaching(rows, model.heads(tuple(rows.columns)))
    known, arriving, pages = team.sum(np.array([len(guide.settled), rows.starts[-1], len(rows)]))
    # Learning the scales moves every pair, so among many it waits until the work is in proportion.
    pending = int(guide.pending + arriving)
    whole = bool(known <= max(_ALWAYS_WHOLE, 4 * pending) or keep < 1 or len(guide.weights.many))
    old_pairs = guide.all_pairs().including(rows.keys) if whole else guide.pairs_near(rows.keys)
    counts = rows.pair_counts()
    pairs, shown = _counted(old_pairs, guide, rows, counts)
    unknowns = Unknowns(guide.heads, guide.weights, pairs, team=team)
    belief = Belief(guide, old_pairs)
    stored = Quadratic(
        keep * np.r_[old_pairs.slope.ravel(), guide.slope],
        Curvature(
            keep * old_pairs.own, tuple(keep * x for x in belief.cross), keep * guide.curvature
        ),
    )
    old = stored if whole else _with_other_queries(stored, before, belief, team)

    start = guide
    if not len(before.weights) and pages >= _WARM_UP_FROM and work.passes == MOST_PASSES:
        sample = np.sort(rng.choice(len(rows), len(rows) // _WARM_UP_SHARE, replace=False))
        rough = replace(work, tolerance=10 * work.tolerance)
        start = absorb(
            replace(guide, settled=before.settled), model, rows.take(sample), rough
        ).guide
        belief = Belief(start, replace(start.settled.including(pairs.keys), counts=pairs.counts))
    else:
        belief = Belief(guide, pairs)  # new pairs start at the centre that their usual rank gives

    usable, left_out = model.usable(rows)
    sweep = Sweep(model, usable, unknowns, rng, work.device)
    exposure = team.sum(sweep.exposure())
    settler = Settler(sweep, old, learn_scales=whole)
    point = np.r_[belief.totals.ravel(), start.mean]
    state = settler.first_state(point, start.precisions, shown, exposure[1])
    settled = settler.run(state, work.passes, work.tolerance, work.tick)

    pairs, slope, curvature = _evidence(unknowns, stored, settled)
    guide = replace(
        guide,
        precisions=settled.precisions,
        mean=unknowns.split(settled.point)[1].copy(),
        variance=settled.system.variance,
        few=guide.weights.few,
        root=settled.system.root,
        slope=slope,
        curvature=curvature,
        exposure=keep * guide.exposure + exposure,
        exposed=float(keep * guide.exposed + arriving),
    )
    if whole:
        total, count = team.sum(np.array([pairs.usual_rank(0).sum(), len(pairs)]))
        nothing, typical = pairs.take(np.arange(0)), float(total / max(count, 1))
        guide = replace(guide, settled=pairs, recent=nothing, unseen_rank=typical, pending=0)
    else:
        guide = replace(guide, recent=guide.recent.overridden_by(pairs), pending=pending)
    return Absorbed(guide, settled.elbo, settled.converged, left_out)


def _counted(old: Pairs, guide: Guide, rows: Rows, counts: np.ndarray) -> tuple[Pairs, np.ndarray]:
    """The pairs with the chunk's counts and document features added, and its impressions of each."""
    places, added = np.searchsorted(old.keys, rows.keys), np.zeros_like(old.counts)
    added[:, places] = counts
    terms = [term for head in guide.heads if head.local for term in head.direct_terms]
    names = {term.name for term in terms if isinstance(term, Feature) and not term.of_user}
    traits = {}
    for name, values in last_values(rows, tuple(sorted(names))).items():
        traits[name] = old.traits.get(name, np.zeros(len(old))).astype(values.dtype)
        traits[name][places] = values
    return replace(old, counts=old.counts + added, traits=traits), added[0]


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
