"""Conditional random fields: correcting independent predictions for ads shown together."""

import copy
import json
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import expit, logit
from torch import Tensor

from bayesclick.data.encoded import EncodedLog
from bayesclick.data.encoder import Encoder
from bayesclick.data.log import ClickLog
from bayesclick.data.pages import Pages
from bayesclick.data.readers.flat import numbers
from bayesclick.data.similarity import similarity_to_others
from bayesclick.distributions.outcomes import Field, Logistic, Outcomes, Rates, mixed
from bayesclick.errors import DataError, whole_number
from bayesclick.inference import storage
from bayesclick.inference.primitives import observe
from bayesclick.inference.terms import BIAS, RANK, Feature, Matrix, Vector
from bayesclick.models import cross_fit
from bayesclick.models.base import Model, names
from bayesclick.results.evaluate.metrics import FLOOR
from bayesclick.results.posterior import Posterior

COUPLED_PLACES = 20  # the top of a block, where there is a weight for every two places

KINDS = ("positional", "quadratic", "linear", "similarity")
PairFeature = Callable[[Tensor, Tensor], Tensor]
PAIR_FEATURES: dict[str, PairFeature] = {
    "sum": torch.add,
    "distance": lambda a, b: (a - b).abs(),
    "product": torch.mul,
}
_BASE, _SIMILARITY, _CROSS_FITTED = " base", " similarity", " cross-fitted"  # not users' names
_RATES = -1.0, 2.0  # a noisy estimate of a rate may stray outside 0 to 1; a percentage goes further


@dataclass(frozen=True)
class _TopMatrix(Matrix):
    def levels(self, rows: EncodedLog) -> np.ndarray:
        return np.arange(len(self.cells(min(rows.longest, COUPLED_PLACES))[0]))


_MIXING = _TopMatrix("matrix", scale=0.1)
_FACTOR_OF_RATES = _TopMatrix("factor", scale=0.3, lower=True)
# Q^-1 multiplies log odds, which are far from 0: a wider prior would swamp a short log's base.
_FACTOR_OF_CLICKS = _TopMatrix("factor", scale=0.07, lower=True)


@dataclass(frozen=True, repr=False)
class CRF(Model):
    """A page is a block of ads, whose base predictions X are corrected for one another.

    For clicks, X is the base's log odds, and the mode is a Bernoulli's log odds. For observed
    rates, X is the base's rate, and the outcome is Gaussian about the mode. A block may be as long
    as any page; Q and U differ from the identity in its first 20 places.

    Parameters
    ----------
    kind
        "positional": `X - w/2`. "quadratic": `Q^-1 (X - w/2)`. "linear": `XU - (A w1 + w)/2`, where
        A sums pair features over the other ads. "similarity": `X - (w + beta S)/2`, where S sums
        an ad's similarity to the others.
    base
        A column of predicted click rates, made without seeing these clicks; or a posterior; or
        None. A posterior that was fitted on the same pages is cross-fitted while the CRF learns.
    features
        Columns from which X is learned, or added to the base.
    target
        "click", or the column of observed rates, such as "rate".
    pair_features
        For "linear": names among "sum", "distance" and "product", or symmetric functions of two
        tensors of X.
    text, vectors
        For "similarity": a column of text; or a column of vectors, or several of their entries.

    Examples
    --------
    >>> post = bc.CRF("quadratic", base="ctr").fit(train)
    >>> post.score(test)[["log_likelihood", "base_log_likelihood"]]
    """

    kind: str = "linear"
    _: KW_ONLY
    base: Any = None
    features: Sequence[str] = ()  # type: ignore[assignment]
    target: str = "click"
    pair_features: Sequence[Any] = ("sum", "distance")
    text: str = "text"
    vectors: Sequence[str] = ()

    coupling = "dense"

    def __post_init__(self) -> None:
        for name in ("features", "pair_features", "vectors"):
            object.__setattr__(self, name, names(getattr(self, name)))
        if self.kind not in KINDS:
            raise DataError(f"kind must be one of {list(KINDS)}, not {self.kind!r}.")
        if self.base is None and not self.features:
            raise DataError(
                "A CRF corrects a prediction. Give base=, or features= to learn one from."
            )
        if not isinstance(self.base, str | Posterior | None):
            raise DataError(
                f"base must be a column's name or a posterior, not {type(self.base).__name__}."
            )
        used = {str(name).casefold() for name in (*self.features, self.base)}
        if self.target.casefold() in used:
            raise DataError(
                f"{self.target!r} is the target, so it cannot be the base or a feature."
            )
        a, b = torch.tensor([-2.3, 0.02, 0.4]), torch.tensor([-0.7, 0.3, 0.1])
        for feature in self.pair_features:
            function = PAIR_FEATURES.get(feature, feature)
            if not callable(function) or not torch.allclose(
                function(a, b), function(b, a), equal_nan=True
            ):
                raise DataError(
                    f"A pair feature is one of {list(PAIR_FEATURES)} or a symmetric function, "
                    f"and {feature!r} is neither."
                )
        super().__post_init__()

    def program(self, pages: Pages) -> Tensor | None:
        shown, x = pages.shown, pages[_BASE]
        if self.features:
            x = x + self.score("prediction", [BIAS, *map(Feature, self.features)], pages)
        pull, factor = x, None
        if self.kind == "similarity":
            pull = x - self.score("beta", [BIAS.prior(0.0, 2.0)], pages) * pages[_SIMILARITY] / 2
        elif self.kind == "linear":
            change = self._matrix("mixing", _MIXING, pages)
            pull = mixed(x * shown, change + torch.eye(change.shape[-1]).to(change))
            pull = pull - self._pair_sums(x, pages) / 2
        elif self.kind == "quadratic":
            term = _FACTOR_OF_CLICKS if self.target == "click" else _FACTOR_OF_RATES
            free = self._matrix("coupling", term, pages)
            factor = free.tril(-1) + free.diagonal(dim1=-2, dim2=-1).exp().diag_embed()
        pull = pull - self.score("position", [RANK.prior(0.0, 3.0)], pages) / 2
        outcome: Outcomes
        if self.target == "click":
            mode = pull if factor is None else Field(pull, factor, x.new_zeros(1), shown).mean
            outcome = Logistic(mode, shown)
        else:
            log_sd = self.score("log_noise", [BIAS.prior(-2.0, 2.0)], pages)
            outcome = (
                Rates(pull, log_sd, shown) if factor is None else Field(pull, factor, log_sd, shown)
            )
        return observe("clicks", outcome, pages.clicks)

    def _matrix(self, name: str, term: Matrix, pages: Pages) -> Tensor:
        """[..., place, place], for the top of these pages."""
        places = min(pages.depth, COUPLED_PLACES)
        values, (rows, columns) = self.score(name, [term], pages), term.cells(places)
        matrix = values.new_zeros(*values.shape[:-1], places, places)
        matrix[..., rows, columns] = values[..., : len(rows)]
        return matrix

    def _pair_sums(self, x: Tensor, pages: Pages) -> Tensor | float:
        """`A w1`."""
        if not self.pair_features:
            return 0.0
        weights = self.score("pairs", [Vector("feature", 0.0, 1.0, len(self.pair_features))], pages)
        sums = [_over_others(PAIR_FEATURES.get(f, f), x, pages.shown) for f in self.pair_features]
        return sum(weights[..., k, None, None] * total for k, total in enumerate(sums))

    def fit(self, log: Any, **options: Any) -> Posterior:  # type: ignore[override]
        """Fit a log whose pages are blocks. The options are those of `Model.fit`."""
        if isinstance(self.base, Posterior):
            seed = whole_number("seed", options.get("seed", 0), 0)
            log = (self._unseen_by_base(chunk, seed) for chunk in self.chunks(log))
        return super().fit(log, **options)

    def _unseen_by_base(self, log: ClickLog, seed: int) -> ClickLog:
        if not cross_fit.was_fitted_on(self.base, log):
            return log
        self.encode(Encoder(), log.take([0]))  # a missing column is told before the refits
        rates, log = cross_fit.cross_fitted(self.base, log, seed), copy.copy(log)
        log.features = log.features.assign(**{_CROSS_FITTED: rates})
        reason = "pages that the base had been fitted on, predicted by refits without them"
        log.report = log.report | {reason: len(log)}
        return log

    @property
    def columns(self) -> tuple[str, ...]:
        return (_BASE, _SIMILARITY)

    @property
    def no_outcome(self) -> str:
        return f"The log has no column {self.target!r}. Add it, or name another with target=."

    def measures_rates(self, rows: EncodedLog) -> bool:
        return self.target != "click"

    def baseline(self, rows: EncodedLog) -> np.ndarray | None:
        base = rows.columns[_BASE]
        return None if self.base is None else expit(base) if self.target == "click" else base

    def encode(self, encoder: Encoder, log: ClickLog) -> tuple[Encoder, EncodedLog]:
        encoder, rows = encoder.encode(log, tuple(self.features))
        rows = rows.adding(**{_BASE: self._base(log)})
        if self.kind == "similarity":
            rows = rows.adding(**{_SIMILARITY: similarity_to_others(log, self.text, self.vectors)})
        if self.target == "click":
            return encoder, rows
        rates = numbers(log, self.target, *_RATES)
        return encoder, rows.without("click") if rates is None else rows.adding(click=rates)

    def _base(self, log: ClickLog) -> np.ndarray:
        if self.base is None:
            return np.zeros(len(log.rank))
        rates: np.ndarray | None
        if _CROSS_FITTED in log.features:
            rates = log.features[_CROSS_FITTED].to_numpy()
        elif isinstance(self.base, Posterior):
            rates = cross_fit.predictions(self.base, log)
        elif (rates := numbers(log, self.base, 0, 1)) is None:
            raise DataError(f"The log has no column {self.base!r} of base predictions. Add it.")
        return logit(rates.clip(FLOOR, 1 - FLOOR)) if self.target == "click" else rates

    def settings(self) -> dict[str, Any]:
        values = super().settings()
        if isinstance(self.base, Posterior):
            values["base"] = json.loads(json.dumps(storage.pack(self.base.state)[0]))
        return values | {"pair_features": [None if callable(f) else f for f in self.pair_features]}

    def attachments(self) -> dict[str, np.ndarray]:
        return storage.pack(self.base.state)[1] if isinstance(self.base, Posterior) else {}

    @classmethod
    def from_settings(cls, settings: dict[str, Any], attached: dict[str, np.ndarray]) -> "CRF":
        if None in settings["pair_features"]:
            raise DataError(
                "This file needs your pair features: use bc.load(path, model=the_model)."
            )
        if attached:
            base = Posterior(storage.unpack(settings["base"], attached, "The base"))
            settings = settings | {"base": base}
        return cls(**settings)


def _over_others(feature: PairFeature, x: Tensor, shown: Tensor) -> Tensor:
    """Each ad's sum of a symmetric feature with the others, in memory linear in the block."""
    total = torch.zeros_like(x)
    for gap in range(1, x.shape[-1]):
        values = feature(x[..., :-gap], x[..., gap:]).where(shown[..., gap:] > 0, 0)
        total[..., gap:] += values
        total[..., :-gap] += values
    if not total.isfinite().all() and x.isfinite().all():
        raise DataError(f"The pair feature {feature!r} is not finite for some two ads.")
    return total
