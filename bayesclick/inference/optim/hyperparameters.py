"""Learning the prior scales: the ELBO's derivatives in each learned log precision."""

import numpy as np

from bayesclick.inference.guide.local import LocalBlock
from bayesclick.inference.guide.variables import Precisions, Variables, dot
from bayesclick.inference.optim.newton import NewtonSystem
from bayesclick.inference.primitives import HYPER_RATE, HYPER_SHAPE
from bayesclick.inference.terms import PAIR, QUERY


class Hyperparameters:
    """The learned log precisions of `tables`, at one point.

    Attributes
    ----------
    values
        The scales themselves.
    gradient, information
        The ELBO's slope in each, and its expected curvature once the means have followed.
    """

    def __init__(
        self,
        variables: Variables,
        tables: tuple[str, ...],
        point: np.ndarray,
        local_blocks: list[LocalBlock],
        precisions: Precisions,
        variance: np.ndarray,
    ) -> None:
        self.variables, self.tables = variables, tables
        weights, (totals, shared) = variables.weights, variables.split(point)
        # For each table: how much of its weights the evidence fixes, that squared, and their size.
        sums, self.tugs = np.zeros((len(tables), 3)), list[tuple[int, int, np.ndarray]]()
        for k, (predictor, local_block) in enumerate(
            zip(variables.local_predictors, local_blocks, strict=True)
        ):
            query, own = local_block.split(totals[k] - variables.centre(k, shared))
            parts = zip(
                (PAIR, QUERY),
                local_block.determined(),
                (own, query),
                local_block.tugs(query, own),
                strict=True,
            )
            for term, fixed, values, tug in parts:
                if predictor.table(term) in tables:
                    j = tables.index(predictor.table(term))
                    sums[j] = fixed.sum(), dot(fixed, fixed), dot(values, values)
                    if term is PAIR and predictor.component_terms:
                        sums[j, 2] += (
                            (1 - local_block.shrinkage) ** 2 * local_block.prior_mean_variance
                        ).sum()
                    self.tugs.append((j, k, tug))
        sums = variables.collective.all_reduce(sums)

        prior, offset = variables.shared_precision(precisions), shared - weights.prior_mean
        fixed = (1 - prior * variance).clip(0)
        self.place = weights.each(
            tables.index(t) if t in tables else len(tables) for t in weights.terms
        )
        self.place, self.shared_tug = self.place.astype(int), -prior * offset
        sums += np.transpose([self._by_table(x) for x in (fixed, fixed**2, offset**2)])

        precision = np.array([precisions[table] for table in tables])
        self.values = precision**-0.5
        gained, lost = sums[:, 0] / 2 + HYPER_SHAPE, precision * (sums[:, 2] / 2 + HYPER_RATE)
        self.gradient = gained - lost
        # Far from the optimum the expected curvature is too small: the second part holds it back.
        self.information = sums[:, 1] / 2 + HYPER_RATE * precision + np.abs(self.gradient)

    def _by_table(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.place, values, len(self.tables) + 1)[:-1]

    def solve(self, system: NewtonSystem, gradient: np.ndarray) -> np.ndarray:
        """The Newton step in the means and then the log precisions, with their cross terms."""
        variables, size = self.variables, len(gradient) - len(self.tables)
        step = system.solve(gradient[:size])
        if not self.tables:
            return step
        totals, shared = variables.split(step)
        through_means = np.zeros(len(self.tables))
        offsets = [total - variables.centre(k, shared, 0) for k, total in enumerate(totals)]
        for j, k, tug in self.tugs:
            through_means[j] = dot(tug, offsets[k])
        through_means = variables.collective.all_reduce(through_means) + self._by_table(
            self.shared_tug * shared
        )
        rescale = (gradient[size:] + through_means) / self.information

        pulled = np.zeros(size)
        local, shared = variables.split(pulled)
        for j, k, tug in self.tugs:
            local[k] += rescale[j] * tug
        for (numbers, multipliers), pull in zip(variables.centres, local, strict=True):
            shared[numbers] -= np.einsum("wp,p->w", multipliers, pull)
        shared[:] = (
            variables.collective.all_reduce(shared)
            + np.r_[rescale, 0][self.place] * self.shared_tug
        )
        return np.r_[step + system.solve(pulled), rescale]
