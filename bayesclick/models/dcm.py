"""The dependent click model."""

from torch import Tensor

from bayesclick.data.pages import Pages
from bayesclick.distributions.page import Chain
from bayesclick.inference.primitives import observe
from bayesclick.inference.terms import RANK
from bayesclick.models.click_model import ClickModel


class DCM(ClickModel):
    """The dependent click model: a cascade that may go on after a click.

    The user always goes on after a skip, and after a click with the chance `continuation[rank]`
    (lambda), which is uniform a priori. Relevance is `attractiveness`.

    Takes the options of `ClickModel`. Guo, Liu and Wang (2009).
    """

    groups = {"lambda": ("continuation",)}

    def program(self, pages: Pages) -> Tensor | None:
        attract = self.chance("attractiveness", self.attraction, pages)
        after_click = self.chance("continuation", [RANK], pages, at_clicks=True)
        return observe("clicks", Chain(attract, after_click, 1.0, pages.shown), pages.clicks)
