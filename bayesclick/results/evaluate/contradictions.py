"""Notes on how a log contradicts the classic model that was fitted to it.

A wrong model can predict held-out clicks as well as the right one, so these are score tests of what
decides relevance. With c a click, p its probability given the clicks above, and w a weight that
depends only on the rank and on those clicks,

    z = sum w (c - p) / sqrt(sum w^2 p (1 - p))

is about standard normal on the model's own users. That is taken over the posterior's sample of
pages. The whole log's counts give a sharper test, of how a pair's clicks change with its rank.
"""

import numpy as np

from bayesclick.data.encoded import EncodedLog, last_click_ranks, queries_of
from bayesclick.data.pair_stats import rank_variance
from bayesclick.inference.guide.predictive import PosteriorPredictive
from bayesclick.inference.state import FitState
from bayesclick.results.prediction import probabilities_in

_Z = 4.5
# On a large log any flaw is significant, so each of these must also be large enough to matter.
_SLOPE = 0.05  # of log clicks against log rank
_DRIFT, _STOPPING = 0.15, 0.3  # on the scale of log odds
_SUSPECT_SHARE = 0.01

_OFTEN_SHOWN = 100
_FEWEST_GAPS = 5
_TOP = 10


def contradictions(fit: FitState) -> list[str]:
    """One note for each way in which the model cannot describe its log."""
    model, sample = fit.model, fit.sample
    if not model.is_classic or sample is None:
        return []
    name, notes = type(model).__name__, []
    if sample.columns["rank"].min() > 1:
        notes.append(
            f"Next to no result is at rank 1, which sets the scale of {name}'s relevance and "
            "propensities. Add the first pages of results, or compare only among these ranks."
        )
    if model.coupling == "page" and _has_gaps(sample):
        notes.append(
            f"Pages start below rank 1 or skip ranks. {name} reads each page from its first "
            "logged result, so its propensities are wrong. Use bc.Unified or bc.PBM."
        )
    if signs := _surveyed(fit) + ([] if "count" in sample.columns else _misfits(fit, sample)):
        notes.append(
            f"The log contradicts {name}: {'; '.join(signs)}. Its intervals cannot be trusted. "
            "Use bc.Unified."
        )
    return notes


def _has_gaps(rows: EncodedLog) -> bool:
    """Whether, at some rank, most results lack the result above them."""
    rank = rows.columns["rank"]
    above = np.roll(rank, 1)
    above[rows.starts[:-1]] = 0
    place = np.unique(rank, return_inverse=True)[1]
    gaps = np.bincount(place, rank != above + 1)
    return bool(((gaps >= _FEWEST_GAPS) & (2 * gaps > np.bincount(place))).any())


def _surveyed(fit: FitState) -> list[str]:
    survey, signs = fit.memory.survey, []
    if (share := survey.suspect / max(survey.screened, 1)) > _SUSPECT_SHARE:
        signs.append(f"about {share:.0%} of the pages are by bots or heavy repeaters")
    # A change in the mix of a feature's values would look the same.
    if survey.drift.z > _Z and survey.drift.log_odds_sd > _DRIFT and not fit.model.features:
        signs.append("the same results' click rates change over time")
    if survey.stopping.z > _Z and survey.stopping.log_odds_sd > _STOPPING:
        signs.append("whether users go on after a click depends on the document")
    return signs


def _misfits(fit: FitState, rows: EncodedLog) -> list[str]:
    predictive = PosteriorPredictive(fit.guide, rows, logged=True)
    given_above, marginal = (probabilities_in(fit, predictive, each) for each in (True, False))
    errors, variance = rows.columns["click"] - given_above, given_above * (1 - given_above)

    def significant(weights: list[np.ndarray]) -> bool:
        # Where the model calls a click all but impossible, the errors show the variance better.
        spreads = [max(w**2 @ variance, w**2 @ errors**2, 1.0) for w in weights]
        return any((w @ errors) ** 2 > _Z**2 * s for w, s in zip(weights, spreads, strict=True))

    found = {
        "clicks do not fall with rank as it expects": significant(_by_rank(rows))
        or _slopes_differ(fit, rows, marginal),
        "clicks depend on the clicks above in another way": significant(
            _by_clicks_above(rows, variance)
        ),
    }
    return [sign for sign, holds in found.items() if holds]


def _by_rank(rows: EncodedLog) -> list[np.ndarray]:
    """Weights that compare the top result with some of those below."""
    rank = rows.columns["rank"]
    lower = (rank == 2, rank == 3, (rank > 1) & (rank <= 4), (rank > 1) & (rank <= _TOP))
    top = rank == 1
    return [top - each * top.sum() / max(each.sum(), 1) for each in lower]


def _by_clicks_above(rows: EncodedLog, variance: np.ndarray) -> list[np.ndarray]:
    """Weights that compare results at one rank: by the clicks above, and by a click just above."""
    rank, click, last = rows.columns["rank"], rows.columns["click"], last_click_ranks(rows)
    count = click.cumsum() - click
    count = count - count[rows.starts[:-1]].repeat(np.diff(rows.starts))
    place = np.unique(rank, return_inverse=True)[1]
    total = np.bincount(place, variance).clip(1e-9)
    marks = (count > 0, count.clip(max=3), (last > 0) & (last == rank - 1))
    return [w - (np.bincount(place, w * variance) / total)[place] for w in marks]


def _slopes_differ(fit: FitState, rows: EncodedLog, marginal: np.ndarray) -> bool:
    """Whether often-shown pairs' clicks change with log rank otherwise than the model's would.

    The log's counts give each pair's sum, over its clicks, of log rank minus its mean. The sample
    gives what the model expects of that, as a correction to a power law, whose sum is known. They
    are compared for all pairs, and between pairs that are more and less relevant.
    """
    pairs = fit.guide.all_pairs()
    information = pairs.counts[1] * rank_variance(pairs.counts)
    often = np.flatnonzero((pairs.counts[0] >= _OFTEN_SHOWN) & (information > 0))
    if not len(often):
        return False
    keys, information = pairs.keys[often], information[often]
    shown, clicks, total, _, at_clicks = pairs.counts[:, often]
    usual, rate = total / shown, clicks / shown
    shift = at_clicks - clicks * usual
    decay = shift.sum() / information.sum()

    of_row = rows.keys[rows.columns["pair"]]
    pair = np.searchsorted(keys, of_row).clip(max=len(keys) - 1)
    offset = np.log(rows.columns["rank"]) - usual[pair]
    # Measured from where the clicks lie, the sum does not depend on the pair's level, which a
    # discounted posterior has partly forgotten.
    from_clicks = (offset - decay * (information / clicks)[pair]) * (keys[pair] == of_row)
    beyond_power_law = (marginal - rate[pair] * (1 + decay * offset)) * from_clicks
    pages = pairs.counts[0].sum() / rows.starts[-1] * len(rows)

    level, query = np.log(rate) - decay * usual, np.unique(queries_of(keys), return_inverse=True)[1]
    of_query = (np.bincount(query, level * shown) / np.bincount(query, shown))[query]
    contrasts = (_apart_from(usual, x, information) for x in (level, of_query))
    for weight in (np.ones(len(keys)), *contrasts):
        by_page = np.add.reduceat(weight[pair] * beyond_power_law, rows.starts[:-1])
        gap = abs(weight @ (shift - decay * information) - pages * by_page.mean())
        sd = np.sqrt(pages**2 * by_page.var() / len(rows) + information.sum())
        if gap > max(_Z * sd, _SLOPE * information.sum()):
            return True
    return False


def _apart_from(usual: np.ndarray, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`values` without their weighted regression on the usual rank, scaled to a variance of 1."""
    design, root = np.c_[np.ones(len(usual)), usual], np.sqrt(weights)
    rest = values - design @ np.linalg.lstsq(design * root[:, None], values * root, rcond=None)[0]
    return rest / np.sqrt(max(np.average(rest**2, weights=weights), 1e-6))
