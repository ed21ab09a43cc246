"""The dynamic Bayesian network, and its simplified form."""

from dataclasses import InitVar, dataclass

import torch
from torch import Tensor

from bayesclick.data.pages import Pages
from bayesclick.distributions.page import Chain, Examined
from bayesclick.inference.primitives import observe
from bayesclick.inference.terms import BIAS, PAIR, QUERY
from bayesclick.models.click_model import ClickModel


class SDBN(ClickModel):
    """The simplified DBN: the user reads on until a click satisfies.

    A click on a result of `attractiveness` r satisfies with the chance `satisfaction` s.
    Relevance is r s.

    A log's `satisfied` column (a purchase, a long dwell) is a sign of satisfaction, which appears
    with the chance `signal_if_satisfied` or `signal_if_not`. Both are learned, since satisfied
    users often buy nothing, and buyers sometimes read on.

    Takes the options of `ClickModel`. Chapelle and Zhang (2009).
    """

    relevance_from = ("attractiveness", "satisfaction")

    def persistence(self, pages: Pages) -> Tensor | float:
        """The chance that an unsatisfied user goes on."""
        return 1.0

    def program(self, pages: Pages) -> Tensor | None:
        attract = self.chance("attractiveness", self.attraction, pages)
        unsatisfied = 1 - self.chance("satisfaction", [BIAS, QUERY, PAIR], pages, at_clicks=True)
        go_on, signs, clicks = self.persistence(pages), pages.observed("satisfied"), pages.clicks
        if signs is not None and clicks is not None:
            unsatisfied = self._given_signs(unsatisfied, signs, clicks, pages)
        return observe("clicks", Chain(attract, go_on * unsatisfied, go_on, pages.shown), clicks)

    def _given_signs(
        self, unsatisfied: Tensor, signs: Tensor, clicks: Tensor, pages: Pages
    ) -> Tensor:
        """Observe each click's sign of satisfaction, and apply Bayes' rule."""
        if_so = self.chance("signal_if_satisfied", [BIAS.prior(0.5, 1.0)], pages)
        if_not = self.chance("signal_if_not", [BIAS.prior(-2.0, 1.0)], pages)
        sign = torch.lerp(if_so, if_not, unsatisfied)
        observe("satisfied", Examined(sign, clicks, pages.shown), signs * clicks)
        return unsatisfied * torch.lerp((1 - if_not) / (1 - sign), if_not / sign, signs)


@dataclass(frozen=True, kw_only=True, repr=False)
class DBN(SDBN):
    """The dynamic Bayesian network: the user reads on until satisfied, or until giving up.

    A click on a result of `attractiveness` r satisfies with the chance `satisfaction` s. An
    unsatisfied user goes on with the chance `continuation` (gamma), which leans high a priori.
    Relevance is r s. A `satisfied` column is used as `SDBN` describes.

    Takes the options of `ClickModel`. Chapelle and Zhang (2009).

    Parameters
    ----------
    gamma
        Short for `fixed={"continuation": gamma}`.
    """

    gamma: InitVar[float | None] = None

    groups = {"gamma": ("continuation",)}

    def __post_init__(self, gamma: float | None) -> None:  # type: ignore[override]
        if gamma is not None:
            object.__setattr__(self, "fixed", {**self.fixed, "gamma": gamma})
        super().__post_init__()

    def persistence(self, pages: Pages) -> Tensor:
        return self.chance("continuation", [BIAS.prior(1.0, 1.0)], pages)
