"""Sets of parameters that stay the same from call to call: given by the user, or drawn once."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import pandas as pd
import torch
from scipy.special import ndtri
from torch import Tensor

from bayesclick.data.encoded import LENGTHS, EncodedLog, docs_of, queries_of
from bayesclick.data.encoder import Encoder
from bayesclick.data.log import ClickLog
from bayesclick.data.pages import Pages
from bayesclick.distributions.page import ByLastClick
from bayesclick.errors import DataError
from bayesclick.inference.guide.marginals import Marginals
from bayesclick.inference.guide.sites import PairSites
from bayesclick.inference.guide.variables import Variables
from bayesclick.inference.primitives import compose, link
from bayesclick.inference.program.base import Program
from bayesclick.inference.state import FitState
from bayesclick.inference.terms import RANK_EDGES, Column, Feature, LinearPredictor, Lookup, Term
from bayesclick.results.evaluate import labels

ByPlace = Callable[[np.ndarray, np.ndarray], Any]
"""(ranks, the rank of the last click above each, or 0) -> chances."""


class World(Protocol):
    def rows(self, log: ClickLog) -> EncodedLog:
        """The log, with a column for each head: what its score owes to anything but the rank."""

    def answer(self, predictor: LinearPredictor, pages: Pages) -> Tensor | ByLastClick:
        """A head's value on pages of those rows."""


def column_for(name: str) -> str:
    return f"score of {name}"


class Given:
    """Chances from a table of pairs, or from functions of the rank and the last click."""

    def __init__(self, model: Program, pairs: pd.DataFrame, functions: Mapping[str, ByPlace]):
        self.encoder, keys = labels.keys_of(pairs, Encoder())
        self.model, self.keys, self.functions = model, np.unique(keys), functions
        names = [predictor.name for predictor in model.predictors()]
        if unknown := [name for name in functions if name not in names]:
            raise DataError(f"{model!r} has no chance {unknown[0]!r} to set. It has {names}.")
        names = [name for name in names if name not in functions]
        if missing := [name for name in names if not labels.has_column(pairs, name)]:
            raise DataError(
                f"{model!r} needs {missing}. Give each as a column of the table, or as a keyword: "
                "a number, a list by rank, or a function of the rank and the last click."
            )
        values = {name: labels.numbers_of(pairs, name, 1) for name in names}
        self.chances = {k: v[labels.once_each(pairs, keys, v)] for k, v in values.items()}

    def rows(self, log: ClickLog) -> EncodedLog:
        reader = (
            self.model.encode if self.model.columns else Encoder.encode
        )  # chances need no features
        encoder, rows = reader(self.encoder, log)
        self.encoder = replace(self.encoder, scalings=encoder.scalings)
        places = np.searchsorted(self.keys, rows.keys).clip(max=len(self.keys) - 1)
        if len(absent := rows.keys[self.keys[places] != rows.keys]):
            query = encoder.ids("query", queries_of(absent[:1])).tolist()[0]
            doc = encoder.ids("doc", docs_of(absent[:1])).tolist()[0]
            raise DataError(
                f"The simulator's table lacks {len(absent):,} of these pairs, such as the query "
                f"{query!r} with the document {doc!r}. Add a row for each."
            )
        chances = {column_for(name): values[places] for name, values in self.chances.items()}
        return replace(rows, by_pair=rows.by_pair | chances)

    def answer(self, predictor: LinearPredictor, pages: Pages) -> Tensor | ByLastClick:
        if predictor.name not in self.functions:
            return pages[column_for(predictor.name)]
        rank = pages.column("rank").T
        rank_at = np.pad(rank, ((0, 0), (1, 0)))

        def at(last: Tensor, results: slice) -> Tensor:
            above = rank_at[np.arange(len(rank))[:, None], last.numpy()]
            ranks, above = np.broadcast_arrays(rank[:, results], above)
            # Padding repeats the last rank, which may itself be the last click.
            given = self.functions[predictor.name](
                ranks.astype(float), np.minimum(above, ranks - 1.0)
            )
            values = np.broadcast_to(np.asarray(given, float), ranks.shape)
            if not ((values >= 0) & (values <= 1)).all():
                raise DataError(
                    f"The function for {predictor.name!r} must give chances from 0 to 1."
                )
            if predictor.certain_at_top and (values[ranks == 1] != 1).any():
                raise DataError(f"The function for {predictor.name!r} must give 1 at rank 1.")
            return torch.tensor(values, dtype=pages.dtype)

        return at


class Drawn:
    """One joint draw from a fit, which is the prior if it has seen no page.

    An id that the fit never saw takes its weight from a hash of the seed and the id, so the draw
    does not depend on what is asked of it, or in which order.
    """

    def __init__(self, fit: FitState, seed: int) -> None:
        one, deepest = np.ones(1, np.int64), RANK_EDGES[-1:]
        anywhere = EncodedLog.from_global_codes({"pair": one - 1, "rank": deepest, LENGTHS: one})
        self.model, self.encoder, self.seed = fit.model, fit.encoder, seed
        self.guide = fit.guide.reaching(anywhere)
        self.predictors = [
            self.guide.predictor(predictor.name) for predictor in fit.model.predictors()
        ]
        pairs = self.guide.all_pairs()
        # A pair of no real query spares the prior from being a special case.
        self.marginals = Marginals(
            self.guide, pairs if len(pairs) else pairs.including(np.array([2**62]))
        )
        shared, totals = self.marginals.draw(1, np.random.default_rng(seed))
        self.shared, self.totals = shared[0], [total[0] for total in totals]
        self.by_rank = {
            predictor.name: {
                term: torch.from_numpy(self._weights(predictor, term, term.levels(anywhere)))
                for term in predictor.direct_terms
                if "rank" in term.reads
            }
            for predictor in self.predictors
        }
        self.query_sums = [
            local_block.queries.sum(total - self.marginals.variables.centre(k, self.shared))
            for k, (local_block, total) in enumerate(
                zip(self.marginals.local_blocks, self.totals, strict=True)
            )
        ]

    def _weights(self, predictor: LinearPredictor, term: Term, codes: np.ndarray) -> np.ndarray:
        return self.shared[self.guide.weights.find(predictor.table(term), codes.astype(np.int64))]

    def _noise(self, table: str, *ids: pd.Series) -> np.ndarray:
        """A standard normal for each id, or for each combination of ids."""
        columns = {i: x.astype(str).to_numpy(object) for i, x in enumerate(ids)}
        frame = pd.DataFrame(columns | {"salt": f"{self.seed} {table}"})
        bits = pd.util.hash_array(pd.util.hash_pandas_object(frame, index=False).to_numpy())
        return ndtri(((bits >> np.uint64(12)) + 0.5) / 2.0**52)

    def rows(self, log: ClickLog) -> EncodedLog:
        encoder, rows = self.model.encode(self.encoder, log)
        self.encoder = replace(self.encoder, scalings=encoder.scalings)
        columns, by_pair = {}, {}
        for predictor in self.predictors:
            parts = [
                self._of_term(predictor, term, rows, encoder)
                for term in predictor.direct_terms
                if term not in self.by_rank[predictor.name]
            ]
            total = (
                self._totals(predictor, rows, encoder)
                if predictor.local
                else np.zeros(len(rows.keys))
            )
            if any(np.ndim(part) for part in parts):
                columns[column_for(predictor.name)] = sum(parts, total[rows.columns["pair"]])
            else:
                by_pair[column_for(predictor.name)] = sum(parts, total)
        return replace(rows, columns=rows.columns | columns, by_pair=rows.by_pair | by_pair)

    def _of_term(
        self, predictor: LinearPredictor, term: Term, rows: EncodedLog, encoder: Encoder
    ) -> np.ndarray:
        codes, table = term.levels(rows), predictor.table(term)
        weights = self._weights(predictor, term, codes)
        if isinstance(term, Feature) and term.name in rows.levels:
            new = codes >= len(self.encoder.vocabularies.get(term.name, ()))
            new |= self.guide.weights.find(table, codes.astype(np.int64)) < 0
            if new.any():
                noise = self._noise(table, encoder.ids(term.name, codes[new]))
                weights[new] = term.mean + noise * self.guide.precisions[table] ** -0.5
        places, multiplier = term.lookup(rows.column)
        return weights[0 if places is None else places] * (1 if multiplier is None else multiplier)

    def _totals(self, predictor: LinearPredictor, rows: EncodedLog, encoder: Encoder) -> np.ndarray:
        keys, known, k = (
            rows.keys,
            self.marginals.pairs.keys,
            self.marginals.variables.local_predictors.index(predictor),
        )
        places = np.searchsorted(known, keys).clip(max=len(known) - 1)
        totals, new = self.totals[k][places], known[places] != keys
        if not new.any():
            return totals
        # A new pair shares its query's weight, which is drawn given the query's known pairs.
        keys, local_block, guide = keys[new], self.marginals.local_blocks[k], self.guide
        queries = queries_of(known[local_block.queries.starts])
        at = np.searchsorted(queries, queries_of(keys)).clip(max=len(queries) - 1)
        seen = queries[at] == queries_of(keys)
        precision = (
            local_block.query_precision
            + local_block.pair_precision * local_block.queries.sizes[at] * seen
        )
        query, doc = encoder.ids("query", queries_of(keys)), encoder.ids("doc", docs_of(keys))
        blank = PairSites.blank(rows.keys, len(self.totals)).described_by(
            rows, guide.pair_feature_names, False
        )
        prior = Variables(
            guide.predictors,
            guide.weights,
            blank,
            guide.usual_ranks.mean,
            components=guide.components,
        )
        doubt = prior.local_blocks(blank.local_precision, guide.precisions)[
            k
        ].prior_mean_variance + np.zeros(len(new))
        totals[new] = (
            prior.centre(k, self.shared)[new]
            + local_block.pair_precision * self.query_sums[k][at] * seen / precision
            + self._noise(predictor.name, query) * precision**-0.5
            + self._noise(predictor.name, query, doc)
            * np.sqrt(1 / local_block.pair_precision + doubt[new])
        )
        return totals

    def answer(self, predictor: LinearPredictor, pages: Pages) -> Tensor | ByLastClick:
        tables: dict[Term, Tensor] = {
            _Column(column_for(predictor.name)): torch.ones(1, dtype=pages.dtype)
        }
        tables |= {
            term: table.to(pages.dtype) for term, table in self.by_rank[predictor.name].items()
        }
        return compose(tables, pages, lambda total: link(predictor, total))


class _Column(Term):
    """A slope on the column of this name."""

    def lookup(self, column: Column) -> Lookup:
        return None, column(self.name)
