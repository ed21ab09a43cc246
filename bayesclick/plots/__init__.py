"""Pictures of posteriors and checks.

Each function returns its matplotlib axes, and draws on `ax` if that is given. Where several
posteriors make sense, give them by name: `{"dbn": dbn, "pbm": pbm}`.
"""

from bayesclick.plots.checks import calibration, check, comparison, elbo, ndcg, perplexity_by_rank
from bayesclick.plots.estimates import examination, propensities, relevance, weights

__all__ = [
    "calibration",
    "check",
    "comparison",
    "elbo",
    "examination",
    "ndcg",
    "perplexity_by_rank",
    "propensities",
    "relevance",
    "weights",
]
