"""One joint draw from a guide, extended on demand to ids that the fit never saw.

A new pair's total is its prior centre, plus its query's weight u, plus noise of precision p. Given
the drawn totals of the query's n known pairs, whose offsets from their centres sum to s,

    u ~ Normal(p s / (q + n p), 1 / (q + n p)),

where q is the prior precision of u. All such noise comes from a hash of the seed and the id, so the
draw does not depend on what is asked of it, or in which order.
"""

import numpy as np
import pandas as pd
import torch
from scipy.special import ndtri
from torch import Tensor

from bayesclick.data.encoded import LENGTHS, EncodedLog, docs_of, queries_of
from bayesclick.data.encoder import Encoder
from bayesclick.inference.guide.gaussian import Guide
from bayesclick.inference.guide.marginals import Marginals
from bayesclick.inference.guide.sites import PairSites
from bayesclick.inference.terms import RANK_EDGES, Feature, LinearPredictor, Term

_NO_REAL_PAIR = np.array([2**62])  # stands in for the pairs of a guide that has seen none


class FixedDraw:
    """Values for every weight and pair, known or not, that stay the same from call to call."""

    def __init__(self, guide: Guide, seed: int) -> None:
        one = np.ones(1, np.int64)
        self._deepest = EncodedLog.from_global_codes(
            {"pair": one - 1, "rank": RANK_EDGES[-1:], LENGTHS: one}
        )
        self.guide, self._seed = guide.reaching(self._deepest), seed
        pairs = self.guide.all_pairs()
        self._known = Marginals(self.guide, pairs if len(pairs) else pairs.including(_NO_REAL_PAIR))
        shared, totals = self._known.draw(1, np.random.default_rng(seed))
        self._shared, self._totals = shared[0], [total[0] for total in totals]
        self._offset_sums = [
            block.queries.sum(self._totals[k] - self._known.variables.centre(k, self._shared))
            for k, block in enumerate(self._known.local_blocks)
        ]

    def rank_tables(self, predictor: LinearPredictor) -> dict[Term, Tensor]:
        """The weights of each term that reads the rank, down to any depth."""
        return {
            term: torch.from_numpy(self._weights(predictor, term, term.levels(self._deepest)))
            for term in predictor.direct_terms
            if "rank" in term.reads and {*term.reads} <= {"rank", "last_click"}
        }

    def of_term(
        self,
        predictor: LinearPredictor,
        term: Term,
        rows: EncodedLog,
        fitted: Encoder,
        grown: Encoder,
    ) -> np.ndarray:
        """A term's value at each row. `grown` is the `fitted` encoder with the rows' new ids."""
        codes, table = term.levels(rows), predictor.table(term)
        weights = self._weights(predictor, term, codes)
        if isinstance(term, Feature) and term.name in rows.levels:
            new = codes >= len(fitted.vocabularies.get(term.name, ()))
            new |= self.guide.weights.find(table, codes.astype(np.int64)) < 0
            if new.any():
                noise = self._noise(table, grown.ids(term.name, codes[new]))
                weights[new] = term.mean + noise * self.guide.precisions[table] ** -0.5
        places, multiplier = term.lookup(rows.column)
        return weights[0 if places is None else places] * (1 if multiplier is None else multiplier)

    def totals(self, predictor: LinearPredictor, rows: EncodedLog, encoder: Encoder) -> np.ndarray:
        """The total of each of the rows' pairs; zero if the predictor has no term for pairs."""
        if not predictor.local:
            return np.zeros(len(rows.keys))
        known, k = self._known.pairs.keys, self._known.local_predictors.index(predictor)
        places = np.searchsorted(known, rows.keys).clip(max=len(known) - 1)
        totals, new = self._totals[k][places], known[places] != rows.keys
        if not new.any():
            return totals

        keys, block = rows.keys[new], self._known.local_blocks[k]
        queries = queries_of(known[block.queries.starts])
        at = np.searchsorted(queries, queries_of(keys)).clip(max=len(queries) - 1)
        pair_precision = block.pair_precision * (queries[at] == queries_of(keys))
        precision = block.intercept_precision + pair_precision * block.queries.sizes[at]
        centre, centre_variance = self._prior_centres(k, rows)
        query, doc = encoder.ids("query", queries_of(keys)), encoder.ids("doc", docs_of(keys))
        totals[new] = (
            centre[new]
            + pair_precision * self._offset_sums[k][at] / precision
            + self._noise(predictor.name, query) * precision**-0.5
            + self._noise(predictor.name, query, doc)
            * np.sqrt(1 / block.pair_precision + centre_variance[new])
        )
        return totals

    def _prior_centres(self, k: int, rows: EncodedLog) -> tuple[np.ndarray, np.ndarray]:
        """The prior mean of the rows' pairs, taken as unseen, and its variance from components."""
        blank = PairSites.blank(rows.keys, len(self._totals))
        blank = blank.described_by(rows, self.guide.pair_feature_names, False)
        prior = Marginals(self.guide, blank, rank_known=1.0)
        variance = prior.local_blocks[k].prior_mean_variance + np.zeros(len(blank))
        return prior.variables.centre(k, self._shared), variance

    def _weights(self, predictor: LinearPredictor, term: Term, codes: np.ndarray) -> np.ndarray:
        found = self.guide.weights.find(predictor.table(term), codes.astype(np.int64))
        return np.where(found < 0, term.mean, self._shared[found])

    def _noise(self, table: str, *ids: pd.Series) -> np.ndarray:
        """A standard normal for each id, or for each combination of ids."""
        columns = {i: x.astype(str).to_numpy(object) for i, x in enumerate(ids)}
        frame = pd.DataFrame(columns | {"salt": f"{self._seed} {table}"})
        bits = pd.util.hash_array(pd.util.hash_pandas_object(frame, index=False).to_numpy())
        return ndtri(((bits >> np.uint64(12)) + 0.5) / 2.0**52)
