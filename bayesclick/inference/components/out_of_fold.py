"""A network as the prior mean of pairs, fitted so that no pair's clicks are counted twice.

One network would learn some of each pair's noise, and hand it back as that pair's prior. The pairs
would then seem to lie closer to it than new ones do, and every interval would be too narrow. So
the pairs are split into folds, and each gets its prior mean from a network that did not train on
it, as in cross-fitting (Chernozhukov et al. 2018):

    prior mean of pair p = f_fold(p)(features of p),    f_k trained on the pairs outside fold k.

The pairs' learned scale then includes the networks' error.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from bayesclick.data.encoded import EncodedLog
from bayesclick.inference.components.network import FittedNetwork, Network
from bayesclick.inference.program.component import Component, Target, under

FOLDS = 3


@dataclass(frozen=True)
class PairNetwork(Network):
    """A module's output for the features of a query and a document."""

    def component(self, arrays: dict[str, np.ndarray]) -> "CrossFitted":  # type: ignore[override]
        members = [Network.component(self, under(str(fold), arrays)) for fold in range(FOLDS)]
        return CrossFitted(tuple(members), arrays.get("keys", np.zeros(0, np.int64)))


@dataclass(frozen=True)
class CrossFitted(Component):
    """A network for each fold, and the sorted `keys` of the pairs that they were fitted to."""

    members: tuple[FittedNetwork, ...]
    keys: np.ndarray = field(repr=False)

    @property
    def notes(self) -> list[str]:
        return [
            "The backbone's weights are point estimates. Each pair's interval includes their "
            "error, as measured on held-out pairs."
        ]

    def at(self, rows: EncodedLog) -> np.ndarray:
        """A known pair gets its own fold's output, and any other the mean of all folds'."""
        keys = rows.keys[rows.columns["pair"]]
        result = np.zeros((2, len(keys)))
        if not len(self.keys):
            return result
        known = self.keys.take(np.searchsorted(self.keys, keys), mode="clip") == keys
        folds, shares = _folds(keys), np.where(known, 1, 1 / FOLDS)
        for fold, member in enumerate(self.members):
            if len(asked := np.flatnonzero(~known | (folds == fold))):
                result[:, asked] += shares[asked] * member.at(rows.take(asked))
        return result

    def fit(self, target: Target) -> "CrossFitted":
        keys = target.examples.rows.keys
        targets = (replace(target, held_out=_folds(keys) == fold) for fold in range(FOLDS))
        return CrossFitted(tuple(map(FittedNetwork.fit, self.members, targets)), keys)

    def arrays(self) -> dict[str, np.ndarray]:
        each = enumerate(member.arrays() for member in self.members)
        arrays = {f"{fold}/{k}": v for fold, own in each for k, v in own.items()}
        return arrays | {"keys": self.keys}


def _folds(keys: np.ndarray) -> np.ndarray:
    """By the key alone, so that a pair stays in its fold through every update."""
    return (keys * 0x2545F4914F6CDD1D >> 40) % FOLDS
