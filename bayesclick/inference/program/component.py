"""Terms that are not a table of weights: factors and networks.

In a local head, a part is added to each pair's prior mean, so it learns from the stored evidence
and never needs old pages. Elsewhere it is added to the score.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesclick.data.encoded import EncodedLog
from bayesclick.inference.terms import Column, Lookup, Term

Loss = Callable[[np.ndarray, Tensor], Tensor]
"""(some rows, the part's value at them) -> their mean negative log-likelihood."""


class Examples(NamedTuple):
    rows: EncodedLog
    loss: Loss


@dataclass(frozen=True)
class Target:
    """What the rest of the model wants of a part.

    Attributes
    ----------
    examples
        Rows of one result each, and the loss at them.
    held_out
        Other examples to stop training on; or a mask of those among `examples` to keep for that.
    target, weight
        For pairs: the loss as `weight * (value - target)^2 / 2`.
    first
        Whether this is the first turn on its chunk.
    """

    examples: Examples
    held_out: Examples | np.ndarray
    rng: np.random.Generator
    device: torch.device
    callback: Callable[[], object]
    target: np.ndarray | None = None
    weight: np.ndarray | None = None
    first: bool = True


class Component(ABC):
    """A fitted part. It never changes: `fit` gives a new one."""

    @abstractmethod
    def at(self, rows: EncodedLog) -> np.ndarray:
        """[2, row]: its mean and variance."""

    @abstractmethod
    def fit(self, lesson: Target) -> "Component": ...

    def discounted(self, discount: float) -> "Component":
        """With whatever it keeps of earlier rows multiplied by `discount`."""
        return self

    @abstractmethod
    def arrays(self) -> dict[str, np.ndarray]:
        """All that `ComponentTerm.part` needs to make it again."""


@dataclass(frozen=True)
class ComponentTerm(Term, ABC):
    """A term that a `Component` answers."""

    scale: float | None = 1.0
    is_component = True

    @abstractmethod
    def part(self, arrays: dict[str, np.ndarray]) -> Component:
        """The part that was saved as `arrays`; with none, one that has learned nothing."""

    def lookup(self, column: Column) -> Lookup:
        return column("row"), None


def under(prefix: str, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays whose names start with `prefix` and a slash, named without those."""
    start = f"{prefix}/"
    return {k.removeprefix(start): v for k, v in arrays.items() if k.startswith(start)}
