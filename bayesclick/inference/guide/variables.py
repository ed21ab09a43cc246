"""The unknowns that one step moves, as a flat vector, and the prior over them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy import sparse

from bayesclick.data.encoded import EncodedLog
from bayesclick.inference.collective import Collective
from bayesclick.inference.guide.local import LocalBlock, Queries
from bayesclick.inference.guide.sites import PairSites, among
from bayesclick.inference.guide.weights import Weights
from bayesclick.inference.primitives import HYPER_RATE, HYPER_SHAPE
from bayesclick.inference.program.component import Component
from bayesclick.inference.terms import PAIR, QUERY, USUAL_RANK, LinearPredictor

Precisions = dict[str, float]
"""The prior precision of each table, by "head.term"; and each `LocalBlock.overlap`, by "head"."""

_ABSENT = 1e12  # the precision of a query term that a head does not have


def initial_precisions(predictors: Iterable[LinearPredictor]) -> Precisions:
    return {
        predictor.table(term): HYPER_SHAPE / HYPER_RATE if term.scale is None else term.scale**-2
        for predictor in predictors
        for term in predictor.terms
    }


def dot(a: np.ndarray, b: np.ndarray) -> float:
    """An inner product without BLAS, whose idle threads would spin against torch's."""
    return float(np.einsum("i,i->", a, b))


@dataclass(frozen=True)
class Variables:
    """A *point* is each local head's total for each of `pairs`, and then the shared weights."""

    predictors: tuple[LinearPredictor, ...]
    weights: Weights
    pairs: PairSites
    unseen_rank: float = 0.0
    collective: Collective = field(default_factory=Collective)
    components: dict[str, Component] = field(default_factory=dict)

    @cached_property
    def local_predictors(self) -> tuple[LinearPredictor, ...]:
        return tuple(predictor for predictor in self.predictors if predictor.local)

    @cached_property
    def learned(self) -> tuple[str, ...]:
        """The tables whose scale is learned."""
        return tuple(h.table(t) for h in self.predictors for t in h.terms if t.scale is None)

    @cached_property
    def queries(self) -> Queries:
        return Queries(self.pairs.keys)

    @cached_property
    def centres(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each local head, the weights in the prior means, and [weight, pair] multipliers."""
        usual, result = self.pairs.usual_rank(self.unseen_rank), []
        for predictor in self.local_predictors:
            numbers = [
                self.weights.members(predictor.table(term))[0] for term in predictor.centre_terms
            ]
            multipliers = np.ones((len(numbers), len(usual)))
            multipliers[[term.name == USUAL_RANK.name for term in predictor.centre_terms]] = usual
            result.append((np.array(numbers, int), multipliers))
        return result

    def component_moments(self, predictor: LinearPredictor, rows: EncodedLog) -> np.ndarray:
        """[2, row]: the mean and variance of a head's parts; two zeros if it has none."""
        return sum(
            (self.components[predictor.table(t)].at(rows) for t in predictor.component_terms),
            np.zeros((2, 1)),
        )

    @cached_property
    def _components_at_pairs(self) -> list[np.ndarray]:
        return [
            self.component_moments(predictor, self.pairs.rows)
            if predictor.component_terms
            else np.zeros(2)
            for predictor in self.local_predictors
        ]

    def split(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Views of a point: [local head, pair] totals, and shared weights."""
        shape = len(self.local_predictors), len(self.pairs)
        return point[: shape[0] * shape[1]].reshape(shape), point[shape[0] * shape[1] :]

    def centre(self, k: int, shared: np.ndarray, constant: float = 1) -> np.ndarray:
        """The prior mean of local head k's totals; with `constant` 0, its change over a step."""
        (numbers, multipliers), predictor = self.centres[k], self.local_predictors[k]
        means = sum(term.mean for term in predictor.terms if term.name in (PAIR.name, QUERY.name))
        return np.einsum("w,wp->p", shared[numbers], multipliers) + constant * (
            means + self._components_at_pairs[k][0]
        )

    def local_blocks(self, own: np.ndarray, precisions: Precisions) -> list[LocalBlock]:
        return [
            LocalBlock(
                self.queries,
                evidence,
                precisions[predictor.table(PAIR)],
                precisions.get(predictor.table(QUERY), _ABSENT),
                parts[1],
                max(precisions.get(predictor.name, 0.0), 0.0),
            )
            for predictor, evidence, parts in zip(
                self.local_predictors, own, self._components_at_pairs, strict=True
            )
        ]

    def shared_precision(self, precisions: Precisions) -> np.ndarray:
        return self.weights.each(precisions[table] for table in self.weights.terms)

    def local_prior(
        self, point: np.ndarray, local_blocks: list[LocalBlock]
    ) -> tuple[float, np.ndarray]:
        """The log prior density of this shard's totals, up to a constant, and its gradient."""
        value, gradient = 0.0, np.zeros_like(point)
        local, shared = self.split(gradient)
        totals, weights = self.split(point)
        for k, local_block in enumerate(local_blocks):
            query, own = local_block.split(totals[k] - self.centre(k, weights))
            value -= local_block.pair_precision * dot(own, own) + local_block.query_precision * dot(
                query, query
            )
            np.multiply(own, -local_block.pair_precision, out=local[k])
            numbers, multipliers = self.centres[k]
            shared[numbers] -= np.einsum("wp,p->w", multipliers, local[k])
        return value / 2, gradient

    def hyperprior(self, precisions: Precisions) -> float:
        """The log prior density of the learned log precisions, up to a constant."""
        values = np.array([precisions[table] for table in self.learned])
        return float((HYPER_SHAPE * np.log(values) - HYPER_RATE * values).sum())


def coupling(
    variables: Variables, k: int, local_block: LocalBlock, cross: sparse.csr_array
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Local head k's part of the joint precision: [pair, weight], and [weight, weight]."""
    (numbers, multipliers), (pairs, size) = variables.centres[k], cross.shape
    pulled = local_block.pull(multipliers)
    index = sparse.get_index_dtype(maxval=pulled.size)  # a narrow one makes every product faster
    places = np.tile(numbers.astype(index), pairs), np.arange(pairs + 1, dtype=index) * len(numbers)
    through_prior = sparse.csr_array((-pulled.T.ravel(), *places), cross.shape)
    link = cross + through_prior if cross.nnz else through_prior
    return link, among(numbers, np.einsum("ap,bp->ab", multipliers, pulled), size)
