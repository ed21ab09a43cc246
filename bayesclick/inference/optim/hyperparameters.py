"""Learning the prior scales: the ELBO's derivatives in each learned log precision."""

import numpy as np

from bayesclick.inference.guide.local import Tier
from bayesclick.inference.guide.variables import Precisions, Unknowns, dot
from bayesclick.inference.optim.newton import System
from bayesclick.inference.primitives import HYPER_RATE, HYPER_SHAPE
from bayesclick.inference.terms import PAIR, QUERY


class Scales:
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
        unknowns: Unknowns,
        tables: tuple[str, ...],
        point: np.ndarray,
        tiers: list[Tier],
        precisions: Precisions,
        variance: np.ndarray,
    ) -> None:
        self.unknowns, self.tables = unknowns, tables
        weights, (totals, shared) = unknowns.weights, unknowns.split(point)
        # For each table: how much of its weights the evidence fixes, that squared, and their size.
        sums, self.tugs = np.zeros((len(tables), 3)), list[tuple[int, int, np.ndarray]]()
        for k, (head, tier) in enumerate(zip(unknowns.local_heads, tiers, strict=True)):
            query, own = tier.split(totals[k] - unknowns.centre(k, shared))
            parts = zip(
                (PAIR, QUERY), tier.determined(), (own, query), tier.tugs(query, own), strict=True
            )
            for term, fixed, values, tug in parts:
                if head.table(term) in tables:
                    j = tables.index(head.table(term))
                    sums[j] = fixed.sum(), dot(fixed, fixed), dot(values, values)
                    if term is PAIR and head.part_terms:
                        sums[j, 2] += ((1 - tier.follows) ** 2 * tier.doubt).sum()
                    self.tugs.append((j, k, tug))
        sums = unknowns.team.sum(sums)

        prior, offset = unknowns.shared_precision(precisions), shared - weights.prior_mean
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

    def solve(self, system: System, gradient: np.ndarray) -> np.ndarray:
        """The Newton step in the means and then the log precisions, with their cross terms."""
        unknowns, size = self.unknowns, len(gradient) - len(self.tables)
        step = system.solve(gradient[:size])
        if not self.tables:
            return step
        totals, shared = unknowns.split(step)
        through_means = np.zeros(len(self.tables))
        offsets = [total - unknowns.centre(k, shared, 0) for k, total in enumerate(totals)]
        for j, k, tug in self.tugs:
            through_means[j] = dot(tug, offsets[k])
        through_means = unknowns.team.sum(through_means) + self._by_table(self.shared_tug * shared)
        rescale = (gradient[size:] + through_means) / self.information

        pulled = np.zeros(size)
        local, shared = unknowns.split(pulled)
        for j, k, tug in self.tugs:
            local[k] += rescale[j] * tug
        for (numbers, multipliers), pull in zip(unknowns.centres, local, strict=True):
            shared[numbers] -= np.einsum("wp,p->w", multipliers, pull)
        shared[:] = unknowns.team.sum(shared) + np.r_[rescale, 0][self.place] * self.shared_tug
        return np.r_[step + system.solve(pulled), rescale]
