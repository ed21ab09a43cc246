"""A chunk's expected log-likelihood, with its gradient and curvature."""

from bayesclick.inference.likelihood.base import Likelihood
from bayesclick.inference.likelihood.chain import ChainLikelihood
from bayesclick.inference.likelihood.dense import DenseLikelihood
from bayesclick.inference.likelihood.independent import CountedLikelihood, IndependentLikelihood

LIKELIHOODS: dict[str, type[Likelihood]] = {
    "page": ChainLikelihood,
    "counts": CountedLikelihood,
    "rows": IndependentLikelihood,
    "dense": DenseLikelihood,
}
"""The class for each value of `Program.coupling`."""
