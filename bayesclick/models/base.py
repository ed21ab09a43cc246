"""What every model shares: `fit`, priors and fixed chances."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesclick.data.encoder import Encoder
from bayesclick.data.pages import Pages
from bayesclick.data.source import as_log
from bayesclick.errors import DataError
from bayesclick.inference.answers import with_usual_rank
from bayesclick.inference.fit import Fit
from bayesclick.inference.primitives import score
from bayesclick.inference.program import Program
from bayesclick.inference.terms import BIAS, PAIR, QUERY, USUAL_RANK, Head, Term
from bayesclick.results import storage
from bayesclick.results.posterior import Posterior


@dataclass(frozen=True, kw_only=True, repr=False)
class Model(Program):
    """A Pyro program that can be fitted.

    Parameters
    ----------
    priors
        Gaussian priors on the probit scale, by "score.term", or by "score" for its first term.
        Each is `(mean, sd)`, a `Normal`, or an sd alone. A scale that is given is not learned.
    """

    priors: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        given, tables = self.priors, {}
        object.__setattr__(self, "priors", {})
        for head in self.heads(("click", "satisfied")):
            tables[head.name] = head.table(head.terms[0])
            tables |= {head.table(term): head.table(term) for term in head.terms}
        priors = {}
        for name, prior in given.items():
            for part in self.groups.get(name, (name,)):
                if part not in tables:
                    raise DataError(
                        f"There is no {name!r} to give a prior. Use one of {list(tables)}."
                    )
                priors[tables[part]] = _gaussian(name, prior)
        object.__setattr__(self, "priors", priors)

    def head(self, name: str, terms: Iterable[Term], **options: Any) -> Head:
        """A score made of `terms`, with the user's priors in place of their own."""

        def with_prior(term: Term) -> Term:
            mean, scale = self.priors.get(f"{name}.{term.name}", (None, term.scale))
            return term.prior(term.mean if mean is None else mean, scale)

        return Head(name, tuple(map(with_prior, terms)), **options)

    def fit(
        self,
        log: Any,
        *,
        seed: int = 0,
        passes: int | None = None,
        device: str = "cpu",
        checkpoint: str | os.PathLike[str] | None = None,
        distributed: bool = False,
        progress: bool = True,
    ) -> Posterior:
        """Fit the model by natural-gradient SVI.

        Parameters
        ----------
        log
            A `ClickLog`, a DataFrame, a path (which is streamed), or an iterator of those, each of
            which is read once.
        passes
            At most this many passes over each chunk. By default, until it converges. With 1, each
            page gets one look, which is rougher.
        device
            "cpu" or "cuda": where the passes run.
        checkpoint
            A file that is rewritten after each chunk. If it exists, the fit resumes from it.
        distributed
            Share the work among the processes that `torchrun` started. Give each the same log.
        progress
            Show a progress bar on standard error once the work has taken two seconds.
        """
        return Posterior(Fit.start(self)).update(
            log,
            seed=seed,
            passes=passes,
            device=device,
            checkpoint=checkpoint,
            distributed=distributed,
            progress=progress,
        )

    def pages(self, log: Any, dtype: torch.dtype = torch.float32) -> Pages:
        """A log as this program's argument, for Pyro's `Predictive`, NUTS or `SVI`.

        Clicks are observed if the log has them, and sampled if it has none.
        """
        _, rows = Encoder().encode(as_log(log), self.features)
        rows = with_usual_rank(rows)
        rows = self.usable(rows)[0] if "click" in rows.columns else rows
        return Pages(rows, np.arange(len(rows)), dtype)

    def __repr__(self) -> str:
        settings = [(f.name, getattr(self, f.name), f.default) for f in fields(self)]
        changed = [f"{k}={v!r}" for k, v, default in settings if v != default and v not in ({}, ())]
        return f"{type(self).__name__}({', '.join(changed)})"


@dataclass(frozen=True, kw_only=True, repr=False)
class ClickModel(Model):
    """A model of the clicks on a page. A subclass writes `program`.

    Parameters
    ----------
    usual_rank
        Let a pair's usual rank inform its attractiveness. The slope is learned, so a poor ranker
        earns no trust. Without it, a good ranker's choices are mistaken for position bias.
    fixed
        Chances that are known, by name: a number, or a list with one for each rank.
    priors
        As for `Model`: `{"continuation": (1.3, 0.2), "attractiveness.pair": 0.5}`.
    """

    usual_rank: bool = True
    fixed: Mapping[str, float | Sequence[float]] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        given, fixed = self.fixed, {}
        object.__setattr__(self, "fixed", {})
        names = [head.name for head in self.heads() if head.name != "attractiveness"]
        for name, value in given.items():
            for part in self.groups.get(name, (name,)):
                if part not in names:
                    raise DataError(f"There is no {name!r} to fix. Use one of {names}.")
                fixed[part] = _chances(name, value)
        object.__setattr__(self, "fixed", fixed)
        super().__post_init__()

    @property
    def attraction(self) -> tuple[Term, ...]:
        """The usual terms of attractiveness."""
        return (BIAS, USUAL_RANK, QUERY, PAIR) if self.usual_rank else (BIAS, QUERY, PAIR)

    def chance(
        self, name: str, terms: Iterable[Term], pages: Pages, certain_at_top: bool = False
    ) -> Any:
        """[..., page, rank]: Phi of the sum of `terms`.

        With a term that reads the last click, this is a function for a distribution to call.
        `certain_at_top` makes it 1 at rank 1, which sets the scale of an examination chance.
        """
        if name in self.fixed:
            # Exactly 0 or 1 would make some logs impossible, and the fit undefined.
            values = np.atleast_1d(self.fixed[name]).clip(1e-7, 1 - 1e-7)
            rank = pages.column("rank") if len(values) > 1 else np.ones((1, 1), int)
            return pages.tensor(values.take(rank - 1, mode="clip"))
        chance = score(self.head(name, terms, certain_at_top=certain_at_top), pages)
        if not certain_at_top:
            return chance
        below = pages.tensor(pages.column("rank") > 1)

        def anchored(values: Tensor, results: slice) -> Tensor:
            return torch.addcmul(1 - below[..., results], values, below[..., results])

        if callable(chance):
            return lambda last, results: anchored(chance(last, results), results)
        return anchored(chance, slice(None))


def _gaussian(name: str, prior: Any) -> list[float | None]:
    if isinstance(prior, torch.distributions.Normal):
        prior = prior.loc, prior.scale
    try:
        mean, scale = prior if isinstance(prior, Sequence) else (None, prior)
        mean, scale = None if mean is None else float(mean), float(scale)
        if abs(mean or 0) < 1e6 and 1e-6 <= scale < 1e6:
            return [mean, scale]
    except (TypeError, ValueError):
        pass
    raise DataError(f"The prior of {name!r} must be (mean, sd) with a positive sd, not {prior!r}.")


def _chances(name: str, value: Any) -> Any:
    values = np.asarray(value)
    if values.dtype.kind in "iuf" and values.ndim < 2 and values.size:
        if ((values >= 0) & (values <= 1)).all():
            return values.astype(float).tolist()
    raise DataError(f"{name!r} must be fixed at a chance from 0 to 1, or a list, not {value!r}.")


def load(path: str | os.PathLike[str]) -> Posterior:
    """Read a posterior that `Posterior.save` wrote. No code in the file is run."""
    return Posterior(storage.read(path)[0])
