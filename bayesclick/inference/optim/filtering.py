"""Bringing a chunk's sites up to its last day, where relevance drifts.

The chunk is first fitted as if nothing drifted. One more pass, period by period, divides each
pair's site among the periods, and the Kalman filter of `guide/drift.py` joins them again. That is
an extended Kalman filter, linearised at the static fit. The earlier chunks are one more period.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bayesclick.data.encoded import DAY, EncodedLog
from bayesclick.inference.collective import Collective
from bayesclick.inference.guide.drift import Drift, Period, diffused, filtered, log_likelihoods
from bayesclick.inference.guide.sites import GaussianSites
from bayesclick.inference.guide.variables import Variables
from bayesclick.inference.optim.elbo import ELBO
from bayesclick.inference.optim.step import Optimum

# The age in days at which each period starts. Older days matter less, so their periods are longer.
_AGES = np.unique(np.r_[0, np.round(1.5 ** np.arange(22))])
_STRAY_SHARE = 0.005  # so few pages at the end of time are taken for wrong clocks
_FEW_PAGES, _YEAR = 100, 365
_INFORMATIVE = 5.0  # a pair with less precision says next to nothing of the drift's variance


class Calendar(NamedTuple):
    """A chunk's days.

    Attributes
    ----------
    first, now
        Its first day, and the day that the posterior will describe.
    period
        Each page's period, counted back from now.
    spans
        For each period that has pages: the mean of their days, and how far that mean lies from
        either end of the period, in days of the walk.
    """

    first: float
    now: float
    period: np.ndarray
    spans: dict[int, tuple[float, float]]


def calendar(rows: EncodedLog, drift: Drift, collective: Collective) -> Calendar | None:
    """None if the chunk has no usable times. A page without one counts as the latest."""
    if DAY not in rows.columns:
        return None
    of_page = rows.columns[DAY].take(rows.starts[:-1]).astype(float)
    shards = collective.all_gather(np.unique(of_page[np.isfinite(of_page)], return_counts=True))
    days, counts = (np.concatenate(parts) for parts in zip(*shards, strict=True))
    if not len(days):
        return None
    first, now = np.quantile(
        days, [_STRAY_SHARE, 1 - _STRAY_SHARE], weights=counts, method="inverted_cdf"
    )
    if drift.day is not None:
        if counts.sum() < _FEW_PAGES and now > drift.day + _YEAR:
            return None
        now = max(now, drift.day)

    def period_of(values: np.ndarray) -> np.ndarray:
        return np.digitize(now - np.nan_to_num(values, nan=now).clip(first, now), _AGES) - 1

    days, periods, spans = days.clip(first, now), period_of(days), {0: (float(now), 0.0)}
    for period in np.unique(periods).tolist():
        these, weights = days[periods == period], counts[periods == period]
        width = np.ptp(these) + 1
        spans[period] = float(np.average(these, weights=weights)), (width - 1 / width) / 6
    return Calendar(float(first), float(now), period_of(of_page), spans)


def at_first_day(
    sites: GaussianSites, variables: Variables, drift: Drift, days: Calendar
) -> GaussianSites:
    """The earlier chunks' sites, as of the day on which this one starts."""
    gap = 0.0 if drift.day is None else max(days.first - drift.day, 0.0)
    for k, predictor in enumerate(variables.local_predictors):
        if added := drift.process_noise(predictor.name) * gap:
            sites = diffused(sites, k, 1 / (1 + sites.curvature.local_precision[k] * added))
    return sites


def up_to_date(
    sites: GaussianSites,
    earlier: GaussianSites,
    drift: Drift,
    days: Calendar,
    rows: EncodedLog,
    elbo: ELBO,
    optimum: Optimum,
    rng: np.random.Generator,
) -> tuple[GaussianSites, Drift]:
    """All `sites` as of the last day, and the drift with what this chunk says of it.

    `earlier` holds the earlier chunks' sites as they were stored.
    """
    variables, point, likelihood = elbo.variables, optimum.expansion_point, elbo.likelihood
    first = days.first if drift.first_day is None else min(days.first, drift.first_day)
    drift = replace(drift, first_day=first)
    if drift.day is None and len(days.spans) == 1:
        return sites, replace(drift, day=days.now)
    guide, blocks = elbo.normal(replace(optimum.parameters, mean=point))
    order = sorted(days.spans, reverse=True)
    passes = []
    for period in order:
        part = rows.take(np.flatnonzero(days.period == period))
        found = type(likelihood)(likelihood.model, part, variables, rng, likelihood.device)(guide)
        passes.append((variables.split(found.gradient)[0], found.local_precision.clip(0)))

    def gradient_of(some: GaussianSites) -> np.ndarray:
        return variables.split(some.precision_mean - some.curvature @ point)[0]

    spans = [(days.first if drift.day is None else drift.day, 0.0), *(days.spans[x] for x in order)]
    totals, shared = variables.split(point)
    old_gradient, static_gradient = gradient_of(earlier), gradient_of(sites)
    for k, predictor in enumerate(variables.local_predictors):
        if predictor.name not in likelihood.model.drifting:
            continue
        # The periods' sites must add up to the chunk's, whose curvature was clipped only once.
        gradients, precisions = (
            np.array([each[k] for each in x]) for x in zip(*passes, strict=True)
        )
        shares = precisions / precisions.sum(0).clip(1e-12)
        gradients += shares * (variables.split(optimum.gradient)[0][k] - gradients.sum(0))
        precisions = shares * optimum.curvature.local_precision[k].clip(0)
        gradients = np.vstack([old_gradient[k], gradients])
        precisions = np.vstack([earlier.curvature.local_precision[k], precisions])
        periods = _in_order(spans, gradients, precisions)

        prior_mean = -blocks[k].split(totals[k] - variables.centre(k, shared))[1]
        values = _log_likelihoods(periods, prior_mean, blocks[k].pair_precision, elbo.collective)
        values += drift.log_likelihoods.get(predictor.name, 0.0)
        drift = replace(
            drift, log_likelihoods=drift.log_likelihoods | {predictor.name: values.tolist()}
        )
        gradient, precision = filtered(periods, drift.process_noise(predictor.name))
        static = sites.curvature.local_precision[k]
        if drift.process_noise(predictor.name):
            known = (static > 1e-6) & (precision > 1e-6)
            kept = np.divide(precision, static, out=np.ones_like(static), where=known)
            change = gradient - kept * static_gradient[k]
            shift = np.divide(change, precision, out=np.zeros_like(static), where=known)
            sites = diffused(sites, k, kept, shift)
    return sites, replace(drift, day=days.now)


def _in_order(
    spans: list[tuple[float, float]], gradients: np.ndarray, precisions: np.ndarray
) -> list[Period]:
    days, inside = np.array(spans).T
    order = np.argsort(days, kind="stable")
    days, inside = days[order], inside[order]
    lags = np.r_[0, (np.diff(days) - inside[1:] - inside[:-1]).clip(0)]
    return [Period(lag, gradients[i], precisions[i]) for lag, i in zip(lags, order, strict=True)]


def _log_likelihoods(
    periods: list[Period], prior_mean: np.ndarray, prior_precision: float, collective: Collective
) -> np.ndarray:
    """Without the shift that all pairs have in common, as on a weekend, which is not drift."""
    sums = np.array([(x.gradient.sum(), x.precision.sum()) for x in periods])
    gradient, precision = collective.all_reduce(sums).T
    shifts = gradient / precision.clip(1e-9) - gradient.sum() / max(precision.sum(), 1e-9)
    some = np.flatnonzero(sum(x.precision for x in periods) > _INFORMATIVE)
    centred = [
        Period(lag, g[some] - shift * h[some], h[some])
        for (lag, g, h), shift in zip(periods, shifts, strict=True)
    ]
    return collective.all_reduce(log_likelihoods(centred, prior_mean[some], 1 / prior_precision))
