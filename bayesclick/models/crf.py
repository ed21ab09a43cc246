"""Conditional random fields: correcting independent predictions for ads shown together."""

import json
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.special import expit, logit
from torch import Tensor

from bayesclick.data.cells import numbers
from bayesclick.data.encoder import Encoder
from bayesclick.data.log import ClickLog
from bayesclick.data.pages import Pages
from bayesclick.data.rows import Rows
from bayesclick.data.similarity import similarity_to_others
from bayesclick.distributions.outcomes import Field, Logistic, Rates
from bayesclick.errors import DataError
from bayesclick.inference.primitives import observe
from bayesclick.inference.terms import BIAS, RANK, Feature, Matrix, Vector
from bayesclick.models.base import Model, names
from bayesclick.results import storage
from bayesclick.results.metrics import FLOOR
from bayesclick.results.posterior import Posterior

LARGEST_BLOCK = 20  # for the two kinds that have a weight for every two places

KINDS = ("positional", "quadratic", "linear", "similarity")
PAIR_FEATURES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "distance": lambda a, b: (a - b).abs(),
    "product": torch.mul,
}
_FACTOR, _MIXING = Matrix("factor", scale=0.3, lower=True), Matrix("matrix", scale=0.1)


@dataclass(frozen=True, repr=False)
class CRF(Model):
    """A page is a block of ads, whose base predictions X are corrected for one another.

    For clicks, X is the base's log odds, and the mode is a Bernoulli's log odds. For observed rates,
    X is the base's rate, and the outcome is Gaussian about the mode.

    Parameters
    ----------
    kind
        "positional": `X - w/2`. "quadratic": `Q^-1 (X - w/2)`. "linear": `XU - (A w1 + w)/2`, where
        A sums pair features over the other ads. "similarity": `X - (w + beta S)/2`, where S sums
        an ad's similarity to the others.
    base
        A column of predicted click rates, or a posterior, best fitted on other pages. Or None.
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
        shown, x = pages.shown, pages["base"]
        if self.features:
            x = x + self.score("prediction", [BIAS, *map(Feature, self.features)], pages)
        x = x * shown
        pull, factor = x - self.score("position", [RANK.prior(0.0, 3.0)], pages) / 2, None
        if self.kind == "similarity":
            pull = (
                pull - self.score("beta", [BIAS.prior(0.0, 2.0)], pages) * pages["similarity"] / 2
            )
        elif self.kind == "linear":
            pull = pull + x @ self._matrix("mixing", _MIXING, pages) - self._pair_sums(x, pages) / 2
        elif self.kind == "quadratic":
            free = self._matrix("coupling", _FACTOR, pages)
            factor = free.tril(-1) + free.diagonal(dim1=-2, dim2=-1).exp().diag_embed()
        outcome: Any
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
        """[..., place, place], for pages of this depth."""
        values, (rows, columns) = self.score(name, [term], pages), term.cells(pages.depth)
        matrix = values.new_zeros(*values.shape[:-1], pages.depth, pages.depth)
        matrix[..., rows, columns] = values[..., : len(rows)]
        return matrix

    def _pair_sums(self, x: Tensor, pages: Pages) -> Tensor | float:
        """`A w1`."""
        if not self.pair_features:
            return 0.0
        weights = self.score("pairs", [Vector("feature", 0.0, 1.0, len(self.pair_features))], pages)
        others = pages.shown[..., None, :] * (1 - torch.eye(pages.depth).to(x))
        functions = (PAIR_FEATURES.get(feature, feature) for feature in self.pair_features)
        sums = ((f(x[..., None], x[..., None, :]) * others).sum(-1) for f in functions)
        return sum(weights[..., k, None, None] * total for k, total in enumerate(sums))

    @property
    def columns(self) -> tuple[str, ...]:
        return ("base", "similarity")

    @property
    def no_outcome(self) -> str:
        return f"The log has no column {self.target!r}. Add it, or name another with target=."

    def measures_rates(self, rows: Rows) -> bool:
        return self.target != "click"

    def baseline(self, rows: Rows) -> np.ndarray | None:
        base = rows.columns["base"]
        return None if self.base is None else expit(base) if self.target == "click" else base

    def encode(self, encoder: Encoder, log: ClickLog) -> tuple[Encoder, Rows]:
        encoder, rows = encoder.encode(log, tuple(self.features))
        if self.kind in ("quadratic", "linear") and rows.longest > LARGEST_BLOCK:
            raise DataError(
                f"A block has {rows.longest} ads, and the {self.kind} CRF takes {LARGEST_BLOCK}. "
                "Keep the top of each page, or use the positional or similarity kind."
            )
        rows = rows.adding(base=self._base(log))
        if self.kind == "similarity":
            rows = rows.adding(similarity=similarity_to_others(log, self.text, self.vectors))
        if self.target == "click":
            return encoder, rows
        rates = numbers(log, self.target, -np.inf, np.inf)
        return encoder, rows.without("click") if rates is None else rows.adding(click=rates)

    def _base(self, log: ClickLog) -> np.ndarray:
        if self.base is None:
            return np.zeros(len(log.rank))
        if isinstance(self.base, Posterior):
            table = log.take(slice(None))  # in sorted order, with no trace of the input's
            stands_alone = self.base.model.coupling == "rows"
            rates = self.base.predict(
                table.to_pandas() if stands_alone else table, conditional=False
            )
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
        model = cls(**settings)
        if not attached:
            return model
        return replace(model, base=Posterior(storage.unpack(model.base, attached, "The base")))
