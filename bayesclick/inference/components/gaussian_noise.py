"""Weighing earlier rates again, once factors explain what was taken for their noise.

Under Gaussian noise the stored evidence is a sum of squared errors over the noise's variance. So it
gives that sum at any later means, and can be restated exactly for any other noise.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from bayesclick.inference.components.initialiser import LOG_NOISE, Noisy
from bayesclick.inference.guide.sites import Curvature, Quadratic
from bayesclick.inference.guide.variables import Unknowns, dot
from bayesclick.inference.optim.elbo import State
from bayesclick.inference.optim.step import Settled, Settler
from bayesclick.inference.terms import BIAS


class EarlierRates:
    """The earlier chunks of a fit, split into their squared errors and their count."""

    def __init__(self, settler: Settler, state: State) -> None:
        self.stored, unknowns, old = settler.old, settler.unknowns, settler.old.curvature
        (number,) = unknowns.weights.members(f"{LOG_NOISE}.{BIAS.name}")
        self.is_noise = np.arange(len(unknowns.weights)) == number
        self.place = old.own.size + number
        others = sparse.diags_array(1.0 - self.is_noise, format="csr")
        cross = tuple(x @ others for x in old.cross)
        self.curvature = Curvature(old.own, cross, sparse.csr_array(others @ old.shared @ others))
        self.slope = self.stored.slope - old @ state.point + self.curvature @ state.point
        self.log_sd = state.point[self.place]
        self.count = old.own.sum() * np.exp(2 * self.log_sd)
        # The likelihood's slope in the log noise is the scaled squared errors, less their count.
        errors, self.slope[self.place] = self.slope[self.place] + self.count, 0
        alone = replace(state, own=old.own, diagonal=settler.old_diagonal)
        self.constant = errors - self._errors(unknowns, alone)

    @classmethod
    def of(cls, settler: Settler, state: State) -> "EarlierRates | None":
        """None unless this is an update of rates with parts."""
        model, parts = settler.sweep.model, settler.unknowns.parts
        rates = isinstance(model, Noisy) and model.gaussian
        return cls(settler, state) if rates and parts and settler.old.slope.any() else None

    def _errors(self, unknowns: Unknowns, state: State) -> float:
        """The expected squared errors in units of the first noise, up to a constant."""
        (tier,) = unknowns.tiers(state.own, state.precisions)
        prior = unknowns.shared_precision(state.precisions)
        spread = dot(self.curvature.own[0], tier.variance)
        spread += dot(self.curvature.shared.diagonal(), 1 / (prior + state.diagonal.clip(0)))
        return dot(self.curvature @ state.point - 2 * self.slope, state.point) + spread

    def _restated(self, unknowns: Unknowns, state: State) -> Quadratic:
        log_sd, old = state.point[self.place], self.curvature
        weight = np.exp(2 * (self.log_sd - log_sd))
        errors = weight * max(self.constant + self._errors(unknowns, state), 0)
        slope, bend = weight * self.slope, errors + self.count
        slope[self.place] = errors - self.count + bend * log_sd
        shared = weight * old.shared + sparse.diags_array(bend * self.is_noise, format="csr")
        return Quadratic(
            slope, Curvature(weight * old.own, tuple(weight * x for x in old.cross), shared)
        )

    def reweighed(self, settler: Settler, state: State) -> tuple[Settler, State]:
        """With the earlier chunks weighed by this state's noise."""
        old = self._restated(settler.unknowns, state)
        own = state.own + old.curvature.own - settler.old.curvature.own
        return Settler(settler.sweep, old, bool(settler.learned)), replace(state, own=own)

    def credited(self, settler: Settler, settled: Settled) -> Settled:
        """With the change in the earlier evidence counted as the chunk's, so that it is stored."""
        now, then = self._restated(settler.unknowns, settled.state), self.stored.curvature
        change = now.curvature + Curvature(-then.own, tuple(-x for x in then.cross), -then.shared)
        gradient = settled.gradient + now.slope - self.stored.slope - change @ settled.anchor
        return settled._replace(gradient=gradient, curvature=settled.curvature + change)
