"""One joint Newton step, with the pairs' totals eliminated by a Schur complement.

The joint precision of the totals t and the shared weights w is [[B, L], [L', W]]. For a gradient
(g_t, g_w),

    dw = S^-1 (g_w - L' B^-1 g_t),    dt = B^-1 (g_t - L dw),    S = W - L' B^-1 L.

That crosses the ridge between attraction and examination in one step, where coordinate-wise steps
crawl along it. S is factored for the dense weights, and conjugate gradients take in any others.
S^-1 is also the shared weights' covariance, as in linear response (Giordano et al. 2015).
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from scipy import sparse

from bayesclick.data.arrays import run_starts
from bayesclick.inference.guide.local import LocalBlock
from bayesclick.inference.guide.sites import Curvature, scale_rows
from bayesclick.inference.guide.variables import Precisions, Variables, dot
from bayesclick.inference.likelihood.page_gradients import PageGradients, inner_products

_MOST_CG_STEPS, _CG_TOLERANCE = 30, 1e-3
_NUMBERS_AT_ONCE = 2**18


class NewtonSystem:
    """The joint precision of the variables, factored once and solved many times.

    Parameters
    ----------
    chunk
        The part of `curvature` that a chain's pages gave, and their gradients. S then gets the
        cross terms that this part lacks, which `correction` holds.

    Attributes
    ----------
    schur
        S, for the dense weights.
    covariance_factor
        A square root of its inverse.
    variance
        Each shared weight's variance. Outside the dense block, it is given the other weights.
    """

    def __init__(
        self,
        variables: Variables,
        curvature: Curvature,
        precisions: Precisions,
        chunk: tuple[Curvature, PageGradients | None] | None = None,
    ) -> None:
        self.variables, collective = variables, variables.collective
        self.blocks = variables.local_blocks(curvature.local_precision, precisions)
        self.prior = variables.shared_precision(precisions)
        self.links: list[sparse.csr_array] = []
        self.shared = curvature.shared
        dense, diagonal = variables.weights.dense, np.zeros(len(self.prior))
        schur, some_diagonal = np.zeros((len(dense), len(dense))), len(dense) < len(diagonal)
        for k, block in enumerate(self.blocks):
            link, corner = variables.joint_precision(k, block, curvature.cross_precision[k])
            self.links.append(link)
            self.shared = self.shared + corner
            by_query = [(block.queries.summing(x) @ link, v) for x, v in block.loadings]
            for part, variance in [(link, block.conditional_variance), *by_query]:
                schur -= _gram(part[:, dense] if some_diagonal else part, variance)
                if some_diagonal:
                    diagonal -= part.power(2).T @ variance
        self.correction = np.zeros_like(schur)
        if chunk is not None and chunk[1] is not None and len(dense):
            self.correction = self._correction(chunk[0], chunk[1])
        schur += self._dense_block(self.shared) + self.correction
        self.schur = collective.all_reduce(schur) + np.diag(self.prior[dense])
        diagonal = collective.all_reduce(diagonal + self.shared.diagonal())
        self.variance = 1 / (diagonal.clip(0) + self.prior)
        self._factor()

    def _dense_columns(self, matrix: sparse.csr_array) -> sparse.csr_array:
        weights = self.variables.weights
        return matrix[:, weights.dense] if len(weights.diagonal) else matrix

    def _dense_block(self, matrix: sparse.csr_array) -> np.ndarray:
        return self._dense_columns(matrix)[self.variables.weights.dense].toarray()

    def _correction(self, kept: Curvature, pages: PageGradients) -> np.ndarray:
        """The whole curvature less the `kept` part, along [R; I] for the response R = -B^-1 L.

        R minimises that quadratic form, so its own error has only a second-order effect.
        """
        total = pages.link_curvature - self._dense_block(kept.shared)
        links = [self._dense_columns(x) for x in self.links]
        crosses = [self._dense_columns(x) for x in kept.cross_precision]
        # A predictor's totals respond to only some of the weights.
        used = [
            np.flatnonzero(np.bincount(np.r_[a.indices, b.indices]))
            for a, b in zip(links, crosses, strict=True)
        ]
        for span, queries in self._spans(_NUMBERS_AT_ONCE // max([1, *map(len, used)]) + 1):
            responses = []
            for k, (block, columns) in enumerate(zip(self.blocks, used, strict=True)):
                link, cross = (_dense_part(x[k], span, columns) for x in (links, crosses))
                response = _response(block, link, span, queries)
                cross *= 2
                cross += response * kept.local_precision[k, span, None].astype(np.float32)
                total[np.ix_(columns, columns)] -= inner_products(response, cross)
                responses.append((columns, response))
            total += pages.information(span, responses)
        return (total + total.T) / 2

    def _spans(self, size: int) -> Iterator[tuple[slice, slice]]:
        """Runs of whole queries with about `size` pairs: the places of the pairs, and their own."""
        bounds = self.variables.queries.bounds
        firsts = np.r_[run_starts(bounds[:-1] // size), len(bounds) - 1]
        for first, last in pairwise(firsts):
            yield slice(bounds[first], bounds[last]), slice(first, last)

    def _factor(self) -> None:
        unit = self.prior[self.variables.weights.dense] ** -0.5
        whitened = torch.from_numpy(self.schur * unit * unit[:, None])
        values, vectors = (x.numpy() for x in torch.linalg.eigh(whitened))
        # Far from the optimum curvature can be negative. No direction is left wider than its prior.
        self._axes, self._eigenvalues = unit[:, None] * vectors, np.abs(values).clip(1)
        self._raised = vectors / unit[:, None], self._eigenvalues - values
        self._set_covariance(0.0)

    def add(self, weights: np.ndarray, values: np.ndarray) -> None:
        """Add this shard's `values` to S, among some of the dense `weights`."""
        places = np.searchsorted(self.variables.weights.dense, weights)
        self.schur[np.ix_(places, places)] += self.variables.collective.all_reduce(values)
        self._factor()

    def deficit(self) -> np.ndarray:
        """What was added to `schur` to make it at least the prior precision."""
        axes, amounts = self._raised
        raised = amounts > 1e-6
        return (axes[:, raised] * amounts[raised]) @ axes[:, raised].T

    def _set_covariance(self, added: float) -> None:
        self._added = added
        self.covariance_factor = self._axes / np.sqrt(self._eigenvalues + added)
        self.variance[self.variables.weights.dense] = (self.covariance_factor**2).sum(1)

    @cached_property
    def document_variance(self) -> np.ndarray | None:
        """[local predictor, pair]: the variance of each pair's `Weights.of_documents`, if any."""
        if not (large := self.variables.weights.of_documents).any() or not self.links:
            return None
        return np.array([(link != 0) @ (large * self.variance) for link in self.links])

    def restrain(self, gradient: np.ndarray, limit: float) -> None:
        """Add the least multiple of the prior that keeps the dense weights' steps in `limit`."""
        reduced = self._reduced(gradient)[self.variables.weights.dense]
        along_axes = np.einsum("ij,i->j", self._axes, reduced)
        for added in (0.0, *2.0 ** np.arange(60)):
            step = np.einsum("ij,j->i", self._axes, along_axes / (self._eigenvalues + added))
            if np.abs(step).max(initial=0) <= limit:
                break
        self._set_covariance(added)

    def _reduced(self, gradient: np.ndarray) -> np.ndarray:
        """g_w - L' B^-1 g_t."""
        local, shared = self.variables.split(gradient)
        passed = np.zeros(len(shared))
        for block, link, values in zip(self.blocks, self.links, local, strict=True):
            passed += link.T @ block.solve(values)
        return shared - self.variables.collective.all_reduce(passed)

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        """The Newton step."""
        reduced, iterate = self._reduced(gradient), len(self.variables.weights.diagonal)
        shared = self._conjugate_gradients(reduced) if iterate else self._precondition(reduced)
        local = zip(self.blocks, self.links, self.variables.split(gradient)[0], strict=True)
        return np.concatenate(
            [*(block.solve(g - link @ shared) for block, link, g in local), shared]
        )

    def _precondition(self, vector: np.ndarray) -> np.ndarray:
        dense, factor = self.variables.weights.dense, self.covariance_factor
        step = vector * self.variance
        step[dense] = np.einsum("ij,j->i", factor, np.einsum("ij,i->j", factor, vector[dense]))
        return step

    def _times(self, direction: np.ndarray) -> np.ndarray:
        """S times a direction."""
        product, dense = self.shared @ direction, self.variables.weights.dense
        product[dense] += np.einsum("ij,j->i", self.correction, direction[dense])
        for block, link in zip(self.blocks, self.links, strict=True):
            product -= link.T @ block.solve(link @ direction)
        product = self.variables.collective.all_reduce(product) + self.prior * direction
        axes, raised = self._raised  # the dense block as it was factored, within the trust region
        along = (raised + self._added) * np.einsum("ij,i->j", axes, direction[dense])
        product[dense] += np.einsum("ij,j->i", axes, along)
        return product

    def _conjugate_gradients(self, residual: np.ndarray) -> np.ndarray:
        """With a diagonal step alone, each large table would absorb the whole residual."""
        step, direction = np.zeros_like(residual), self._precondition(residual)
        size = first = dot(residual, direction)
        for i in range(_MOST_CG_STEPS):
            product = self._times(direction)
            curvature = dot(direction, product)
            if curvature <= dot(direction, self.prior * direction) / 2:  # not concave here
                return step if i else direction
            length = size / curvature
            step, residual = step + length * direction, residual - length * product
            preconditioned, before = self._precondition(residual), size
            size = dot(residual, preconditioned)
            if size < _CG_TOLERANCE * first:
                break
            direction = preconditioned + size / before * direction
        return step


def _dense_part(matrix: sparse.csr_array, rows: slice, columns: np.ndarray) -> np.ndarray:
    """Some rows in single precision, with only the sorted `columns`, which hold all entries."""
    starts, places = matrix.indptr[rows.start : rows.stop + 1], np.zeros(matrix.shape[1], np.int32)
    span, places[columns] = slice(starts[0], starts[-1]), np.arange(len(columns))
    cells = (
        matrix.data[span].astype(np.float32),
        places.take(matrix.indices[span]),
        starts - starts[0],
    )
    return sparse.csr_array(cells, (len(starts) - 1, len(columns))).toarray()


def _response(block: LocalBlock, dense: np.ndarray, span: slice, queries: slice) -> np.ndarray:
    """-B^-1 L for the pairs in `span`, which are those of `queries`."""
    sizes = block.queries.sizes[queries]
    response = dense * -block.conditional_variance[span, None].astype(np.float32)
    bounds = np.r_[0, sizes.cumsum()]
    for loading, variance in block.loadings:
        cells = loading[span].astype(np.float32), np.arange(len(dense)), bounds
        summing = sparse.csr_array(cells, (len(sizes), len(dense)))
        response -= summing.T @ ((summing @ dense) * variance[queries, None].astype(np.float32))
    return response


def _gram(matrix: sparse.csr_array, variance: np.ndarray) -> np.ndarray:
    """matrix' diag(variance) matrix, dense."""
    (rows, size), seen = matrix.shape, np.zeros(matrix.shape[1], bool)
    seen[matrix.indices] = True
    used, scaled = np.flatnonzero(seen), scale_rows(matrix, np.sqrt(variance))
    if len(used) ** 2 > 300 * (matrix.nnz / max(rows, 1)) ** 2:
        return (scaled.T @ scaled).toarray()
    # Dense enough that a matrix product wins, in blocks that stay in cache. Over many blocks,
    # single precision's errors average out.
    result, step = np.zeros((size, size)), 1 + _NUMBERS_AT_ONCE // max(len(used), 1)
    data = scaled.data.astype(np.float32) if rows > 8 * step else scaled.data
    columns = matrix.indices
    if not seen.all():
        columns = (seen.cumsum(dtype=np.int32) - 1).take(columns)
    for start in range(0, rows, step):
        bounds = matrix.indptr[start : start + step + 1]
        span, shape = slice(bounds[0], bounds[-1]), (len(bounds) - 1, len(used))
        block = sparse.csr_array((data[span], columns[span], bounds - bounds[0]), shape).toarray()
        result[np.ix_(used, used)] += inner_products(block, block)
    return result
