"""Gauss-Hermite quadrature of a page's expected log-likelihood.

With the linear predictors of a page independent, and each N(m, s^2),

    E[f] ~ sum_k w_k f(m + z_k s e),

where z and w are the nodes and weights of a one-dimensional rule, and e holds a fixed random sign
for each predictor. The signs make the cross terms cancel across pages. The nodes never change
during a fit, so the optimiser sees a smooth, deterministic function.
"""

from enum import Enum
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesclick.data.encoded import EncodedLog

# A pair's posterior is wide below the first of these counts of impressions, and narrow above the
# second.
_FEW_IMPRESSIONS, _MANY_IMPRESSIONS = 30, 200


class Rule(NamedTuple):
    """[node, 1] standard normal `nodes`, and their `weights`.

    If `alternating`, each page is evaluated at only one of the two nodes, in turn.
    """

    nodes: Tensor
    weights: Tensor
    alternating: bool

    def one_node(self, pages: Tensor) -> Tensor:
        """A node for each of these page numbers, in proportion to the weights."""
        cycle = pages.new_tensor([1, 0, 1, 1, 2, 1] if len(self.weights) == 3 else [0, 1])
        return cycle[pages % len(cycle)]


class Order(Enum):
    """The number of nodes at which a page is evaluated.

    Two usually do. A wide posterior needs three, since two miss the tail that rare clicks come
    from. A narrow one has enough pages for them to take the two nodes in turn.
    """

    ALTERNATING, TWO, THREE = 1, 2, 3

    @classmethod
    def for_results(cls, shown: np.ndarray, may_alternate: bool = False) -> "Order":
        """The cheapest that will do for results whose pairs have been `shown` so often."""
        if may_alternate and (shown < _MANY_IMPRESSIONS).mean() < 0.1:
            return cls.ALTERNATING
        return cls.THREE if (shown < _FEW_IMPRESSIONS).mean() > 0.25 else cls.TWO

    def rule(self, device: torch.device) -> Rule:
        nodes, weights = np.polynomial.hermite_e.hermegauss(max(self.value, 2))
        tensor = partial(torch.tensor, dtype=torch.float32, device=device)
        weights = weights / weights[: self.value].sum()
        return Rule(tensor(nodes[:, None]), tensor(weights), self is Order.ALTERNATING)


def page_order(rows: EncodedLog, shown: np.ndarray) -> np.ndarray:
    """A key that sorts pages by the rule they need, then by query, so a batch has few pairs."""
    query, top = rows.by_pair["query"], rows.column("pair", rows.starts[:-1])
    typical = np.bincount(query, shown**2) / np.bincount(query, shown).clip(1)
    query, edges = query.take(top), [1.5 * _FEW_IMPRESSIONS, 2 * _MANY_IMPRESSIONS]
    return query + len(shown) * np.digitize(typical, edges).take(query)


def wide_first(shown: np.ndarray) -> np.ndarray:
    """An order for results whose pairs were `shown` so often, by the rule they need."""
    wide = shown < _FEW_IMPRESSIONS
    return np.r_[np.flatnonzero(wide), np.flatnonzero(~wide)]


def uniform_lots(patterns: EncodedLog, salts: np.ndarray, predictor: int) -> np.ndarray:
    """A number from -1 to 1 for each covariate pattern, the same in any batch or shard."""
    columns, state = patterns.columns, np.ones(len(patterns), np.uint64)
    if "pair" in columns:
        state += patterns.keys.astype(np.uint64).take(columns["pair"])
    for name, salt in zip(("rank", "last_click"), salts, strict=True):
        state *= salt
        state ^= state >> 29
        if name in columns:
            state += columns[name].astype(np.uint64)
    bits = (state * salts[0] >> 32).astype(np.uint32)
    # Each predictor reads its own bit for the sign, and the others from there on for the size.
    turn = predictor % 32 + 1
    return (~(bits >> turn | bits << 32 - turn)).view(np.int32) * np.float32(2**-31)
