"""All that differs between ArviZ 0.23 and 1.3.

This module imports nothing from the package, so that its tests run on either line without torch.
"""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize

Variables = Mapping[str, tuple[tuple[str, ...], np.ndarray]]
"""Arrays by name, each with the names of its dimensions."""


class Loo(NamedTuple):
    """PSIS-LOO for each page: its log predictive density, and whether to doubt that."""

    elpd: np.ndarray
    doubtful: np.ndarray


def _arviz() -> Any:
    with warnings.catch_warnings():
        # 0.23 announces 1.0 once a day, which is nothing for our users to act on.
        warnings.filterwarnings("ignore", r"\s*ArviZ is undergoing", FutureWarning)
        import arviz
    return arviz


def _old_line() -> bool:
    return _arviz().__version__.startswith("0.")


def container(
    groups: Mapping[str, Variables], labels: Mapping[str, np.ndarray], attrs: Mapping[str, Any]
) -> Any:
    """An `InferenceData` on ArviZ 0.23, and a `DataTree` on 1.3.

    Each group gets `attrs`, and its dimensions' `labels`. ArviZ 1.3's summary fails on any second
    coordinate along a dimension, so there are none.
    """
    import xarray

    datasets = {}
    for group, variables in groups.items():
        dataset = xarray.Dataset(dict(variables), attrs=dict(attrs))
        coords = {dim: labels.get(str(dim), np.arange(size)) for dim, size in dataset.sizes.items()}
        datasets[group] = dataset.assign_coords(coords)
    if _old_line():
        return _arviz().InferenceData(**datasets)
    if "clicks_per_page" in groups.get("observed_data", {}):
        # `loo_pit` looks the likelihood up by the outcome's name, and `loo` refuses a second
        # variable. As a coordinate it is found by the one, and not counted by the other.
        pointwise = datasets["log_likelihood"]
        alias = pointwise["clicks"].variable
        datasets["log_likelihood"] = pointwise.assign_coords(clicks_per_page=alias)
    return xarray.DataTree.from_dict(datasets)


def loo(log_likelihood: np.ndarray) -> Loo:
    """PSIS-LOO from independent or thinned draws, [draw, page]."""
    pages = log_likelihood.shape[1]
    # A page whose draws are all alike has no tail to fit, and is its own answer.
    varies = np.ptp(log_likelihood, axis=0) > 1e-6
    elpd, doubtful = log_likelihood.mean(0), np.zeros(pages, bool)
    if varies.any():
        variable = {"clicks": (("chain", "draw", "page"), log_likelihood[None, :, varies])}
        data = container({"posterior": variable, "log_likelihood": variable}, {}, {})
        with warnings.catch_warnings(action="ignore"):  # the caller counts the doubtful pages
            result = _arviz().loo(data, pointwise=True, reff=1.0)
        elpd[varies] = result["loo_i" if _old_line() else "elpd_i"].to_numpy()
        doubtful[varies] = ~(result["pareto_k"].to_numpy() <= result["good_k"])
    return Loo(elpd, doubtful)


def stacking_weights(elpd: np.ndarray) -> np.ndarray:
    """Each model's weight in the mixture that predicts best, from log densities [model, page]."""
    if len(elpd) == 1:
        return np.ones(1)
    # ArviZ exponentiates these, so long pages would underflow. A shift a page changes no weight.
    scored = {str(i): _elpd_data(row) for i, row in enumerate(elpd - elpd.max(0))}
    options = {"ic": "loo", "scale": "log"} if _old_line() else {"round_to": "none"}
    with warnings.catch_warnings(action="ignore"):  # they concern columns that are not used
        table = _arviz().compare(scored, method="stacking", **options)
    weights = table.loc[list(scored), "weight"].to_numpy(float).clip(0)
    return _finished(weights / weights.sum(), np.exp(elpd - elpd.max(0)))


def _finished(weights: np.ndarray, density: np.ndarray) -> np.ndarray:
    """On many pages ArviZ's optimiser can stop at its first guess, and not say so."""

    def loss(shares: np.ndarray) -> tuple[float, np.ndarray]:
        # Least where the shares sum to 1, so they need no constraint.
        mixture = shares @ density + 1e-300
        return shares.sum() - np.log(mixture).mean(), 1 - (density / mixture).mean(1)

    if loss(weights)[1].min() > -1e-5:
        return weights
    bounds = [(1e-12, None)] * len(weights)
    shares = minimize(loss, weights.clip(1e-3), jac=True, bounds=bounds, tol=1e-12).x
    return shares / shares.sum()


def _elpd_data(pointwise: np.ndarray) -> Any:
    import xarray

    total, each = pointwise.sum(), xarray.DataArray(pointwise, dims="page")
    common: dict[str, Any] = {"se": 0.0, "n_samples": 1, "n_data_points": len(pointwise)}
    common |= {"warning": False, "scale": "log", "good_k": 0.7}
    if _old_line():
        fields = {"elpd_loo": total, "p_loo": 0.0, **common, "loo_i": each}
        return _arviz().ELPDData(list(fields.values()), index=list(fields))
    from arviz_stats.utils import ELPDData

    kind = {} if isinstance(getattr(ELPDData, "kind", None), property) else {"kind": "loo"}
    return ELPDData(elpd=total, p=0.0, elpd_i=each, **kind, **common)
