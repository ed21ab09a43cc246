"""A posterior predictive with further terms in its linear predictors.

A term is a column of the rows times a coefficient that the caller gives. It lets outside knowledge,
such as a new ranker's opinion, move each pair without a new fit.
"""

from collections.abc import Mapping
from copy import copy
from typing import Any, Self

import numpy as np
import torch

from bayesclick.inference.guide.predictive import PosteriorPredictive, Tables
from bayesclick.inference.terms import Column, LinearPredictor, Lookup, Term


class Slope(Term):
    """A slope on the column of this name."""

    def lookup(self, column: Column) -> Lookup:
        return None, column(self.name)


class Adjustable(PosteriorPredictive):
    """Until it is `adjusted`, the same as its base."""

    _coefficients: Mapping[str, Mapping[str, np.ndarray]] = {}

    def adjusted(self, coefficients: Mapping[str, Mapping[str, np.ndarray]]) -> Self:
        """With a coefficient for some columns of some predictors, by predictor and then column.

        For `draws`, each is [draw]. For `means`, each is its mean and what it adds to the variance
        for each square of the column.
        """
        other = copy(self)
        for cached in ("_moments", "means"):
            vars(other).pop(cached, None)
        other._coefficients = coefficients
        return other

    def _tables(self, predictor: LinearPredictor, *others: Any) -> Tables:  # type: ignore[override]
        added = self._coefficients.get(predictor.name, {})
        slopes: Tables = {Slope(name): torch.tensor(x)[:, None] for name, x in added.items()}
        return super()._tables(predictor, *others) | slopes
