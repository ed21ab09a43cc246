"""Limited-memory BFGS: what the last few steps showed of the curvature that a step leaves out."""

from collections import deque
from collections.abc import Callable

import numpy as np

_DEPTH = 10


class LBFGS:
    """`inner` is the inner product of two vectors, which may be spread over shards."""

    def __init__(self, inner: Callable[[np.ndarray, np.ndarray], float]) -> None:
        self.inner = inner
        self.pairs: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=_DEPTH)

    def remember(self, move: np.ndarray, before: np.ndarray, after: np.ndarray) -> None:
        """Note that the gradient went from `before` to `after` over a `move`."""
        change = before - after
        bend = self.inner(move, change)
        if bend > 0.02 * self.inner(move, before) > 0:
            self.pairs.append((move.astype(np.float32), change.astype(np.float32), bend))

    def step(self, gradient: np.ndarray, solve: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """`solve(gradient)`, corrected."""
        shares, rest = [], gradient.astype(np.float32) if self.pairs else gradient
        for move, change, bend in reversed(self.pairs):
            shares.append(self.inner(move, rest) / bend)
            rest -= shares[-1] * change
        step = solve(rest).astype(rest.dtype, copy=False)
        for (move, change, bend), share in zip(self.pairs, reversed(shares), strict=True):
            step += (share - self.inner(change, step) / bend) * move
        return step
