"""Which of several posteriors predicts best."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import tee
from typing import Any, Literal

import numpy as np
import pandas as pd

from bayesclick.data.arrays import unique_inverse
from bayesclick.data.encoded import EncodedLog, queries_of
from bayesclick.data.log import ClickLog
from bayesclick.data.vocabulary import Vocabulary
from bayesclick.errors import DataError, whole_number
from bayesclick.inference.program import inputs
from bayesclick.inference.threads import cores_for, on_cores
from bayesclick.results import arviz_compat
from bayesclick.results.evaluate import page_scores
from bayesclick.results.posterior import Posterior

BASELINE = "click rate by rank"

Scores = dict[str, np.ndarray]


def compare(
    posteriors: Mapping[Any, Posterior],
    log: Any,
    *,
    baseline: bool = False,
    method: Literal["held_out", "loo"] = "held_out",
    seed: int = 0,
) -> pd.DataFrame:
    """Rank posteriors by how well they predict the same pages, best first.

    Parameters
    ----------
    posteriors
        By name.
    log
        Pages that none of them was fitted on. With `method="loo"`, those that all were fitted on.
    baseline
        Add a row that knows only each rank's click rate on the log's other pages.
    method
        "held_out" scores a page by log E[p(page)] over joint posterior draws. "loo" is ArviZ's
        PSIS-LOO, which needs no test set but is optimistic where queries have few pages.

    Returns
    -------
    A row for each name, with these columns.

    - `elpd`, `se`: the sum of the pages' scores, and its standard error.
    - `elpd_diff`, `dse`: the gap to the best (0 or less), and its standard error. Pages of one
      query share their errors, so both standard errors take the query as their unit.
    - `weight`: ArviZ's stacking weight.
    - `log_likelihood`: `elpd` per impression.
    - `floored_pages`: those that the model calls impossible, as Cascade does a second click.
    - `doubtful_pages`, with "loo": those whose Pareto k is too high to trust.

    Examples
    --------
    >>> train, test = bc.example_log().split(0.25)
    >>> bc.compare({"pbm": bc.PBM().fit(train), "dbn": bc.DBN().fit(train)}, test)
    """
    _check(posteriors, method, baseline)
    scorer = page_scores.held_out if method == "held_out" else page_scores.left_out
    parts: dict[Any, list[Scores]] = {name: [] for name in posteriors}
    known, seen, seed = Vocabulary(), [], whole_number("seed", seed, 0)
    # The model that keeps most of the log reads it: one of pages, or else one with pairs.
    reader = min(posteriors.values(), key=lambda x: (x.model.of_rows, not _has_pairs(x)))
    model = reader.model
    for chunk, copies in _readings(posteriors, reader, log):
        encoded = _encoded(posteriors, copies)
        for name, rows in encoded.items():
            with on_cores(cores_for(posteriors[name].state.guide.predictors)):
                found = scorer(posteriors[name].state, rows, seed)
            parts[name].append(found if len(rows) == len(chunk) else _by_page(found, chunk))
        outcomes = next(x for x in encoded.values() if len(x) == len(chunk)).columns["click"]
        known, codes = known.extend(chunk.query.values)
        seen.append({"query": codes[chunk.query.codes], "length": np.diff(chunk.starts)})
        seen[-1]["clicks"] = np.add.reduceat(outcomes, chunk.starts[:-1], 0, float)
        if baseline:
            inputs.refuse_rates(model, chunk, "The baseline")
            seen[-1] |= {"rank": chunk.rank, "click": outcomes}
    pages, scores = _joined(seen), {name: _joined(part) for name, part in parts.items()}
    _check_pages(posteriors, pages, method)
    _warn_of_doubts(scores)
    if baseline:
        scores[BASELINE] = {"elpd": _by_rank(pages)}
    return _table(scores, pages)


def _check(posteriors: Any, method: str, baseline: bool) -> None:
    if not isinstance(posteriors, Mapping) or not posteriors:
        raise DataError('Give the posteriors by name: compare({"dbn": dbn, "ubm": ubm}, test).')
    for name, post in posteriors.items():
        if not isinstance(post, Posterior):
            raise DataError(f"{name!r} is a {type(post).__name__}, not a Posterior. Fit it first.")
    if method not in ("held_out", "loo"):
        raise DataError(f"method must be 'held_out' or 'loo', not {method!r}.")
    if baseline and BASELINE in posteriors:
        raise DataError(f"The baseline is called {BASELINE!r}. Give your posterior another name.")


def _readings(
    posteriors: Mapping[Any, Posterior], reader: Posterior, source: Any
) -> Iterator[tuple[ClickLog, Sequence[ClickLog]]]:
    """Each chunk, and what each posterior is to read for it."""
    if not reader.model.of_rows:
        return ((x, [x] * len(posteriors)) for x in inputs.clicked(reader.state, source))
    # MF and CTR each keep only their own columns, so each reads the source.
    count = len(posteriors)
    sources = tee(source, count) if isinstance(source, Iterator) else [source] * count
    each = map(inputs.clicked, (post.state for post in posteriors.values()), sources)
    first = [post is reader for post in posteriors.values()].index(True)
    return ((copies[first], copies) for copies in zip(*each, strict=True))


def _encoded(
    posteriors: Mapping[Any, Posterior], copies: Sequence[ClickLog]
) -> dict[Any, EncodedLog]:
    """The log as each posterior reads it. All must find the same outcomes there."""
    encoded, kinds = {}, set()
    for (name, post), log in zip(posteriors.items(), copies, strict=True):
        try:
            (own,) = post.model.chunks(log)
            rows = post.model.encode(post.state.encoder, own)[1].without("satisfied")
            if "click" not in rows.columns:
                raise DataError(post.model.no_outcome)
        except DataError as error:
            raise DataError(f"{name!r} cannot be scored on this log. {error}") from error
        encoded[name] = rows
        kinds.add((post.model.measures_rates(rows), float(rows.columns["click"].sum())))
    if len(kinds) > 1:
        raise DataError(
            f"{list(posteriors)} do not all predict the same outcome, so their likelihoods cannot "
            "be compared. Compare the `rmse` from each one's score."
        )
    return encoded


def _has_pairs(post: Posterior) -> bool:
    return any(predictor.local for predictor in post.state.guide.predictors)


def _by_page(scores: Scores, log: ClickLog) -> Scores:
    """Sums over each page, for a model that scores the log's rows alone and in input order."""
    pages = inputs.page_of_rows(log)[inputs.input_order(log)]
    return {name: np.bincount(pages, values) for name, values in scores.items()}


def _check_pages(posteriors: Mapping[Any, Posterior], pages: Scores, method: str) -> None:
    size = len(pages["length"]), pages["length"].sum()
    for name, post in posteriors.items():
        same_size = (post.state.pages, post.state.impressions) == size
        if method == "loo" and not same_size:
            raise DataError(
                f"PSIS-LOO needs the very log that {name!r} was fitted on ({post.state.pages:,} "
                f"pages), and this one of {size[0]:,} is not it. For new pages, leave out method=."
            )
        if method == "held_out" and same_size and _same_clicks(post, pages):
            warnings.warn(
                f"This looks like the log that {name!r} was fitted on, which flatters flexible "
                "models. Hold pages out with log.split(), or use method='loo'.",
                stacklevel=3,
            )


def _same_clicks(post: Posterior, pages: Scores) -> bool:
    """Whether the queries have as many clicks here as they had in training."""
    pairs = post.state.guide.all_pairs()
    then = np.bincount(queries_of(pairs.keys), pairs.counts[1])
    now = np.bincount(pages["query"], pages["clicks"])
    return bool(now.any()) and np.array_equal(np.sort(then[then > 0]), np.sort(now[now > 0]))


def _warn_of_doubts(scores: dict[Any, Scores]) -> None:
    doubts = {name: int(np.sum(x.get("doubtful_pages", 0))) for name, x in scores.items()}
    if any(doubts.values()):
        warnings.warn(
            f"PSIS-LOO is unreliable, and tends to be optimistic, on this many pages: {doubts}. "
            "Compare on held-out pages if those are more than a few.",
            stacklevel=3,
        )


def _joined(parts: list[Scores]) -> Scores:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _by_rank(pages: Scores) -> np.ndarray:
    """Each page's log-likelihood under the other pages' click rates, with Jeffreys' prior."""
    rank, click = unique_inverse(pages["rank"])[1], pages["click"]
    shown, clicks = np.bincount(rank)[rank], np.bincount(rank, click)[rank]
    alike = np.where(click, clicks, shown - clicks)
    return np.add.reduceat(
        np.log((alike - 0.5) / shown), pages["length"].cumsum() - pages["length"]
    )


def standard_error(values: np.ndarray, groups: np.ndarray) -> float:
    """Of the sum of `values`, which may be correlated within `groups`.

    Few groups say little, so it is never less than independent values would give.
    """
    centred = values - values.mean()
    units = (centred, np.bincount(unique_inverse(groups)[1], centred))
    return max(float(np.sqrt(np.square(x).sum() * len(x) / max(len(x) - 1, 1))) for x in units)


def _table(scores: dict[Any, Scores], pages: Scores) -> pd.DataFrame:
    elpd = np.stack([score["elpd"] for score in scores.values()])
    gaps = elpd - elpd[elpd.sum(1).argmax()]
    columns = {
        "elpd": elpd.sum(1),
        "se": [standard_error(row, pages["query"]) for row in elpd],
        "elpd_diff": gaps.sum(1),
        "dse": [standard_error(row, pages["query"]) for row in gaps],
        "weight": arviz_compat.stacking_weights(elpd).round(6),
        "log_likelihood": elpd.sum(1) / pages["length"].sum(),
    }
    for count in list(next(iter(scores.values())))[1:]:
        columns[count] = [int(np.sum(score.get(count, 0))) for score in scores.values()]
    table = pd.DataFrame(columns, pd.Index(list(scores), name="model", tupleize_cols=False))
    return table.sort_values("elpd", ascending=False, kind="stable")
