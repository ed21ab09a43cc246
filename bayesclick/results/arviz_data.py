"""A posterior as ArviZ's own container."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from scipy.special import ndtr

from bayesclick.data.encoded import EncodedLog, docs_of, queries_of
from bayesclick.data.log import ClickLog
from bayesclick.errors import DataError, whole_number
from bayesclick.inference.guide import prior
from bayesclick.inference.guide.excerpt import marginals_at
from bayesclick.inference.guide.marginals import (
    Marginals,
    own_latents,
    own_sites,
    sampler_diagnostics,
)
from bayesclick.inference.guide.predictive import PosteriorPredictive
from bayesclick.inference.program import inputs
from bayesclick.inference.state import FitState
from bayesclick.inference.terms import Feature, Matrix, Vector
from bayesclick.machine import memory_limit
from bayesclick.results import arviz_compat, at_top, pair_tables, shared_tables
from bayesclick.results.draws import groups, pair_values
from bayesclick.results.evaluate.page_scores import log_likelihood
from bayesclick.results.prediction import distributions, predictive_of
from bayesclick.results.simulate.simulation import generator_from

_Groups = dict[str, dict[str, tuple[tuple[str, ...], np.ndarray]]]

_CHAINS = 4  # ArviZ's summaries want several, so independent draws are dealt into these
_MOST_WEIGHTS = 1000  # of one feature


def to_arviz(
    fit: FitState, log: Any, query: object, draws: int, max_pairs: int, max_results: int, seed: int
) -> Any:
    """See `Posterior.to_arviz`."""
    chains = fit.guide.chains or _CHAINS
    draws = fit.guide.draws or -(-whole_number("draws", draws, 2) // chains) * chains
    layout = _Layout(fit)
    keys = layout.choose_pairs(query, whole_number("max_pairs", max_pairs, 1))
    layout.list_shared()
    if log is None:
        predictive, marginals = None, marginals_at(fit.guide, keys, lambda x: (fit.guide, x))
    else:
        log, pages = inputs.sample(fit, log, whole_number("max_results", max_results, 1), seed)
        layout.list_pages(log, pages)
        predictive = predictive_of(fit, log, logged=True, also=keys)
        marginals = predictive.marginals

    unfitted = prior.without_data(fit.guide)
    at_prior = marginals_at(unfitted, keys, lambda pairs: (unfitted, pairs))

    def drawn(count: int, key: list[int]) -> _Groups:
        found = {"posterior": layout.posterior(marginals, keys, count, key)}
        found["prior"] = layout.posterior(at_prior, keys, count, [*key, 1])
        return found | ({} if predictive is None else _of_pages(fit, predictive, count, key))

    whole = _allocated(drawn(2, [0]), draws)
    width = 0 if predictive is None else int(predictive.rows.starts[-1])
    for which, count, key in groups(marginals, draws, seed, others=width):
        for group, variables in drawn(count, key).items():
            for name, (_, values) in variables.items():
                whole[group][name][1][which] = values
    data: dict[str, Any] = {
        group: {
            name: (("chain", "draw", *dims), _chained(values, chains))
            for name, (dims, values) in variables.items()
        }
        for group, variables in whole.items()
    }
    tables, *scales = prior.scale_draws(fit.guide, draws, np.random.default_rng(seed))
    if tables:
        layout.labels["term"] = np.array(tables, object)
        for group, values in zip(("posterior", "prior"), scales, strict=True):
            data[group]["learned_scale"] = ("chain", "draw", "term"), _chained(values, chains)
    if predictive is not None:
        data["observed_data"] = _outcomes(predictive.rows.columns["click"], predictive.rows)
    if own := own_sites(fit.guide):
        layout.ids |= {name: (_own_dims(name, x), x) for name, x in own.parameters.items()}
    if layout.ids:
        data["constant_data"] = layout.ids
    if layout.cuts:
        warnings.warn(f"to_arviz kept {'; and '.join(layout.cuts)}.", stacklevel=4)
    attrs: dict[str, Any] = {"inference_library": "bayesclick", "model": repr(fit.model)}
    attrs |= sampler_diagnostics(fit.guide)
    return arviz_compat.container(data, layout.labels, attrs | {"kept": "; ".join(layout.cuts)})


def _allocated(example: _Groups, draws: int) -> _Groups:
    """Empty arrays like those of a few draws, for all of them, unless they would not fit."""
    arrays = [values for variables in example.values() for _, values in variables.values()]
    each, allowed = sum(values[0].nbytes for values in arrays), memory_limit() // 2
    if draws * each > allowed:
        raise DataError(
            f"{draws:,} draws would take {draws * each / 2**30:,.1f} GiB, and half of the memory "
            f"here is {allowed / 2**30:,.1f} GiB. Ask for at most {allowed // each:,} with draws=, "
            "or keep fewer pages and pairs with max_results= and max_pairs=."
        )
    return {
        group: {
            name: (dims, np.empty((draws, *values.shape[1:]), values.dtype))
            for name, (dims, values) in variables.items()
        }
        for group, variables in example.items()
    }


def _chained(values: np.ndarray, chains: int) -> np.ndarray:
    return values.reshape(chains, -1, *values.shape[1:])


def _of_pages(
    fit: FitState, predictive: PosteriorPredictive, count: int, key: list[int]
) -> dict[str, Any]:
    rows, rng = predictive.rows, np.random.default_rng(key)
    answer, generator = predictive.draws(count, rng), generator_from(rng)
    likelihood = np.empty((count, len(rows)))
    replicas = np.empty((count, rows.starts[-1]), rows.columns["click"].dtype)
    for pages, clicks in distributions(fit, predictive, answer, torch.float32, count):
        likelihood[:, pages.which] = log_likelihood(clicks, pages)[0].numpy()
        pages.unpad(clicks.visit(generator=generator).clicked, replicas)
    return {
        "log_likelihood": {"clicks": (("page",), likelihood)},
        "posterior_predictive": _outcomes(replicas, rows),
    }


def _outcomes(clicks: np.ndarray, rows: EncodedLog) -> dict[str, Any]:
    single = clicks.dtype == bool
    totals = np.add.reduceat(clicks, rows.starts[:-1], -1, np.int16 if single else None)
    each = clicks.view(np.int8) if single else clicks
    return {"clicks": (("result",), each), "clicks_per_page": (("page",), totals)}


def _plain(ids: pd.Series) -> np.ndarray:
    return ids.to_numpy(None if pd.api.types.is_integer_dtype(ids) else object)


def _labels(*columns: Any) -> np.ndarray:
    """One text for each combination, quoted only if that is needed to tell two apart."""
    parts = list(zip(*(np.asarray(column, object) for column in columns), strict=True))
    labels = [" | ".join(str(x) for x in part if x != "") for part in parts]
    return np.array(labels if len(set(labels)) == len(parts) else list(map(repr, parts)), object)


@dataclass
class _Layout:
    """What the container holds, and its labels.

    Attributes
    ----------
    shared
        Each variable that is linear in the shared weights: its dimensions, its design, and
        whether it is a probability.
    cuts
        What was kept, wherever that is not everything.
    """

    fit: FitState
    labels: dict[str, np.ndarray] = field(default_factory=dict)
    ids: dict[str, Any] = field(default_factory=dict)
    shared: dict[str, tuple[tuple[str, ...], sparse.csr_array, bool]] = field(default_factory=dict)
    cuts: list[str] = field(default_factory=list)

    def _describe(self, dim: str, **columns: np.ndarray) -> None:
        self.ids |= {name: ((dim,), values) for name, values in columns.items()}

    def choose_pairs(self, query: object, most: int) -> np.ndarray:
        guide, ids = self.fit.guide, self.fit.encoder.ids
        if not any(predictor.local for predictor in guide.predictors):
            return np.zeros(0, np.int64)
        pairs = guide.all_pairs() if query is None else pair_tables.pairs_of(self.fit, query)
        keys = np.sort(pairs.keys[np.argsort(-pairs.counts[0], kind="stable")[:most]])
        if len(keys) < len(pairs):
            self.cuts.append(f"the {most:,} most-shown of {len(pairs):,} pairs (see max_pairs)")
        queries, docs = _plain(ids("query", queries_of(keys))), _plain(ids("doc", docs_of(keys)))
        self.labels["pair"] = _labels(queries, docs)
        self._describe("pair", query=queries, doc=docs)
        return keys

    def list_shared(self) -> None:
        names, designs = [], []
        for predictor in self.fit.guide.predictors:
            listed = any(
                isinstance(term, Feature | Matrix | Vector) for term in predictor.direct_terms
            )
            if listed or (predictor.component_terms and not predictor.local):
                for term, values, design in shared_tables.effects(self.fit, predictor):
                    if len(values) > _MOST_WEIGHTS:
                        self.cuts.append(
                            f"none of {predictor.table(term)}'s {len(values):,} weights"
                        )
                        continue
                    names += [(predictor.name, term.name, value) for value in values]
                    designs.append(design)
            elif not predictor.local:
                columns, design = shared_tables.places(self.fit, predictor)
                if predictor.certain_at_top:  # a constant would only puzzle ArviZ's diagnostics
                    free = np.flatnonzero(columns["rank"] > 1)
                    columns, design = {k: v[free] for k, v in columns.items()}, design[free]
                if design.shape[0]:
                    dims = self._dims(predictor.name, columns)
                    self.shared[predictor.name] = dims, design, predictor.link == "probit"
        if names:
            self.labels["weight"] = _labels(*zip(*names, strict=True))
            self.shared["weights"] = ("weight",), sparse.vstack(designs, "csr"), False

    def _dims(self, name: str, columns: dict[str, np.ndarray]) -> tuple[str, ...]:
        if not columns:
            return ()
        dim, labels = "rank", columns["rank"]
        if "last_click" in columns:
            cells = zip(columns["rank"], columns["last_click"], strict=True)
            dim, labels = "cell", np.array([f"rank {r} after {c}" for r, c in cells], object)
        if len(self.labels.get(dim, labels)) != len(labels):
            dim = f"{name}_{dim}"
        self.labels[dim] = labels
        return (dim,)

    def list_pages(self, log: ClickLog, pages: int) -> None:
        if len(log) < pages:
            self.cuts.append(f"{len(log):,} of {pages:,} pages, at random (see max_results)")
        ids, queries = _plain(log.page_ids.to_pandas()), _plain(log.query.decode().to_pandas())
        self.labels["page"] = ids
        self._describe("page", page_query=queries)
        self._describe(
            "result",
            result_page=ids[inputs.page_of_rows(log)],
            result_rank=log.rank,
            result_doc=_plain(log.doc.decode().to_pandas()),
        )

    def posterior(
        self, marginals: Marginals, keys: np.ndarray, count: int, key: list[int]
    ) -> dict[str, Any]:
        """The same draws as `PosteriorPredictive.draws` makes from this `key`."""
        shared, totals = marginals.draw(count, np.random.default_rng(key))
        probabilities = at_top.pair_probabilities(
            self.fit.model, marginals, shared, totals, np.searchsorted(marginals.pairs.keys, keys)
        )
        variables: dict[str, Any] = {}
        links = {
            predictor.name: predictor.link
            for predictor in self.fit.guide.predictors
            if predictor.local
        }
        if names := tuple(x for x in self.fit.model.relevance_from if links.get(x) == "probit"):
            variables["relevance"] = ("pair",), pair_values(self.fit, names, probabilities)
        for name, values in probabilities.items():
            variables[name if links[name] == "probit" else f"{name}_score"] = ("pair",), values
        for name, (dims, design, is_probability) in self.shared.items():
            values = (design @ shared[:, : design.shape[1]].T).T
            values = ndtr(values) if is_probability else values
            variables[name] = dims, values if dims else values[:, 0]
        for name, values in own_latents(marginals.guide, count, np.random.default_rng(key)).items():
            variables[name] = _own_dims(name, values[0]), values
        return variables


def _own_dims(name: str, value: np.ndarray) -> tuple[str, ...]:
    return tuple(f"{name}_dim_{i}" for i in range(np.ndim(value)))
