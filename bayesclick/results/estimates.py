"""Finding the table that a user asks for by name: relevance, a probability, or the propensities."""

from typing import Any

import numpy as np
import pandas as pd

from bayesclick.data.readers.flat import cell_logs
from bayesclick.errors import DataError
from bayesclick.inference.guide.marginals import own_sites
from bayesclick.inference.program.inputs import joined
from bayesclick.inference.state import FitState
from bayesclick.results import propensities, shared_tables
from bayesclick.results.cell_tables import cell_table
from bayesclick.results.pair_tables import pair_table


def _has_cells(fit: FitState) -> bool:
    """Whether pairs are the cells of a matrix, whose relevance is their predicted rate."""
    return fit.model.of_rows and any(predictor.local for predictor in fit.guide.predictors)


def relevance_table(
    fit: FitState, level: float = 0.9, query: object = None, candidates: Any = None
) -> pd.DataFrame:
    """See `Posterior.relevance`."""
    if _has_cells(fit):
        return cell_table(fit, level, query, candidates)
    fitted = {x.name for x in fit.guide.predictors if x.local and x.link == "probit"}
    names = tuple(name for name in fit.model.relevance_from if name in fitted)
    if not names:
        raise DataError(f"{fit.model!r} has no relevance for each query and document.")
    if candidates is not None:
        candidates = joined(list(cell_logs(candidates, {"query": "query", "doc": "doc"})))
    return pair_table(fit, names, fit.model.relevance, level, query, candidates)


def named_table(fit: FitState, name: str, level: float = 0.9) -> pd.DataFrame:
    """See `Posterior.estimates`."""
    predictors = {predictor.name: predictor for predictor in fit.guide.predictors}
    groups, fixed = fit.model.groups, getattr(fit.model, "fixed", {})
    if name in groups and len(groups[name]) == 1:
        return named_table(fit, groups[name][0], level)
    if name in groups:
        tables = {member: named_table(fit, member, level) for member in groups[name]}
        return pd.concat(tables, names=["parameter"]).reset_index(level=0).reset_index(drop=True)
    if name in fixed:
        return shared_tables.fixed_table(fixed[name])
    if _has_cells(fit) and (name,) == fit.model.relevance_from:
        return relevance_table(fit, level)
    own = _own_draws(fit)
    if name in own:
        return shared_tables.site_table(own[name], level)
    if name not in predictors:
        names = sorted({*predictors, *groups, *fixed, *own})
        raise DataError(f"{type(fit.model).__name__} has no {name!r}. It has {names}.")
    if predictors[name].local:
        return pair_table(fit, (name,), fit.model.relevance, level)
    table = shared_tables.predictor_table(fit, predictors[name], level)
    if predictors[name].certain_at_top and "last_click" not in table:
        return propensities.widened(fit, table, level)
    return table


def _own_draws(fit: FitState) -> dict[str, np.ndarray]:
    """[draw, ...] for each of the program's own sites. A parameter has one draw."""
    if (own := own_sites(fit.guide)) is None:
        return {}
    latents = {name: np.concatenate(chains) for name, chains in own.latents.items()}
    return latents | {name: value[None] for name, value in own.parameters.items()}


def propensity_table(fit: FitState, level: float = 0.9) -> pd.DataFrame:
    """See `Posterior.propensities`."""
    if not fit.model.of_pages:
        raise DataError(f"{type(fit.model).__name__} does not model examination. Use PBM.")
    for predictor in () if fit.model.propensity_of_clicks else fit.guide.predictors:
        if predictor.certain_at_top and all(t.reads in ((), ("rank",)) for t in predictor.terms):
            return named_table(fit, predictor.name, level)
    if layout := getattr(fit.model, "layout", None):
        return propensities.by_layout(fit, layout, level)
    table = propensities.averaged_over_pages(fit, level)
    return table if getattr(fit.model, "fixed", {}) else propensities.widened(fit, table, level)
