"""The natural-gradient iteration that raises one chunk's ELBO."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from bayesclick.inference.guide.local import LocalBlock
from bayesclick.inference.guide.sites import Curvature, GaussianSites
from bayesclick.inference.likelihood.sparse import Pass
from bayesclick.inference.optim.chain_corrections import all_mended, mended, overlaps
from bayesclick.inference.optim.elbo import Objective, State
from bayesclick.inference.optim.hyperparameters import Hyperparameters
from bayesclick.inference.optim.lbfgs import LBFGS
from bayesclick.inference.optim.newton import NewtonSystem

logger = logging.getLogger(__name__)

_STEP_LIMIT = 1.0  # no score moves further in one step
# How far scores may drift before the cross terms are taken again. A warm start needs them less.
_STALE, _STALE_IF_WARM = 0.15, 0.25
_NEARBY = 0.2  # a longer step says little of the curvature where it ends
_ELBO_NOISE = 1e-5  # quadrature makes the variances settle a little off the ELBO's own peak
_PATIENCE, _STALL = 15, 1e-4  # after this many steps, the least that four must move the ELBO
_MOST_RETREATS = 3
_DAMPING = 0.6
_RELAXATION = 0.8  # a variance moves this far to its target; all the way, it can oscillate


class Settled(NamedTuple):
    """`gradient` and `curvature` are the chunk's own, at `anchor`; `state` is one step further."""

    state: State
    expansion_point: np.ndarray
    gradient: np.ndarray
    curvature: Curvature
    system: NewtonSystem
    elbo: list[float]
    converged: bool


class Settler(Objective):
    """Climbs to the ELBO's peak. If `warm`, the shared weights start near it."""

    def __init__(
        self, sweep: Any, old: GaussianSites, learn_scales: bool, warm: bool = False
    ) -> None:
        super().__init__(sweep, old)
        self.learned = self.variables.learned if learn_scales else ()
        self.warm = warm and bool(self.variables.local_predictors)

    def run(
        self, state: State, passes: int, tolerance: float, callback: Callable[[], object]
    ) -> Settled:
        climb = _Climb(self, state)
        for count in range(1, passes + 1):
            last = count == passes
            if self.warm and count == 1 and not last:
                climb.place_pairs()
            elif climb.evaluate(last):
                climb.measure(count)
                converged = climb.plan(count, last, tolerance)
                if converged or last:
                    break
                climb.go()
            callback()
        callback()
        return climb.settled(converged)


class _Climb:
    """One run. `move` leads from the `accepted` state to `state`, or on from it once planned."""

    found: Pass
    gradient: np.ndarray
    curvature: Curvature
    system: NewtonSystem

    def __init__(self, settler: Settler, state: State) -> None:
        self.settler, self.variables, self.sweep = settler, settler.variables, settler.sweep
        self.state = self.accepted = state
        self.secants, self.elbos = LBFGS(settler.inner), list[float]()
        self.move = self.slope = np.zeros(0)
        self.drift, self.travelled, self.retreats, self.stale = np.inf, np.inf, 0, True
        self.overlap_unknown = self.sweep.model.coupling == "page" and any(
            predictor.name not in state.precisions for predictor in self.variables.local_predictors
        )

    def place_pairs(self) -> None:
        """A pass that moves the pairs alone, and so needs no cross terms."""
        elbo, gradient, found = self.settler.evaluate(self.state, False)
        own, slopes = self.settler.local_precision(found), self.variables.split(gradient)[0]
        local_blocks = self.variables.local_blocks(
            own + np.abs(slopes) * _DAMPING, self.state.precisions
        )
        self.move = np.zeros(len(gradient) + len(self.settler.learned))
        for step, local_block, slope in zip(
            self.variables.split(self.move)[0], local_blocks, slopes, strict=True
        ):
            local_block.solve(slope).clip(-_STEP_LIMIT, _STEP_LIMIT, out=step)
        self.elbos.append(elbo)
        self.state, self.slope = replace(self.state, local_precision=own), gradient
        self.go()

    def evaluate(self, last: bool) -> bool:
        """Make a pass. If the move overshot, go back part of the way and return False."""
        drifted = self.drift > (_STALE_IF_WARM if self.settler.warm else _STALE)
        # A dense weight may multiply a large sum, so there a small drift says nothing.
        self.stale = drifted or last or self.sweep.model.coupling == "dense"
        elbo, self.gradient, self.found = self.settler.evaluate(self.state, self.stale)
        if self.elbos and not last and self.retreats < _MOST_RETREATS:
            share = self._share_to_keep(elbo - min(self.elbos[-2:]) + _ELBO_NOISE * abs(elbo))
            if share < 1:
                logger.debug("the ELBO fell to %.2f", elbo)
                self.move, self.retreats = self.move * share, self.retreats + 1
                self.state = self._moved(self.accepted)
                return False
        self.elbos.append(elbo)
        if len(self.move):
            self.travelled = self.settler.typical(self.move[: len(self.gradient)])
        return True

    def _share_to_keep(self, gain: float) -> float:
        """The variances change too, so a small loss alone does not show that the means overshot."""
        if gain >= 0:
            return 1.0
        inner, size = self.settler.inner, len(self.gradient)
        move = self.move[:size]
        rising, falling = inner(move, self.slope[:size]), -inner(move, self.gradient)
        if not np.isfinite(gain + falling):
            return 0.1
        if falling > abs(rising) / 2:
            return float(np.clip(rising / (abs(rising) + falling), 0.1, 0.6))
        return 0.3 if -gain > 2 * abs(rising) > 50 else 1.0

    def measure(self, count: int) -> None:
        """Take the variances from the pass, and the cross terms if they are stale."""
        settler, state, own = self.settler, self.state, self.settler.local_precision(self.found)
        state = replace(
            state,
            local_precision=own
            if count < 3
            else state.local_precision + _RELAXATION * (own - state.local_precision),
        )
        if self.stale:
            self.curvature = settler.curvature(self.found)
            total = settler.old.curvature + self.curvature
            self.system, self.drift = self._damped(total), 0.0
            diagonal = settler.collective.all_reduce(total.shared.diagonal()).clip(0)
            state = replace(state, diagonal=np.maximum(diagonal, state.diagonal / 2))
        if self.overlap_unknown and count > 2 and self.travelled < _NEARBY:
            local_blocks, self.overlap_unknown = (
                self.variables.local_blocks(state.local_precision, state.precisions),
                False,
            )
            measured = overlaps(self.sweep, self.found, local_blocks)
            state = replace(state, precisions=state.precisions | measured)
        self.state = state

    def _damped(self, total: Curvature) -> NewtonSystem:
        """The system for a step.

        Curvature is least to be trusted where the gradient is large, so the gradient's size is
        added to it. That bounds each step, and vanishes at the optimum.
        """
        local, shared = self.variables.split(np.abs(self.gradient) * _DAMPING)
        added = sparse.diags_array(shared / self.settler.collective.size, format="csr")
        damped = Curvature(
            total.local_precision + local, total.cross_precision, total.shared + added
        )
        system = NewtonSystem(self.variables, damped, self.state.precisions)
        system.restrain(self.gradient, _STEP_LIMIT / 2)
        return system

    def plan(self, count: int, last: bool, tolerance: float) -> bool:
        """Choose the next move, and say whether it is too small to be worth another pass."""
        state, system, nearby = self.state, self.system, self.travelled < _NEARBY
        local_blocks = self.variables.local_blocks(state.local_precision, state.precisions)
        scales = Hyperparameters(
            self.variables,
            self.settler.learned,
            state.point,
            local_blocks,
            state.precisions,
            system.variance,
        )
        before, self.slope = self.slope, np.r_[self.gradient, scales.gradient]
        if nearby and self.retreats < 2 and len(before) == len(self.slope):
            self.secants.remember(self.move, before, self.slope)
        else:
            self.secants.pairs.clear()
        if nearby or last or count > 8:
            step = self.secants.step(self.slope, partial(scales.solve, system))
        else:  # scales would absorb an error in the means
            step = np.r_[system.solve(self.gradient), 0 * scales.gradient]
        size, self.move, self.retreats = (
            self._size(step, local_blocks, scales),
            self._bounded(step),
            0,
        )
        logger.debug("pass %d: ELBO %.2f, step %.3f, %s", count, self.elbos[-1], size, self.stale)
        return bool(nearby and (size < tolerance or self._stalled()))

    def _stalled(self) -> bool:
        """Scores that explain the same thing, as the GCM's do, can drift with nothing to gain."""
        return len(self.elbos) > _PATIENCE and np.ptp(self.elbos[-5:]) < _STALL * abs(
            self.elbos[-1]
        )

    def _size(
        self, step: np.ndarray, local_blocks: list[LocalBlock], scales: Hyperparameters
    ) -> float:
        """How far the step goes, in posterior standard deviations."""
        variance = np.concatenate(
            [
                *(local_block.conditional_variance for local_block in local_blocks),
                self.system.variance,
            ]
        )
        means, rescale = np.split(step, [len(variance)])
        means = means / np.sqrt(variance)
        few = np.abs(means[self.settler.local_size + self.variables.weights.dense]).max(initial=0)
        # A scale has settled when it moves little beside its own uncertainty, or beside a score.
        rescale = np.abs(rescale) * np.minimum(np.sqrt(scales.information) / 5, 4 * scales.values)
        return float(max(self.settler.typical(means), few / 8, rescale.max(initial=0)))

    def _bounded(self, step: np.ndarray) -> np.ndarray:
        """The step, shortened as a whole if the few weights or the scales would go too far."""
        shared = step[self.settler.local_size :]
        leading = np.r_[shared[self.variables.weights.dense], shared[len(self.variables.weights) :]]
        step = step * min(1.0, _STEP_LIMIT / float(np.abs(leading).max(initial=1e-30)))
        return step.clip(-_STEP_LIMIT, _STEP_LIMIT, out=step)

    def go(self) -> None:
        step, rescale = np.split(self.move, [len(self.state.point)])
        self.drift += self.settler.typical(step) + np.abs(rescale).max(initial=0) / 8
        self.accepted, self.state = self.state, self._moved(self.state)

    def _moved(self, state: State) -> State:
        step, rescale = np.split(self.move, [len(state.point)])
        factors = zip(self.settler.learned, np.exp(rescale.astype(float)).tolist(), strict=True)
        precisions = {table: state.precisions[table] * factor for table, factor in factors}
        return replace(state, point=state.point + step, precisions=state.precisions | precisions)

    def settled(self, converged: bool) -> Settled:
        """The chunk's evidence at the last pass, and the state after the move planned there."""
        settler, found, end = self.settler, self.found, self._moved(self.state)
        if self.stale:
            curvature = self.curvature
        elif all_mended(self.sweep):
            curvature = replace(
                self.curvature,
                local_precision=settler.local_precision(found)
                - settler.old.curvature.local_precision,
            )
        else:
            curvature = settler.curvature(found)
        system = NewtonSystem(self.variables, settler.old.curvature + curvature, end.precisions)
        curvature, added, step = mended(self.sweep, found, curvature, system)
        end = replace(end, point=end.point + step.clip(-_STEP_LIMIT, _STEP_LIMIT))
        # Evidence that curved the wrong way would let later chunks run off along that direction.
        curvature = curvature.plus(
            self.variables.weights.dense, system.deficit() / settler.collective.size
        )
        evidence = self.state.point, found.gradient + added, curvature
        return Settled(end, *evidence, system, self.elbos, converged)
