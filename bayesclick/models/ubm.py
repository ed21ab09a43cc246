"""The user browsing model."""

from torch import Tensor

from bayesclick.data.pages import Pages
from bayesclick.distributions.page import Examined
from bayesclick.inference.primitives import observe
from bayesclick.inference.terms import RANK_AND_LAST_CLICK
from bayesclick.models.click_model import ClickModel


class UBM(ClickModel):
    """The user browsing model: examination depends on the rank and on the last click above it.

    A result is clicked if it is examined and attractive. Rank 1 is always examined, and every other
    cell of `examination` is uniform a priori. Relevance is `attractiveness`.

    Takes the options of `ClickModel`.
    Dupret and Piwowarski (2008).
    """

    coupling = "counts"

    def program(self, pages: Pages) -> Tensor | None:
        attract = self.chance("attractiveness", self.attraction, pages)
        examine = self.chance("examination", [RANK_AND_LAST_CLICK], pages, certain_at_top=True)
        return observe("clicks", Examined(attract, examine, pages.shown), pages.clicks)
