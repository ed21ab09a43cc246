"""Click-through-rate prediction by a neural or factorised backbone."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor, nn

from bayesclick.data.cells import cell_logs
from bayesclick.data.encoder import RESERVED
from bayesclick.data.log import ClickLog
from bayesclick.data.pages import Pages
from bayesclick.data.rows import Rows
from bayesclick.distributions.outcomes import Logistic
from bayesclick.errors import DataError
from bayesclick.inference.fit import Fit
from bayesclick.inference.network import Network, Recipe
from bayesclick.inference.primitives import observe
from bayesclick.inference.terms import BIAS
from bayesclick.models.base import Model, names
from bayesclick.nn import BACKBONES, CL4CTR
from bayesclick.results.posterior import Posterior

_PENALTIES = {"fwfm": 6.0, "dcnv2": 10.0}
_OWN = "own module"
_ODDS_OF_SAMPLING = "sampling_odds"


@dataclass(frozen=True, repr=False)
class CTR(Model):
    """The log odds of a click are a Gaussian bias plus a backbone's output for the row's fields.

    The backbone's weights are point estimates, so intervals reflect the bias alone. As the
    `backbone` of a click model, it is the prior mean of a posterior for each pair.

    Parameters
    ----------
    backbone
        "lr", "fm", "fwfm", "deepfm" or "dcnv2". Or your own torch module, which maps integer codes
        [row, categorical field] and floats [row, numeric field] to logits [row]; or a callable that
        makes one from (vocabulary sizes, number of numeric fields, `torch.Generator`).
    contrastive
        `CL4CTR` settings, for a backbone that has embeddings.
    fields
        The columns to use. By default, all but `click`.
    categorical, numeric
        Exceptions to the rule that floats, and no others, are numeric.
    negative_rate
        The share of the rows without a click that the training and validation rows have kept.
        Predictions are for the traffic before that sampling.
    options
        For a named backbone: `dim`, `hidden`, `dropout`, `depth`, `rank`.
    learning_rate, batch_size, penalty, epochs
        For the backbone's optimiser. The first three suit the data's size by default.

    Examples
    --------
    >>> post = bc.CTR("fm", contrastive=bc.CL4CTR()).fit(rows, valid=held_out)
    """

    backbone: Any = "fm"
    _: KW_ONLY
    contrastive: CL4CTR | None = None
    fields: Sequence[str] = ()
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    negative_rate: float = 1.0
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    learning_rate: float | None = None
    batch_size: int | None = None
    penalty: float | None = None
    epochs: int = 100

    coupling = "rows"

    def __post_init__(self) -> None:
        for name in ("fields", "categorical", "numeric"):
            object.__setattr__(self, name, names(getattr(self, name)))
        if not callable(self.backbone):
            name = str(self.backbone).lower().replace("-", "").replace("_", "")
            if name not in BACKBONES:
                raise DataError(
                    f"backbone must be one of {list(BACKBONES)} or a torch module, not {self.backbone!r}."
                )
            object.__setattr__(self, "backbone", name)
        if not 0 < self.negative_rate <= 1:
            raise DataError(
                f"negative_rate must be above 0 and at most 1, not {self.negative_rate}."
            )
        super().__post_init__()

    def program(self, pages: Pages) -> Tensor | None:
        logits = self.score("logit", [BIAS.prior(0.0, 3.0), self.term()], pages)
        if (sampling := pages.observed(_ODDS_OF_SAMPLING)) is not None:
            logits = logits + sampling
        return observe("clicks", Logistic(logits, pages.shown), pages.clicks)

    def term(self) -> Network:
        """The backbone, as a term of any score."""
        penalty = _PENALTIES.get(self.backbone, 2.0) if self.penalty is None else self.penalty
        steps = self.learning_rate, self.batch_size, self.epochs
        recipe = Recipe(self._build, self.contrastive, penalty, *steps)
        return Network("backbone", fields=tuple(self.fields), recipe=recipe)

    def _build(self, *shape: Any) -> nn.Module:
        if isinstance(self.backbone, nn.Module):
            return copy.deepcopy(self.backbone)
        return partial(BACKBONES.get(self.backbone, self.backbone), **self.options)(*shape)

    def fit(self, log: Any, *, valid: Any = None, **options: Any) -> Posterior:  # type: ignore[override]
        """Fit a table with a row for each impression. Other options are as for `update`.

        Training stops when `valid` no longer improves, and keeps its best state. Without `valid`,
        a tenth of the rows is held out for that.
        """
        if options.pop("method", "svi") != "svi":
            raise DataError("A network has no prior to sample from. Use the default method.")
        logs = self.chunks(log)
        first = next(logs, None)
        model = replace(self, fields=self.fields or (list(first.features) if first else ()))
        return Posterior(Fit.start(model)).update(
            chain([first] if first else [], logs), valid=valid, **options
        )

    def chunks(self, source: Any) -> Iterator[ClickLog]:
        for log in cell_logs(source, {"click": "click"}, self.categorical, self.numeric):
            taken = {name: f"{name}_" for name in (*RESERVED, "query", "doc")}
            log.features = log.features.rename(columns=taken)
            yield log

    def usable(self, rows: Rows) -> tuple[Rows, dict[str, int]]:
        odds = np.full(len(rows), -math.log(self.negative_rate), np.float32)
        return rows.adding(**{_ODDS_OF_SAMPLING: odds}) if self.negative_rate < 1 else rows, {}

    def settings(self) -> dict[str, Any]:
        values = super().settings()
        backbone = _OWN if callable(self.backbone) else self.backbone
        return values | {
            "backbone": backbone,
            "contrastive": self.contrastive and asdict(self.contrastive),
        }

    def with_fields_of(self, settings: dict[str, Any]) -> "CTR":
        return replace(self, fields=self.fields or settings.get("fields", ()))

    @classmethod
    def from_settings(cls, settings: dict[str, Any], attached: dict[str, np.ndarray]) -> "CTR":
        if settings["backbone"] == _OWN:
            raise DataError("This file needs your own module: use bc.load(path, model=the_model).")
        contrastive = settings["contrastive"] and CL4CTR(**settings["contrastive"])
        return cls(**settings | {"contrastive": contrastive})
