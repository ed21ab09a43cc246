"""Likelihoods in which each result's linear predictors touch only a few weights.

Predictor k is eta_k = t_k[pair] + X_k w, for the pairs' totals t_k, a sparse design X_k and the
shared weights w. The program is differentiated in eta alone. With g its gradient and h its
curvature there, the chain rule gives X_k' g_k for the weights, and X_k' diag(h_kj) X_j.
"""

import copy
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial, reduce
from operator import add
from typing import Any, ClassVar, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from bayesclick.data.encoded import last_click_ranks
from bayesclick.inference.guide.sites import Curvature
from bayesclick.inference.guide.variables import Variables
from bayesclick.inference.guide.weights import weighted_square
from bayesclick.inference.likelihood.base import Evaluation, Likelihood, Normal
from bayesclick.inference.likelihood.batching import BATCH_VALUES, Patterns, Run, make_batches
from bayesclick.inference.likelihood.derivatives import AtNodes, Block, Derivatives, differentiate
from bayesclick.inference.likelihood.keys import Keys
from bayesclick.inference.likelihood.quadrature import uniform_lots
from bayesclick.inference.terms import LinearPredictor

# Where a probability nears 0 or 1 its curvature can vanish. Nodes as wide as the prior would then
# move every page at once, and the objective would jump from step to step.
LEAST_PROBIT_PRECISION = 0.02

Moments = dict[str, tuple[Tensor, Tensor]]
"""Each predictor's mean at each of its patterns, and its standard deviation with a random sign."""


@dataclass(frozen=True)
class SparseEvaluation(Evaluation):
    moments: Moments
    derivatives: Derivatives


class SparseLikelihood(Likelihood[SparseEvaluation]):
    """A subclass says how results are batched, and which blocks of the curvature it can find.

    Attributes
    ----------
    linear
        Whether a page's probability is linear in each predictor's probability.
    batch_share
        The share of `BATCH_VALUES` in a batch. Second derivatives need room for their graph.
    repeats
        How many impressions each of `rows` stands for, if not one.
    patterns
        Each predictor's covariate patterns, as pages of one result.
    pair, designs, lots
        For each of those patterns: its place among the variables' pairs, its row of X, and a random
        number from -1 to 1 that decides its sign in the quadrature.
    """

    linear: ClassVar[bool] = True
    batch_share: ClassVar[float] = 1.0
    repeats: np.ndarray | None = None

    def _regroup(self, reads: frozenset[str]) -> None:
        """Put `rows` in the form in which they are batched. `reads` names the columns in use."""

    @abstractmethod
    def _runs(self, shown: np.ndarray) -> Iterator[Run]:
        """All pages in the order of their batches. `shown` is each pair's impressions so far."""

    @abstractmethod
    def _patterns(self, predictor: LinearPredictor, keys: Callable[[], Keys]) -> Patterns: ...

    def _prepare(self, rng: np.random.Generator) -> None:
        variables, device = self.variables, self.device
        self.predictors = sorted(variables.predictors, key=lambda x: (not x.local, x.constant))
        self.local = {each.name: k for k, each in enumerate(variables.local_predictors)}
        places = np.searchsorted(variables.pairs.keys, self.rows.keys)
        reads = frozenset({"pair", "rank"}).union(*map(_reads, self.predictors))
        if "last_click" in reads:
            self.rows = self.rows.adding(last_click=last_click_ranks(self.rows))
        self._regroup(reads)
        runs = self._runs(variables.pairs.counts[0, places])
        values = int(BATCH_VALUES[device.type] * self.batch_share)
        self.batches = list(make_batches(self.rows, runs, values, self.repeats, device))

        self.patterns, self.pair, self.designs, self.lots = {}, {}, {}, {}
        keys, alike = cache(partial(Keys, self.rows)), {}
        salts = rng.integers(2**63, size=2, dtype=np.uint64) * 2 + 1
        for i, predictor in enumerate(self.predictors):
            name, kind = (
                predictor.name,
                (_reads(predictor), predictor.constant, predictor.at_clicks),
            )
            if kind not in alike:
                alike[kind] = self._patterns(predictor, partial(keys, _reads(predictor)))
            self.patterns[name], indexes = patterns, _ = alike[kind]
            for batch, index in zip(self.batches, indexes, strict=True):
                batch.patterns[name] = index
            self.lots[name] = self._tensor(uniform_lots(patterns, salts, i))
            if predictor.local:
                self.pair[name] = torch.from_numpy(places[patterns.columns["pair"]]).to(device)
            if predictor.direct_terms:
                self.designs[name] = variables.weights.design(
                    predictor, predictor.direct_terms, self.rows, patterns.column, len(patterns)
                )
        self._squared_designs = {name: design.power(2) for name, design in self.designs.items()}
        self._offsets = self._component_means()

    def _component_means(self) -> dict[str, Tensor]:
        return {
            each.name: self._tensor(self.variables.component_moments(each, self.rows)[0])
            for each in self.predictors
            if each.component_terms and not each.local
        }

    def with_variables(self, variables: Variables) -> Self:
        other = copy.copy(self)
        other.variables = variables
        other._offsets = other._component_means()
        return other

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device, torch.float32)

    def _at_patterns(self, name: str, by_pair: np.ndarray) -> Tensor:
        return self._tensor(by_pair).index_select(0, self.pair[name])

    def _summed_by_pair(self, name: str, values: Tensor) -> np.ndarray:
        sums = values.new_zeros(len(self.variables.pairs))
        return sums.scatter_add_(0, self.pair[name], values).cpu().numpy()

    def _eta(self, name: str, point: np.ndarray, designs: dict[str, sparse.csr_array]) -> Tensor:
        totals, shared = self.variables.split(point)
        parts = [self._at_patterns(name, totals[self.local[name]])] if name in self.local else []
        if name in designs:
            parts.append(self._tensor(designs[name] @ shared))
        return reduce(add, parts) if parts else torch.zeros_like(self.lots[name])

    def _node(self, name: str, guide: Normal) -> Tensor:
        """A predictor's deviation from its mean at the quadrature node z = 1."""
        return self._sd(name, guide).copysign_(self.lots[name])

    def _sd(self, name: str, guide: Normal) -> Tensor:
        return self._eta(name, guide.variance, self._squared_designs).sqrt_()

    def _differentiate(
        self, moments: Moments, wanted: Collection[Block] = (), by_result: bool = False
    ) -> Derivatives:
        """Every batch's derivatives, joined."""
        found = []
        for batch in self.batches:
            inputs = {}
            for predictor in self.predictors:
                span, (mean, sd) = batch.patterns[predictor.name].span, moments[predictor.name]
                eta = mean[span].addcmul(sd[span], batch.rule.nodes)
                inputs[predictor.name] = AtNodes(
                    predictor, batch, eta, predictor.constant and (by_result or not self.linear)
                )
            found.append(differentiate(self.model, batch, inputs, wanted, self.linear, by_result))
        none = torch.zeros(0, device=self.device)  # a shard may have no pages

        def joined(field: str, keys: Iterable[Any]) -> dict[Any, Tensor]:
            return {
                k: torch.cat([none, *(getattr(x, field).get(k, none) for x in found)]) for k in keys
            }

        return Derivatives(
            sum((each.value for each in found), none.sum().double()),
            joined("gradient", moments),
            joined("curvature", wanted),
            joined("by_result", moments if by_result else ()),
            joined("eta", self.local if by_result else ()),
        )

    def _gradient(self, by_pattern: dict[str, Tensor]) -> np.ndarray:
        shared = np.zeros(len(self.variables.weights))
        for name, design in self.designs.items():
            shared += design.T @ by_pattern[name].cpu().numpy()
        return np.concatenate(
            [*(self._summed_by_pair(k, by_pattern[k]) for k in self.local), shared]
        )

    def _evaluate(
        self,
        guide: Normal,
        wanted: Collection[Block] = (),
        by_result: bool = False,
    ) -> SparseEvaluation:
        """A pass that finds each local predictor's curvature with itself, and any `wanted`."""
        moments = {
            k: (self._eta(k, guide.mean, self.designs), self._node(k, guide)) for k in self.lots
        }
        for name, offset in self._offsets.items():
            moments[name][0].add_(offset)
        found = self._differentiate(
            moments, dict.fromkeys([*wanted, *((k, k) for k in self.local)]), by_result
        )
        local = np.array(
            [self._summed_by_pair(k, found.curvature[k, k]) for k in self.local], float
        )
        local = local.reshape(len(self.local), len(self.variables.pairs))
        gradient = self._gradient(found.gradient)
        return SparseEvaluation(found.value.item(), gradient, local, moments, found)

    def _patterns_of_block(self, k: str, j: str) -> tuple[np.ndarray, np.ndarray]:
        """The two predictors' patterns at each value of their block of the curvature."""
        own = np.arange(len(self.patterns[k]), dtype=np.int32)
        return own, own if self.patterns[k] is self.patterns[j] else 0 * own

    def _assembled(self, local_precision: np.ndarray, blocks: dict[Block, Tensor]) -> Curvature:
        """The curvature in the variables, from blocks of that in the predictors."""
        pairs, size = len(self.variables.pairs), len(self.variables.weights)
        cross = [sparse.csr_array((pairs, size))] * len(self.local)
        shared = sparse.csr_array((size, size))
        for (k, j), block in blocks.items():
            if j not in self.designs:
                continue
            values, (left, right) = block.cpu().numpy(), self._patterns_of_block(k, j)
            design = self.designs[j]
            if k in self.local:
                pair = self.pair[k].cpu().numpy().astype(np.int32).take(left)
                part = sparse.csr_array((values, (pair, right)), (pairs, design.shape[0])) @ design
                before = cross[self.local[k]]
                cross[self.local[k]] = before + part if before.nnz else part
            if k in self.designs and k == j:
                shared = shared + weighted_square(design, values)
            elif k in self.designs:
                shape = self.designs[k].shape[0], design.shape[0]
                between = sparse.csr_array((values, (left, right)), shape)
                part = self.designs[k].T @ (between @ design)
                shared = shared + part + part.T
        return Curvature(local_precision, tuple(cross), shared)

    def exposure(self) -> np.ndarray:
        shown = self.rows.columns.get("count", self.repeats)
        return self.variables.weights.exposure(self.predictors, self.rows, shown)


def _reads(predictor: LinearPredictor) -> frozenset[str]:
    names = frozenset(name for term in predictor.direct_terms for name in term.reads)
    return names | {"pair"} if predictor.local else names
