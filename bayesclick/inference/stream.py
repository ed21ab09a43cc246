"""A fit in progress, and the loop that feeds it chunks."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from bayesclick.data.encoded import EncodedLog, concatenate
from bayesclick.data.log import ClickLog
from bayesclick.errors import DataError
from bayesclick.inference.guide.gaussian import Guide
from bayesclick.inference.options import FitOptions
from bayesclick.inference.sharding import update_sharded
from bayesclick.inference.state import FitState

SAMPLE_RESULTS = 10_000
_REPLAY_RESULTS = 100_000
_POOLED_RESULTS = 2_000_000  # smaller chunks wait for each other: one step on many is more exact
_FIRST_LOOK, _LOOK_GROWTH = 64, 1.25


def learn(
    fit: FitState,
    logs: Iterable[ClickLog],
    options: FitOptions,
    discount: float = 1.0,
    valid: ClickLog | None = None,
) -> Iterator[tuple[FitState, int]]:
    """Take in each log once. Yields the fit as it grows, and how many logs it holds.

    The evidence that `fit` came with is multiplied by `discount`.
    """
    encoder, count = fit.encoder, 0
    waiting: list[EncodedLog] = []
    for log in logs:
        encoder, rows = fit.model.encode(encoder, log)
        if "click" not in rows.columns:
            raise DataError(fit.model.no_outcome)
        encoder.refuse_other_units(rows)
        if waiting and set(rows.columns) != set(waiting[0].columns):
            fit, waiting, discount = _take_in(fit, waiting, options, discount, valid), [], 1.0
        report, count = Counter(fit.report) + Counter(log.report), count + 1
        fit = replace(fit, encoder=encoder, report=dict(report))
        waiting.append(rows)
        del log, rows
        if sum(part.starts[-1] for part in waiting) >= _POOLED_RESULTS:
            pa.default_memory_pool().release_unused()  # or what reading freed adds to the peak
            fit, waiting, discount = _take_in(fit, waiting, options, discount, valid), [], 1.0
            yield fit, count
    if waiting:
        yield _take_in(fit, waiting, options, discount, valid), count


def _take_in(
    fit: FitState,
    parts: list[EncodedLog],
    options: FitOptions,
    discount: float,
    valid: ClickLog | None,
) -> FitState:
    if valid is not None:
        options = replace(options, valid=fit.model.encode(fit.encoder, valid)[1])
    rows = concatenate(parts)
    rng = np.random.default_rng([*options.seed, fit.pages])
    report, guide, elbo, converged = Counter(fit.report), fit.guide, [], fit.converged
    replay_buffer, learning = _replay_buffer(fit, rows, options, discount), rows
    if replay_buffer is not None and fit.replay_buffer is not None:
        guide, learning, converged = Guide.prior(fit.model.predictors()), replay_buffer, True
        report.subtract(fit.model.usable(fit.replay_buffer)[1])
    for i, part in enumerate(
        _looks(rows, fit.pages, rng)
        if options.passes == 1 and not fit.guide.components
        else [learning]
    ):
        seeded = replace(options, seed=(*options.seed, fit.pages, i))
        result = update_sharded(guide, fit.model, part, seeded, discount)
        guide, discount, converged = result.guide, 1.0, converged and result.converged
        elbo += [float(value / part.starts[-1]) for value in result.elbo]
        for left_out in options.collective.all_gather(result.left_out):
            report.update(left_out)
    return replace(
        fit,
        guide=guide,
        sample=resampled(fit, rows, rng),
        replay_buffer=replay_buffer,
        pages=fit.pages + len(rows),
        impressions=fit.impressions + int(rows.starts[-1]),
        report=dict(+report),
        elbo=tuple(elbo),
        converged=bool(converged),
    )


def _replay_buffer(
    fit: FitState, rows: EncodedLog, options: FitOptions, discount: float
) -> EncodedLog | None:
    """All pages so far, if they are few, and fitting them again would be the same job."""
    plain = fit.model.of_pages and not fit.guide.components
    if not plain or discount < 1 or options.passes == 1:
        return None
    if fit.impressions + rows.starts[-1] > _REPLAY_RESULTS:
        return None
    if not fit.pages:
        return EncodedLog.from_global_codes(
            rows.global_codes()
        )  # a copy: the user's arrays may change
    alike = fit.replay_buffer is not None and set(fit.replay_buffer.columns) == set(rows.columns)
    return concatenate([fit.replay_buffer, rows]) if fit.replay_buffer and alike else None


def _looks(rows: EncodedLog, seen: int, rng: np.random.Generator) -> Iterator[EncodedLog]:
    """The pages, shuffled, in parts small enough beside what came before that one step will do."""
    order, start = rng.permutation(len(rows)), 0
    while start < len(rows):
        size = max(_FIRST_LOOK, int((seen + start) * (_LOOK_GROWTH - 1)))
        yield rows.take(np.sort(order[start : start + size]))
        start += size


def resampled(fit: FitState, rows: EncodedLog, rng: np.random.Generator) -> EncodedLog:
    """A sample of the old and new pages in proportion, which keeps the page that goes deepest."""
    total = fit.impressions + rows.starts[-1]
    parts = []
    for pool, pages in ((fit.sample, fit.pages), (rows, len(rows))):
        if pool is not None:
            size = min(len(pool), int(np.ceil(pages * SAMPLE_RESULTS / total)))
            deepest = np.searchsorted(pool.starts, pool.columns["rank"].argmax(), "right") - 1
            chosen = np.union1d(rng.choice(len(pool), size, replace=False), deepest)
            parts.append(
                EncodedLog.from_global_codes(pool.take(chosen).without("satisfied").global_codes())
            )
    return concatenate(parts)
