"""Click-through-rate prediction by a neural or factorised backbone."""

import copy
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from functools import cached_property
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np
from torch import Generator, Tensor, nn

from bayesclick.data.columns import find, listed, plain
from bayesclick.data.encoded import EncodedLog
from bayesclick.data.encoder import Encoder
from bayesclick.data.log import ClickLog
from bayesclick.data.pages import Pages
from bayesclick.data.readers.flat import cell_logs, feature_name
from bayesclick.distributions.outcomes import Logistic, LogisticCounts
from bayesclick.errors import DataError, whole_number
from bayesclick.inference.components.field_model import Fields
from bayesclick.inference.components.network import Network
from bayesclick.inference.components.out_of_fold import PairNetwork
from bayesclick.inference.components.trainer import TrainingConfig
from bayesclick.inference.primitives import observe
from bayesclick.inference.program import fields as field_columns
from bayesclick.inference.state import FitState
from bayesclick.inference.terms import BIAS, Term
from bayesclick.models.base import Model, names
from bayesclick.nn import BACKBONES, CL4CTR
from bayesclick.results.posterior import Posterior

# For each backbone: the penalty on its embeddings, and its layers' share of their learning rate.
_TRAINING = {
    "fwfm": (6.0, 1.0),
    "fmfm": (12.0, 1.0),
    "dcnv2": (10.0, 1.0),
    "ipnn": (6.0, 0.15),
    "xdeepfm": (6.0, 1.0),
    "fibinet": (2.0, 0.15),
    "autoint": (6.0, 0.15),
}
_USUAL_TRAINING = 2.0, 1.0
_WIDEST = 4096
_OWN = "own module"
_ODDS_OF_SAMPLING = "\0sampling odds"


@dataclass(frozen=True, repr=False)
class CTR(Model):
    """The log odds of a click are a bias, a weight for each field's value, and a backbone.

    The weights, the embeddings and a deep backbone's last layer have a posterior, so a rare value
    is less sure than a common one. As the `backbone` of a click model, the network alone is the
    prior mean of each pair.

    Parameters
    ----------
    backbone
        "lr", "fm", "fwfm", "fmfm", "deepfm", "dcnv2", "ipnn", "xdeepfm", "fibinet" or "autoint".
        Or your own torch module, which maps integer codes [row, categorical field] and floats
        [row, numeric field] to logits [row]; or a callable that makes one from (vocabulary sizes,
        number of numeric fields, `torch.Generator`). Its codes are below those sizes, and 0 is any
        value that it was not trained on.
    contrastive
        `CL4CTR` settings, for a backbone that has embeddings.
    fields
        The columns to use; a cell may hold a list of values. By default, all but `satisfied`, a
        click log's `page`, and any column that gives the click away, is nearly unique in each row
        or holds e-mail addresses. The posterior's `notes` name those.
    impressions, click
        The columns of a table of totals, or of the click, if they have none of the usual names.
    categorical, numeric
        Exceptions to the rule that floats, and no others, are numeric.
    negative_rate
        The share of the rows without a click that the training and validation rows have kept.
        Predictions are for the traffic before that sampling.
    options
        The backbone's own, such as `dim`, `hidden` or `dropout` for a named one.
    learning_rate, batch_size
        Adam's. By default they suit the size of the data.
    penalty
        The precision of the Gaussian penalty on embeddings. By default it suits the backbone.
    epochs
        The most passes over the rows.

    Examples
    --------
    >>> post = bc.CTR("fm", contrastive=bc.CL4CTR()).fit(rows, valid=held_out)
    """

    backbone: Any = "fwfm"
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
    impressions: str = "impressions"
    click: str = "click"

    coupling = "rows"
    bounds_outcomes = False

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            name: tuple(dict.fromkeys(map(str, names(getattr(self, name)))))
            for name in ("fields", "categorical", "numeric")
        }
        checked["backbone"] = backbone = _backbone(self.backbone)
        checked["options"] = _options(backbone, self.options)
        checked["negative_rate"] = _positive("negative_rate", self.negative_rate, 1)
        checked["epochs"] = whole_number("epochs", self.epochs, 1)
        if self.learning_rate is not None:
            checked["learning_rate"] = _positive("learning_rate", self.learning_rate, 10)
        if self.batch_size is not None:
            checked["batch_size"] = whole_number("batch_size", self.batch_size, 1)
        if self.penalty is not None:
            checked["penalty"] = self.penalty and _positive("penalty", self.penalty, 1e9)
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if find(self.click, self.fields):
            raise DataError(f"`{self.click}` is what CTR predicts, so it cannot be a field.")
        for name in (*self.categorical, *self.numeric) if self.fields else ():
            if not find(name, self.fields):
                raise DataError(f"categorical= or numeric= names {name!r}, which is not a field.")
        if not isinstance(self.contrastive, CL4CTR | None):
            raise DataError(f"contrastive must be bc.CL4CTR(...), not {self.contrastive!r}.")
        if self.contrastive and backbone == "lr":
            raise DataError("CL4CTR trains embeddings, and LR has none. Choose another backbone.")
        super().__post_init__()

    def program(self, pages: Pages) -> Tensor | None:
        logits = self.score("logit", self._terms, pages)
        if (sampling := pages.observed(_ODDS_OF_SAMPLING)) is not None:
            logits = logits + sampling
        outcome = LogisticCounts if self.measures_rates(pages.rows) else Logistic
        return observe("clicks", outcome(logits, pages.shown), pages.clicks)

    @cached_property
    def _terms(self) -> tuple[Term, ...]:
        fields = tuple(map(feature_name, self.fields))
        term = Fields(
            "backbone",
            fields=fields,
            config=self._config(),
            additive=self.backbone == "lr",
            deep=self.backbone not in ("fm", "fwfm", "fmfm", "deepfm"),
            sampling_offset=-math.log(self.negative_rate),
        )
        return BIAS.prior(0.0, 3.0), term

    def term(self) -> Network:
        """The backbone, as a term of a click model's linear predictor for each pair."""
        if self.categorical or self.numeric or self.negative_rate < 1:
            raise DataError(
                "A click model's backbone takes no negative_rate=, and its fields' types are the "
                "log's: give categorical= and numeric= to bc.ClickLog or bc.read_log."
            )
        fields = tuple(plain(k) if plain(k) in ("query", "doc") else k for k in self.fields)
        if taken := [k for k in fields if k not in ("query", "doc") and feature_name(k) != k]:
            raise DataError(
                f"A click model's backbone describes the query and the document, so {taken[0]!r} "
                "cannot be one of its fields. The click model accounts for the position."
            )
        return PairNetwork("backbone", fields=fields, config=self._config())

    def _config(self) -> TrainingConfig:
        name = _OWN if callable(self.backbone) else self.backbone
        penalty, layer_rate = _TRAINING.get(name, _USUAL_TRAINING)
        return TrainingConfig(
            self._build,
            own=name == _OWN,
            contrastive=self.contrastive,
            penalty=penalty if self.penalty is None else self.penalty,
            layer_rate=layer_rate,
            learning_rate=self.learning_rate,
            batch_size=self.batch_size,
            epochs=self.epochs,
        )

    def _build(self, sizes: tuple[int, ...], numeric: int, generator: Generator) -> nn.Module:
        if isinstance(self.backbone, nn.Module):
            return copy.deepcopy(self.backbone)
        build = self.backbone if callable(self.backbone) else BACKBONES[self.backbone]
        return build(sizes, numeric, generator, **self.options)

    def fit(self, log: Any, *, valid: Any = None, **options: Any) -> Posterior:  # type: ignore[override]
        """Fit a table or a path, of single impressions or of totals. Options are as for `update`.

        Training stops when `valid` no longer improves, and keeps its best state. Without `valid`,
        a tenth of the rows is held out to find that state, and the training is repeated on all.
        """
        if options.pop("method", "svi") != "svi":
            raise DataError(
                "CTR has a fitter of its own, and no prior to sample from. Use the default method."
            )
        known = list(inspect.signature(Posterior.update).parameters)[2:]
        if unknown := [name for name in options if name not in known]:
            raise DataError(
                f"fit has no option {unknown[0]!r}. Its options are {listed(known)}; "
                "the backbone's settings go to bc.CTR(...)."
            )
        logs = self.chunks(log)
        if (first := next(logs, None)) is None:
            raise DataError("The log is empty: no chunk came. Was the iterator already used up?")
        fields, report = list(self.fields), dict[str, int]()
        if not fields:
            fields, report = field_columns.default_fields(first, (*self.categorical, *self.numeric))
        start = replace(FitState.start(replace(self, fields=fields)), report=report)
        return Posterior(start).update(chain([first], logs), valid=valid, **options)

    @property
    def no_outcome(self) -> str:
        return (
            "CTR needs a column called `click`. Name the one that has the clicks with "
            "CTR(click=...), and for totals the impressions with CTR(impressions=...)."
        )

    def chunks(self, source: Any) -> Iterator[ClickLog]:
        roles = {"click": self.click}
        roles |= {} if self.impressions == "impressions" else {"impressions": self.impressions}
        return cell_logs(source, roles, self.categorical, self.numeric, self.fields or None)

    def encode(self, encoder: Encoder, log: ClickLog) -> tuple[Encoder, EncodedLog]:
        return field_columns.encode(encoder, log, self.features)

    def measures_rates(self, rows: EncodedLog) -> bool:
        return "count" in rows.columns

    def usable(self, rows: EncodedLog) -> tuple[EncodedLog, dict[str, int]]:
        if self.negative_rate == 1:
            return rows, {}
        odds = np.full(len(rows), -math.log(self.negative_rate), np.float32)
        return rows.adding(**{_ODDS_OF_SAMPLING: odds}), {}

    def settings(self) -> dict[str, Any]:
        contrastive = self.contrastive and asdict(self.contrastive)
        own = {"backbone": _OWN, "options": {}} if callable(self.backbone) else {}
        return super().settings() | {"contrastive": contrastive} | own

    def with_fields_of(self, settings: dict[str, Any]) -> "CTR":
        return replace(self, fields=self.fields or settings.get("fields", ()))

    @classmethod
    def from_settings(cls, settings: dict[str, Any], attached: dict[str, np.ndarray]) -> "CTR":
        if settings["backbone"] == _OWN:
            raise DataError("This file needs your own module: use bc.load(path, model=the_model).")
        contrastive: Any = settings["contrastive"] and CL4CTR(**settings["contrastive"])
        return cls(**settings | {"contrastive": contrastive})


def _backbone(given: Any) -> Any:
    name = str(given).lower().replace("-", "").replace("_", "")
    if not callable(given) and name not in BACKBONES:
        raise DataError(f"backbone must be {listed(list(BACKBONES))} or a module, not {given!r}.")
    return given if callable(given) else name


def _options(backbone: Any, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise DataError(f"options must be a dict, such as {{'dim': 16}}, not {given!r}.")
    if isinstance(backbone, nn.Module):
        if given:
            raise DataError("A module that is already built takes no options.")
        return {}
    if callable(backbone):
        try:
            inspect.signature(backbone).bind((), 0, None, **given)
        except TypeError as error:
            raise DataError(
                f"The backbone is built as backbone(sizes, numeric, generator, **options): {error}."
            ) from None
        return dict(given)
    known = list(inspect.signature(BACKBONES[backbone]).parameters)[3:]
    for name in given:
        if name not in known:
            raise DataError(f"{backbone} has no option {name!r}. It has {listed(known) or 'none'}.")
    return {name: _option(name, value) for name, value in given.items()}


def _option(name: str, value: Any) -> Any:
    if name == "dropout":
        return 0.0 if value == 0 else _positive(name, value, 0.99)
    if name == "hidden":
        widths = value if isinstance(value, list | tuple) else [value]
        return [_option("each width in hidden", width) for width in widths]
    if whole_number(name, value, 1) > _WIDEST:
        raise DataError(f"{name} can be at most {_WIDEST:,}, not {value}.")
    return int(value)


def _positive(name: str, value: Any, most: float) -> float:
    if not (isinstance(value, Real) and 0 < float(value) <= most):
        raise DataError(f"{name} must be above 0 and at most {most:g}, not {value!r}.")
    return float(value)
