"""A starting point for a linear predictor that is seen through Gaussian noise of unknown size.

The noise and the prior scales trade off, so from the prior the optimiser spends tens of passes on
them. Backfitting (Hastie and Tibshirani 1990) comes close at the cost of about two. Each table in
turn takes

    weight_v = (sum of v's residuals) / (count_v + tau * noise),

with its precision tau and the noise's variance from MacKay's (1992) fixed point.
"""

from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import numpy as np
from scipy import sparse

from bayesclick.data.encoded import EncodedLog
from bayesclick.inference.guide.sites import scale_rows
from bayesclick.inference.optim.elbo import ELBO, Parameters
from bayesclick.inference.terms import BIAS, HYPER_SHAPE, PAIR, QUERY, Term

LOG_NOISE = "log_noise"
_ROUNDS, _SCALE_STEPS = 6, 40
_LONG_TABLE = 64  # values, beyond which a table is eliminated instead of being solved for


@runtime_checkable
class Noisy(Protocol):
    """A program of one local linear predictor, and the predictor `LOG_NOISE`."""

    @property
    def gaussian(self) -> bool:
        """Whether the noisy predictor is the outcome. If not, it is in units of the noise."""

    def noisy_targets(self, rows: EncodedLog) -> np.ndarray | None:
        """Each row's predictor plus its noise, as the outcome shows it; None if it does not."""


@dataclass
class _Table:
    """A weight for each value of a category, fitted with the short tables' weights."""

    name: str
    codes: np.ndarray
    precision: float
    learned: bool
    short: sparse.csr_array
    determined: float = 0.0

    def __post_init__(self) -> None:
        self.counts, rows = np.bincount(self.codes), len(self.codes)
        cells = np.ones(rows), self.codes, np.arange(rows + 1)
        self.sums = sparse.csc_array(cells, (len(self.counts), rows)).tocsr() @ self.short
        self.sizes, self.group, self.members = np.unique(
            self.counts, return_inverse=True, return_counts=True
        )
        self.mean = np.zeros(len(self.counts))

    def fit(self, totals: np.ndarray, squares: float, free: float, noise: float) -> float:
        """MacKay's fixed point, from each value's sum of residuals. Returns the noise's variance.

        Values with equal counts shrink alike, so a step costs almost nothing.
        """
        grouped = np.bincount(self.group, totals**2)
        for _ in range(_SCALE_STEPS):
            shrink = 1 / (self.sizes + self.precision * noise)
            self.determined = (self.members * self.sizes * shrink).sum()
            left = squares - (grouped * shrink * (2 - self.sizes * shrink)).sum()
            noise = (max(left, 0) + 1) / (max(free - self.determined, 0) + 1)
            if self.learned:
                self.precision = _precision(self.determined, (grouped * shrink**2).sum())
        self.mean = totals / (self.counts + self.precision * noise)
        return noise


def _precision(determined: float, squares: float) -> float:
    return float((determined + 2 * HYPER_SHAPE) / (squares + 2 * PAIR.hyper_rate))


def least_squares_start(elbo: ELBO, parameters: Parameters, rows: EncodedLog) -> Parameters | None:
    """Parameters near the optimum without components; None unless this is a first chunk."""
    model, variables = elbo.likelihood.model, elbo.variables
    if not isinstance(model, Noisy) or elbo.has_old_sites:
        return None
    if (targets := model.noisy_targets(rows)) is None:
        return None
    (predictor,), weights, precisions = (
        variables.local_predictors,
        variables.weights,
        dict(parameters.precisions),
    )
    long = [QUERY, *(t for t in predictor.direct_terms if len(t.levels(rows)) > _LONG_TABLE)]
    short = [term for term in (BIAS, *predictor.direct_terms) if term not in long]
    numbers = np.concatenate([weights.members(predictor.table(term)) for term in short])
    whole = weights.design(predictor, short, rows, rows.column, len(targets))
    design = whole[:, numbers]

    def table_of(term: Term) -> _Table:
        name = predictor.table(term)
        return _Table(name, rows.column(term.name), precisions[name], name in elbo.learned, design)

    tables, shared = [table_of(term) for term in long], weights.prior_mean.copy()
    gram, noise = (design.T @ design).toarray(), 0.5
    residual = targets - whole @ shared
    for table in tables * _ROUNDS:
        residual += table.mean.take(table.codes)
        totals = np.bincount(table.codes, residual)
        prior = variables.shared_precision(precisions)[numbers] * noise
        shrunk = scale_rows(table.sums, 1 / (table.counts + table.precision * noise))
        inverse = np.linalg.inv(gram - (shrunk.T @ table.sums).toarray() + np.diag(prior))
        offset = shared - weights.prior_mean
        step = inverse @ (design.T @ residual - shrunk.T @ totals - prior * offset[numbers])
        shared[numbers] += step
        residual -= design @ step
        determined = np.zeros(len(weights))
        determined[numbers] = 1 - prior * inverse.diagonal()
        for name in {predictor.table(term) for term in short} & {*elbo.learned}:
            members = weights.members(name)
            squares = np.square(shared - weights.prior_mean)[members].sum()
            precisions[name] = _precision(determined[members].sum(), squares)
        others = determined.sum() + sum(t.determined for t in tables if t is not table)
        squares = np.square(residual).sum()
        noise = table.fit(totals - table.sums @ step, squares, len(targets) - others, noise)
        residual -= table.mean.take(table.codes)
        precisions[table.name] = table.precision

    for term, table in zip(long[1:], tables[1:], strict=True):
        shared[weights.find(table.name, term.levels(rows)[: len(table.mean)])] = table.mean
    log_sd, by_query = np.log(noise) / 2, tables[0].mean
    if not model.gaussian:
        shared, by_query, residual = (x / noise**0.5 for x in (shared, by_query, residual))
        precisions |= {name: precisions[name] * noise for name in elbo.learned}
        noise = 1.0
    cell_precision = precisions[predictor.table(PAIR)]
    log_noise = weights.members(f"{LOG_NOISE}.{BIAS.name}")
    shared[log_noise] = log_sd

    pair = rows.columns["pair"]  # in a first chunk, these are also the variables' pairs
    local_precision = np.bincount(pair) / noise
    totals = variables.centre(0, shared) + by_query.take(rows.by_pair[QUERY.name])
    totals += np.bincount(pair, residual) / noise / (local_precision + cell_precision)
    diagonal = elbo.likelihood.exposure()[1] / noise
    diagonal[log_noise] = 2 * len(targets)
    return replace(
        parameters,
        mean=np.r_[totals, shared],
        local_precision=local_precision[None],
        shared_precision=diagonal,
        precisions=precisions,
    )
