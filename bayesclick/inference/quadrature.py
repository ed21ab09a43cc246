"""The few draws at which a pass evaluates the likelihood."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesclick.data.rows import Rows

# Impressions of a pair: below the first its posterior is wide, and above the second narrow.
_THIN, _THICK = 30, 200


class Rule(NamedTuple):
    """Quadrature: [draw, 1] standard normal `nodes`, and their `shares`.

    If `dealt`, a page meets just one of the nodes, in turn.
    """

    nodes: Tensor
    shares: Tensor
    dealt: bool

    @classmethod
    def for_results(cls, shown: np.ndarray, device: torch.device, can_deal: bool = False) -> "Rule":
        """The cheapest rule that will do for results whose pairs have been `shown` so often.

        That is an antithetic pair of draws. Wide posteriors get the mean as a third, since two miss
        the tail that rare clicks come from. Narrow ones have pages enough to share the pair.
        """
        dealt = can_deal and bool((shown < _THICK).mean() < 0.1)
        nodes, shares = np.polynomial.hermite_e.hermegauss(2 + int((shown < _THIN).mean() > 0.25))
        parts = nodes[:, None], shares / (shares[0] if dealt else shares.sum())
        rule = (torch.tensor(x, dtype=torch.float32, device=device) for x in parts)
        return cls(next(rule), next(rule), dealt)


def page_order(rows: Rows, shown: np.ndarray) -> np.ndarray:
    """A key that sorts pages by the rule they need, then by query, so a batch meets few pairs."""
    query, top = rows.by_pair["query"], rows.column("pair", rows.starts[:-1])
    typical = np.bincount(query, shown**2) / np.bincount(query, shown).clip(1)
    query = query.take(top)
    return query + len(shown) * np.digitize(typical, [1.5 * _THIN, 2 * _THICK]).take(query)


def wide_first(shown: np.ndarray) -> np.ndarray:
    """An order for results whose pairs were `shown` so often, by the rule they need."""
    wide = shown < _THIN
    return np.r_[np.flatnonzero(wide), np.flatnonzero(~wide)]
