"""The likelihood of pages whose results depend on one another, as in a cascade.

Let s_ki be a page's gradient in predictor k at result i. A predictor's curvature with itself at one
result is exact (see `derivatives.py`). Its cross terms with a shared predictor j are

    s_ki s_ji + eta_ki s_ji   if both are factors of result i's click probability,
    s_ki sum_m s_jm           if j is constant, or says whether the user goes on.

The first is the Gauss-Newton form of the exact s_ki^2 + eta_ki s_ki, and keeps the ridge flat on
which attraction and examination trade off. The second is an outer product, which is the curvature
only near the optimum. So a step takes a constant's cross terms by finite differences instead.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, reduce
from itertools import combinations_with_replacement
from operator import add
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from bayesclick.data.encoded import queries_of
from bayesclick.data.pages import Pages, batches
from bayesclick.inference.guide.local import LocalBlock
from bayesclick.inference.guide.sites import Curvature
from bayesclick.inference.guide.variables import dot
from bayesclick.inference.guide.weights import weighted_square
from bayesclick.inference.likelihood.base import Normal
from bayesclick.inference.likelihood.batching import (
    RESULTS_A_RULE,
    RULE_SAMPLE,
    Patterns,
    Run,
    one_pattern,
    unique_patterns,
)
from bayesclick.inference.likelihood.derivatives import Block, Derivatives
from bayesclick.inference.likelihood.keys import Keys
from bayesclick.inference.likelihood.page_gradients import PageGradients
from bayesclick.inference.likelihood.quadrature import Order, page_order
from bayesclick.inference.likelihood.sparse import (
    LEAST_PROBIT_PRECISION,
    SparseEvaluation,
    SparseLikelihood,
)
from bayesclick.inference.terms import LinearPredictor

_FINITE_DIFFERENCE = 0.02  # well above float32's noise, and short of any bend in the link
_MOST_OVERLAP = 0.85
_NO_SLOPE = 1e-20  # as in padding


class _ByPage(NamedTuple):
    """A predictor's results page by page: each one's pattern, and where each page starts."""

    pattern: np.ndarray
    starts: np.ndarray


class ChainLikelihood(SparseLikelihood):
    """Each page is one event, whose probability is linear in each result's probabilities."""

    least_precision = LEAST_PROBIT_PRECISION

    def _runs(self, shown: np.ndarray) -> Iterator[Run]:
        for pages in batches(self.rows, RESULTS_A_RULE, key=page_order(self.rows, shown)):
            some = Pages(self.rows, pages.which[RULE_SAMPLE])
            pairs = some.column("pair") if some.mask is None else some.column("pair")[some.mask]
            yield Run(pages.which, pages.depth, Order.for_results(shown.take(pairs), True))

    def _patterns(self, predictor: LinearPredictor, keys: Callable[[], Keys]) -> Patterns:
        if predictor.constant:
            return one_pattern(self.rows, self.batches)
        return unique_patterns(keys(), self.batches, predictor.at_clicks)

    @cached_property
    def _blocks(self) -> list[Block]:
        return [(each.name, each.name) for each in self.predictors if each.direct_terms]

    @cached_property
    def _may_be_factors(self) -> list[str]:
        """The shared predictors that could be factors of a click probability."""
        return [x.name for x in self.predictors if not (x.local or x.constant or x.at_clicks)]

    def __call__(self, guide: Normal, for_curvature: bool = False) -> SparseEvaluation:
        if not for_curvature:
            return self._evaluate(guide)
        return self._evaluate(guide, self._blocks, bool(self._may_be_factors))

    def _node(self, name: str, guide: Normal) -> Tensor:
        """A pair takes its query's sign with the probability (1 + their correlation) / 2.

        Two pairs of a query then have the guide's covariance, which matters since they share pages.
        """
        if name not in self.local or guide.common_sd is None:
            return super()._node(name, guide)
        k, variance = self.local[name], self.variables.split(guide.variance)[0]
        correlation = guide.common_sd[k] * self._query_signs[k] / np.sqrt(variance[k].clip(1e-12))
        signs = self._at_patterns(name, correlation).add_(self.lots[name])
        return self._sd(name, guide).copysign_(signs)

    @cached_property
    def _query_signs(self) -> np.ndarray:
        """[local predictor, pair]: a sign for each query, uncorrelated between the predictors."""
        bits = queries_of(self.variables.pairs.keys) & np.arange(1, len(self.local) + 1)[:, None]
        return 1 - 2 * (np.bitwise_count(bits) & 1).astype(np.int8)

    def curvature(self, evaluation: SparseEvaluation) -> Curvature:
        found = evaluation.derivatives
        if self._blocks and self._blocks[-1] not in found.curvature:
            found = self._differentiate(
                evaluation.moments, self._blocks, bool(self._may_be_factors)
            )
        blocks = dict(found.curvature)
        for i, j in ((i, x.name) for i, x in enumerate(self.predictors) if x.constant):
            mean, sd = evaluation.moments[j]
            moved = self._differentiate(evaluation.moments | {j: (mean + _FINITE_DIFFERENCE, sd)})
            for k in (each.name for each in self.predictors[: i + 1]):
                blocks[k, j] = (found.gradient[k] - moved.gradient[k]) / _FINITE_DIFFERENCE
        curvature = self._assembled(evaluation.local_precision, blocks)
        return self._with_cross_terms(curvature, found) if self._may_be_factors else curvature

    def final_curvature(
        self, evaluation: SparseEvaluation, recent: Curvature
    ) -> tuple[Curvature, PageGradients | None]:
        if all(each.constant or not each.direct_terms for each in self.predictors):
            return recent, None  # `curvature_times` then measures all that it lacks
        found = evaluation.derivatives
        if not found.by_result:
            found = self._differentiate(evaluation.moments, self._blocks, by_result=True)
        by_page = {
            name: self._by_pattern(name, found) @ design
            for name, design in self._dense_designs.items()
        }
        dense, pairs = self.variables.weights.dense, len(self.variables.pairs)
        none = sparse.csr_array((len(self._top_pair), len(dense)), dtype=np.float32)
        shared, factors = [k for k in by_page if k not in self.local], self._factors(found)
        onward = sum((by_page[j] for j in shared if j not in factors), none)
        curvature = self._assembled(evaluation.local_precision, found.curvature)
        curvature = self._with_cross_terms(curvature, found, onward if onward.nnz else None)

        link_curvature = np.zeros((len(dense), len(dense)))
        for j in shared:
            values = (evaluation.moments[j][0] * found.gradient[j]).cpu().numpy()
            link_curvature += weighted_square(self.designs[j], values)[dense][:, dense].toarray()
        local = [self._summed(k, found, self._pair_at[k], pairs) for k in self.local]
        gradients = PageGradients(
            local, sum(by_page.values(), none), link_curvature, self._top_pair
        )
        return curvature, gradients

    def _with_cross_terms(
        self, curvature: Curvature, found: Derivatives, onward: sparse.csr_array | None = None
    ) -> Curvature:
        """With the terms between the factors of a click, and any with [page, weight] `onward`."""
        factors, weights = self._factors(found), self.variables.weights
        slope = {name: found.by_result[name].cpu().numpy() for name in factors}
        others = [j for j in self._may_be_factors if j in factors]
        crosses, shared = list(curvature.cross_precision), curvature.shared
        for k, place in self.local.items():
            pattern, count = self._by_page[k].pattern, len(self.patterns[k])
            parts = [self._by_pattern(k, found).T @ onward] if onward is not None else []
            if others and k in factors:
                exact = slope[k] + found.eta[k].cpu().numpy()
                parts += [self._between(exact * slope[j], pattern, count, j) for j in others]
            if not parts:
                continue
            part = sparse.csr_array(reduce(add, parts))  # [pattern, dense weight]
            columns = weights.dense.astype(part.indices.dtype).take(part.indices)
            part = sparse.csr_array((part.data, columns, part.indptr), (count, len(weights)))
            crosses[place] = crosses[place] + self._sums_by_pair[k] @ part
            if k in self.designs:
                part = self.designs[k].T @ part
                shared = shared + part + part.T
        curvature = Curvature(curvature.local_precision, tuple(crosses), sparse.csr_array(shared))
        local = next((k for k in self.local if k in factors), None)
        if local is None or not others:
            return curvature
        return curvature.plus(weights.dense, self._among_factors(found, local, others))

    def _among_factors(self, found: Derivatives, local: str, others: list[str]) -> np.ndarray:
        """The Gauss-Newton curvature among a click's shared factors, less their exact blocks."""
        dense = self.variables.weights.dense
        slope = {name: found.by_result[name].cpu().numpy() for name in (local, *others)}
        eta, moves = found.eta[local].cpu().numpy(), np.abs(slope[local]) > _NO_SLOPE
        scale = 1 + np.divide(eta, slope[local], out=np.zeros_like(eta), where=moves)
        total = np.zeros((len(dense), len(dense)))
        for j, m in combinations_with_replacement(others, 2):
            design, values = self._dense_designs[j], scale * slope[j] * slope[m]
            if j == m:
                sums = np.bincount(self._by_page[j].pattern, values, design.shape[0])
                change = sums - found.curvature[j, j].cpu().numpy()
                total += weighted_square(self.designs[j], change)[dense][:, dense].toarray()
            else:
                between = self._between(values, self._by_page[j].pattern, design.shape[0], m)
                total += (part := (design.T @ between).toarray()) + part.T
        return total

    def _between(
        self, values: np.ndarray, index: np.ndarray, count: int, j: str
    ) -> sparse.csr_array:
        """[count, dense weight]: each result's value times its design in j, summed by `index`."""
        design = self._dense_designs[j]
        cells = values, (index, self._by_page[j].pattern)
        return sparse.csr_array(cells, (count, design.shape[0])) @ design

    def constants_on_ridges(self) -> np.ndarray:
        constants = [x for x in self.predictors if x.constant and self.local]
        members = self.variables.weights.members
        return np.array([members(x.table(term))[0] for x in constants for term in x.terms], int)

    def curvature_times(self, evaluation: SparseEvaluation, direction: np.ndarray) -> np.ndarray:
        largest = max(self.variables.collective.all_gather(np.abs(direction).max(initial=1e-9)))
        step = _FINITE_DIFFERENCE / largest
        moments = {
            name: (mean + self._eta(name, step * direction, self.designs), sd)
            for name, (mean, sd) in evaluation.moments.items()
        }
        return (evaluation.gradient - self._gradient(self._differentiate(moments).gradient)) / step

    def overlaps(self, evaluation: SparseEvaluation, blocks: list[LocalBlock]) -> dict[str, float]:
        """One less the exact curvature in the queries' intercepts over that of their pairs alone.

        One finite difference serves all predictors: each moves with its own sign in each query, so
        their cross terms cancel. A query counts by its variance squared, which is what it can gain.
        """
        variables, direction = self.variables, np.zeros_like(evaluation.gradient)
        moves = variables.split(direction)[0]
        for k, block in enumerate(blocks):
            moves[k] = block.shrinkage * self._query_signs[k]
        exact, result = variables.split(self.curvature_times(evaluation, direction))[0], {}
        for name, k in self.local.items():
            weights = moves[k] * blocks[k].query_variance ** 2
            sums = dot(weights, exact[k]), dot(weights, evaluation.local_precision[k] * moves[k])
            together, apart = variables.collective.all_reduce(np.array(sums))
            result[name] = (
                float(np.clip(1 - together / apart, 0, _MOST_OVERLAP)) if apart > 0 else 0
            )
        return result

    def _summed(
        self, name: str, found: Derivatives, index: np.ndarray, count: int
    ) -> sparse.csr_array:
        """[page, count]: a predictor's gradient at each result, summed by `index`."""
        cells = found.by_result[name].cpu().numpy(), index, self._by_page[name].starts
        return sparse.csr_array(cells, (len(self._top_pair), count))

    def _by_pattern(self, name: str, found: Derivatives) -> sparse.csr_array:
        return self._summed(name, found, self._by_page[name].pattern, len(self.patterns[name]))

    def _factors(self, found: Derivatives) -> set[str]:
        """The predictors of a result's own click. No other has a gradient at a page's end."""
        everywhere = (x.name for x in self.predictors if not x.constant and not x.at_clicks)
        ends = {name: self._by_page[name].starts[1:] - 1 for name in everywhere}
        return {name for name, end in ends.items() if found.by_result[name][end].any()}

    @cached_property
    def _by_page(self) -> dict[str, _ByPage]:
        result, alike = {}, {}
        for name, patterns in self.patterns.items():
            if id(patterns) not in alike:
                alike[id(patterns)] = self._page_by_page(name)
            result[name] = alike[id(patterns)]
        return result

    def _page_by_page(self, name: str) -> _ByPage:
        patterns: list[np.ndarray] = [np.zeros(0, np.int32)]
        lengths: list[np.ndarray] = [np.zeros(1, np.int32)]
        for batch in self.batches:
            (span, inverse, results), pages = batch.patterns[name], len(batch.pages)
            if inverse is None:
                inverse = torch.zeros(pages, dtype=torch.int32)
            places = batch.by_page(inverse, results).cpu().numpy()
            if batch.rule.alternating:
                places = places - (places >= span.stop - span.start) * np.int32(
                    span.stop - span.start
                )
            patterns.append(places + np.int32(span.start))
            if results is None:
                lengths.append(np.full(pages, len(places) // pages, np.int32))
            else:
                lengths.append(np.bincount(results.cpu().numpy() % pages, minlength=pages))
        return _ByPage(np.concatenate(patterns), np.concatenate(lengths).cumsum(dtype=np.int32))

    @cached_property
    def _pair_at(self) -> dict[str, np.ndarray]:
        """Each result's place among the variables' pairs, for each local predictor."""
        pairs = {name: pair.cpu().numpy().astype(np.int32) for name, pair in self.pair.items()}
        return {name: pair.take(self._by_page[name].pattern) for name, pair in pairs.items()}

    @cached_property
    def _sums_by_pair(self) -> dict[str, sparse.csr_array]:
        """[pair, pattern]: the matrix that adds up a local predictor's patterns."""
        result = {}
        for name, pair in self.pair.items():
            count, places = len(pair), pair.cpu().numpy().astype(np.int32)
            cells = np.ones(count, np.float32), places, np.arange(count + 1, dtype=np.int32)
            result[name] = sparse.csc_array(cells, (len(self.variables.pairs), count)).tocsr()
        return result

    @cached_property
    def _top_pair(self) -> np.ndarray:
        pages = np.concatenate([np.zeros(0, int), *(batch.pages.which for batch in self.batches)])
        places = np.searchsorted(self.variables.pairs.keys, self.rows.keys)
        return places.take(self.rows.column("pair", self.rows.starts.take(pages)))

    @cached_property
    def _dense_designs(self) -> dict[str, sparse.csr_array]:
        """[pattern, dense weight] for each predictor."""
        dense = self.variables.weights.dense
        return {name: design[:, dense].astype(np.float32) for name, design in self.designs.items()}
