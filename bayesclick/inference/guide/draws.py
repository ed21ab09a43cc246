"""Stored draws: the form that a posterior has after NUTS, or after Pyro's own SVI."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np


class OwnSites(NamedTuple):
    """A program's own latent variables, as [chain, draw, ...], and its trained parameters.

    `random` is whether it has latent variables at all. Those with a value a page are not stored.
    """

    latents: Mapping[str, np.ndarray]
    parameters: Mapping[str, np.ndarray]
    random: bool


class Samples(NamedTuple):
    """Joint draws of all that the log showed.

    Attributes
    ----------
    shared, totals
        [chain, draw, weight], and [chain, draw, local predictor, pair].
    diagnostics
        What NUTS measured of its own mixing.
    method
        What made them. Pyro's SVI gives independent draws, laid out as chains for ArviZ.
    own
        None unless the program has Pyro sites of its own.
    """

    shared: np.ndarray
    totals: np.ndarray
    diagnostics: dict[str, float]
    method: Literal["nuts", "pyro"] = "nuts"
    own: OwnSites | None = None

    def choose(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The chain and the place of `count` random draws; or of all, in order, if that is all."""
        chains, each = self.shared.shape[:2]
        made = chains * each
        places = np.arange(made) if count == made else np.resize(rng.permutation(made), count)
        return np.divmod(places, each)

    @property
    def has_sites(self) -> bool:
        """Whether a default fit stands behind them, from whose Gaussian sites an update goes on."""
        return self.method == "nuts" and self.own is None
