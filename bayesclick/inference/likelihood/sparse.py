"""One pass over a chunk: from the guide's means and variances to the likelihood's derivatives."""

import copy
from collections.abc import Collection
from functools import cached_property, reduce
from operator import add
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from bayesclick.data.encoded import EncodedLog
from bayesclick.inference.guide.sites import Curvature
from bayesclick.inference.guide.variables import Variables
from bayesclick.inference.guide.weights import weighted_square
from bayesclick.inference.likelihood.batching import Layout
from bayesclick.inference.likelihood.derivatives import Block, Derivatives, differentiate
from bayesclick.inference.program.base import Program

NUDGE = 0.02  # a finite difference in a score: well above float32's noise, and short of any bend

Scores = dict[str, tuple[Tensor, Tensor]]
"""For each head, its mean in each context, and the standard deviation with a random sign."""


class Pass(NamedTuple):
    """What a pass found. `gradient` is a point, and `own` is each pair's curvature."""

    scores: Scores
    derivatives: Derivatives
    gradient: np.ndarray
    local_precision: np.ndarray


def _coins(contexts: EncodedLog, mixers: np.ndarray) -> np.ndarray:
    """Random bits that depend on the context alone, and not on which batch or shard holds it."""
    columns, state = contexts.columns, np.ones(len(contexts), np.uint64)
    if "pair" in columns:
        state += contexts.keys.astype(np.uint64).take(columns["pair"])
    for name, mixer in zip(("rank", "last_click"), mixers, strict=True):
        state *= mixer
        state ^= state >> 29
        if name in columns:
            state += columns[name].astype(np.uint64)
    return (state * mixers[0] >> 32).astype(np.uint32)


class Sweep:
    """A chunk, prepared so that each pass over it is cheap."""

    def __init__(
        self,
        model: Program,
        rows: EncodedLog,
        variables: Variables,
        rng: np.random.Generator,
        device: torch.device,
    ) -> None:
        self.model, self.variables, self.device = model, variables, device
        # Broader heads last: a cross term is exact when taken along the broader of its two heads.
        self.predictors = tuple(
            sorted(
                variables.predictors,
                key=lambda predictor: (not predictor.local, predictor.constant),
            )
        )
        places = np.searchsorted(variables.pairs.keys, rows.keys)
        self.layout = Layout(
            model, self.predictors, rows, variables.pairs.counts[0, places], device
        )
        self.local = {predictor.name: k for k, predictor in enumerate(variables.local_predictors)}
        self.pair, self.designs, self.signs = {}, {}, {}
        mixers = rng.integers(2**63, size=2, dtype=np.uint64) * 2 + 1
        for bit, predictor in enumerate(self.predictors):
            contexts = self.layout.contexts[predictor.name]
            coins = (_coins(contexts, mixers) >> bit % 32 & 1).astype(np.int8)
            self.signs[predictor.name] = self._tensor(coins * 2 - 1)
            if predictor.local:
                self.pair[predictor.name] = torch.from_numpy(places[contexts.columns["pair"]]).to(
                    device
                )
            if predictor.direct_terms:
                self.designs[predictor.name] = variables.weights.design(
                    predictor, predictor.direct_terms, rows, contexts.column, len(contexts)
                )
        self._squared = {name: design.power(2) for name, design in self.designs.items()}
        self._add_parts()

    def at_contexts(self, predictor: str, by_pair: np.ndarray) -> Tensor:
        return self._tensor(by_pair).index_select(0, self.pair[predictor])

    def _add_parts(self) -> None:
        self.offsets = {
            predictor.name: self._tensor(
                self.variables.component_moments(predictor, self.layout.rows)[0]
            )
            for predictor in self.predictors
            if predictor.component_terms and not predictor.local
        }

    def of(self, variables: Variables) -> "Sweep":
        """The same chunk, for the same unknowns with other parts."""
        sweep = copy.copy(self)
        sweep.variables = variables
        sweep._add_parts()
        return sweep

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device, torch.float32)

    def _scores_of(
        self, name: str, point: np.ndarray, designs: dict[str, sparse.csr_array]
    ) -> Tensor:
        totals, shared = self.variables.split(point)
        parts = [self.at_contexts(name, totals[self.local[name]])] if name in self.local else []
        if name in designs:
            parts.append(self._tensor(designs[name] @ shared))
        return reduce(add, parts) if parts else torch.zeros_like(self.signs[name])

    def _by_pair(self, predictor: str, values: Tensor) -> np.ndarray:
        sums = values.new_zeros(len(self.variables.pairs))
        return sums.scatter_add_(0, self.pair[predictor], values).cpu().numpy()

    def _visit(self, scores: Scores, wanted: Collection[Block] = ()) -> Derivatives:
        """Every batch's derivatives, joined."""
        found = []
        for batch in self.layout.batches:
            draws = {}
            for name, (mean, offset) in scores.items():
                span = batch.reach[name].contexts
                draws[name] = mean[span].addcmul(offset[span], batch.rule.nodes)
            found.append(differentiate(self.model, self.predictors, batch, draws, wanted))
        none = torch.zeros(0, device=self.device)  # a shard may have no pages
        return Derivatives(
            sum((each.expected for each in found), none.sum().double()),
            {name: torch.cat([none, *(each.slope[name] for each in found)]) for name in scores},
            {key: torch.cat([none, *(each.curvature[key] for each in found)]) for key in wanted},
        )

    def _gradient(self, slope: dict[str, Tensor]) -> np.ndarray:
        shared = np.zeros(len(self.variables.weights))
        for name, design in self.designs.items():
            shared += design.T @ slope[name].cpu().numpy()
        return np.concatenate([*(self._by_pair(name, slope[name]) for name in self.local), shared])

    @cached_property
    def _all_blocks(self) -> list[Block]:
        """Each head's own curvature, and its cross terms with the heads that are not local.

        Where results are coupled, a cross term is summed over the page, which is right only if the
        other head has the same weight throughout.
        """
        coupled = self.model.coupling == "page"
        return [
            (predictor.name, other.name)
            for i, predictor in enumerate(self.predictors)
            for other in self.predictors[i:]
            if other is predictor or (other.constant if coupled else not other.local)
        ]

    def __call__(self, point: np.ndarray, variance: np.ndarray, thorough: bool = False) -> Pass:
        """One pass. `thorough` also takes the cross terms along, where that costs little."""
        scores = {
            name: (
                self._scores_of(name, point, self.designs),
                self._scores_of(name, variance, self._squared).sqrt_().mul_(sign),
            )
            for name, sign in self.signs.items()
        }
        for name, offset in self.offsets.items():
            scores[name][0].add_(offset)
        wanted = [(name, name) for name in self.local]
        along = thorough and self.model.coupling != "page"
        found = self._visit(scores, self._all_blocks if along else wanted)
        own = np.array([self._by_pair(k, found.curvature[k, k]) for k in self.local], float)
        own = own.reshape(len(wanted), len(self.variables.pairs))
        return Pass(scores, found, self._gradient(found.slope), own)

    def _blocks(self, last: Pass) -> dict[Block, Tensor]:
        blocks = dict(last.derivatives.curvature)
        missing = [key for key in self._all_blocks if key not in blocks]
        if self.model.coupling != "page":
            return blocks | (self._visit(last.scores, missing).curvature if missing else {})
        # A weight that a page's results share has cross terms among them: move it in all at once.
        for j in dict.fromkeys(j for _, j in missing):
            mean, offset = last.scores[j]
            moved = self._visit(last.scores | {j: (mean + NUDGE, offset)}).slope
            for k in (k for k, other in missing if other == j):
                blocks[k, j] = (last.derivatives.slope[k] - moved[k]) / NUDGE
        return blocks

    def curvature(self, last: Pass) -> Curvature:
        """The full curvature at the point of an earlier pass."""
        pairs, size = len(self.variables.pairs), len(self.variables.weights)
        cross = [sparse.csr_array((pairs, size))] * len(self.local)
        shared = sparse.csr_array((size, size))
        for (k, j), block in self._blocks(last).items():
            if j not in self.designs:
                continue
            values, (left, right) = block.cpu().numpy(), self.layout.meeting(k, j)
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
                part = self.designs[k].T @ (
                    sparse.csr_array((values, (left, right)), shape) @ design
                )
                shared = shared + part + part.T
        return Curvature(last.local_precision, tuple(cross), shared)

    def nudge(self, direction: np.ndarray) -> float:
        """How far to go along a direction for a finite difference."""
        return NUDGE / max(self.variables.collective.all_gather(np.abs(direction).max()))

    def shifted(self, scores: Scores, step: np.ndarray) -> Scores:
        return {
            name: (mean + self._scores_of(name, step, self.designs), offset)
            for name, (mean, offset) in scores.items()
        }

    def along(self, last: Pass, direction: np.ndarray) -> np.ndarray:
        """The exact curvature times a direction, with every cross term between pairs."""
        step = self.nudge(direction)
        moved = self._visit(self.shifted(last.scores, step * direction))
        return (last.gradient - self._gradient(moved.slope)) / step

    def exposure(self) -> np.ndarray:
        """[2, weight]: each weight's multiplier, and its square, summed over impressions."""
        rows, shown = self.layout.rows, self.layout.repeats
        return self.variables.weights.exposure(
            self.predictors, rows, rows.columns.get("count", shown)
        )
