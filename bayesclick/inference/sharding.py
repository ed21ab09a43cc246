"""Dividing a fit among processes or threads by query, and joining the parts again."""

from collections import Counter
from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np
from scipy import sparse

from bayesclick.data.encoded import EncodedLog, queries_of
from bayesclick.inference.collective import Collective
from bayesclick.inference.guide.gaussian import Guide
from bayesclick.inference.guide.sites import PairSites, join
from bayesclick.inference.options import FitOptions
from bayesclick.inference.program.base import Program
from bayesclick.inference.threads import cores, in_threads
from bayesclick.inference.update import Updated, update

_RESULTS_A_THREAD = 500_000
_LARGEST_QUERIES = 100
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread most evenly
_MOST_THREADS = 8  # they take turns at running Python itself


def _owned(keys: np.ndarray, collective: Collective, owners: np.ndarray | None) -> np.ndarray:
    """The places of this member's pairs. Queries go round in turn, unless `owners` lists them."""
    owners = np.arange(collective.size) if owners is None else owners
    return np.flatnonzero(owners.take(queries_of(keys) % len(owners)) == collective.rank)


def _top_pairs(rows: EncodedLog) -> np.ndarray:
    return rows.keys.take(rows.column("pair", rows.starts[:-1]))


def _balanced(rows: EncodedLog, size: int) -> np.ndarray:
    """An owner for each query. The largest go to whoever has least, and the rest fill them up."""
    loads = np.bincount(queries_of(_top_pairs(rows)), np.diff(rows.starts))
    totals, chosen = np.zeros(size), {}
    for query in np.argsort(-loads)[:_LARGEST_QUERIES]:
        chosen[query] = totals.argmin()
        totals[chosen[query]] += loads[query]
    room = (loads.sum() / size - totals).clip(1).cumsum()
    owners = np.searchsorted(room / room[-1], np.arange(len(loads)) * _GOLDEN % 1)
    owners[list(chosen)] = list(chosen.values())
    return owners


def own_pages(
    rows: EncodedLog, collective: Collective, owners: np.ndarray | None = None
) -> EncodedLog:
    """The pages of this member's queries."""
    return rows if collective.size == 1 else rows.take(_owned(_top_pairs(rows), collective, owners))


def own_part(guide: Guide, collective: Collective, owners: np.ndarray | None = None) -> Guide:
    """This member's queries. Shared evidence is a sum over members: the first takes it all."""
    if collective.size == 1:
        return guide

    def own(pairs: PairSites) -> PairSites:
        return pairs.take(_owned(pairs.keys, collective, owners))

    guide = replace(guide, settled=own(guide.settled), recent=own(guide.recent))
    if collective.rank == 0:
        return guide
    return replace(
        guide,
        precision_mean=0 * guide.precision_mean,
        curvature=sparse.csr_array(guide.curvature.shape),
    )


def joined(guide: Guide, collective: Collective) -> Guide:
    """Every process's part, as one ordinary guide."""
    if collective.size == 1:
        return guide
    return _as_one(collective.all_gather(guide))


def _as_one(parts: list[Guide]) -> Guide:
    return replace(
        parts[0],
        settled=join([part.settled for part in parts]),
        recent=join([part.recent for part in parts]),
        precision_mean=reduce(add, (part.precision_mean for part in parts)),
        curvature=reduce(add, (part.curvature for part in parts)),
    )


def update_sharded(
    guide: Guide, model: Program, rows: EncodedLog, options: FitOptions, discount: float
) -> Updated:
    """`update`: of this process's pages if it has a team, and otherwise shared among threads."""
    if (
        options.collective.size > 1
        or options.device.type != "cpu"
        or guide.components
        or not model.of_pages
    ):
        return update(guide, model, own_pages(rows, options.collective), options, discount)

    size = _threads_for(guide, rows)
    owners = _balanced(rows, size) if size > 1 else None

    def job(collective: Collective) -> Updated:
        mine = replace(
            options,
            collective=collective,
            callback=options.callback if collective.rank == 0 else lambda: None,
        )
        return update(
            own_part(guide, collective, owners),
            model,
            own_pages(rows, collective, owners),
            mine,
            discount,
        )

    parts = in_threads(job, size)
    left_out = sum((Counter(part.left_out) for part in parts), Counter[str]())
    return parts[0]._replace(guide=_as_one([part.guide for part in parts]), left_out=left_out)


def _threads_for(guide: Guide, rows: EncodedLog) -> int:
    results = int(rows.starts[-1])
    if len(guide.settled) > results:  # dividing the known pairs would take longer than the chunk
        return 1
    return max(min(results // _RESULTS_A_THREAD, cores(), _MOST_THREADS), 1)
