"""The result of every fit."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayesclick.data.readers.flat import cell_logs
from bayesclick.errors import DataError
from bayesclick.inference import storage
from bayesclick.inference.components.network import FittedNetwork
from bayesclick.inference.components.out_of_fold import CrossFitted
from bayesclick.inference.program.base import Program
from bayesclick.inference.program.inputs import joined
from bayesclick.inference.state import FitState
from bayesclick.inference.train import train
from bayesclick.results import (
    arviz_data,
    decisions,
    display,
    export,
    prediction,
    propensities,
    shared_tables,
)
from bayesclick.results.cell_tables import cell_table
from bayesclick.results.evaluate import diagnostics, scoring
from bayesclick.results.export import ranker_data
from bayesclick.results.export.judgments import judgments
from bayesclick.results.pair_tables import pair_table
from bayesclick.results.simulate import simulation


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """What a model has learned from a log, with its uncertainty. It never changes.

    Wherever a method takes a log, it takes a `ClickLog`, a DataFrame or a path. Tables have the
    columns `mean`, `sd`, `lower` and `upper`; the last two bound a central interval of `level`.

    Examples
    --------
    >>> train, test = bc.example_log().split(0.25)
    >>> post = bc.DBN().fit(train)
    >>> post.relevance().head()
    >>> post.score(test)["log_likelihood"]
    """

    state: FitState

    @property
    def model(self) -> Program:
        return self.state.model

    @property
    def report(self) -> dict[str, int]:
        """Counts of what was repaired or left out of the logs taken in, by reason."""
        return dict(self.state.report)

    @property
    def converged(self) -> bool:
        """Whether every chunk met the loop's test of convergence."""
        return self.state.converged

    @property
    def elbo(self) -> np.ndarray:
        """The ELBO per impression at each pass over the latest chunk."""
        return np.array(self.state.elbo)

    @property
    def sampler_diagnostics(self) -> dict[str, float]:
        """After NUTS: the largest `r_hat`, the smallest `ess`, and the count of `divergences`."""
        samples = self.state.guide.samples
        return {} if samples is None else dict(samples.diagnostics)

    @property
    def notes(self) -> list[str]:
        """What a reader of these results should know."""
        notes = [f"{count:,} {reason}" for reason, count in self.report.items()]
        if not self.converged:
            notes.append("Stopped before convergence: means and intervals are rough.")
        nuts = self.sampler_diagnostics
        if nuts and (nuts["r_hat"] > 1.05 or nuts["divergences"]):
            notes.append(
                f"NUTS has not mixed well (R-hat {nuts['r_hat']:.2f}, {nuts['divergences']} "
                "divergences). Raise warmup= and draws=."
            )
        if any(isinstance(part, FittedNetwork) for part in self.state.guide.components.values()):
            notes.append("The backbone's weights are point estimates: no interval covers them.")
        if any(isinstance(part, CrossFitted) for part in self.state.guide.components.values()):
            notes.append(
                "The backbone's weights are point estimates. Each pair's interval includes their "
                "error, as measured on held-out pairs."
            )
        if self.model.of_pages and not propensities.separable(self.state):
            notes.append(propensities.INSEPARABLE)
        return notes

    @property
    def _has_cells(self) -> bool:
        """Whether pairs are the cells of a matrix, whose relevance is their predicted rate."""
        return self.model.coupling == "rows" and any(h.local for h in self.state.guide.predictors)

    def relevance(
        self, level: float = 0.9, *, query: object = None, candidates: Any = None
    ) -> pd.DataFrame:
        """Each pair's relevance, free of position bias: by query, best first.

        Parameters
        ----------
        query
            One query or a list of them. By default, all.
        candidates
            A table of `query`, `doc` and any features, to judge in place of the log's own pairs.

        Returns
        -------
        The columns `query, doc, mean, sd, lower, upper, impressions, clicks`.
        """
        if self._has_cells:
            return cell_table(self.state, level, query, candidates)
        fitted = {
            predictor.name
            for predictor in self.state.guide.predictors
            if predictor.local and predictor.link == "probit"
        }
        names = tuple(name for name in self.model.relevance_from if name in fitted)
        if not names:
            raise DataError(f"{self.model!r} has no relevance for each query and document.")
        log = (
            None
            if candidates is None
            else joined(list(cell_logs(candidates, {"query": "query", "doc": "doc"})))
        )
        return pair_table(self.state, names, self.model.relevance, level, query, log)

    def estimates(self, name: str, level: float = 0.9) -> pd.DataFrame:
        """One of the model's chances, such as "attractiveness", "examination" or "continuation".

        A chance of a pair has `relevance`'s columns. Others have `rank` and `last_click`, as far as
        they depend on them. A name that stands for several chances adds a `parameter` column.
        """
        predictors = {predictor.name: predictor for predictor in self.state.guide.predictors}
        groups, fixed = self.model.groups, getattr(self.model, "fixed", {})
        if name in groups and len(groups[name]) == 1:
            return self.estimates(groups[name][0], level)
        if name in groups:
            tables = {part: self.estimates(part, level) for part in groups[name]}
            table = pd.concat(tables, names=["parameter"]).reset_index(level=0)
            return table.reset_index(drop=True)
        if name in fixed:
            return shared_tables.fixed_table(fixed[name])
        if self._has_cells and (name,) == self.model.relevance_from:
            return self.relevance(level)
        if name not in predictors:
            names = sorted({*predictors, *groups, *fixed})
            raise DataError(f"{type(self.model).__name__} has no {name!r}. It has {names}.")
        if predictors[name].local:
            return pair_table(self.state, (name,), self.model.relevance, level)
        table = shared_tables.predictor_table(self.state, predictors[name], level)
        if predictors[name].certain_at_top and "last_click" not in table:
            return propensities.widened(self.state, table, level)
        return table

    def weights(self, level: float = 0.9) -> pd.DataFrame:
        """The weight of each feature value in each score, on the probit scale.

        A category's weights are centred on their mean. A number's is for one standard deviation.

        Returns
        -------
        The columns `score, feature, value, mean, sd, lower, upper`.
        """
        return shared_tables.weight_table(self.state, level)

    def propensities(self, level: float = 0.9) -> pd.DataFrame:
        """The chance that each rank is examined, relative to the first.

        Where that depends on the results above, it is the mean over a sample of the log's pages.

        Returns
        -------
        The columns `rank, mean, sd, lower, upper`.
        """
        if not self.model.of_pages:
            raise DataError(f"{type(self.model).__name__} does not model examination. Use PBM.")
        for predictor in self.state.guide.predictors:
            if predictor.certain_at_top and all(
                term.reads in ((), ("rank",)) for term in predictor.terms
            ):
                return self.estimates(predictor.name, level)
        table = propensities.averaged_over_pages(self.state, level)
        return (
            table
            if getattr(self.model, "fixed", {})
            else propensities.widened(self.state, table, level)
        )

    def predict(self, log: Any, conditional: bool = True, *, logged: bool = True) -> np.ndarray:
        """Each row's click chance, in input order.

        Parameters
        ----------
        conditional
            Given the clicks above the result. If False, the log needs no click column.
        logged
            The rankings come from the ranker that made the training log, so a pair never seen is
            judged in part by the rank it was given. Use False for rankings that you propose.
        """
        return prediction.predict(self.state, log, conditional, logged)

    def score(self, log: Any) -> pd.Series:
        """How well the clicks of `log` are predicted, each given the clicks above it.

        Returns
        -------
        `log_likelihood` (natural, per impression), `perplexity` (the mean over ranks), `auc`,
        `rmse`, `pages`, `impressions`, and `floored_pages`: those with an outcome so unlikely that
        it was scored at the floor of 1e-6, as a second click is under Cascade.
        """
        return scoring.score(self.state, log)

    def predict_interval(
        self, log: Any, level: float = 0.9, *, draws: int = 400, seed: int = 0
    ) -> pd.DataFrame:
        """Each row's click chance before any click is seen, with an interval, in input order.

        Where rows are click rates, the interval is for the observed rate, noise and all.
        """
        return prediction.intervals(self.state, log, level, draws, seed)

    simulate = simulation.simulate
    to_arviz = arviz_data.to_arviz
    chance_better = decisions.chance_better
    rank = decisions.rank
    expected_clicks = decisions.expected_clicks
    check = diagnostics.check
    calibration = diagnostics.calibration
    perplexity_by_rank = diagnostics.perplexity_by_rank
    ndcg = diagnostics.ndcg
    judgments = judgments
    export = export.export
    click_weights = ranker_data.click_weights
    ranker_data = ranker_data.ranker_data
    _repr_html_ = display.html

    def update(
        self,
        log: Any,
        *,
        discount: float = 1.0,
        valid: Any = None,
        seed: int = 0,
        passes: int | None = None,
        device: str = "cpu",
        checkpoint: str | os.PathLike[str] | None = None,
        distributed: bool = False,
        progress: bool = True,
    ) -> "Posterior":
        """A new posterior that has also seen `log`. This one stays as it is.

        Parameters
        ----------
        discount
            What the old evidence is multiplied by, for logs that drift: 1 keeps it all.
        valid
            For `CTR`: rows on which to stop early.

        The other options are those of `fit`.
        """
        return Posterior(
            train(
                self.state,
                log,
                discount=discount,
                valid=valid,
                seed=seed,
                passes=passes,
                device=device,
                checkpoint=checkpoint,
                distributed=distributed,
                progress=progress,
            )
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file that `bayesclick.load` reads. A failure leaves an earlier file whole."""
        storage.write(self.state, path)

    def __repr__(self) -> str:
        alone = self.model.coupling == "rows" and self.state.pages == self.state.impressions
        title = f"Posterior of {self.model!r}: {self.state.pages:,} {'rows' if alone else 'pages'}"
        return "\n  ".join([title, *self.notes])
