"""The natural-gradient iteration: steps against one chunk and the quadratic that came before it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from bayesclick.inference.evidence import Curvature, Pairs
from bayesclick.inference.local import Tier
from bayesclick.inference.newton import System
from bayesclick.inference.ridges import mended, overlaps, stiffened
from bayesclick.inference.scales import Scales
from bayesclick.inference.secants import Secants
from bayesclick.inference.sweep import Pass
from bayesclick.inference.unknowns import Precisions, dot

logger = logging.getLogger(__name__)

MOST_PASSES = 200
TOLERANCE = 0.04  # the typical remaining step, in posterior standard deviations
_STEP_LIMIT = 1.0  # no score moves further in one step
_STALE = 0.15  # how far scores may drift before the cross terms are taken again
_NEARBY = 0.2  # a longer step says little of the curvature where it ends
_GUESSED_CURVATURE = 0.15  # of one impression, before the first pass has measured it
_FURTHEST_PEAK = 10.0
_ELBO_NOISE = 1e-5  # quadrature makes the variances settle a little off the ELBO's own peak
_PATIENCE, _STALL = 15, 1e-4  # after this many steps, the least that four must move the ELBO
_MOST_RETREATS = 3
_DAMPING = 0.6
_RELAXATION = 0.8  # a variance moves this far to its target; all the way, it can oscillate


class Quadratic(NamedTuple):
    slope: np.ndarray
    curvature: Curvature


@dataclass(frozen=True)
class State:
    """A Gaussian guide: its means, the curvature that gives its variances, and its prior."""

    point: np.ndarray
    own: np.ndarray
    diagonal: np.ndarray
    precisions: Precisions


class Settled(NamedTuple):
    """`gradient` and `curvature` are the chunk's own, at `anchor`; `state` is one step further."""

    state: State
    anchor: np.ndarray
    gradient: np.ndarray
    curvature: Curvature
    system: System
    elbo: list[float]
    converged: bool


def _stalled(elbos: list[float]) -> bool:
    """Scores that explain the same thing, as the GCM's do, can drift on with nothing to gain."""
    return len(elbos) > _PATIENCE and float(np.ptp(elbos[-5:])) < _STALL * abs(elbos[-1])


class Settler:
    """Raises the ELBO of a chunk, with `old` standing for the chunks before it."""

    def __init__(self, sweep: Any, old: Quadratic, learn_scales: bool) -> None:
        self.sweep, self.old, self.unknowns = sweep, old, sweep.unknowns
        self.team = self.unknowns.team
        self.learned = self.unknowns.learned if learn_scales else ()
        self.old_diagonal = self.team.sum(old.curvature.shared.diagonal())
        self.local_size = old.curvature.own.size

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
        if self.old.slope.any():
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

    def _own(self, found: Pass) -> np.ndarray:
        # A skip's curvature can be negative. A pair's evidence in all must have a peak, or a
        # later chunk could follow its slope without end.
        slope = self.unknowns.split(found.gradient)[0]
        return np.maximum(self.old.curvature.own + found.own, np.abs(slope) / _FURTHEST_PEAK)

    def curvature(self, found: Pass) -> Curvature:
        """The chunk's own curvature."""
        return replace(self.sweep.curvature(found), own=self._own(found) - self.old.curvature.own)

    def damped(self, total: Curvature, gradient: np.ndarray, precisions: Precisions) -> System:
        """The system for a step.

        Curvature is least to be trusted where the gradient is large, so the gradient's size is
        added to it. That bounds each step, and vanishes at the optimum.
        """
        local, shared = self.unknowns.split(np.abs(gradient) * _DAMPING)
        added = sparse.diags_array(shared / self.team.size, format="csr")
        damped = Curvature(total.own + local, total.cross, total.shared + added)
        system = System(self.unknowns, damped, precisions)
        system.restrain(gradient, _STEP_LIMIT / 2)
        return system

    def _inner(self, a: np.ndarray, b: np.ndarray) -> float:
        n = self.local_size
        return self.team.sum(np.array([dot(a[:n], b[:n])])).item() + dot(a[n:], b[n:])

    def _typical(self, values: np.ndarray) -> float:
        """The root mean square of the pairs' part, or of the weights' if that is larger."""
        local, shared = values[: self.local_size], values[self.local_size :]
        squares, count = self.team.sum(np.array([dot(local, local), len(local)]))
        return max(squares / max(count, 1), dot(shared, shared) / max(len(shared), 1)) ** 0.5

    def _moved(self, state: State, move: np.ndarray) -> State:
        step, rescale = np.split(move, [len(state.point)])
        factors = zip(self.learned, np.exp(rescale.astype(float)).tolist(), strict=True)
        precisions = {table: state.precisions[table] * factor for table, factor in factors}
        return replace(state, point=state.point + step, precisions=state.precisions | precisions)

    def _bounded(self, step: np.ndarray) -> np.ndarray:
        """The step, shortened as a whole if the few weights or the scales would go too far."""
        shared = step[self.local_size :]
        leading = np.r_[shared[self.unknowns.weights.few], shared[len(self.unknowns.weights) :]]
        step = step * min(1.0, _STEP_LIMIT / float(np.abs(leading).max(initial=1e-30)))
        return step.clip(-_STEP_LIMIT, _STEP_LIMIT, out=step)

    def _size(self, step: np.ndarray, tiers: list[Tier], system: System, scales: Scales) -> float:
        """How far the step goes, in posterior standard deviations."""
        variance = np.concatenate([*(tier.slack for tier in tiers), system.variance])
        means, rescale = np.split(step, [len(variance)])
        means = means / np.sqrt(variance)
        few = np.abs(means[self.local_size + self.unknowns.weights.few]).max(initial=0)
        # A scale has settled when it moves little beside its own uncertainty, or beside a score.
        rescale = np.abs(rescale) * np.minimum(np.sqrt(scales.information) / 5, 4 * scales.values)
        return float(max(self._typical(means), few / 8, rescale.max(initial=0)))

    def run(
        self, state: State, passes: int, tolerance: float, tick: Callable[[], object]
    ) -> Settled:
        secants, elbos = Secants(self._inner), list[float]()
        drift, retreats, accepted = np.inf, 0, state
        move = slope = np.zeros(0)
        coupled = self.sweep.model.coupling == "page"
        unmeasured = coupled and any(
            h.name not in state.precisions for h in self.unknowns.local_heads
        )
        for count in range(1, passes + 1):
            # A dense weight may multiply a large sum, so there a small drift says nothing.
            stale = drift > _STALE or count == passes or self.sweep.model.coupling == "dense"
            elbo, gradient, found = self.evaluate(state, stale)
            tick()
            if elbos and count < passes and retreats < _MOST_RETREATS:
                share = self._retreat(
                    elbo - min(elbos[-2:]) + _ELBO_NOISE * abs(elbo), move, slope, gradient
                )
                if share < 1:
                    logger.debug("pass %d: the ELBO fell to %.2f", count, elbo)
                    move, retreats = move * share, retreats + 1
                    state = self._moved(accepted, move)
                    continue
            elbos.append(elbo)
            travelled = self._typical(move[: len(gradient)]) if len(move) else np.inf
            own = self._own(found)
            state = replace(
                state, own=own if count < 3 else state.own + _RELAXATION * (own - state.own)
            )
            if stale:
                curvature = self.curvature(found)
                total = self.old.curvature + curvature
                system, drift = self.damped(total, gradient, state.precisions), 0.0
                diagonal = self.team.sum(total.shared.diagonal()).clip(0)
                state = replace(state, diagonal=np.maximum(diagonal, state.diagonal / 2))

            if unmeasured and count > 2 and travelled < _NEARBY:
                tiers, unmeasured = self.unknowns.tiers(state.own, state.precisions), False
                measured = overlaps(self.sweep, found, tiers)
                state = replace(state, precisions=state.precisions | measured)

            tiers = self.unknowns.tiers(state.own, state.precisions)
            scales = Scales(
                self.unknowns, self.learned, state.point, tiers, state.precisions, system.variance
            )
            before, slope = slope, np.r_[gradient, scales.gradient]
            if travelled < _NEARBY and retreats < 2:
                secants.remember(move, before, slope)
            else:
                secants.pairs.clear()
            if travelled < _NEARBY or count == passes or count > 8:
                step = secants.step(slope, partial(scales.solve, system))
            else:  # scales would absorb an error in the means
                step = np.r_[system.solve(gradient), 0 * scales.gradient]
            size, move, retreats = self._size(step, tiers, system, scales), self._bounded(step), 0
            logger.debug("pass %d: ELBO %.2f, step %.3f, cross terms %s", count, elbo, size, stale)
            converged = travelled < _NEARBY and (size < tolerance or _stalled(elbos))
            if converged or count == passes:
                break
            drift += (
                self._typical(move[: len(gradient)])
                + np.abs(move[len(gradient) :]).max(initial=0) / 8
            )
            accepted, state = state, self._moved(state, move)

        curvature, last = curvature if stale else self.curvature(found), self._moved(state, move)
        system = System(self.unknowns, self.old.curvature + curvature, last.precisions)
        curvature, added, step = mended(self.sweep, found, curvature, system)
        last = replace(last, point=last.point + step.clip(-_STEP_LIMIT, _STEP_LIMIT))
        # Evidence that curved the wrong way would let later chunks run off along that direction.
        curvature = curvature.plus(self.unknowns.weights.few, system.deficit() / self.team.size)
        settled = (last, state.point, found.gradient + added, curvature, system)
        return Settled(*settled, elbos, bool(converged))

    def _retreat(
        self, gain: float, move: np.ndarray, slope: np.ndarray, after: np.ndarray
    ) -> float:
        """The share of a move to take instead; 1 to accept it.

        The variances change too, so a small loss alone does not show that the means overshot.
        """
        if gain >= 0:
            return 1.0
        move, slope = move[: len(after)], slope[: len(after)]
        rising, falling = self._inner(move, slope), -self._inner(move, after)
        if not np.isfinite(gain + falling):
            return 0.1
        if falling > abs(rising) / 2:
            return float(np.clip(rising / (abs(rising) + falling), 0.1, 0.6))
        return 0.3 if -gain > 2 * abs(rising) > 50 else 1.0
