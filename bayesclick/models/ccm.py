"""The click chain model."""

import torch
from torch import Tensor

from bayesclick.data.pages import Pages
from bayesclick.distributions.page import Chain
from bayesclick.inference.primitives import again, observe
from bayesclick.inference.terms import BIAS
from bayesclick.models.click_model import ClickModel


class CCM(ClickModel):
    """The click chain model: going on after a click depends on the result's relevance.

    With `attractiveness` r, the user goes on after a skip with the chance `alpha1`, and after a
    click with `alpha2 (1 - r) + alpha3 r`. The first leans high a priori, and the other two are
    uniform. Relevance is r.

    Takes the options of `ClickModel`. Guo et al. (2009).
    """

    groups = {"continuation": ("alpha1", "alpha2", "alpha3")}

    def program(self, pages: Pages) -> Tensor | None:
        attract = self.chance("attractiveness", self.attraction, pages)
        after_skip = self.chance("alpha1", [BIAS.prior(1.0, 1.0)], pages)
        after_poor = self.chance("alpha2", [BIAS], pages)
        after_good = self.chance("alpha3", [BIAS], pages)
        after_click = torch.lerp(after_poor, after_good, again(attract))
        return observe("clicks", Chain(attract, after_click, after_skip, pages.shown), pages.clicks)
