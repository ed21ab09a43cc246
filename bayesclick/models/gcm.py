"""The general click model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from bayesclick.data.pages import Pages
from bayesclick.distributions.page import Chain
from bayesclick.errors import DataError
from bayesclick.inference.primitives import observe
from bayesclick.inference.terms import (
    BIAS,
    PAIR,
    QUERY,
    RANK,
    RANK_AND_LAST_CLICK,
    USUAL_RANK,
    Feature,
    Term,
)
from bayesclick.models.base import names
from bayesclick.models.click_model import ClickModel


@dataclass(frozen=True, kw_only=True, repr=False)
class FeatureModel(ClickModel):
    """A chain whose probabilities depend on features of the visit and of the result."""

    user: Sequence[str] = ()
    doc: Sequence[str] = ()

    def __post_init__(self) -> None:
        for side in ("user", "doc"):
            object.__setattr__(self, side, names(getattr(self, side)))
        features = [*self.user, *self.doc]
        if twice := {name for name in features if features.count(name) > 1}:
            raise DataError(f"The features {sorted(twice)} are named twice. Name each once.")
        super().__post_init__()

    @property
    def feature_terms(self) -> list[Term]:
        of_user = [Feature(name, of_user=True) for name in self.user if name != "query"]
        return [*of_user, *(Feature(name) for name in self.doc if name != "query")]

    def going_on(
        self, terms: Sequence[Term], pages: Pages, click_bias: float, skip_bias: float
    ) -> tuple[Any, Any]:
        """The probabilities of going on after a click and after a skip, with these prior means."""
        # A learned scale would take one visitor's patience for a trait of the query.
        both = [QUERY.prior(0.0, 0.2), *terms] + [USUAL_RANK.prior(0.0, 0.2)] * self.usual_rank
        clicked = [BIAS.prior(click_bias, 1.0), PAIR, *both]
        skipped = [BIAS.prior(skip_bias, 1.0), PAIR.prior(0.0, 0.15), *both]
        after_click = self.chance("after_click", clicked, pages, at_clicks=True)
        return after_click, self.chance("after_skip", skipped, pages)


@dataclass(frozen=True, kw_only=True, repr=False)
class GCM(FeatureModel):
    """The general click model: a chain in which every chance depends on every feature.

    An examined result is clicked with the chance `attractiveness` (R). The user goes on with the
    chance `after_click` (A) or `after_skip` (B). Each is Phi of a bias, and a weight for the rank
    and last click, the usual rank, the query, the pair, and each feature's value. Relevance is the
    click chance at rank 1, averaged over the log's users. `Posterior.weights` lists the weights.

    Takes the options of `ClickModel`. Zhu et al. (2010), whose
    model is `last_click=False, usual_rank=False`.

    Parameters
    ----------
    user, doc
        Feature columns that describe the visit, and the result. "doc" is the document itself, whose
        weight is then shared among queries.
    last_click
        Let the rank's weight depend on the last click above it, as in UBM.
    """

    last_click: bool = True

    groups = {
        "R": ("attractiveness",),
        "A": ("after_click",),
        "B": ("after_skip",),
        "continuation": ("after_click", "after_skip"),
    }

    def program(self, pages: Pages) -> Tensor | None:
        by_rank = (RANK_AND_LAST_CLICK if self.last_click else RANK).prior(0.0, None)
        common = [by_rank, *self.feature_terms]
        attract = self.chance("attractiveness", [*self.attraction, *common], pages)
        after_click, after_skip = self.going_on(common, pages, 0.0, 1.0)
        return observe("clicks", Chain(attract, after_click, after_skip, pages.shown), pages.clicks)
