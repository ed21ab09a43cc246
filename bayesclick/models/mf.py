"""Matrix factorisation of keyword x ad click rates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesclick.data.cells import cell_logs, numbers
from bayesclick.data.columns import RowError, find
from bayesclick.data.encoder import Encoder
from bayesclick.data.log import ClickLog
from bayesclick.data.pages import Pages
from bayesclick.data.rows import Rows
from bayesclick.distributions.outcomes import Counts, Positions, Rates
from bayesclick.errors import DataError
from bayesclick.inference.factors import Factors
from bayesclick.inference.primitives import observe
from bayesclick.inference.terms import BIAS, PAIR, QUERY, Feature, Popularity, Term
from bayesclick.models.base import Model, names, rank_of_factors
from bayesclick.results.posterior import Posterior

POSITION_RATES = (1.0, 0.774, 0.666, 0.574, 0.529, 0.502, 0.397, 0.343, 0.26, 0.263)
"""The click rate at positions 1 to 10, relative to the first."""

_OUTCOMES = {"binomial": "clicks", "gaussian": "ctr", "ordinal": "position"}
_NO_CELL_NOISE = PAIR.prior(0.0, 0.05)  # the likelihood's own noise stands for it


@dataclass(frozen=True, repr=False)
class MF(Model):
    """A keyword and ad's score is a bias for each, their factors' product, and side features.

    Every prior scale is learned, one for each dimension of the factors, so a rank that is too high
    costs time and not accuracy. The ad's count of cells is a built-in feature.

    Parameters
    ----------
    rank
        The length of the factors; 0 for biases alone.
    features
        Further columns: floats are numeric, and any others categorical.
    likelihood
        "binomial" for `clicks` and `impressions`, "gaussian" for `ctr`, or "ordinal" for `position`,
        from 1. By default, the first of the first two for which the table has columns.
    position_rates
        The click rate that each position stands for, under the ordinal likelihood.
    keyword, ad
        The columns of the ids.

    Examples
    --------
    >>> post = bc.MF(rank=2).fit(cells)
    >>> post.predict(cells), post.predict_interval(cells)
    """

    rank: int = 2
    features: Sequence[str] = ()  # type: ignore[assignment]
    likelihood: str | None = None
    position_rates: Sequence[float] = POSITION_RATES
    keyword: str = "keyword"
    ad: str = "ad"

    coupling = "rows"
    averaged = True
    relevance_from = ("ctr",)

    def __post_init__(self) -> None:
        object.__setattr__(self, "features", names(self.features))
        object.__setattr__(self, "position_rates", tuple(map(float, self.position_rates)))
        rank_of_factors("rank", self.rank)
        if self.likelihood not in (None, *_OUTCOMES):
            raise DataError(
                f"likelihood must be one of {list(_OUTCOMES)}, not {self.likelihood!r}."
            )
        if leaks := {name.casefold() for name in self.features} & {*_OUTCOMES.values()}:
            raise DataError(f"{sorted(leaks)} is what MF predicts, so it cannot be a feature.")
        super().__post_init__()

    def program(self, pages: Pages) -> Tensor | None:
        terms: list[Term] = [BIAS, QUERY, Feature("doc"), Popularity("cells", scale=1.0)]
        terms += [Feature(name) for name in self.features]
        terms += [Factors("factors", rank=self.rank)] if self.rank else []
        outcome: Any
        if self.likelihood == "binomial":
            terms[0] = BIAS.prior(-1.5, 1.0)
            outcome = Counts(self.score("ctr", [*terms, PAIR], pages, "probit"), pages.shown)
        elif self.likelihood == "ordinal":
            score, steps = (
                self.score("ctr", [*terms, _NO_CELL_NOISE], pages),
                len(self.position_rates),
            )
            widths = [self.score(f"width{i}", [BIAS.prior(-1, 1)], pages) for i in range(2, steps)]
            widths = torch.broadcast_tensors(score.new_zeros(()), *(x.exp() for x in widths))
            rates = score.new_tensor(self.position_rates)
            outcome = Positions(score, -torch.stack(widths, -1).cumsum(-1), rates, pages.shown)
        else:
            score, spread = self.score("ctr", [*terms, _NO_CELL_NOISE], pages), pages["spread"]
            log_sd = self.score("log_noise", [BIAS], pages) + spread.log()
            outcome = Rates(pages["centre"] + spread * score, log_sd, pages.shown)
        return observe("clicks", outcome, pages.clicks)

    def fit(self, log: Any, **options: Any) -> Posterior:  # type: ignore[override]
        """Fit a table with a row for each cell. The options are those of `Model.fit`."""
        if self.likelihood is not None:
            return super().fit(log, **options)
        logs = self.chunks(log)
        first = next(logs, None)
        counted = first is not None and find("clicks", list(first.features))
        model = replace(self, likelihood="binomial" if counted else "gaussian")
        return model.fit(chain([first] if first else [], logs), **options)

    @property
    def columns(self) -> tuple[str, ...]:
        return ("centre", "spread")

    @property
    def no_outcome(self) -> str:
        return (
            "MF needs the column `ctr`, or `clicks` and `impressions`, or, if ordinal, `position`."
        )

    def chunks(self, source: Any) -> Iterator[ClickLog]:
        return cell_logs(source, {"query": self.keyword, "doc": self.ad})

    def measures_rates(self, rows: Rows) -> bool:
        return self.likelihood != "binomial" or "count" in rows.columns

    def encode(self, encoder: Encoder, log: ClickLog) -> tuple[Encoder, Rows]:
        encoder, rows = encoder.encode(log, tuple(self.features))
        if self.likelihood == "binomial":
            shown, outcome = (
                numbers(log, k, 0, 1e15, whole=True) for k in ("impressions", "clicks")
            )
            if shown is None:
                return encoder, rows
            if outcome is not None and (outcome > shown).any():
                row = int(log.source_rows[(outcome > shown).argmax()])
                raise RowError(row, "there are more clicks than impressions. Swap or correct them.")
            rows = rows.adding(count=shown)
        elif self.likelihood == "ordinal":
            outcome = numbers(log, "position", 1, len(self.position_rates), whole=True)
        else:
            outcome = numbers(log, "ctr", 0, 1)
            if outcome is not None and "ctr" not in encoder.scalings:
                scaling = float(outcome.mean()), max(float(outcome.std()), 1e-4)
                encoder = replace(encoder, scalings=encoder.scalings | {"ctr": scaling})
            constants = (
                np.full(len(log), x, np.float32) for x in encoder.scalings.get("ctr", (0, 1))
            )
            rows = rows.adding(**dict(zip(self.columns, constants, strict=True)))
        return encoder, rows if outcome is None else rows.adding(click=outcome)
