"""What a fit needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property, reduce
from typing import Any, ClassVar, Literal, Self

import numpy as np
from torch import Tensor, nn

from bayesclick.data.encoded import EncodedLog
from bayesclick.data.encoder import Encoder
from bayesclick.data.log import ClickLog
from bayesclick.data.pages import Pages
from bayesclick.data.readers.source import chunks
from bayesclick.errors import DataError
from bayesclick.inference.program.own_sites import Declared, declared_by
from bayesclick.inference.terms import Feature, LinearPredictor, Popularity, RankByLayout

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
        "page": a page's likelihood is linear in each result's probabilities, as a chain's is.
        "counts": as "page", and independent given the last click, so alike results are counted.
        "rows": independent.
        "dense": in any way, through few weights.
    reordering_error
        The relative error of the gain that the model predicts for a new order, beyond what its
        posterior shows. It is zero for a model whose intervals take its assumptions as true.
    averaged
        Whether a prediction must be averaged over the linear predictor, not being linear in a
        probability.
    bounds_outcomes
        Whether the interval for a row of rates includes the noise of the observed rate.
    relevance_from
        The probabilities whose product is a pair's relevance.
    groups
        Other names that users may give one predictor, or several at once.
    propensity_of_clicks
        Whether a propensity compares clicks with those that the same results would get at rank 1,
        and so can exceed 1. Otherwise it compares examination.
    factors_at_top
        The shared predictors that `click_range` needs. With any, "attractiveness" is reported as
        the click probability at rank 1.
    drifting
        The local predictors that may drift, where `encode` adds the column `DAY`.
    screens_users
        Whether a fit leaves out the pages of bots, and a user's many repeats of one query.
    """

    coupling: ClassVar[Literal["page", "counts", "rows", "dense"]] = "page"
    reordering_error: ClassVar[float] = 0.0
    averaged: ClassVar[bool] = False
    bounds_outcomes: ClassVar[bool] = True
    relevance_from: ClassVar[tuple[str, ...]] = ("attractiveness",)
    groups: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    propensity_of_clicks: ClassVar[bool] = False
    screens_users: ClassVar[bool] = False
    factors_at_top: ClassVar[tuple[str, ...]] = ()
    drifting: ClassVar[tuple[str, ...]] = ()

    @property
    def of_pages(self) -> bool:
        """Whether this is a click model: one of how a user goes down a page."""
        return self.coupling in ("page", "counts")

    @property
    def is_classic(self) -> bool:
        """Whether this is one of the package's click models that assume one kind of user."""
        own = _kind(type(self)).startswith("user:")
        return self.of_pages and not own and not self.screens_users

    @property
    def of_rows(self) -> bool:
        """Whether each result is independent of the others, as a table's cells are."""
        return self.coupling == "rows"

    def __init_subclass__(cls) -> None:
        _KINDS[_kind(cls)] = cls

    def describe(self) -> dict[str, Any]:
        """The class and the settings, as a saved file holds them."""
        return {"kind": _kind(type(self)), "settings": self.settings()}

    def settings(self) -> dict[str, Any]:
        """The fields, but for torch modules given to `pyro.module`, which a fit stores by name."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        modules = [k for k, v in values.items() if isinstance(v, nn.Module) and self.of_pages]
        return {k: v for k, v in values.items() if k not in modules}

    @staticmethod
    def described(
        description: dict[str, Any], attached: dict[str, np.ndarray], path: object
    ) -> "Program":
        kind = description["kind"]
        if kind not in _KINDS:
            name = kind.removeprefix("user:")
            raise DataError(f"{path} holds the model {name}. Define or import that class first.")
        return _KINDS[kind].from_settings(description["settings"], attached)

    @abstractmethod
    def program(self, pages: Pages) -> Tensor | None:
        """Declare the linear predictors, and observe the outcome."""

    def __call__(self, pages: Pages) -> Tensor | None:
        return self.program(pages)

    def chunks(self, source: Any) -> Iterator[ClickLog]:
        """What the user has given, as logs."""
        return chunks(source)

    def for_log(self, log: ClickLog) -> Self:
        """This model with whatever it takes from the first log that it is fitted to."""
        return self

    def encode(self, encoder: Encoder, log: ClickLog) -> tuple[Encoder, EncodedLog]:
        """The encoder grown by the log's ids, and the log as numbers, its outcome as `click`."""
        return encoder.encode(log, self.features)

    @property
    def no_outcome(self) -> str:
        """What to tell the user of a log that has no outcome."""
        return "The log has no click column. Add one, or name it with click=."

    def measures_rates(self, rows: EncodedLog) -> bool:
        """Whether a row's outcome is a noisy click rate, and not one click."""
        return False

    def baseline(self, rows: EncodedLog) -> np.ndarray | None:
        """The prediction that this model corrects, if it is that kind."""
        return None

    def with_fields_of(self, settings: dict[str, Any]) -> "Program":
        """This model with whatever a fit found in its log, taken from saved `settings`."""
        return self

    def attachments(self) -> dict[str, np.ndarray]:
        """Arrays that a saved file must hold for `described` to make this model again."""
        return {}

    @classmethod
    def from_settings(cls, settings: dict[str, Any], attached: dict[str, np.ndarray]) -> "Program":
        return cls(**settings)

    def usable(self, rows: EncodedLog) -> tuple[EncodedLog, dict[str, int]]:
        """The rows to learn from, and a count by reason of any that are left out."""
        return rows, {}

    def relevance(self, probabilities: Mapping[str, np.ndarray]) -> np.ndarray:
        """A pair's relevance, from the probabilities in `relevance_from`."""
        return reduce(np.multiply, probabilities.values())

    def click_range(self, at_top: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The click probability at rank 1 where attractiveness is 0, and where it is 1."""
        return np.zeros(1), np.ones(1)

    def predictors(self, observed: tuple[str, ...] = ("click",)) -> tuple[LinearPredictor, ...]:
        """The linear predictors that the program declares when these columns are observed."""
        return tuple(self._declared(observed, depth=1).predictors.values())

    @property
    def own_sites(self) -> list[str]:
        """The names of the program's own `pyro.sample`, `pyro.param` and `pyro.module` sites."""
        return self._declared(("click",), depth=2).own_sites if self.of_pages else []

    def _declared(self, observed: tuple[str, ...], depth: int) -> Declared:
        """What the program declares on one made-up page."""
        pair = np.arange(depth, dtype=np.int32)
        columns: dict[str, np.ndarray] = {"pair": pair, "rank": pair + 1}
        columns |= dict.fromkeys(observed, pair == 0)
        columns |= dict.fromkeys(self.columns, np.zeros(depth, np.float32))
        rows = EncodedLog.of_pairs(np.array([0, depth]), columns, {"pair": pair.astype(np.int64)})
        return declared_by(self, Pages(rows, np.zeros(1, int)))

    @property
    def columns(self) -> tuple[str, ...]:
        """Columns that the program reads from `pages` itself, which its `encode` must supply."""
        return ()

    @cached_property
    def features(self) -> tuple[str, ...]:
        """Every feature column that the program's terms need."""
        terms = [
            term
            for predictor in self.predictors()
            for term in (*predictor.direct_terms, *predictor.component_terms)
        ]
        named = [t for t in terms if t.is_component or isinstance(t, Feature | RankByLayout)]
        return tuple(
            dict.fromkeys(
                k
                for t in named
                if not isinstance(t, Popularity)
                for k in t.reads
                if k != "rank" or not isinstance(t, RankByLayout)
            )
        )
