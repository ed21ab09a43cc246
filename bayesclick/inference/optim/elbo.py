"""The ELBO of one chunk, with a quadratic standing for the chunks before it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayesclick.inference.guide.sites import Curvature, Pairs, Quadratic
from bayesclick.inference.guide.variables import Precisions, dot
from bayesclick.inference.likelihood.sparse import Pass
from bayesclick.inference.optim.chain_corrections import stiffened

_GUESSED_CURVATURE = 0.15  # of one impression, before the first pass has measured it
_FURTHEST_PEAK = 10.0


@dataclass(frozen=True)
class State:
    """A Gaussian guide: its means, the curvature that gives its variances, and its prior."""

    point: np.ndarray
    own: np.ndarray
    diagonal: np.ndarray
    precisions: Precisions


class Objective:
    """`sweep` passes over the chunk, and `old` is the earlier evidence."""

    def __init__(self, sweep: Any, old: Quadratic) -> None:
        self.sweep, self.old, self.unknowns = sweep, old, sweep.unknowns
        self.team = self.unknowns.team
        self.old_diagonal = self.team.sum(old.curvature.shared.diagonal())
        self.local_size = old.curvature.own.size
        self._has_past = bool(old.slope.any())

    def first_state(
        self,
        point: np.ndarray,
        precisions: Precisions,
        shown: np.ndarray,
        exposure: np.ndarray,
        earlier: Pairs,
    ) -> State:
        """Until a pass measures it, an impression is taken to weigh as those in `earlier` did."""
        *evidence, count = self.team.sum(np.r_[earlier.own.sum(1), earlier.counts[0].sum()])
        each = (np.array(evidence) + 100 * _GUESSED_CURVATURE) / (count + 100)
        own = self.old.curvature.own + each[:, None] * shown
        diagonal = self.old_diagonal.clip(0) + _GUESSED_CURVATURE * exposure
        return State(point, own, diagonal, precisions)

    def evaluate(self, state: State, thorough: bool) -> tuple[float, np.ndarray, Pass]:
        """One pass: the ELBO, and its gradient in the means."""
        unknowns, point = self.unknowns, state.point
        tiers = unknowns.tiers(state.own, state.precisions)
        prior = unknowns.shared_precision(state.precisions)
        shared_variance = 1 / (prior + state.diagonal)
        variance = np.concatenate([*(tier.variance for tier in tiers), shared_variance])
        found = stiffened(self.sweep(point, variance, thorough), unknowns, state.precisions)

        value, gradient = unknowns.local_prior(point, tiers)
        gradient += found.gradient
        if self._has_past:
            old_gradient = self.old.slope - self.old.curvature @ point
            value += dot(self.old.slope + old_gradient, point) / 2
            gradient += old_gradient
        # The traces of the prior and of the old evidence, against the entropy.
        fresh = (state.own - self.old.curvature.own).ravel()
        value += (dot(fresh, variance[: fresh.size]) + sum(t.log_narrowing() for t in tiers)) / 2
        sums = self.team.sum(
            np.r_[gradient[fresh.size :], value + found.derivatives.expected.item()]
        )

        offset = point[fresh.size :] - unknowns.weights.prior_mean
        gradient[fresh.size :] = sums[:-1] - prior * offset
        shared = (state.diagonal - self.old_diagonal) * shared_variance - prior * offset**2
        shared += np.log(prior * shared_variance)
        return sums[-1] + shared.sum() / 2 + unknowns.hyperprior(state.precisions), gradient, found

    def own(self, found: Pass) -> np.ndarray:
        """Each pair's curvature in all."""
        # A skip's curvature can be negative. A pair's evidence in all must have a peak, or a
        # later chunk could follow its slope without end.
        slope = self.unknowns.split(found.gradient)[0]
        return np.maximum(self.old.curvature.own + found.own, np.abs(slope) / _FURTHEST_PEAK)

    def curvature(self, found: Pass) -> Curvature:
        """The chunk's own curvature."""
        return replace(self.sweep.curvature(found), own=self.own(found) - self.old.curvature.own)

    def inner(self, a: np.ndarray, b: np.ndarray) -> float:
        n = self.local_size
        return self.team.sum(np.array([dot(a[:n], b[:n])])).item() + dot(a[n:], b[n:])

    def typical(self, values: np.ndarray) -> float:
        """The root mean square of the pairs' part, or of the weights' if that is larger."""
        local, shared = values[: self.local_size], values[self.local_size :]
        squares, count = self.team.sum(np.array([dot(local, local), len(local)]))
        return max(squares / max(count, 1), dot(shared, shared) / max(len(shared), 1)) ** 0.5
