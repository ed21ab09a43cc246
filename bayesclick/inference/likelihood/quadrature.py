"""The few draws at which a pass evaluates the likelihood."""

from enum import Enum
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesclick.data.encoded import EncodedLog

# Impressions of a pair: below the first its posterior is wide, and above the second narrow.
_THIN, _THICK = 30, 200


class Rule(NamedTuple):
    """Quadrature: [draw, 1] standard normal `nodes`, and their `shares`.

    If `dealt`, a page meets just one of the nodes, in turn.
    """

    nodes: Tensor
    shares: Tensor
    dealt: bool


class Kind(Enum):
    """Which rule to use. Its value is how many draws a page meets.

    An antithetic pair of draws usually does. Wide posteriors get the mean as a third, since two
    miss the tail that rare clicks come from. Narrow ones have pages enough to share the pair.
    """

    DEALT, PAIR, WITH_MEAN = 1, 2, 3

    @classmethod
    def for_results(cls, shown: np.ndarray, can_deal: bool = False) -> "Kind":
        """The cheapest that will do for results whose pairs have been `shown` so often."""
        if can_deal and (shown < _THICK).mean() < 0.1:
            return cls.DEALT
        return cls.WITH_MEAN if (shown < _THIN).mean() > 0.25 else cls.PAIR

    def rule(self, device: torch.device) -> Rule:
        dealt = self is Kind.DEALT
        nodes, shares = np.polynomial.hermite_e.hermegauss(max(self.value, 2))
        tensor = partial(torch.tensor, dtype=torch.float32, device=device)
        return Rule(tensor(nodes[:, None]), tensor(shares / shares[: self.value].sum()), dealt)


def page_order(rows: EncodedLog, shown: np.ndarray) -> np.ndarray:
    """A key that sorts pages by the rule they need, then by query, so a batch meets few pairs."""
    query, top = rows.by_pair["query"], rows.column("pair", rows.starts[:-1])
    typical = np.bincount(query, shown**2) / np.bincount(query, shown).clip(1)
    query = query.take(top)
    return query + len(shown) * np.digitize(typical, [1.5 * _THIN, 2 * _THICK]).take(query)


def wide_first(shown: np.ndarray) -> np.ndarray:
    """An order for results whose pairs were `shown` so often, by the rule they need."""
    wide = shown < _THIN
    return np.r_[np.flatnonzero(wide), np.flatnonzero(~wide)]
