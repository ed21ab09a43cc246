"""Matrix factorisation of keyword x ad click rates."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri
from torch import Tensor

from bayesclick.data.columns import find
from bayesclick.data.encoded import EncodedLog
from bayesclick.data.encoder import Encoder
from bayesclick.data.log import ClickLog
from bayesclick.data.pages import Pages
from bayesclick.data.readers.flat import cell_logs, numbers
from bayesclick.distributions.outcomes import Counts, Outcomes, Positions, Rates
from bayesclick.errors import DataError
from bayesclick.inference.components.factors import Factors
from bayesclick.inference.components.gaussian_noise import maximise_with_noise
from bayesclick.inference.components.hooks import FitHooks
from bayesclick.inference.components.initialiser import LOG_NOISE
from bayesclick.inference.components.popularity import recounted
from bayesclick.inference.guide.gaussian import Guide
from bayesclick.inference.optim.elbo import ELBO, Parameters
from bayesclick.inference.optim.step import Optimum
from bayesclick.inference.options import FitOptions
from bayesclick.inference.primitives import observe
from bayesclick.inference.terms import BIAS, PAIR, QUERY, Feature, Popularity, Term
from bayesclick.models.base import Model, names, rank_of_factors
from bayesclick.results.posterior import Posterior

POSITION_RATES = (1.0, 0.774, 0.666, 0.574, 0.529, 0.502, 0.397, 0.343, 0.26, 0.263)
"""The click rate at positions 1 to 10, relative to the first."""

_OUTCOMES = {"binomial": "clicks", "gaussian": "ctr", "ordinal": "position"}
_NO_CELL_NOISE = PAIR.prior(0.0, 0.01)  # the likelihood's own noise stands for it


@dataclass(frozen=True, repr=False)
class MF(Model, FitHooks):
    """A cell's linear predictor: a bias for its keyword and its ad, their factors, and features.

    Every prior scale is learned, one for each dimension of the factors, so a rank that is too high
    costs time and not accuracy. The ad's count of cells is a built-in feature.

    Parameters
    ----------
    rank
        The length of the factors; 0 for biases alone.
    features
        Further columns: floats are numeric, and any others categorical.
    likelihood
        "binomial" for `clicks` and `impressions`, or for `click` with a row for each impression;
        "gaussian" for `ctr`; or "ordinal" for `position`, from 1. By default, "gaussian" if the
        table has rates and no counts, and otherwise "binomial".
    position_rates
        The click rate that each position stands for, under the ordinal likelihood.
    keyword, ad
        The columns of the ids. With `ad=None`, or a table that has no ads, a cell is a keyword.
    impressions, click
        The columns of the counts, if they have none of the usual names.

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
    ad: str | None = "ad"
    impressions: str = "impressions"
    click: str = "click"

    coupling = "rows"
    averaged = True
    always_whole = 50_000
    relevance_from = ("ctr",)

    def __post_init__(self) -> None:
        object.__setattr__(self, "features", names(self.features))
        object.__setattr__(self, "position_rates", tuple(map(float, self.position_rates)))
        rank_of_factors("rank", self.rank)
        if self.likelihood not in (None, *_OUTCOMES):
            raise DataError(
                f"likelihood must be one of {list(_OUTCOMES)}, not {self.likelihood!r}."
            )
        if not (len(self.position_rates) > 1 and all(0 <= x <= 1 for x in self.position_rates)):
            raise DataError("position_rates must hold two or more click rates, from 0 to 1.")
        given = {str(name).casefold() for name in self.features}
        if leaks := given & {*_OUTCOMES.values(), self.click.casefold()}:
            raise DataError(f"{sorted(leaks)} is what MF predicts, so it cannot be a feature.")
        if taken := given & {"query", "doc", "cells", "factors"}:
            raise DataError(f"MF has a term of its own called {sorted(taken)}. Rename the column.")
        super().__post_init__()

    def program(self, pages: Pages) -> Tensor | None:
        terms: list[Term] = [QUERY]
        terms += [Feature("doc"), Popularity("cells", scale=1.0)] if self.ad else []
        terms += [Feature(name) for name in self.features]
        terms += [Factors("factors", rank=self.rank)] if self.rank and self.ad else []
        if self.likelihood == "binomial":
            rate = self.score("ctr", [BIAS.prior(-1.5, 1.0), *terms, PAIR], pages, "probit")
            return observe("clicks", Counts(rate, pages.shown), pages.clicks)
        value = self.score("score", [BIAS, *terms, _NO_CELL_NOISE], pages)
        log_sd = self.score(LOG_NOISE, [BIAS], pages)
        fixed = value.new_tensor(self._fixed(pages.rows))
        outcome: Outcomes
        if self.likelihood == "ordinal":
            bend = self.score("bend", [BIAS.prior(0.0, 0.3)], pages)
            rates = value.new_tensor(self.position_rates)
            outcome = Positions(value, log_sd, fixed, bend, rates, pages.shown)
        else:
            centre, spread = fixed
            outcome = Rates(centre + spread * value, log_sd + spread.log(), pages.shown)
        return observe("clicks", outcome, pages.clicks)

    def fit(self, log: Any, **options: Any) -> Posterior:  # type: ignore[override]
        """Fit a table with a row for each cell. The options are those of `Model.fit`."""
        logs = self._cells(log, optional=("doc",) if self.ad == "ad" else ())
        model, first = self, next(logs)
        if first.doc.values.to_pylist() == [""]:  # as a table without ads is read
            model = replace(model, ad=None)
        if self.likelihood is None:
            counted = first.impressions is not None and first.click is not None
            rates = not counted and find("ctr", list(first.features))
            model = replace(model, likelihood="gaussian" if rates else "binomial")
        return Model.fit(model, chain([first], logs), **options)

    def restated(self, guide: Guide, rows: EncodedLog) -> Guide:
        return recounted(guide, rows)

    def maximise(
        self,
        elbo: ELBO,
        start: Parameters,
        rows: EncodedLog,
        options: FitOptions,
        rng: np.random.Generator,
        warm: bool,
    ) -> tuple[Optimum, ELBO]:
        if self.likelihood == "binomial" or not elbo.learns_scales:
            return super().maximise(elbo, start, rows, options, rng, warm)
        return maximise_with_noise(elbo, start, rows, options, rng)

    @property
    def columns(self) -> tuple[str, ...]:
        """Constants that put the outcome on the predictor's scale. No feature has such names."""
        if self.likelihood == "ordinal":
            return tuple(f" cut {i}" for i in range(1, len(self.position_rates)))
        return () if self.likelihood == "binomial" else (" centre", " spread")

    def _fixed(self, rows: EncodedLog) -> np.ndarray:
        return np.array([rows.columns[name][0] for name in self.columns], float)

    @property
    def no_outcome(self) -> str:
        return (
            "MF needs the columns `clicks` and `impressions`; or `click`, with a row for each "
            "impression; or `ctr`; or, with likelihood='ordinal', `position`. Name other columns "
            "of counts with MF(impressions=..., click=...)."
        )

    def chunks(self, source: Any) -> Iterator[ClickLog]:
        return self._cells(source)

    def _cells(self, source: Any, optional: Sequence[str] = ()) -> Iterator[ClickLog]:
        roles = {"query": self.keyword} | ({"doc": self.ad} if self.ad else {})
        if self.likelihood in (None, "binomial"):
            roles |= {"click": self.click, "impressions": self.impressions}
        return cell_logs(source, roles, optional=optional)

    def measures_rates(self, rows: EncodedLog) -> bool:
        return self.likelihood != "binomial" or "count" in rows.columns

    @property
    def gaussian(self) -> bool:
        return self.likelihood in (None, "gaussian")

    def noisy_targets(self, rows: EncodedLog) -> np.ndarray | None:
        """Each outcome on the predictor's scale; for a position, the mean between its cuts."""
        outcome, fixed = rows.columns["click"], self._fixed(rows)
        if self.likelihood == "ordinal":
            edges = np.r_[np.inf, fixed, -np.inf]
            means = -np.diff(np.exp(-(edges**2) / 2)) / np.diff(ndtr(edges)) / np.sqrt(2 * np.pi)
            return means[outcome.astype(int) - 1]
        return None if self.likelihood == "binomial" else (outcome - fixed[0]) / fixed[1]

    def encode(self, encoder: Encoder, log: ClickLog) -> tuple[Encoder, EncodedLog]:
        encoder, rows = encoder.encode(log, tuple(self.features))
        if self.likelihood == "binomial":
            return encoder, rows
        rows = rows.without("count")
        if self.likelihood == "ordinal":
            outcome = numbers(log, "position", 1, len(self.position_rates), whole=True)
        else:
            outcome = numbers(log, "ctr", 0, 1)
        if self.columns[0] not in encoder.scalings:
            constants = zip(self.columns, self._constants(outcome), strict=True)
            scalings = encoder.scalings | {name: (float(x), 1.0) for name, x in constants}
            encoder = replace(encoder, scalings=scalings)
        fixed = {name: np.float32(encoder.scalings[name][0]) for name in self.columns}
        rows = rows.without("click")
        rows = rows.adding(**{k: np.broadcast_to(x, len(log.rank)) for k, x in fixed.items()})
        return encoder, rows if outcome is None else rows.adding(click=outcome)

    def _constants(self, outcome: np.ndarray | None) -> Iterable[float]:
        """Those that make the outcomes standard normal. Without outcomes, some for simulating."""
        if self.likelihood == "ordinal":
            places = np.zeros(0, int) if outcome is None else outcome.astype(int) - 1
            counts = np.bincount(places, minlength=len(self.position_rates)) + 1
            return -ndtri(counts.cumsum()[:-1] / counts.sum())
        if outcome is None:
            return 0.5, 0.1
        return outcome.mean(), outcome.std() if np.ptp(outcome) else 0.1
