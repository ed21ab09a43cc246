"""Dividing a fit among processes by query, and joining the parts again."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from bayesclick.data.rows import Rows, queries_of
from bayesclick.inference.evidence import Pairs, join
from bayesclick.inference.guide import Guide
from bayesclick.inference.team import Team


def _owned(keys: np.ndarray, team: Team) -> np.ndarray:
    return np.flatnonzero(queries_of(keys) % team.size == team.rank)


def own_pages(rows: Rows, team: Team) -> Rows:
    """The pages of this process's queries."""
    if team.size == 1:
        return rows
    return rows.take(_owned(rows.keys[rows.columns["pair"][rows.starts[:-1]]], team))


def own_part(guide: Guide, team: Team) -> Guide:
    """This process's queries. Shared evidence is a sum over processes: the first takes it all."""
    if team.size == 1:
        return guide

    def own(pairs: Pairs) -> Pairs:
        return pairs.take(_owned(pairs.keys, team))

    guide = replace(guide, settled=own(guide.settled), recent=own(guide.recent))
    if team.rank == 0:
        return guide
    return replace(guide, slope=0 * guide.slope, curvature=sparse.csr_array(guide.curvature.shape))


def joined(guide: Guide, team: Team) -> Guide:
    """Every process's part, as one ordinary guide."""
    if team.size == 1:
        return guide
    parts = team.gather((guide.settled, guide.recent, guide.curvature))
    settled, recent, curvatures = zip(*parts, strict=True)
    return replace(
        guide,
        settled=join(settled),
        recent=join(recent),
        slope=team.sum(guide.slope),
        curvature=sum(curvatures[1:], curvatures[0]),
    )
