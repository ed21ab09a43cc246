"""What the loop needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import reduce
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from bayesclick.data.pages import Pages
from bayesclick.data.rows import Rows
from bayesclick.errors import DataError
from bayesclick.inference.primitives import link, run
from bayesclick.inference.terms import Feature, Head


_KINDS: dict[str, type["Program"]] = {}


def _kind(cls: type) -> str:
    """The name that a saved file has for a model's class."""
    return cls.__name__ if cls.__module__.startswith("bayesclick.") else f"user:{cls.__name__}"


@dataclass(frozen=True)
class Program(ABC):
    """A Pyro program over a batch of pages. Its fields are its settings, saved as JSON.

    Attributes
    ----------
    coupling
        How the results of a page depend on one another, which decides how curvature is found.
        "page": a page's likelihood is linear in each result's chances, as a chain's is.
        "counts": independent given the last click, and `log_prob` takes counts.
        "rows": independent.
    relevance_from
        The scores whose product is a pair's relevance.
    groups
        Other names that users may give one score, or several at once.
    """

    coupling: ClassVar[Literal["page", "counts", "rows"]] = "page"
    relevance_from: ClassVar[tuple[str, ...]] = ("attractiveness",)
    groups: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    def __init_subclass__(cls) -> None:
        _KINDS[_kind(cls)] = cls

    def describe(self) -> dict[str, Any]:
        """The class and the settings, as a saved file holds them."""
        return {"kind": _kind(type(self)), "settings": asdict(self)}

    @staticmethod
    def described(description: dict[str, Any], path: object) -> "Program":
        kind = description["kind"]
        if kind not in _KINDS:
            name = kind.removeprefix("user:")
            raise DataError(f"{path} holds the model {name}. Define or import that class first.")
        return _KINDS[kind](**description["settings"])

    @abstractmethod
    def program(self, pages: Pages) -> Tensor | None:
        """Declare the scores, and observe the outcome."""

    def __call__(self, pages: Pages) -> Tensor | None:
        return self.program(pages)

    def usable(self, rows: Rows) -> tuple[Rows, dict[str, int]]:
        """The rows to learn from, and a count by reason of any that are left out."""
        return rows, {}

    def relevance(self, chances: Mapping[str, np.ndarray]) -> np.ndarray:
        """A pair's relevance, from the chances in `relevance_from`."""
        return reduce(np.multiply, chances.values())

    def heads(self, observed: tuple[str, ...] = ("click",)) -> tuple[Head, ...]:
        """The scores that the program declares when these columns are observed."""
        found: dict[str, Head] = {}

        def record(head: Head, pages: Pages) -> Tensor:
            found[head.name] = head
            return link(head, torch.zeros(1, 1))

        one = np.ones(1, np.int32)
        columns = {"pair": one - 1, "rank": one} | dict.fromkeys(observed, one > 0)
        columns |= dict.fromkeys(self.columns, np.zeros(1, np.float32))
        run(self, Pages(Rows(np.arange(2), columns, {"pair": one - 1}), one - 1), record)
        return tuple(found.values())

    @property
    def columns(self) -> tuple[str, ...]:
        """Feature columns that the program reads from `pages` itself, outside any term."""
        return ()

    @property
    def features(self) -> tuple[str, ...]:
        """Every feature column that the program needs."""
        terms = [t for head in self.heads() for t in head.direct_terms if isinstance(t, Feature)]
        return tuple(dict.fromkeys([*(term.name for term in terms), *self.columns]))
