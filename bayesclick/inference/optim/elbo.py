"""The ELBO of one chunk, with a quadratic standing for the chunks before it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayesclick.inference.guide.sites import Curvature, GaussianSites, PairSites
from bayesclick.inference.guide.variables import Precisions, dot
from bayesclick.inference.likelihood.sparse import Pass
from bayesclick.inference.optim.chain_corrections import stiffened

_GUESSED_CURVATURE = 0.15  # of one impression, before the first pass has measured it
_FURTHEST_PEAK = 10.0


@dataclass(frozen=True)
class State:
    """A Gaussian guide: its means, the curvature that gives its variances, and its prior."""

    point: np.ndarray
    local_precision: np.ndarray
    diagonal: np.ndarray
    precisions: Precisions


class Objective:
    """`sweep` passes over the chunk, and `old` is the earlier evidence."""

    def __init__(self, sweep: Any, old: GaussianSites) -> None:
        self.sweep, self.old, self.variables = sweep, old, sweep.variables
        self.collective = self.variables.collective
        self.old_diagonal = self.collective.all_reduce(old.curvature.shared.diagonal())
        self.local_size = old.curvature.local_precision.size
        self._has_past = bool(old.precision_mean.any())

    def first_state(
        self,
        point: np.ndarray,
        precisions: Precisions,
        shown: np.ndarray,
        exposure: np.ndarray,
        earlier: PairSites,
    ) -> State:
        """Until a pass measures it, an impression is taken to weigh as those in `earlier` did."""
        *evidence, count = self.collective.all_reduce(
            np.r_[earlier.local_precision.sum(1), earlier.counts[0].sum()]
        )
        each = (np.array(evidence) + 100 * _GUESSED_CURVATURE) / (count + 100)
        own = self.old.curvature.local_precision + each[:, None] * shown
        diagonal = self.old_diagonal.clip(0) + _GUESSED_CURVATURE * exposure
        return State(point, own, diagonal, precisions)

    def evaluate(self, state: State, thorough: bool) -> tuple[float, np.ndarray, Pass]:
        """One pass: the ELBO, and its gradient in the means."""
        variables, point = self.variables, state.point
        local_blocks = variables.local_blocks(state.local_precision, state.precisions)
        prior = variables.shared_precision(state.precisions)
        shared_variance = 1 / (prior + state.diagonal)
        variance = np.concatenate(
            [*(local_block.variance for local_block in local_blocks), shared_variance]
        )
        found = stiffened(self.sweep(point, variance, thorough), variables, state.precisions)

        value, gradient = variables.local_prior(point, local_blocks)
        gradient += found.gradient
        if self._has_past:
            old_gradient = self.old.precision_mean - self.old.curvature @ point
            value += dot(self.old.precision_mean + old_gradient, point) / 2
            gradient += old_gradient
        # The traces of the prior and of the old evidence, against the entropy.
        fresh = (state.local_precision - self.old.curvature.local_precision).ravel()
        value += (
            dot(fresh, variance[: fresh.size]) + sum(t.log_narrowing() for t in local_blocks)
        ) / 2
        sums = self.collective.all_reduce(
            np.r_[gradient[fresh.size :], value + found.derivatives.expected.item()]
        )

        offset = point[fresh.size :] - variables.weights.prior_mean
        gradient[fresh.size :] = sums[:-1] - prior * offset
        shared = (state.diagonal - self.old_diagonal) * shared_variance - prior * offset**2
        shared += np.log(prior * shared_variance)
        return sums[-1] + shared.sum() / 2 + variables.hyperprior(state.precisions), gradient, found

    def local_precision(self, found: Pass) -> np.ndarray:
        """Each pair's curvature in all."""
        # A skip's curvature can be negative. A pair's evidence in all must have a peak, or a
        # later chunk could follow its slope without end.
        slope = self.variables.split(found.gradient)[0]
        return np.maximum(
            self.old.curvature.local_precision + found.local_precision,
            np.abs(slope) / _FURTHEST_PEAK,
        )

    def curvature(self, found: Pass) -> Curvature:
        """The chunk's own curvature."""
        return replace(
            self.sweep.curvature(found),
            local_precision=self.local_precision(found) - self.old.curvature.local_precision,
        )

    def inner(self, a: np.ndarray, b: np.ndarray) -> float:
        n = self.local_size
        return self.collective.all_reduce(np.array([dot(a[:n], b[:n])])).item() + dot(a[n:], b[n:])

    def typical(self, values: np.ndarray) -> float:
        """The root mean square of the pairs' part, or of the weights' if that is larger."""
        local, shared = values[: self.local_size], values[self.local_size :]
        squares, count = self.collective.all_reduce(np.array([dot(local, local), len(local)]))
        return max(squares / max(count, 1), dot(shared, shared) / max(len(shared), 1)) ** 0.5
