"""One joint Newton step, with the local tier eliminated by a Schur complement."""

import numpy as np
import torch
from scipy import sparse

from bayesclick.inference.guide.sites import Curvature, scale_rows
from bayesclick.inference.guide.variables import Precisions, Variables, coupling, dot

_MOST_CG_STEPS, _CG_TOLERANCE = 30, 1e-3


def _gram(matrix: sparse.csr_array, variance: np.ndarray) -> np.ndarray:
    """matrix.T @ diag(variance) @ matrix, dense."""
    (rows, size), seen = matrix.shape, np.zeros(matrix.shape[1], bool)
    seen[matrix.indices] = True
    used, scaled = np.flatnonzero(seen), scale_rows(matrix, np.sqrt(variance))
    if len(used) ** 2 > 300 * (matrix.nnz / max(rows, 1)) ** 2:
        return (scaled.T @ scaled).toarray()
    # Dense enough that a matrix product wins, in blocks that stay in cache. Over many blocks,
    # single precision's errors average out.
    result, step = np.zeros((size, size)), 1 + 2**18 // max(len(used), 1)
    data = scaled.data.astype(np.float32) if rows > 8 * step else scaled.data
    places = (
        matrix.indices if seen.all() else (seen.cumsum(dtype=np.int32) - 1).take(matrix.indices)
    )
    for start in range(0, rows, step):
        bounds = matrix.indptr[start : start + step + 1]
        span, shape = slice(bounds[0], bounds[-1]), (len(bounds) - 1, len(used))
        part = sparse.csr_array((data[span], places[span], bounds - bounds[0]), shape)
        block = torch.from_numpy(part.toarray())
        result[np.ix_(used, used)] += (block.T @ block).numpy()
    return result


class NewtonSystem:
    """The joint precision of the unknowns, factored once and solved many times.

    Attributes
    ----------
    block
        The precision of the few shared weights, with the local tier integrated out.
    root
        A square root of their covariance.
    variance
        Each shared weight's variance. For the many, it is given the other shared weights.
    """

    def __init__(self, variables: Variables, curvature: Curvature, precisions: Precisions) -> None:
        self.variables, collective = variables, variables.collective
        self.local_blocks = variables.local_blocks(curvature.local_precision, precisions)
        self.prior = variables.shared_precision(precisions)
        self.links: list[sparse.csr_array] = []
        self.shared = curvature.shared
        few, many = variables.weights.dense, variables.weights.diagonal
        block, diagonal = np.zeros((len(few), len(few))), np.zeros(len(self.prior))
        for k, local_block in enumerate(self.local_blocks):
            link, corner = coupling(variables, k, local_block, curvature.cross_precision[k])
            self.links.append(link)
            self.shared = self.shared + corner
            by_query = local_block.queries.summing(local_block.shrinkage) @ link
            for part, variance in (
                (link, local_block.conditional_variance),
                (by_query, local_block.query_conditional_variance),
            ):
                block -= _gram(part[:, few] if len(many) else part, variance)
                if len(many):
                    diagonal -= part.power(2).T @ variance
        block += (self.shared[few][:, few] if len(many) else self.shared).toarray()
        self.block = collective.all_reduce(block) + np.diag(self.prior[few])
        self.variance = 1 / (
            collective.all_reduce(diagonal + self.shared.diagonal()).clip(0) + self.prior
        )
        self.refactor()

    def refactor(self) -> None:
        """Factor `block`, again if it has been changed."""
        unit = self.prior[self.variables.weights.dense] ** -0.5
        whitened = torch.from_numpy(self.block * unit * unit[:, None])
        values, vectors = (x.numpy() for x in torch.linalg.eigh(whitened))
        # Far from the optimum curvature can be negative; no direction is left wider than its prior.
        self._axes, self._stiffness = unit[:, None] * vectors, np.abs(values).clip(1)
        self._lacking = vectors / unit[:, None], self._stiffness - values
        self._stiffen(0.0)

    def deficit(self) -> np.ndarray:
        """What `block` lacks of being the inverse of the covariance that `root` gives."""
        axes, amounts = self._lacking
        lacks = amounts > 1e-6
        return (axes[:, lacks] * amounts[lacks]) @ axes[:, lacks].T

    def _stiffen(self, added: float) -> None:
        self.covariance_factor = self._axes / np.sqrt(self._stiffness + added)
        self.variance[self.variables.weights.dense] = (self.covariance_factor**2).sum(1)

    def restrain(self, gradient: np.ndarray, limit: float) -> None:
        """Stiffen the flattest directions until none of the few would step further than `limit`."""
        slope = np.einsum(
            "ij,i->j", self._axes, self.reduce(gradient)[self.variables.weights.dense]
        )
        for added in (0.0, *2.0 ** np.arange(60)):
            step = np.einsum("ij,j->i", self._axes, slope / (self._stiffness + added))
            if np.abs(step).max(initial=0) <= limit:
                break
        self._stiffen(added)

    def reduce(self, gradient: np.ndarray) -> np.ndarray:
        """The shared weights' gradient, once the local tier has taken its own step."""
        local, shared = self.variables.split(gradient)
        passed = np.zeros(len(shared))
        for local_block, link, slope in zip(self.local_blocks, self.links, local, strict=True):
            passed += link.T @ local_block.solve(slope)
        return shared - self.variables.collective.all_reduce(passed)

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        """The Newton step."""
        weights, reduced = self.variables.weights, self.reduce(gradient)
        shared = self._iterate(reduced) if len(weights.diagonal) else self._precondition(reduced)
        local = zip(self.local_blocks, self.links, self.variables.split(gradient)[0], strict=True)
        return np.concatenate([*(t.solve(g - link @ shared) for t, link, g in local), shared])

    def _precondition(self, slope: np.ndarray) -> np.ndarray:
        few, step = self.variables.weights.dense, slope * self.variance
        step[few] = np.einsum(
            "ij,j->i",
            self.covariance_factor,
            np.einsum("ij,i->j", self.covariance_factor, slope[few]),
        )
        return step

    def _times(self, direction: np.ndarray) -> np.ndarray:
        product = self.shared @ direction
        for local_block, link in zip(self.local_blocks, self.links, strict=True):
            product -= link.T @ local_block.solve(link @ direction)
        return self.variables.collective.all_reduce(product) + self.prior * direction

    def _iterate(self, slope: np.ndarray) -> np.ndarray:
        """Conjugate gradients: tables of many weights would each absorb the whole residual."""
        step, direction = np.zeros_like(slope), self._precondition(slope)
        size = first = dot(slope, direction)
        for i in range(_MOST_CG_STEPS):
            product = self._times(direction)
            curvature = dot(direction, product)
            if curvature <= dot(direction, self.prior * direction) / 2:  # not concave here
                return step if i else direction
            step, slope = step + size / curvature * direction, slope - size / curvature * product
            preconditioned, before = self._precondition(slope), size
            size = dot(slope, preconditioned)
            if size < _CG_TOLERANCE * first:
                break
            direction = preconditioned + size / before * direction
        return step
