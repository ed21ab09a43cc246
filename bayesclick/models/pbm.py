"""The position-based model."""

from torch import Tensor

from bayesclick.data.pages import Pages
from bayesclick.inference.primitives import observe
from bayesclick.inference.terms import RANK
from bayesclick.models.click_model import ClickModel


class PBM(ClickModel):
    """The position-based model: each rank is examined with its own chance, independently.

    A result is clicked if it is examined and attractive. Rank 1 is always examined, and every other
    rank's `examination` is uniform a priori. Relevance is `attractiveness`. It also fits
    totals by query, document and position.

    Takes the options of `ClickModel`. Craswell et al. (2008).
    """

    coupling = "counts"

    def program(self, pages: Pages) -> Tensor | None:
        attract = self.chance("attractiveness", self.attraction, pages)
        examine = self.chance("examination", [RANK], pages, certain_at_top=True)
        return observe("clicks", self.by_position(attract, examine, pages), pages.clicks)
