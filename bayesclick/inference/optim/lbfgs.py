"""Limited-memory BFGS, which corrects a Newton step for the curvature that it leaves out.

Each recent move s, and the fall y in the gradient over it, updates the inverse curvature:

    H <- (I - s y' / s'y) H (I - y s' / s'y) + s s' / s'y.

The first H is the Newton system's. Nocedal (1980) has the two-loop recursion used here.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

_MEMORY = 10
_LEAST_CURVATURE = 0.02  # of what the step assumed; less would make the next step far too long


@dataclass(frozen=True)
class LBFGS:
    """`inner` is the inner product of two vectors, which may be spread over shards."""

    inner: Callable[[np.ndarray, np.ndarray], float]
    history: tuple[tuple[np.ndarray, np.ndarray, float], ...] = ()

    def updated(self, move: np.ndarray, before: np.ndarray, after: np.ndarray) -> "LBFGS":
        """Having seen the gradient go from `before` to `after` over a `move`."""
        fall = before - after
        curvature = self.inner(move, fall)
        if not curvature > _LEAST_CURVATURE * self.inner(move, before) > 0:
            return self
        latest = move.astype(np.float32), fall.astype(np.float32), curvature
        return replace(self, history=(*self.history, latest)[-_MEMORY:])

    def step(self, gradient: np.ndarray, solve: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """`solve(gradient)`, corrected."""
        shares, rest = [], gradient.astype(np.float32) if self.history else gradient
        for move, fall, curvature in reversed(self.history):
            shares.append(self.inner(move, rest) / curvature)
            rest -= shares[-1] * fall
        step = solve(rest).astype(rest.dtype, copy=False)
        for (move, fall, curvature), share in zip(self.history, reversed(shares), strict=True):
            step += (share - self.inner(fall, step) / curvature) * move
        return step
