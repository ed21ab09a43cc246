"""One pass over a chunk: from the guide's means and variances to the likelihood's derivatives."""

import copy
from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from bayesclick.data.rows import Rows
from bayesclick.inference.contexts import contexts
from bayesclick.inference.derivatives import Derivatives, differentiate
from bayesclick.inference.evidence import Curvature, scale_rows
from bayesclick.inference.program import Program
from bayesclick.inference.unknowns import Unknowns

NUDGE = 0.02  # a finite difference in a score: well above float32's noise, and short of any bend

Scores = dict[str, tuple[Tensor, Tensor]]
"""For each head, its mean in each context, and the standard deviation with a random sign."""


class Pass(NamedTuple):
    """What a pass found. `gradient` is a point, and `own` is each pair's curvature."""

    scores: Scores
    derivatives: Derivatives
    gradient: np.ndarray
    own: np.ndarray


def _coins(contexts: Rows, rng: np.random.Generator) -> np.ndarray:
    """Random bits that depend on the context alone, and not on which batch or shard holds it."""
    mixers = rng.integers(2**63, size=2, dtype=np.uint64) * 2 + 1
    state = (contexts.keys.astype(np.uint64) + 1).take(contexts.columns["pair"])
    for name, mixer in zip(("rank", "last_click"), mixers, strict=True):
        state *= mixer
        state ^= state >> 29
        if name in contexts.columns:
            state += contexts.columns[name].astype(np.uint64)
    return (state * mixers[0] >> 32).astype(np.uint32)


class Sweep:
    """A chunk, prepared so that each pass over it is cheap."""

    def __init__(
        self,
        model: Program,
        rows: Rows,
        unknowns: Unknowns,
        rng: np.random.Generator,
        device: torch.device,
    ) -> None:
        self.model, self.unknowns, self.device = model, unknowns, device
        # Broader heads last: a cross term is exact when taken along the broader of its two heads.
        self.heads = tuple(sorted(unknowns.heads, key=lambda head: (not head.local, head.constant)))
        places = np.searchsorted(unknowns.pairs.keys, rows.keys)
        shown = unknowns.pairs.counts[0, places]
        self.contexts, self.batches = contexts(model, self.heads, rows, shown, device)
        count = len(self.contexts)
        self.pair = places[self.contexts.columns["pair"]]
        self.local = {head.name: k for k, head in enumerate(unknowns.local_heads)}
        self.designs, self.signs = {}, {}
        coins = _coins(self.contexts, rng)
        for bit, head in enumerate(self.heads):
            size = 1 if head.constant else count
            bits = rng.integers(2**32, size=1) if head.constant else coins
            self.signs[head.name] = self._tensor((bits >> bit % 32 & 1).astype(np.int8) * 2 - 1)
            if head.direct_terms:
                self.designs[head.name] = unknowns.weights.design(
                    head, head.direct_terms, rows, self.contexts.column, size
                )
        self._squared = {name: design.power(2) for name, design in self.designs.items()}
        self._add_parts()

    def at_contexts(self, by_pair: np.ndarray) -> Tensor:
        return self._tensor(by_pair.take(self.pair))

    def _add_parts(self) -> None:
        heads = [head for head in self.heads if head.part_terms and not head.local]
        moments = {head.name: self.unknowns.part_moments(head, self.contexts) for head in heads}
        self.offsets = {name: self._tensor(values[0]) for name, values in moments.items()}

    def of(self, unknowns: Unknowns) -> "Sweep":
        """The same chunk, for the same unknowns with other parts."""
        sweep = copy.copy(self)
        sweep.unknowns = unknowns
        sweep._add_parts()
        return sweep

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device, torch.float32)

    def _scores_of(
        self, name: str, point: np.ndarray, designs: dict[str, sparse.csr_array]
    ) -> Tensor:
        totals, shared = self.unknowns.split(point)
        parts = [totals[self.local[name]].take(self.pair)] if name in self.local else []
        if name in designs:
            parts.append(designs[name] @ shared)
        return self._tensor(sum(parts[1:], parts[0]))

    def _by_pair(self, values: Tensor) -> np.ndarray:
        return np.bincount(self.pair, values.cpu().numpy(), len(self.unknowns.pairs))

    def _visit(self, scores: Scores, wanted: Collection[tuple[str, str]] = ()) -> Derivatives:
        """Every batch's derivatives, gathered by context."""
        zeros = {name: torch.zeros_like(mean) for name, (mean, _) in scores.items()}
        total = Derivatives(
            torch.zeros((), dtype=torch.float64, device=self.device),
            zeros,
            {(k, j): zeros[k].clone() for k, j in wanted},
        )
        for batch in self.batches:
            spans = {h.name: slice(1) if h.constant else batch.contexts for h in self.heads}
            draws = {
                k: m[spans[k]].addcmul(d[spans[k]], batch.rule.nodes)
                for k, (m, d) in scores.items()
            }
            found = differentiate(self.model, self.heads, batch, draws, wanted)
            total.expected.add_(found.expected)
            for name, values in found.slope.items():
                total.slope[name][spans[name]].add_(values)
            for key, values in found.curvature.items():
                total.curvature[key][spans[key[0]]].add_(values)
        return total

    def _gradient(self, slope: dict[str, Tensor]) -> np.ndarray:
        shared = np.zeros(len(self.unknowns.weights))
        for name, design in self.designs.items():
            shared += design.T @ slope[name].cpu().numpy()
        return np.concatenate([*(self._by_pair(slope[name]) for name in self.local), shared])

    @cached_property
    def _all_blocks(self) -> list[tuple[str, str]]:
        """Each head's own curvature, and its cross terms with the heads that are not local.

        Where results are coupled, a cross term is summed over the page, which is right only if the
        other head has the same weight throughout.
        """
        coupled = self.model.coupling == "page"
        return [
            (head.name, other.name)
            for i, head in enumerate(self.heads)
            for other in self.heads[i:]
            if other is head or (other.constant if coupled else not other.local)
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
        own = np.array([self._by_pair(found.curvature[key]) for key in wanted])
        own = own.reshape(len(wanted), len(self.unknowns.pairs))
        return Pass(scores, found, self._gradient(found.slope), own)

    def _blocks(self, last: Pass) -> dict[tuple[str, str], Tensor]:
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

    @cached_property
    def _pair_sums(self) -> sparse.csr_array:
        count = len(self.pair)
        cells = (np.ones(count), self.pair, np.arange(count + 1))
        return sparse.csc_array(cells, (len(self.unknowns.pairs), count)).tocsr()

    def curvature(self, last: Pass) -> Curvature:
        """The full curvature at the point of an earlier pass."""
        pairs, size = len(self.unknowns.pairs), len(self.unknowns.weights)
        cross = [sparse.csr_array((pairs, size))] * len(self.local)
        shared = sparse.csr_array((size, size))
        for (k, j), block in self._blocks(last).items():
            if j not in self.designs:
                continue
            values, right = block.cpu().numpy(), self.designs[j]
            if right.shape[0] != len(values):  # a constant head
                right = right[np.zeros(len(values), np.int32)]
            right = scale_rows(right, values)
            if k in self.local:
                cross[self.local[k]] = cross[self.local[k]] + self._pair_sums @ right
            if k in self.designs:
                product = sparse.csr_array(self.designs[k].T @ right)
                shared = shared + (product if k == j else product + product.T)
        return Curvature(last.own, tuple(cross), shared)

    def nudge(self, direction: np.ndarray) -> float:
        """How far to go along a direction for a finite difference."""
        return NUDGE / max(self.unknowns.team.gather(np.abs(direction).max()))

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
        shown = self.contexts.columns.get("count", np.ones(len(self.contexts)))
        total = np.zeros((2, len(self.unknowns.weights)))
        for name, design in self.designs.items():
            counts = shown if design.shape[0] == len(shown) else shown.sum(keepdims=True)
            total += design.T @ counts, self._squared[name].T @ counts
        return total
