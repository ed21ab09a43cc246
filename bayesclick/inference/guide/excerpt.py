"""The posterior over a few pairs, at a cost that does not grow with the rest of their queries.

Pairs of one query are tied only by its effects u (see `local.py`). With the site precision d, the
shrinkage r, the centre C w and the sites' cross precision X, a total given the shared weights w is

    t = E[t] + (r C - X / (tau + d)) (w - E[w]) + r z'(u - E[u]) + e,

and u given w is Gaussian, with a mean that is linear in w. So all that a query's other pairs
contribute is that small Gaussian. It is worked out once, and kept with the guide.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse

from bayesclick.data.arrays import run_starts
from bayesclick.data.encoded import DOC_BITS, queries_of
from bayesclick.inference.guide.gaussian import Guide
from bayesclick.inference.guide.local import Direction, LocalBlock
from bayesclick.inference.guide.marginals import Marginals
from bayesclick.inference.guide.sites import PairSites, scale_rows, widened
from bayesclick.inference.guide.variables import product

_RUN_PAIRS = 4096  # queries are summarised together, in runs of about so many pairs
_MOST_FACTORISED = 512  # the largest covariance matrix that one call factorises
_NORMALS_AT_ONCE = 4_000_000


class _Effects(NamedTuple):
    """One predictor's query effects, by direction. The directions have no covariates.

    Attributes
    ----------
    means, slopes
        The [query] posterior mean along each site direction, and its [query, weight] derivative.
    """

    site: list[Direction]
    posterior: list[Direction]
    means: list[np.ndarray]
    slopes: list[sparse.csr_array]


class _Summary(NamedTuple):
    """The effects of some sorted `queries`, for each local predictor."""

    queries: np.ndarray
    effects: list[_Effects]


def marginals_at(
    guide: Guide,
    keys: np.ndarray,
    prepare: Callable[[PairSites], tuple[Guide, PairSites]],
    rank_known: float = 0.0,
) -> Marginals:
    """The posterior over at least the pairs of these sorted keys.

    `prepare` gives the pairs that were never shown their features, and `guide` their weights.
    """
    queries = queries_of(keys)
    queries = queries[run_starts(queries)]
    if not len(keys) or not len(guide.settled.cross_precision):
        return Marginals(*prepare(guide.pairs_near(keys)), rank_known)
    summary = _kept_summary(guide, queries)
    if summary is None:
        reaching, pairs = prepare(guide.pairs_near(keys))
        whole = Marginals(reaching, pairs, rank_known)
        if len(pairs) + len(reaching.weights) <= 2 * len(keys) + _RUN_PAIRS:
            return whole
        summary = _summarised(whole)
    return Excerpt(*prepare(guide.pairs_at(keys)), rank_known, summary)


def _kept_summary(guide: Guide, queries: np.ndarray) -> _Summary | None:
    """That of the run which holds all these queries, if one does."""
    keys = guide.settled.keys
    first, last = keys.searchsorted(queries[[0, -1]] << DOC_BITS) // _RUN_PAIRS
    if first != last:
        return None
    if (name := (_Summary, first)) not in guide.memo:
        # A run has the queries that start within it. The last one also has all newer queries.
        start, stop = first * _RUN_PAIRS, (first + 1) * _RUN_PAIRS
        low = queries_of(keys[start - 1]) + 1 if start else 0
        high = queries_of(keys[stop - 1]) + 1 if stop <= len(keys) else 1 << 30
        pairs = guide.pairs_between(low, high)
        guide.memo[name] = _summarised(Marginals(guide, pairs)) if len(pairs) else None
    if (summary := guide.memo[name]) is None:
        return None
    found = summary.queries.take(summary.queries.searchsorted(queries), mode="clip")
    return summary if (found == queries).all() else None


def _summarised(whole: Marginals) -> _Summary:
    queries, effects = whole.variables.queries, []
    for k, block in enumerate(whole.local_blocks):
        gradient, means, slopes = whole.centre_and_gradient(k)[1], [], []
        numbers, design = whole.variables.centres[k]
        for loading, variance in block.loadings:
            means.append(queries.sum(loading * gradient) * variance)
            by_centre = queries.sum(design * (loading * block.site_precision))
            total = queries.summing(loading) @ whole.cross_precision[k]
            total += _in_columns(by_centre, numbers, total.shape[1])
            slopes.append(scale_rows(total, -variance))
        site, posterior = (
            [
                Direction(None, x.coefficients + np.zeros_like(x.variance), x.variance)
                for x in directions
            ]
            for directions in (block._site_directions, block._posterior_directions)
        )
        effects.append(_Effects(site, posterior, means, slopes))
    return _Summary(queries_of(whole.pairs.keys[queries.starts]), effects)


def _in_columns(values: np.ndarray, columns: np.ndarray, width: int) -> sparse.csr_array:
    """[column, row] values as a [row, width] matrix."""
    rows = values.shape[1]
    cells = values.T.ravel(), np.tile(columns, rows), np.arange(rows + 1) * len(columns)
    return sparse.csr_array(cells, (rows, width))


@dataclass(frozen=True)
class _BlockExcerpt(LocalBlock):
    """Some rows and columns of a block's covariance. `places` are its queries' in `whole`."""

    whole: _Effects = field(kw_only=True)
    places: np.ndarray = field(kw_only=True)

    def _here(self, direction: Direction) -> Direction:
        coefficients = direction.coefficients[:, self.places]
        by_effect = zip(self.queries.spread(coefficients), self.effects, strict=True)
        covariate = sum(
            x if each.covariate is None else x * each.covariate for x, each in by_effect
        )
        return Direction(np.asarray(covariate), coefficients, direction.variance[self.places])

    @cached_property
    def _site_directions(self) -> list[Direction]:
        return list(map(self._here, self.whole.site))

    @cached_property
    def _posterior_directions(self) -> list[Direction]:
        return list(map(self._here, self.whole.posterior))


class Excerpt(Marginals):
    """The Gaussian that whole queries would give, over only some of their pairs."""

    def __init__(
        self, guide: Guide, pairs: PairSites, rank_known: float, summary: _Summary
    ) -> None:
        super().__init__(guide, pairs, rank_known)
        self._effects, self._queries = summary.effects, self.variables.queries
        self._places = summary.queries.searchsorted(queries_of(pairs.keys[self._queries.starts]))
        self.local_blocks = [
            _BlockExcerpt(**vars(block), whole=effects, places=self._places)
            for block, effects in zip(self.local_blocks, summary.effects, strict=True)
        ]

    def _with_effects(self, k: int, own: np.ndarray, amounts: list[np.ndarray]) -> np.ndarray:
        """[..., pair] `own`, plus what [..., query] `amounts` along each direction add."""
        for (loading, _), amount in zip(self.local_blocks[k].loadings, amounts, strict=True):
            own = own + loading * self._queries.spread(amount)
        return own

    def _offsets(self, k: int, gradient: np.ndarray) -> np.ndarray:
        means = [mean[self._places] for mean in self._effects[k].means]
        return self._with_effects(k, self.local_blocks[k].conditional_variance * gradient, means)

    def _slopes(self, k: int) -> list[sparse.csr_array]:
        (numbers, design), block = self.variables.centres[k], self.local_blocks[k]
        width = len(self.guide.weights)
        own = _in_columns(design * block.shrinkage, numbers, width)
        own -= scale_rows(self.cross_precision[k], block.conditional_variance)
        rows = (x[self._places] for x in self._effects[k].slopes)
        return [own, *(widened(x, x.shape[0], width) for x in rows)]

    def drawn_for(self, weights: np.ndarray) -> int:
        return len(weights if self.guide.samples is None else self.guide.weights)

    def draw_at(
        self, weights: np.ndarray, count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        guide = self.guide
        if self.drawn_for(weights) == len(guide.weights):
            return super().draw_at(weights, count, rng)
        ones = np.ones(len(weights)), weights, np.arange(len(weights) + 1)
        slopes = [self._slopes(k) for k in range(len(self.local_blocks))]
        designs = [sparse.csr_array(ones, (len(weights), len(guide.weights)))]
        designs += [design for each in slopes for design in each]
        drawn = _deviations(guide, sparse.vstack(designs, "csr"), count, rng)
        parts = iter(np.split(drawn, np.cumsum([x.shape[0] for x in designs]), 1))
        shared, own, totals = guide.mean[weights] + next(parts), self._own_noise(rng), []
        for k, block in enumerate(self.local_blocks):
            direct, *amounts = (next(parts) for _ in slopes[k])
            moved = self._with_effects(k, direct, amounts)
            totals.append(self.totals[k] + moved + block.noise(count, own))
        return shared, totals


def _deviations(
    guide: Guide, design: sparse.csr_array, count: int, rng: np.random.Generator
) -> np.ndarray:
    """[draw, row]: joint draws of `design` times the shared weights, less their means."""
    rows, dense = design.shape[0], design[:, guide.dense]
    used = np.setdiff1d(design.indices, guide.dense)
    apart = design[:, used].multiply(np.sqrt(guide.variance[used])).tocsc()
    if rows <= min((len(guide.dense) + len(used)) // 2, _MOST_FACTORISED):
        root = dense @ guide.covariance_factor
        covariance = product(root, root.T) + (apart @ apart.T).toarray()
        values, vectors = (x.numpy() for x in torch.linalg.eigh(torch.from_numpy(covariance)))
        return product(rng.standard_normal((count, rows)), (vectors * np.sqrt(values.clip(0))).T)
    total = dense @ product(
        guide.covariance_factor, rng.standard_normal((count, len(guide.dense))).T
    )
    for start in range(0, len(used), step := max(_NORMALS_AT_ONCE // count, 1)):
        part = apart[:, start : start + step]
        total += part @ rng.standard_normal((count, part.shape[1])).T
    return total.T
