"""What the pages seen so far have left behind: a quadratic in the unknowns.

It is kept as `slope . x - x . curvature . x / 2`, so that evidence adds up across chunks and
shards, and is discounted by one multiplication.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bayesclick.data.arrays import ranges
from bayesclick.data.encoded import DOC_BITS, LENGTHS, Rows, queries_of
from bayesclick.data.encoder import last_values
from bayesclick.inference.terms import USUAL_RANK_CENTRE


def widened(matrix: sparse.csr_array, rows: int, columns: int) -> sparse.csr_array:
    """The matrix with empty rows and columns added."""
    starts = matrix.indptr
    if rows > matrix.shape[0]:
        starts = np.pad(starts, (0, rows - matrix.shape[0]), "edge")
    return sparse.csr_array((matrix.data, matrix.indices, starts), (rows, columns))


def among(numbers: np.ndarray, values: np.ndarray, size: int) -> sparse.csr_array:
    """A square matrix that has `values` in the rows and columns `numbers`, and zero elsewhere."""
    rows, columns = np.nonzero(values)
    cells = numbers[rows].astype(np.int32), numbers[columns].astype(np.int32)
    return sparse.csr_array((values[rows, columns], cells), (size, size))


def scale_rows(matrix: sparse.csr_array, factors: np.ndarray) -> sparse.csr_array:
    data = matrix.data * np.repeat(factors, np.diff(matrix.indptr))
    return sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)


@dataclass(frozen=True)
class Curvature:
    """Minus the Hessian of a log-likelihood, less the cross terms between pairs.

    Attributes
    ----------
    own
        [local head, pair]: of each pair's total score.
    cross
        [pair, weight] for each local head.
    shared
        [weight, weight].
    """

    own: np.ndarray
    cross: tuple[sparse.csr_array, ...]
    shared: sparse.csr_array

    def __add__(self, other: "Curvature") -> "Curvature":
        cross = (a + b if a.nnz else b for a, b in zip(self.cross, other.cross, strict=True))
        return Curvature(self.own + other.own, tuple(cross), self.shared + other.shared)

    def plus(self, weights: np.ndarray, values: np.ndarray) -> "Curvature":
        """With `values` added among some shared `weights`."""
        return replace(self, shared=self.shared + among(weights, values, self.shared.shape[0]))

    def __matmul__(self, point: np.ndarray) -> np.ndarray:
        """Times a point: every local head's totals, and then the shared weights."""
        totals, weights = point[: self.own.size].reshape(self.own.shape), point[self.own.size :]
        local, shared = self.own * totals, self.shared @ weights
        for k, cross in enumerate(self.cross):
            if cross.nnz:
                local[k] += cross @ weights
                shared += cross.T @ totals[k]
        return np.concatenate([local.ravel(), shared])


class Quadratic(NamedTuple):
    slope: np.ndarray
    curvature: Curvature


@dataclass(frozen=True)
class Pairs:
    """The local part of the evidence, for whole queries, in order of key.

    Attributes
    ----------
    counts
        As `Rows.pair_counts` gives them. Never discounted.
    slope, own, cross
        The quadratic's rows, as in `Curvature`.
    traits
        The document features that each pair was last shown with.
    """

    keys: np.ndarray
    counts: np.ndarray
    slope: np.ndarray
    own: np.ndarray
    cross: tuple[sparse.csr_array, ...]
    traits: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.keys)

    @classmethod
    def blank(cls, keys: np.ndarray, heads: int) -> "Pairs":
        zeros = np.zeros((heads, len(keys)))
        cross = (sparse.csr_array((len(keys), 0)),) * heads
        return cls(keys, np.zeros((5, len(keys))), zeros, zeros, cross)

    def usual_rank(self, unseen: float) -> np.ndarray:
        """Each pair's centred mean log rank."""
        shown, _, log_ranks, *_ = self.counts
        return np.where(shown > 0, log_ranks / np.maximum(shown, 1) - USUAL_RANK_CENTRE, unseen)

    @cached_property
    def rows(self) -> Rows:
        """Each pair alone at the top of a page, with its traits."""
        one = np.ones(len(self), np.int32)
        top = {"pair": self.keys, "rank": one, "last_click": one < 0, LENGTHS: one}
        return Rows.from_lasting(self.traits | top)

    def described_by(self, rows: Rows, names: Iterable[str], unseen_only: bool) -> "Pairs":
        """With the features that `rows` last show their pairs with. It must include those pairs."""
        places, traits = np.searchsorted(self.keys, rows.keys), dict(self.traits)
        chosen = self.counts[0, places] == 0 if unseen_only else slice(None)
        for name, values in last_values(rows, tuple(names)).items():
            traits[name] = traits.get(name, np.zeros(len(self))).astype(values.dtype)
            traits[name][places[chosen]] = values[chosen]
        return replace(self, traits=traits)

    def take(self, index: np.ndarray | slice) -> "Pairs":
        return Pairs(
            self.keys[index],
            self.counts[:, index],
            self.slope[:, index],
            self.own[:, index],
            tuple(cross[index] for cross in self.cross),
            {name: values[index] for name, values in self.traits.items()},
        )

    def of_queries(self, queries: np.ndarray) -> np.ndarray:
        """The places of all pairs of some sorted queries."""
        bounds = (np.searchsorted(self.keys, q << DOC_BITS) for q in (queries, queries + 1))
        return ranges(*bounds)

    def overridden_by(self, newer: "Pairs") -> "Pairs":
        """With `newer`'s queries in place of its own."""
        keep = np.ones(len(self), bool)
        keep[self.of_queries(np.unique(queries_of(newer.keys)))] = False
        return join([self if keep.all() else self.take(np.flatnonzero(keep)), newer])

    def has(self, keys: np.ndarray) -> np.ndarray:
        if not len(self):
            return np.zeros(len(keys), bool)
        return self.keys.take(np.searchsorted(self.keys, keys), mode="clip") == keys

    def including(self, keys: np.ndarray) -> "Pairs":
        """With a blank entry for each of the sorted `keys` that it lacks."""
        keys = keys[~self.has(keys)]
        traits = {name: np.zeros(len(keys), values.dtype) for name, values in self.traits.items()}
        return join([self, replace(Pairs.blank(keys, len(self.cross)), traits=traits)])


def join(parts: Sequence[Pairs]) -> Pairs:
    """Parts with no pair in common, as one."""
    parts = [part for part in parts if len(part)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    width = max((cross.shape[1] for part in parts for cross in part.cross), default=0)
    together = Pairs(
        np.concatenate([part.keys for part in parts]),
        np.hstack([part.counts for part in parts]),
        np.hstack([part.slope for part in parts]),
        np.hstack([part.own for part in parts]),
        tuple(
            sparse.vstack([widened(x, x.shape[0], width) for x in crosses], "csr")
            for crosses in zip(*(part.cross for part in parts), strict=True)
        ),
        {name: np.concatenate([part.traits[name] for part in parts]) for name in parts[0].traits},
    )
    return together.take(np.argsort(together.keys, kind="stable"))
