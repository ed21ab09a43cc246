"""Restating the old Gaussian sites when documents' counts of queries grow.

The linear predictor holds `weight[doc] + slope * log(count)`. If log(count) grows by g, then

    old weight = new weight + slope * g

leaves every old row's predictor as it was. That is a linear map T of the weights, so a site with
the natural parameters (S, eta) becomes (T'S T, T'eta) exactly.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from bayesclick.data.encoded import EncodedLog, docs_of
from bayesclick.inference.guide.gaussian import Guide
from bayesclick.inference.guide.sites import PairSites, widened
from bayesclick.inference.terms import Popularity


def recounted(guide: Guide, rows: EncodedLog) -> Guide:
    """The guide as if its pairs had been seen with the counts that the completed `rows` have."""
    for predictor in guide.predictors if len(guide.settled) or len(guide.recent) else ():
        for term in predictor.terms:
            if isinstance(term, Popularity):
                guide = _restated(
                    guide, rows, term.name, predictor.table(term), f"{predictor.name}.doc"
                )
    return guide


def _restated(guide: Guide, rows: EncodedLog, column: str, slopes: str, docs: str) -> Guide:
    weights, size = guide.weights, len(guide.weights)
    members, slope = weights.members(docs), weights.members(slopes)[0]
    before = np.zeros(max(rows.levels["doc"].max(), weights.codes[members].max()) + 1, np.float32)
    for known in filter(len, (guide.settled, guide.recent)):
        before[docs_of(known.keys)] = known.pair_features[column]
    after = before.copy()
    after[rows.levels["doc"][rows.column("doc")]] = rows.columns[column]

    growth = np.zeros(size)
    growth[members] = (after - before)[weights.codes[members]]
    to_old = sparse.eye_array(size, format="csr") + sparse.csr_array(
        (growth[members], (members, np.full(len(members), slope))), (size, size)
    )

    def restate(pairs: PairSites) -> PairSites:
        if not len(pairs):
            return pairs
        cross = tuple(widened(x, len(pairs), size) @ to_old for x in pairs.cross_precision)
        return replace(
            pairs,
            cross_precision=cross,
            pair_features=pairs.pair_features | {column: after[docs_of(pairs.keys)]},
        )

    return replace(
        guide,
        settled=restate(guide.settled),
        recent=restate(guide.recent),
        mean=guide.mean - growth * guide.mean[slope],
        covariance_factor=guide.covariance_factor
        - np.outer(growth[guide.dense], guide.covariance_factor[guide.dense == slope]),
        precision_mean=to_old.T @ guide.precision_mean,
        curvature=sparse.csr_array(to_old.T @ guide.curvature @ to_old),
    )
