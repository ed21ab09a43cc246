"""The cascade model."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from bayesclick.data.encoded import EncodedLog, last_click_ranks
from bayesclick.data.pages import Pages
from bayesclick.distributions.page import Chain
from bayesclick.inference.primitives import observe
from bayesclick.models.click_model import ClickModel


class Cascade(ClickModel):
    """The cascade model: the user reads down the page, clicks once, and leaves.

    A second click is impossible, so each page is fitted up to its first. Relevance is
    `attractiveness`.

    Takes the options of `ClickModel`. Craswell et al. (2008).
    """

    def program(self, pages: Pages) -> Tensor | None:
        attract = self.chance("attractiveness", self.attraction, pages)
        return observe("clicks", Chain(attract, 0.0, 1.0, pages.shown), pages.clicks)

    def usable(self, rows: EncodedLog) -> tuple[EncodedLog, dict[str, int]]:
        read = last_click_ranks(rows) == 0
        later = int(rows.columns["click"][~read].sum())
        columns = {name: values[read] for name, values in rows.columns.items()}
        cut = replace(rows, starts=np.r_[0, read.cumsum()][rows.starts], columns=columns)
        return cut, {"clicks after a page's first, which Cascade cannot learn from": later}
