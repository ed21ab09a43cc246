"""Tables of what all queries share: examination, continuation, and feature weights."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import pandas as pd
from scipy import sparse

from bayesclick.data.encoded import EncodedLog
from bayesclick.data.readers.flat import given_name
from bayesclick.errors import DataError
from bayesclick.inference.guide.gaussian import Guide
from bayesclick.inference.guide.marginals import (
    Gaussian,
    has_covariance,
    shared_marginal,
    was_observed,
)
from bayesclick.inference.state import FitState
from bayesclick.inference.terms import (
    BIAS,
    Feature,
    LinearPredictor,
    Matrix,
    Popularity,
    RankByLayout,
    Term,
    Vector,
)
from bayesclick.results import summaries

DEEPEST_LISTED = 1000
_ONE_IMPRESSION = 0.25  # the most precision that it gives a weight on the log odds
_DEEPEST_GRID = 100  # a table by rank and last click grows with the square


def listed_ranks(fit: FitState) -> np.ndarray:
    """Ranks from 1 to the log's deepest."""
    assert fit.sample is not None
    return np.arange(1, min(fit.sample.deepest, DEEPEST_LISTED) + 1)


def summary(guide: Guide, design: sparse.csr_array, link: str, level: float) -> summaries.Summary:
    """Of `design` [row, weight] times the shared weights, through a link."""
    return summaries.of_marginal(link, shared_marginal(guide, design), level)


def places(
    fit: FitState, predictor: LinearPredictor
) -> tuple[dict[str, np.ndarray], sparse.csr_array]:
    """The ranks and last clicks on which a shared predictor depends, and its design there.

    What a layout adds is left out: `Posterior.propensities` has each layout's own figures.
    """
    terms = [term for term in predictor.terms if not isinstance(term, RankByLayout)]
    reads, ranks = {name for term in terms for name in term.reads}, listed_ranks(fit)
    if reads - {"rank", "last_click"} or isinstance(terms[0], Matrix | Vector):
        raise DataError(f"{predictor.name!r} depends on features. `weights()` lists their effects.")
    columns = {"rank": ranks} if reads else {}
    if "last_click" in reads:
        above, last = np.tril_indices(min(len(ranks), _DEEPEST_GRID))
        columns = {"rank": above + 1, "last_click": last}
    count = len(columns.get("rank", [0]))
    rows = EncodedLog(np.arange(count + 1), {"rank": np.ones(count, int)} | columns, {})
    return columns, fit.guide.weights.design(predictor, terms, rows, rows.column, count)


def predictor_table(fit: FitState, predictor: LinearPredictor, level: float) -> pd.DataFrame:
    """A shared predictor's value at each place."""
    columns, design = places(fit, predictor)
    table = pd.DataFrame(columns | summary(fit.guide, design, predictor.link, level))
    if predictor.certain_at_top:
        table.loc[table["rank"] == 1, ["mean", "sd", "lower", "upper"]] = 1.0, 0.0, 1.0, 1.0
    return table


def fixed_table(value: float | list[float]) -> pd.DataFrame:
    """A probability that the user has fixed, in the columns of one that was fitted."""
    values = np.atleast_1d(np.asarray(value, float))
    ranks = {"rank": np.arange(1, len(values) + 1)} if np.ndim(value) else {}
    return pd.DataFrame(ranks | {"mean": values, "sd": 0.0, "lower": values, "upper": values})


def site_table(draws: np.ndarray, level: float) -> pd.DataFrame:
    """A program's own site, from [draw, ...] values. An array gets its flat `index`, from 0."""
    flat = draws.reshape(len(draws), -1).astype(float)
    index = {"index": np.arange(flat.shape[1])} if draws.ndim > 1 else {}
    return pd.DataFrame(index | summaries.of_draws(flat, level))


def weight_table(fit: FitState, level: float) -> pd.DataFrame:
    """The bias, the usual rank's slope, and each feature value's weight, in each predictor."""
    parts = [
        pd.DataFrame(
            {
                "score": predictor.name,
                "feature": term.name,
                "value": pd.Series(labels, dtype=object),
            }
            | summary(fit.guide, design, "identity", level)
        )
        for predictor in fit.guide.predictors
        for term, labels, design in effects(fit, predictor)
    ]
    for predictor, name, labels, (mean, variance, _) in _component_effects(fit):
        ids = {"score": predictor, "feature": name, "value": pd.Series(labels, dtype=object)}
        parts.append(
            pd.DataFrame(ids | summaries.of_marginal("identity", Gaussian(mean, variance), level))
        )
    if not parts:
        raise DataError(f"{type(fit.model).__name__} has no weights that can be listed.")
    return pd.concat(parts, ignore_index=True)


def _component_effects(fit: FitState) -> Iterator[tuple[str, str, list[object], np.ndarray]]:
    """The predictor, feature, labels and `Component.effects` of the weights that have data."""
    for table, component in fit.guide.components.items():
        for name, values in component.effects().items():
            labels: list[object] = ["per sd", None] if name in fit.encoder.scalings else [""]
            if name in fit.encoder.vocabularies:
                labels = fit.encoder.vocabularies[name].values.to_pylist()
            seen = np.flatnonzero(values[2] > 0)
            yield (
                table.partition(".")[0],
                given_name(name).strip(),
                [labels[i] for i in seen],
                values[:, seen],
            )


def seen_once(fit: FitState, table: pd.DataFrame) -> np.ndarray:
    """Which rows of a table of CTR's weights could be of a value that had one impression."""
    rare = {
        (name, str(label))
        for _, name, labels, values in _component_effects(fit)
        for label, precision in zip(labels, values[2], strict=True)
        if precision <= _ONE_IMPRESSION
    }
    return np.array(
        [(k, str(v)) in rare for k, v in zip(table["feature"], table["value"], strict=True)]
    )


def effects(
    fit: FitState, predictor: LinearPredictor
) -> Iterator[tuple[Term, list[object], sparse.csr_array]]:
    """Only differences among a category's values are known well, so its mean goes to the bias."""
    weights, found = fit.guide.weights, []
    identity = sparse.eye_array(len(weights), format="csr")
    to_bias = sparse.csr_array((1, len(weights)))
    for term in (*predictor.centre_terms, *predictor.direct_terms):
        if "rank" in term.reads:
            continue
        members = weights.members(predictor.table(term))
        design, labels = identity[members], list[object]([""])
        if isinstance(term, Matrix):
            cells = zip(*term.cells(len(members)), strict=True)
            labels = [f"{row + 1},{column + 1}" for row, column in islice(cells, len(members))]
        elif isinstance(term, Vector):
            labels = list(range(len(members)))
        elif isinstance(term, Popularity):
            design = design[:1]
        elif isinstance(term, Feature) and term.name in fit.encoder.scalings:
            seen = 1 + int(was_observed(fit.guide, members[1]))
            design, labels = design[:seen], list[object](["per sd", None][:seen])
        elif isinstance(term, Feature):
            labels = (
                fit.encoder.vocabularies[term.name].values.take(weights.codes[members]).to_pylist()
            )
            if predictor.term(BIAS.name) and has_covariance(fit.guide, members[0]):
                average = sparse.csr_array(design.mean(0)[None])
                design, to_bias = design - average[np.zeros(len(members), int)], to_bias + average
        found.append((term, labels, design))
    for term, labels, design in found:
        yield term, labels, design + to_bias if term.name == BIAS.name else design
