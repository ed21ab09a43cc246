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

from bayesclick.data.encoded import Rows
from bayesclick.inference.terms import Column, Lookup, Term

Loss = Callable[[np.ndarray, Tensor], Tensor]
"""(some rows, the part's value at them) -> their mean negative log-likelihood."""


class Examples(NamedTuple):
    rows: Rows
    loss: Loss


@dataclass(frozen=True)
class Lesson:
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
    tick: Callable[[], object]
    target: np.ndarray | None = None
    weight: np.ndarray | None = None
    first: bool = True


class Part(ABC):
    """A fitted part. It never changes: `taught` gives a new one."""

    @abstractmethod
    def at(self, rows: Rows) -> np.ndarray:
        """[2, row]: its mean and variance."""

    @abstractmethod
    def taught(self, lesson: Lesson) -> "Part": ...

    def discounted(self, keep: float) -> "Part":
        """With whatever it keeps of earlier rows multiplied by `keep`."""
        return self

    @abstractmethod
    def arrays(self) -> dict[str, np.ndarray]:
        """All that `PartTerm.part` needs to make it again."""


@dataclass(frozen=True)
class PartTerm(Term, ABC):
    """A term that a `Part` answers."""

    scale: float | None = 1.0
    is_part = True

    @abstractmethod
    def part(self, arrays: dict[str, np.ndarray]) -> Part:
        """The part that was saved as `arrays`; with none, one that has learned nothing."""

    def lookup(self, column: Column) -> Lookup:
        return column("row"), None


def under(prefix: str, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays whose names start with `prefix` and a slash, named without those."""
    start = f"{prefix}/"
    return {k.removeprefix(start): v for k, v in arrays.items() if k.startswith(start)}
