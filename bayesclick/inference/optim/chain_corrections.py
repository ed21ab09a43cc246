"""Mending what a chain's evidence leaves out: the cross terms between the pairs of a page.

They matter wherever many pairs move together: with their query's weight, and along the ridges on
which gamma and its like trade off against them all. So they are measured in just those directions.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesclick.data.encoded import queries_of
from bayesclick.inference.guide.local import LocalBlock
from bayesclick.inference.guide.sites import Curvature
from bayesclick.inference.guide.variables import Precisions, Variables, dot
from bayesclick.inference.likelihood.batching import Batch
from bayesclick.inference.likelihood.chain import ChainLikelihood
from bayesclick.inference.likelihood.derivatives import AtNodes, log_likelihood
from bayesclick.inference.likelihood.sparse import Moments
from bayesclick.inference.optim.newton import NewtonSystem

_ENOUGH_BATCHES = 12  # a sample of this many measures a sum over all queries
_OVERLAP_RANGE = -3.0, 0.85


class Mended(NamedTuple):
    """The chunk's curvature, what to add to its gradient, and how far that moves the point."""

    curvature: Curvature
    gradient: np.ndarray
    step: np.ndarray


def overlaps(sweep: Any, found: Any, local_blocks: list[LocalBlock]) -> dict[str, float]:
    """Each `LocalBlock.overlap`, over the queries whose weights are still uncertain."""
    variables, result = sweep.variables, {}
    for k, (predictor, local_block) in enumerate(
        zip(variables.local_predictors, local_blocks, strict=True)
    ):
        direction = np.zeros_like(found.gradient)
        variables.split(direction)[0][k] = local_block.shrinkage
        exact = variables.split(sweep.curvature_times(found, direction))[0][k]
        voice = local_block.shrinkage * local_block.queries.spread(
            local_block.query_conditional_variance**2
        )
        sums = dot(voice, exact), dot(voice, found.local_precision[k] * local_block.shrinkage)
        together, apart = variables.collective.all_reduce(np.array(sums))
        result[predictor.name] = (
            float(np.clip(1 - together / apart, *_OVERLAP_RANGE)) if apart > 0 else 0.0
        )
    return result


def stiffened(found: Any, variables: Variables, precisions: Precisions) -> Any:
    """The pass with more curvature in each head whose overlap is negative.

    Chances that multiply down a page, as that of going on after a skip does, reinforce each other.
    A step by each one's own curvature would overshoot several times over.
    """
    for k, predictor in enumerate(variables.local_predictors):
        if (overlap := precisions.get(predictor.name, 0.0)) < 0:
            found.local_precision[k] *= 1 - overlap
            found.derivatives.curvature[predictor.name, predictor.name].mul_(1 - overlap)
    return found


def all_mended(sweep: Any) -> bool:
    """Whether `mended` measures every shared weight's curvature, so old cross terms will do."""
    predictors = sweep.variables.predictors
    chain = isinstance(sweep, ChainLikelihood) and any(predictor.local for predictor in predictors)
    return chain and all(
        predictor.constant or not predictor.direct_terms for predictor in predictors
    )


def mended(sweep: Any, found: Any, curvature: Curvature, system: NewtonSystem) -> Mended:
    """The corrections at the point of `found`. `system` is corrected in place."""
    variables, local = sweep.variables, curvature.local_precision.size
    weights, gradient = variables.weights, np.zeros_like(found.gradient)
    predictors = [predictor for predictor in variables.predictors if predictor.constant]
    if not isinstance(sweep, ChainLikelihood) or not predictors or not variables.local_predictors:
        return Mended(curvature, gradient, gradient)
    numbers = np.array([weights.members(h.table(t))[0] for h in predictors for t in h.terms])
    units = np.zeros((len(numbers), len(gradient)))
    units[np.arange(len(numbers)), local + numbers] = 1
    ridges = np.array([system.solve(unit) for unit in units])
    precision = np.linalg.inv(ridges[:, local + numbers])
    ridges = np.einsum("ab,bx->ax", precision, ridges)

    missing = [sweep.curvature_times(found, ridge) - curvature @ ridge for ridge in ridges]
    change = np.einsum("ax,bx->ab", ridges, missing)
    change = (change + change.T) / 2
    gradient[local + numbers] = slope = _shared_doubt(
        sweep, found.moments, system.local_blocks, ridges
    )

    places = np.searchsorted(weights.dense, numbers)
    system.block[np.ix_(places, places)] += variables.collective.all_reduce(change)
    system.refactor()
    step = system.solve(np.einsum("a,ax->x", variables.collective.all_reduce(slope), units))
    return Mended(curvature.plus(numbers, change), gradient, step)


def _shared_doubt(
    sweep: Any, scores: Moments, local_blocks: list[LocalBlock], ridges: np.ndarray
) -> np.ndarray:
    """The slope, along the ridges, of what a pass misses by drawing a query's pairs apart."""
    together = {}
    for k, (predictor, local_block) in enumerate(
        zip(sweep.variables.local_predictors, local_blocks, strict=True)
    ):
        # A sign for each query and head, so that heads are not correlated with one another.
        queries = queries_of(sweep.variables.pairs.keys[local_block.queries.starts])
        spread = (1 - 2 * (queries >> k & 1)) * np.sqrt(local_block.query_variance)
        together[predictor.name] = sweep.at_patterns(
            predictor.name, local_block.shrinkage * local_block.queries.spread(spread)
        )
    steps = np.array([sweep.difference_step(ridge) for ridge in ridges])
    points = [scores, *(sweep.shifted(scores, s * r) for s, r in zip(steps, ridges, strict=True))]
    wide = [batch for batch in sweep.batches if not batch.rule.alternating]
    chosen = wide[:: max(len(wide) // _ENOUGH_BATCHES, 1)]
    gains = np.array([sum(_gain(sweep, b, point, together) for b in chosen) for point in points])
    return (gains[1:] - gains[0]) / steps * len(wide) / max(len(chosen), 1)


@torch.no_grad()
def _gain(sweep: Any, batch: Batch, scores: Moments, together: dict[str, Tensor]) -> float:
    """The log-likelihood with a query's pairs moving `together`, less that with them scrambled."""
    drawn = {}
    for predictor in sweep.predictors:
        span = batch.patterns[predictor.name].span
        mean, offset = (x[span] for x in scores[predictor.name])
        common = together[predictor.name][span] if predictor.local else 0 * mean
        scrambled = common * offset.sign()
        draws = mean + torch.stack([common, -common, scrambled, -scrambled])
        drawn[predictor.name] = AtNodes(predictor, batch, draws)
    each = log_likelihood(sweep.model, batch, drawn)
    return float((each[:2] - each[2:]).sum(dtype=torch.float64)) / 2
