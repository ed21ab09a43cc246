"""Components: terms that have a fitter of their own, such as factors and networks.

In a local linear predictor, a component is added to each pair's prior mean, so it is fitted to the
stored Gaussian sites and never needs old pages. In any other, it is added to the predictor itself.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesclick.data.encoded import EncodedLog
from bayesclick.inference.terms import Column, Lookup, Term

Loss = Callable[[np.ndarray, Tensor], Tensor]
"""(some rows, the component's value at them) -> their mean negative log-likelihood."""


class Examples(NamedTuple):
    rows: EncodedLog
    loss: Loss


@dataclass(frozen=True)
class Target:
    """A regression problem for a component.

    Attributes
    ----------
    examples
        Rows of one result each, and the loss at them.
    held_out
        Other examples to stop training on; or a mask of those among `examples` to keep for that.
    values, weight
        For pairs: the loss as `weight * (output - values)^2 / 2`.
    first
        Whether this is the first turn on its chunk.
    enough
        A held-out loss at which training may stop at once.
    """

    examples: Examples
    held_out: Examples | np.ndarray
    rng: np.random.Generator
    device: torch.device
    callback: Callable[[], object]
    values: np.ndarray | None = None
    weight: np.ndarray | None = None
    first: bool = True
    enough: float = 0.0


@dataclass(frozen=True)
class RowTarget:
    """The clicks of `rows`, for a component that is added to their log odds.

    Attributes
    ----------
    valid
        Other rows on which to stop training, if the user gave any.
    offset
        The rest of the linear predictor.
    """

    rows: EncodedLog
    valid: EncodedLog | None
    offset: float
    rng: np.random.Generator
    device: torch.device
    callback: Callable[[], object]


class Component(ABC):
    """A fitted component. It never changes: `fit` gives a new one."""

    @abstractmethod
    def at(self, rows: EncodedLog) -> np.ndarray:
        """[2, row]: its mean and variance."""

    def draw(self, rows: EncodedLog, count: int, rng: np.random.Generator) -> np.ndarray:
        """[draw, row]: joint draws. A point estimate gives one, which stands for all."""
        return self.at(rows)[:1]

    def effects(self) -> dict[str, np.ndarray]:
        """By feature: [3, global code] means, variances and site precisions of its weights."""
        return {}

    def learned_precisions(self) -> dict[str, tuple[float, np.ndarray]]:
        """By name: a prior precision, and the share of each weight's that the log determines."""
        return {}

    @property
    def notes(self) -> list[str]:
        """What a reader of its results should know."""
        return []

    @abstractmethod
    def fit(self, target: Any) -> "Component":
        """Fit a `Target` in a local linear predictor, and a `RowTarget` in any other."""

    def discounted(self, discount: float) -> "Component":
        """With whatever it keeps of earlier rows multiplied by `discount`."""
        return self

    @abstractmethod
    def arrays(self) -> dict[str, np.ndarray]:
        """All that `ComponentTerm.component` needs to make it again."""


@dataclass(frozen=True)
class ComponentTerm(Term, ABC):
    """A term that a `Component` answers."""

    scale: float | None = 1.0
    is_component = True
    is_network: ClassVar[bool] = False

    @abstractmethod
    def component(self, arrays: dict[str, np.ndarray]) -> Component:
        """The component that was saved as `arrays`; with none, one that has learned nothing."""

    def lookup(self, column: Column) -> Lookup:
        return column("row"), None


def under(prefix: str, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays whose names start with `prefix` and a slash, named without those."""
    start = f"{prefix}/"
    return {k.removeprefix(start): v for k, v in arrays.items() if k.startswith(start)}
