"""Where a model may take part in its own fit. Most models need none of this."""

from typing import ClassVar

import numpy as np

from bayesclick.data.encoded import EncodedLog
from bayesclick.inference.components.alternate import alternate
from bayesclick.inference.guide.gaussian import Guide
from bayesclick.inference.optim.elbo import ELBO, Parameters
from bayesclick.inference.optim.step import Optimum
from bayesclick.inference.options import FitOptions


class FitHooks:
    """A model that inherits this can replace two steps of each update."""

    always_whole: ClassVar[int | None] = None
    """The count of known pairs above which a small update moves only the queries that it touches.

    A model whose components can be fitted to part of the pairs sets it.
    """

    def restated(self, guide: Guide, rows: EncodedLog) -> Guide:
        """The guide with its old sites restated, if `rows` change what their covariates mean."""
        return guide

    def maximise(
        self,
        elbo: ELBO,
        start: Parameters,
        rows: EncodedLog,
        options: FitOptions,
        rng: np.random.Generator,
        warm: bool,
    ) -> tuple[Optimum, ELBO]:
        """The optimum, and the ELBO whose variables hold the components as they ended."""
        return alternate(elbo, start, rows, options, rng, warm)
