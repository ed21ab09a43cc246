"""The general click model."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from bayesclick.data.pages import Pages
from bayesclick.distributions.page import Chain
from bayesclick.errors import DataError
from bayesclick.inference.primitives import observe
from bayesclick.inference.terms import BIAS, RANK, RANK_AND_LAST_CLICK, Feature
from bayesclick.models.base import ClickModel


@dataclass(frozen=True, kw_only=True, repr=False)
class GCM(ClickModel):
    """The general click model: a chain in which every chance depends on every feature.

    An examined result is clicked with the chance `attractiveness` (R). The user goes on with the
    chance `after_click` (A) or `after_skip` (B). Each is Phi of a bias, and a weight for the rank
    and last click, the usual rank, the query, the pair, and each feature's value. Relevance is the
    click chance at rank 1, averaged over the log's users. `Posterior.weights` lists the weights.

    Takes `usual_rank`, `priors` and `fixed`, as `ClickModel` describes. Zhu et al. (2010), whose
    model is `last_click=False, usual_rank=False`.

    Parameters
    ----------
    user, doc
        Feature columns that describe the visit, and the result. "doc" is the document itself, whose
        weight is then shared among queries.
    last_click
        Let the rank's weight depend on the last click above it, as in UBM.
    """

    user: Sequence[str] = ()
    doc: Sequence[str] = ()
    last_click: bool = True

    groups = {
        "R": ("attractiveness",),
        "A": ("after_click",),
        "B": ("after_skip",),
        "continuation": ("after_click", "after_skip"),
    }

    def __post_init__(self) -> None:
        for side in ("user", "doc"):
            names = getattr(self, side)
            object.__setattr__(self, side, (names,) if isinstance(names, str) else tuple(names))
        names = [*self.user, *self.doc]
        if twice := {name for name in names if names.count(name) > 1}:
            raise DataError(f"The features {sorted(twice)} are named twice. Name each once.")
        super().__post_init__()

    def program(self, pages: Pages) -> Tensor | None:
        terms = [
            *(term for term in self.attraction if term is not BIAS),
            (RANK_AND_LAST_CLICK if self.last_click else RANK).prior(0.0, None),
            *(Feature(name, of_user=True) for name in self.user if name != "query"),
            *(Feature(name) for name in self.doc if name != "query"),
        ]
        attract = self.chance("attractiveness", [BIAS, *terms], pages)
        after_click = self.chance("after_click", [BIAS, *terms], pages)
        after_skip = self.chance("after_skip", [BIAS.prior(1.0, 1.0), *terms], pages)
        return observe("clicks", Chain(attract, after_click, after_skip, pages.shown), pages.clicks)
