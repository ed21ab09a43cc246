"""What the click models share: attractiveness, and chances that may be fixed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bayesclick.data.encoded import EncodedLog
from bayesclick.data.encoder import Encoder
from bayesclick.data.log import ClickLog
from bayesclick.data.pages import Pages
from bayesclick.distributions.outcomes import Counts
from bayesclick.distributions.page import Examined
from bayesclick.errors import DataError
from bayesclick.inference.components.factors import Factors
from bayesclick.inference.primitives import score
from bayesclick.inference.terms import BIAS, PAIR, QUERY, USUAL_RANK, Term
from bayesclick.models.base import Model, rank_of_factors
from bayesclick.models.ctr import CTR


@dataclass(frozen=True, kw_only=True, repr=False)
class ClickModel(Model):
    """A model of the clicks on a page. A subclass writes `program`.

    Parameters
    ----------
    usual_rank
        Let a pair's usual rank inform its attractiveness. The slope is learned, so a poor ranker
        earns no trust. Without it, a good ranker's choices are mistaken for position bias.
    factors
        Add the product of a query's and a document's vectors of this length to attractiveness.
    backbone
        Add a `CTR` model's output to attractiveness. Its `fields` describe the query and the
        document, so pairs never shown get a relevance from theirs.
    fixed
        Chances that are known, by name: a number, or a list with one for each rank.
    priors
        As for `Model`: `{"continuation": (1.3, 0.2), "attractiveness.pair": 0.5}`.
    """

    usual_rank: bool = True
    factors: int = 0
    backbone: CTR | None = None
    fixed: Mapping[str, float | Sequence[float]] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        rank_of_factors("factors", self.factors)
        if self.backbone is not None and not getattr(self.backbone, "fields", None):
            raise DataError('Name the backbone\'s columns, as in bc.CTR("fm", fields=["brand"]).')
        given, fixed = self.fixed, {}
        object.__setattr__(self, "fixed", {})
        super().__post_init__()
        names = [
            predictor.name for predictor in self.predictors() if predictor.name != "attractiveness"
        ]
        for name, value in given.items():
            for part in self.groups.get(name, (name,)):
                if part not in names:
                    raise DataError(f"There is no {name!r} to fix. Use one of {names}.")
                fixed[part] = _chances(name, value)
        object.__setattr__(self, "fixed", fixed)

    @property
    def attraction(self) -> tuple[Term, ...]:
        """The usual terms of attractiveness."""
        terms = [BIAS, USUAL_RANK, QUERY, PAIR] if self.usual_rank else [BIAS, QUERY, PAIR]
        terms += [Factors("factors", rank=self.factors)] if self.factors else []
        return (*terms, self.backbone.term()) if self.backbone else tuple(terms)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"backbone": self.backbone and self.backbone.settings()}

    @classmethod
    def from_settings(cls, settings: dict[str, Any], attached: dict[str, np.ndarray]) -> Self:
        backbone: Any = settings["backbone"] and CTR.from_settings(settings["backbone"], attached)
        return cls(**settings | {"backbone": backbone})

    @cached_property
    def needs_whole_pages(self) -> bool:
        """Whether a click depends on the other results of its page."""
        terms = (term for predictor in self.predictors() for term in predictor.terms)
        return self.coupling == "page" or any("last_click" in term.reads for term in terms)

    def for_log(self, log: ClickLog) -> Self:
        if log.lone_results and self.needs_whole_pages:
            raise self._lacks_pages(log)
        return self

    def encode(self, encoder: Encoder, log: ClickLog) -> tuple[Encoder, EncodedLog]:
        if log.impressions is not None and self.needs_whole_pages:
            raise self._lacks_pages(log)
        return super().encode(encoder, log)

    def _lacks_pages(self, log: ClickLog) -> DataError:
        has = "results with no page id" if log.impressions is None else "totals"
        return DataError(
            f"This {type(self).__name__} needs whole pages, and the log has {has}. "
            "Fit PBM or a new Unified model to it."
        )

    def measures_rates(self, rows: EncodedLog) -> bool:
        return "count" in rows.columns

    def by_position(self, attract: Any, examine: Any, pages: Pages) -> Any:
        """The distribution of clicks that depend on their own result alone: pages, or totals."""
        if self.measures_rates(pages.rows):
            return Counts(attract * examine, pages.shown)
        return Examined(attract, examine, pages.shown)

    def chance(
        self,
        name: str,
        terms: Iterable[Term],
        pages: Pages,
        certain_at_top: bool = False,
        at_clicks: bool = False,
    ) -> Any:
        """[..., page, rank]: Phi of the sum of `terms`.

        With a term that reads the last click, this is a function for a distribution to call.
        `certain_at_top` makes it 1 at rank 1, which sets the scale of an examination chance.
        `at_clicks` says that it bears on clicked results alone, so a fit can pass over the rest.
        """
        if name in self.fixed:
            # Exactly 0 or 1 would make some logs impossible, and the fit undefined.
            values = np.atleast_1d(self.fixed[name]).clip(1e-7, 1 - 1e-7)
            rank = pages.column("rank") if len(values) > 1 else np.ones((1, 1), int)
            return pages.tensor(values.take(rank - 1, mode="clip"))
        predictor = self.predictor(name, terms, certain_at_top=certain_at_top, at_clicks=at_clicks)
        chance = score(predictor, pages)
        if not certain_at_top:
            return chance
        if "below_top" not in pages.memo:
            pages.memo["below_top"] = pages.column("rank") > 1
        below = pages.tensor(pages.memo["below_top"])

        def anchored(values: Tensor, results: slice) -> Tensor:
            return torch.addcmul(1 - below[..., results], values, below[..., results])

        if callable(chance):
            return lambda last, results: anchored(chance(last, results), results)
        return anchored(chance, slice(None))


def _chances(name: str, value: Any) -> Any:
    values = np.asarray(value)
    numbers = values.dtype.kind in "iuf" and values.ndim < 2 and values.size
    if numbers and ((values >= 0) & (values <= 1)).all():
        return values.astype(float).tolist()
    raise DataError(f"{name!r} must be fixed at a chance from 0 to 1, or a list, not {value!r}.")
