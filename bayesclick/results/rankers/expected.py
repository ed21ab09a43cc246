"""The clicks that proposed rankings would get, beside the logged ones.

The means come from one pass over all pages. The spread comes from joint draws on a sample of n of
the N pages. With f the clicks of a page, the sample's mean varies more than the whole log's by
about

    (1 / n - 1 / N) * the mean over pages of Var[f],

and that much is taken off.
"""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from bayesclick.data.arrays import page_hashes
from bayesclick.data.encoded import DAY, EncodedLog, concatenate
from bayesclick.data.encoder import Encoder
from bayesclick.data.log import ClickLog
from bayesclick.errors import DataError, whole_number
from bayesclick.inference.program import inputs
from bayesclick.inference.state import FitState
from bayesclick.results import propensities, summaries
from bayesclick.results.draws import available, groups, share_won
from bayesclick.results.prediction import without_outcomes
from bayesclick.results.rankers import candidate, outcomes, scores
from bayesclick.results.rankers.places import place_features
from bayesclick.results.rankers.provenance import held_out_pages, ranked_by

RARE_IMPRESSIONS, RARE_AT_RANK = 10, 100
_DRAWN_PAGES = 800  # of each ranker
_CANCELLING = 0.1  # gains and losses that cancel in the total leave this share of their error
_NOT_PEOPLE = "pages of bots and repeated searches, left out"
_UNSURE = (
    "The logged pages have no clicks that this posterior has not seen, so there is no telling "
    "whether the new ranker learned from the same clicks. The mean assumes that it did not, and "
    "the interval allows for both. Give held-out pages with their clicks, or set independent=."
)


@dataclass(frozen=True)
class _Rankings:
    """Both rankers' pages, and the logged ones as they were read, if they were given."""

    proposed: EncodedLog
    logged: EncodedLog
    report: dict[str, int]
    log: ClickLog | None
    encoder: Encoder


def expected_clicks(
    fit: FitState,
    rankings: Any,
    logged: Any = None,
    level: float = 0.9,
    draws: int = 200,
    seed: int = 0,
    independent: bool | None = None,
    places: str | Sequence[str] | None = None,
) -> pd.DataFrame:
    """See `Posterior.expected_clicks`."""
    summaries.half_width(level)
    draws, seed = available(fit.guide, draws), whole_number("seed", seed, 0)
    if independent is None and ranked_by(fit, rankings):
        independent = False
    given = _read(fit, rankings, logged, places)
    both = concatenate([given.proposed, given.logged])
    is_proposed = np.arange(len(both)) < len(given.proposed)
    both, kinds = _distinct_pages(whole := both)
    sides = kinds[is_proposed], kinds[~is_proposed]

    moves, held_out = candidate.NO_DIRECTIONS, np.zeros(0, int)
    if independent is not False:
        moves = candidate.directions(fit, whole, is_proposed)
    traffic = given.log is not None and given.log.click is not None
    if moves.columns and given.log is not None and traffic:
        clicked = fit.model.encode(given.encoder, given.log)[1]
        held_out = held_out_pages(fit, given.log, clicked)
    tested = bool(len(held_out))
    shift = (0.5, 0.6) if tested and not independent else (1.0, 0.15)
    coefficients = moves.prior(*shift, traffic, tested)
    if tested:
        pages = clicked.take(held_out).without("satisfied")
        coefficients = candidate.learned(fit, moves, pages, coefficients)

    purchases, predictive = outcomes.knows_purchases(fit), moves.predictive(fit, both)
    by_row = outcomes.at_means(fit, moves.at_mean(predictive, coefficients.mean), purchases)
    means = _with_difference(_by_side(by_row, both, sides))
    deviations = _deviations(fit, moves, coefficients, both, sides, purchases, draws, seed)
    changes = _changes(fit, by_row, both, sides) if fit.model.of_pages else None
    if changes is not None and fit.model.reordering_error:
        deviations = deviations + _model_errors(fit, means, changes, draws, seed)
    drawn, notes = means[:, None] + deviations, []
    if moves.columns and not tested and independent is None:
        unmoved = _with_difference(
            _by_side(outcomes.at_means(fit, predictive, purchases), both, sides)
        )
        drawn = np.concatenate([drawn, unmoved[:, None] + deviations], 1)
        if abs(unmoved - means)[0, 2] > deviations[0, :, 2].std() / 2 + 1e-6:
            notes.append(_UNSURE)
    if fit.model.of_pages and not propensities.separable(fit):
        notes.append(propensities.INSEPARABLE)

    wins = share_won(drawn[0, :, 2].round(6))
    columns: dict[str, Any] = summaries.of_draws(drawn[0], level) | {"mean": means[0]}
    columns["chance_best"] = [wins, 1 - wins, np.nan]
    if changes is not None:
        columns["rarely_seen"] = changes[0, 1] / changes[0].sum(0).clip(1e-6)
    if purchases:
        columns["purchases"] = means[1]
        spread = summaries.of_draws(drawn[1], level)
        columns |= {f"purchases_{name}": spread[name] for name in ("sd", "lower", "upper")}
    table = pd.DataFrame(columns, pd.Index(["proposed", "logged", "difference"], name="ranking"))
    table.attrs = {
        "pages": len(given.proposed),
        "held_out_pages": len(held_out),
        "report": given.report,
        "notes": notes,
    }
    if unscored := given.report.get(scores.UNSCORED):
        notes = [f"{unscored:,} {scores.UNSCORED}, of {given.logged.starts[-1]:,}.", *notes]
    for note in notes:
        warnings.warn(note, stacklevel=4)
    return table


def _whole_pages(fit: FitState, source: Any) -> ClickLog:
    log = inputs.whole(fit, source)
    if fit.model.of_pages and log.lone_results:
        raise DataError("Totals and lone impressions are not rankings. Give whole pages.")
    return log


def _of_people(fit: FitState, log: ClickLog, report: Counter[str]) -> tuple[ClickLog, pd.Series]:
    """The log without the pages that a fit would screen out, and the ids of those."""
    people = np.ones(len(log), bool) if log.click is None else fit.people(log)
    if not people.any():
        raise DataError("All of the logged pages look like bots'. Give pages that people saw.")
    report.update(log.report | {_NOT_PEOPLE: int((~people).sum())})
    return log if people.all() else log.take(people), log.page_ids.filter(~people).to_pandas()


def _read(fit: FitState, rankings: Any, logged: Any, places: Any) -> _Rankings:
    report = Counter[str]()

    def encoded(encoder: Encoder, log: ClickLog) -> tuple[Encoder, EncodedLog]:
        """Neither side has dates, nor the clicks of its sessions, which only one side knows."""
        encoder, rows = fit.model.encode(encoder, without_outcomes(fit, log))
        return encoder, rows.without("click", "satisfied", DAY)

    if scores.are_scores(fit, rankings):
        if logged is None:
            raise DataError("A table of scores needs pages to put in order. Give a log as well.")
        log, _ = _of_people(fit, _whole_pages(fit, logged), report)
        encoder, rows = encoded(fit.encoder, log)
        order, counts = scores.order_by(scores.table_of(fit, rankings), encoder, rows)
        proposed = _moved(rows, order, place_features(fit, log, places))
        return _Rankings(proposed, rows, counts | dict(+report), log, encoder)
    try:
        pages = _whole_pages(fit, rankings)
    except DataError as error:
        if "no column" not in str(error):
            raise
        raise DataError(f"{error} A table of scores needs the column 'score' instead.") from None
    report.update(pages.report)
    if logged is not None:
        log, screened = _of_people(fit, _whole_pages(fit, logged), report)
        if len(screened) and len(pages) == len(log) + len(screened):  # the same pages, reordered
            pages = pages.take(~pages.page_ids.to_pandas().isin(screened).to_numpy())
        encoder, proposed = encoded(fit.encoder, pages)
        encoder, rows = encoded(encoder, log)
        return _Rankings(proposed, rows, dict(+report), log, encoder)
    encoder, proposed = encoded(fit.encoder, pages)
    if not fit.model.of_pages:
        raise DataError(f"{fit.model!r} keeps no usual ranks. Give the logged rankings too.")
    pairs = fit.guide.pairs_near(proposed.keys)
    usual = pairs.usual_rank(np.inf)[np.searchsorted(pairs.keys, proposed.keys)]
    order = np.lexsort((usual[proposed.columns["pair"]], inputs.page_of_rows(proposed)))
    in_usual_order = _moved(proposed, order, place_features(fit, pages, places))
    return _Rankings(proposed, in_usual_order, dict(+report), None, encoder)


def _moved(rows: EncodedLog, order: np.ndarray, staying: list[str]) -> EncodedLog:
    """The pages with the row `order[i]` at each place i, but for the columns of the place."""
    kept = {name.casefold() for name in ("rank", *staying)}
    moved = {k: x if k.casefold() in kept else x[order] for k, x in rows.columns.items()}
    return replace(rows, columns=moved)


def _distinct_pages(rows: EncodedLog) -> tuple[EncodedLog, np.ndarray]:
    """One page of each kind, and each page's kind. A busy query shows the same list many times."""
    hashes = page_hashes(rows.columns.values(), rows.starts)
    _, firsts, kinds = np.unique(hashes, return_index=True, return_inverse=True)
    return rows.take(firsts), kinds


def _shares(rows: EncodedLog, sides: Sequence[np.ndarray]) -> np.ndarray:
    """[side, page]: how much of each ranker's pages are of each kind."""
    return np.stack([np.bincount(x, minlength=len(rows)) / len(x) for x in sides])


def _by_side(by_row: np.ndarray, rows: EncodedLog, sides: Sequence[np.ndarray]) -> np.ndarray:
    return np.add.reduceat(by_row, rows.starts[:-1], -1) @ _shares(rows, sides).T


def _with_difference(values: np.ndarray) -> np.ndarray:
    """[..., side] as [..., 3]."""
    return np.concatenate([values, values[..., :1] - values[..., 1:]], -1)


def _deviations(
    fit: FitState,
    moves: candidate.Directions,
    coefficients: candidate.Coefficients,
    rows: EncodedLog,
    sides: Sequence[np.ndarray],
    purchases: bool,
    draws: int,
    seed: int,
) -> np.ndarray:
    """[outcome, draw, 3]: joint draws of the two rankers' outcomes a page, less their means."""
    whole = len(rows) <= 2 * _DRAWN_PAGES
    if not whole:
        # In order of query, so that both samples have the same queries, and their errors cancel.
        query, steps = rows.column("query", rows.starts[:-1]), np.arange(_DRAWN_PAGES) + 0.5
        ordered = (x[np.argsort(query[x], kind="stable")] for x in sides)
        sampled = np.concatenate([x[(steps * len(x) / _DRAWN_PAGES).astype(int)] for x in ordered])
        chosen, kinds = np.unique(sampled, return_inverse=True)
        total, rows, sides = max(map(len, sides)), rows.take(chosen), np.split(kinds, 2)
    predictive, parts = moves.predictive(fit, rows), []
    for _, count, key in groups(predictive.marginals, draws, seed):
        drawn = np.random.default_rng([*key, 1]).multivariate_normal(*coefficients, count)
        answer = moves.at_draws(predictive, drawn).draws(count, np.random.default_rng(key))
        parts.append(outcomes.at_draws(fit, predictive, answer, count, purchases))
    by_page = np.concatenate(parts, 1)
    by_page -= by_page.mean(1, keepdims=True)
    deviations = _with_difference(by_page @ _shares(rows, sides).T)
    if whole:
        return deviations
    alone = _with_difference(np.stack([by_page[..., x] for x in sides], -1)).var(1).mean(1)
    variance = deviations.var(1)
    wanted = (variance - alone / _DRAWN_PAGES).clip(0) + alone / total
    return deviations * np.sqrt(wanted / variance.clip(1e-30))[:, None]


def _model_errors(
    fit: FitState, means: np.ndarray, changes: np.ndarray, draws: int, seed: int
) -> np.ndarray:
    """[outcome, draw, 3]: errors of the model's form, which bear on the proposed side."""
    moved = _CANCELLING * changes[..., 2].sum(1)
    sd = fit.model.reordering_error * np.hypot(means[:, 2], moved)
    normal = np.random.default_rng([seed, 2]).permutation(ndtri((np.arange(draws) + 0.5) / draws))
    return np.outer(sd, normal)[..., None] * np.array([1, 0, 1])


def _changes(
    fit: FitState, by_row: np.ndarray, rows: EncodedLog, sides: Sequence[np.ndarray]
) -> np.ndarray:
    """[outcome, 2, 3]: each ranker's outcomes, and the sum of the pairs' absolute changes.

    The second dimension parts what was often seen from the rare pairs and ranks.
    """
    assert fit.sample is not None
    pairs, pair = fit.guide.pairs_near(rows.keys), rows.columns["pair"]
    rare = (pairs.counts[0, np.searchsorted(pairs.keys, rows.keys)] < RARE_IMPRESSIONS)[pair]
    # The sample always holds the deepest page, which must not stand for others like it.
    at_rank = pd.Series(fit.sample.columns["rank"]).value_counts().reindex(rows.columns["rank"])
    rare |= (at_rank.fillna(0).to_numpy() - 1) * fit.pages / len(fit.sample) + 1 < RARE_AT_RANK
    weighed = by_row[:, None] * _shares(rows, sides)[:, inputs.page_of_rows(rows)]
    cell, size = 2 * pair + rare, 2 * len(rows.keys)
    cells = np.array([[np.bincount(cell, x, size) for x in outcome] for outcome in weighed])
    return np.abs(_with_difference(cells.mT)).reshape(len(by_row), -1, 2, 3).sum(1)
