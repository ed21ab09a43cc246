"""Weighing earlier rates again, once factors explain what was taken for their noise.

Under Gaussian noise the stored evidence is a sum of squared errors over the noise's variance. So it
gives that sum at any later means, and can be restated exactly for any other noise.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from bayesclick.inference.components.initialiser import LOG_NOISE, Noisy
from bayesclick.inference.guide.sites import Curvature, GaussianSites
from bayesclick.inference.guide.variables import Variables, dot
from bayesclick.inference.optim.elbo import State
from bayesclick.inference.optim.step import Settled, Settler
from bayesclick.inference.terms import BIAS


class EarlierRates:
    """The earlier chunks of a fit, split into their squared errors and their count."""

    def __init__(self, settler: Settler, state: State) -> None:
        self.stored, variables, old = settler.old, settler.variables, settler.old.curvature
        (number,) = variables.weights.members(f"{LOG_NOISE}.{BIAS.name}")
        self.is_noise = np.arange(len(variables.weights)) == number
        self.place = old.local_precision.size + number
        others = sparse.diags_array(1.0 - self.is_noise, format="csr")
        cross = tuple(x @ others for x in old.cross_precision)
        self.curvature = Curvature(
            old.local_precision, cross, sparse.csr_array(others @ old.shared @ others)
        )
        self.precision_mean = (
            self.stored.precision_mean - old @ state.point + self.curvature @ state.point
        )
        self.log_sd = state.point[self.place]
        self.count = old.local_precision.sum() * np.exp(2 * self.log_sd)
        # The likelihood's slope in the log noise is the scaled squared errors, less their count.
        errors, self.precision_mean[self.place] = self.precision_mean[self.place] + self.count, 0
        alone = replace(state, local_precision=old.local_precision, diagonal=settler.old_diagonal)
        self.constant = errors - self._errors(variables, alone)

    @classmethod
    def of(cls, settler: Settler, state: State) -> "EarlierRates | None":
        """None unless this is an update of rates with parts."""
        model, parts = settler.sweep.model, settler.variables.components
        rates = isinstance(model, Noisy) and model.gaussian
        return cls(settler, state) if rates and parts and settler.old.precision_mean.any() else None

    def _errors(self, variables: Variables, state: State) -> float:
        """The expected squared errors in units of the first noise, up to a constant."""
        (local_block,) = variables.local_blocks(state.local_precision, state.precisions)
        prior = variables.shared_precision(state.precisions)
        spread = dot(self.curvature.local_precision[0], local_block.variance)
        spread += dot(self.curvature.shared.diagonal(), 1 / (prior + state.diagonal.clip(0)))
        return dot(self.curvature @ state.point - 2 * self.precision_mean, state.point) + spread

    def _restated(self, variables: Variables, state: State) -> GaussianSites:
        log_sd, old = state.point[self.place], self.curvature
        weight = np.exp(2 * (self.log_sd - log_sd))
        errors = weight * max(self.constant + self._errors(variables, state), 0)
        slope, bend = weight * self.precision_mean, errors + self.count
        slope[self.place] = errors - self.count + bend * log_sd
        shared = weight * old.shared + sparse.diags_array(bend * self.is_noise, format="csr")
        return GaussianSites(
            slope,
            Curvature(
                weight * old.local_precision, tuple(weight * x for x in old.cross_precision), shared
            ),
        )

    def reweighed(self, settler: Settler, state: State) -> tuple[Settler, State]:
        """With the earlier chunks weighed by this state's noise."""
        old = self._restated(settler.variables, state)
        own = (
            state.local_precision
            + old.curvature.local_precision
            - settler.old.curvature.local_precision
        )
        return Settler(settler.sweep, old, bool(settler.learned)), replace(
            state, local_precision=own
        )

    def credited(self, settler: Settler, settled: Settled) -> Settled:
        """With the change in the earlier evidence counted as the chunk's, so that it is stored."""
        now, then = self._restated(settler.variables, settled.state), self.stored.curvature
        change = now.curvature + Curvature(
            -then.local_precision, tuple(-x for x in then.cross_precision), -then.shared
        )
        gradient = (
            settled.gradient
            + now.precision_mean
            - self.stored.precision_mean
            - change @ settled.expansion_point
        )
        return settled._replace(gradient=gradient, curvature=settled.curvature + change)
