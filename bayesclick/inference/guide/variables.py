"""The unknowns that one step moves, as a flat vector, and the prior over them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy import sparse

from bayesclick.data.encoded import Rows
from bayesclick.inference.collective import Team
from bayesclick.inference.guide.local import Queries, Tier
from bayesclick.inference.guide.sites import Pairs, among
from bayesclick.inference.guide.weights import Weights
from bayesclick.inference.primitives import HYPER_RATE, HYPER_SHAPE
from bayesclick.inference.program.component import Part
from bayesclick.inference.terms import PAIR, QUERY, USUAL_RANK, Head

Precisions = dict[str, float]
"""The prior precision of each table, by "head.term"; and each `Tier.overlap`, by "head"."""

_ABSENT = 1e12  # the precision of a query term that a head does not have


def first_precisions(heads: Iterable[Head]) -> Precisions:
    return {
        head.table(term): HYPER_SHAPE / HYPER_RATE if term.scale is None else term.scale**-2
        for head in heads
        for term in head.terms
    }


def dot(a: np.ndarray, b: np.ndarray) -> float:
    """An inner product without BLAS, whose idle threads would spin against torch's."""
    return float(np.einsum("i,i->", a, b))


@dataclass(frozen=True)
class Unknowns:
    """A *point* is each local head's total for each of `pairs`, and then the shared weights."""

    heads: tuple[Head, ...]
    weights: Weights
    pairs: Pairs
    unseen_rank: float = 0.0
    team: Team = field(default_factory=Team)
    parts: dict[str, Part] = field(default_factory=dict)

    @cached_property
    def local_heads(self) -> tuple[Head, ...]:
        return tuple(head for head in self.heads if head.local)

    @cached_property
    def learned(self) -> tuple[str, ...]:
        """The tables whose scale is learned."""
        return tuple(h.table(t) for h in self.heads for t in h.terms if t.scale is None)

    @cached_property
    def queries(self) -> Queries:
        return Queries(self.pairs.keys)

    @cached_property
    def centres(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each local head, the weights in the prior means, and [weight, pair] multipliers."""
        usual, result = self.pairs.usual_rank(self.unseen_rank), []
        for head in self.local_heads:
            numbers = [self.weights.members(head.table(term))[0] for term in head.centre_terms]
            multipliers = np.ones((len(numbers), len(usual)))
            multipliers[[term.name == USUAL_RANK.name for term in head.centre_terms]] = usual
            result.append((np.array(numbers, int), multipliers))
        return result

    def part_moments(self, head: Head, rows: Rows) -> np.ndarray:
        """[2, row]: the mean and variance of a head's parts; two zeros if it has none."""
        return sum((self.parts[head.table(t)].at(rows) for t in head.part_terms), np.zeros((2, 1)))

    @cached_property
    def _parts_at_pairs(self) -> list[np.ndarray]:
        return [
            self.part_moments(head, self.pairs.rows) if head.part_terms else np.zeros(2)
            for head in self.local_heads
        ]

    def split(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Views of a point: [local head, pair] totals, and shared weights."""
        shape = len(self.local_heads), len(self.pairs)
        return point[: shape[0] * shape[1]].reshape(shape), point[shape[0] * shape[1] :]

    def centre(self, k: int, shared: np.ndarray, constant: float = 1) -> np.ndarray:
        """The prior mean of local head k's totals; with `constant` 0, its change over a step."""
        (numbers, multipliers), head = self.centres[k], self.local_heads[k]
        means = sum(term.mean for term in head.terms if term.name in (PAIR.name, QUERY.name))
        return np.einsum("w,wp->p", shared[numbers], multipliers) + constant * (
            means + self._parts_at_pairs[k][0]
        )

    def tiers(self, own: np.ndarray, precisions: Precisions) -> list[Tier]:
        return [
            Tier(
                self.queries,
                evidence,
                precisions[head.table(PAIR)],
                precisions.get(head.table(QUERY), _ABSENT),
                parts[1],
                max(precisions.get(head.name, 0.0), 0.0),
            )
            for head, evidence, parts in zip(
                self.local_heads, own, self._parts_at_pairs, strict=True
            )
        ]

    def shared_precision(self, precisions: Precisions) -> np.ndarray:
        return self.weights.each(precisions[table] for table in self.weights.terms)

    def local_prior(self, point: np.ndarray, tiers: list[Tier]) -> tuple[float, np.ndarray]:
        """The log prior density of this shard's totals, up to a constant, and its gradient."""
        value, gradient = 0.0, np.zeros_like(point)
        local, shared = self.split(gradient)
        totals, weights = self.split(point)
        for k, tier in enumerate(tiers):
            query, own = tier.split(totals[k] - self.centre(k, weights))
            value -= tier.pair_precision * dot(own, own) + tier.query_precision * dot(query, query)
            np.multiply(own, -tier.pair_precision, out=local[k])
            numbers, multipliers = self.centres[k]
            shared[numbers] -= np.einsum("wp,p->w", multipliers, local[k])
        return value / 2, gradient

    def hyperprior(self, precisions: Precisions) -> float:
        """The log prior density of the learned log precisions, up to a constant."""
        values = np.array([precisions[table] for table in self.learned])
        return float((HYPER_SHAPE * np.log(values) - HYPER_RATE * values).sum())


def coupling(
    unknowns: Unknowns, k: int, tier: Tier, cross: sparse.csr_array
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Local head k's part of the joint precision: [pair, weight], and [weight, weight]."""
    (numbers, multipliers), (pairs, size) = unknowns.centres[k], cross.shape
    pulled = tier.pull(multipliers)
    index = sparse.get_index_dtype(maxval=pulled.size)  # a narrow one makes every product faster
    places = np.tile(numbers.astype(index), pairs), np.arange(pairs + 1, dtype=index) * len(numbers)
    through_prior = sparse.csr_array((-pulled.T.ravel(), *places), cross.shape)
    link = cross + through_prior if cross.nnz else through_prior
    return link, among(numbers, np.einsum("ap,bp->ab", multipliers, pulled), size)
