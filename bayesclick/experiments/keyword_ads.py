"""Predicting an ad's click rate for a keyword from the positions at which ads were shown.

A table of cells has the columns `keyword`, `ad`, `position` (from 1), `ads` (how many the keyword
shows) and `ctr` (the position's rate in `POSITION_RATES`).

The protocol leaks: a held-out cell's position is the gap in its keyword's other positions. A fair
predictor treats the training cells as separate measurements, as all of those here do.
"""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import pandas as pd

from bayesclick.errors import DataError, whole_number
from bayesclick.models.mf import MF, POSITION_RATES

Predictor = Callable[[pd.DataFrame, pd.DataFrame], np.ndarray]
"""(training cells, cells without their outcomes) -> a click rate for each of the latter."""

METRICS = ("rmse", "position_precision", "position_error")
_ADS_A_KEYWORD = np.array([44, 14, 8, 6, 5, 5, 5, 4, 4, 5]) / 100


def simulate(
    keywords: int = 5000, ads: int = 4500, *, rank: int = 0, seed: int = 0
) -> pd.DataFrame:
    """A sparse matrix: each keyword ranks up to ten ads, of which a few bid on many keywords.

    An ad's place follows its quality, which rises with its reach, and noise. With a `rank`, each
    keyword and ad also have an affinity of that rank.
    """
    keywords, ads = whole_number("keywords", keywords, 1), whole_number("ads", ads, 1)
    rank, rng = whole_number("rank", rank, 0), np.random.default_rng(seed)
    log_reach = rng.normal(size=ads)
    quality, reach = 0.4 * log_reach + 0.8 * rng.normal(size=ads), np.exp(1.5 * log_reach)
    keyword = np.repeat(np.arange(keywords), rng.choice(10, keywords, p=_ADS_A_KEYWORD) + 1)
    ad = rng.choice(ads, len(keyword), p=reach / reach.sum())
    affinity = rng.normal(size=(keywords, rank))[keyword] * rng.normal(size=(ads, rank))[ad]
    merit = quality[ad] + affinity.sum(1) + rng.normal(size=len(ad))
    cells = pd.DataFrame({"keyword": keyword, "ad": ad, "position": -merit})
    return _renumbered(cells.drop_duplicates(["keyword", "ad"]))


def _renumbered(cells: pd.DataFrame) -> pd.DataFrame:
    by_keyword = cells.groupby("keyword")["position"]
    position, ads = by_keyword.rank(method="first").astype(int), by_keyword.transform("size")
    if len(cells) and position.max() > len(POSITION_RATES):
        raise DataError(f"A keyword has {position.max()} ads. Keep its top {len(POSITION_RATES)}.")
    ctr = np.take(POSITION_RATES, position.to_numpy() - 1)
    return cells.assign(position=position, ads=ads, ctr=ctr).reset_index(drop=True)


def dense(cells: pd.DataFrame, least: int = 3) -> pd.DataFrame:
    """The largest sub-matrix with `least` cells in every row and column, renumbered from 1."""
    while not (kept := _fewest_in_line(cells) >= least).all():
        cells = cells[kept]
    return _renumbered(cells)


def _fewest_in_line(cells: pd.DataFrame) -> np.ndarray:
    return np.minimum(*(np.bincount(codes)[codes] for codes in _codes(cells)))


def _codes(cells: pd.DataFrame) -> list[np.ndarray]:
    return [pd.factorize(cells[name])[0] for name in ("keyword", "ad")]


def split(cells: pd.DataFrame, share: float = 0.05, seed: int = 0) -> np.ndarray:
    """A mask of test cells: one at most in a row or a column, and never the only cell there."""
    wanted, (keywords, ads) = max(round(share * len(cells)), 1), _codes(cells)
    test, rows, columns = np.zeros(len(cells), bool), set(), set()
    for cell in np.random.default_rng(seed).permutation(np.flatnonzero(_fewest_in_line(cells) > 1)):
        if keywords[cell] not in rows and ads[cell] not in columns:
            test[cell] = True
            rows.add(keywords[cell])
            columns.add(ads[cell])
            if len(rows) == wanted:
                return test
    raise DataError(
        f"Only {len(rows):,} of the {wanted:,} test cells could have a row and a column of their "
        "own. Lower share=."
    )


def mean_of_means(train: pd.DataFrame, cells: pd.DataFrame) -> np.ndarray:
    """The baseline: halfway between the keyword's mean rate and the ad's."""
    means = [cells[name].map(train.groupby(name)["ctr"].mean()) for name in ("keyword", "ad")]
    return np.mean([side.astype(float).fillna(train["ctr"].mean()) for side in means], 0)


def point_estimate(
    rank: int = 1, epochs: int = 10, rate: float = 0.1, penalty: float = 0.01, seed: int = 0
) -> Predictor:
    """Plain factors with no biases, by stochastic gradient descent, one cell at a time."""

    def predict(train: pd.DataFrame, cells: pd.DataFrame) -> np.ndarray:
        rng = np.random.default_rng(seed)
        train = train.take(rng.permutation(len(train)))
        both = pd.concat([train[["keyword", "ad"]], cells[["keyword", "ad"]]])
        (keywords, ads), size = _codes(both), len(train)
        start = (train["ctr"].mean() / rank) ** 0.5
        left, right = (start + rng.normal(0, 0.01, (x.max() + 1, rank)) for x in (keywords, ads))
        descend(
            left, right, keywords[:size], ads[:size], train["ctr"].to_numpy(), epochs, rate, penalty
        )
        return (left[keywords[size:]] * right[ads[size:]]).sum(1)

    return predict


def descend(
    left: np.ndarray,
    right: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    epochs: int,
    rate: float,
    penalty: float,
) -> None:
    """Step the factors in place, for each cell in order.

    Cells that share no row or column commute, so they are taken in waves, with the same result.
    """
    row_wave, column_wave, waves = [0] * len(left), [0] * len(right), []
    for row, column in zip(rows.tolist(), columns.tolist(), strict=True):
        row_wave[row] = column_wave[column] = max(row_wave[row], column_wave[column]) + 1
        waves.append(row_wave[row])
    groups = np.split(np.argsort(waves), np.bincount(waves).cumsum()[1:-1])
    for i, j, value in [(rows[x], columns[x], values[x, None]) for x in groups] * epochs:
        u, v = left[i], right[j]
        error = value - (u * v).sum(1, keepdims=True)
        left[i] = u + rate * (error * v - penalty * u)
        right[j] = v + rate * (error * u - penalty * v)


def bayesian(model: MF) -> Predictor:
    """The posterior mean under `model`."""
    return lambda train, cells: model.fit(train, progress=False).predict(cells)


def metrics(cells: pd.DataFrame, test: np.ndarray, predicted: np.ndarray) -> pd.Series:
    """The three `METRICS` of the test cells, from a prediction for every cell.

    A test ad's predicted position is its place when all its keyword's ads are sorted by prediction.
    Tied ads share their places, so the order of the rows tells nothing.
    """
    by_keyword = pd.Series(-predicted).groupby(cells["keyword"].to_numpy())
    first, last = (by_keyword.rank(method=end).to_numpy()[test, None] for end in ("min", "max"))
    places = np.arange(1, last.max() + 1)
    shares = ((first <= places) & (places <= last)) / (last - first + 1)
    distance = np.abs(places - cells["position"].to_numpy()[test, None])
    rmse = np.sqrt(np.mean((predicted[test] - cells["ctr"].to_numpy()[test]) ** 2))
    hits, errors = (shares * (distance == 0)).sum(1), (shares * distance).sum(1)
    return pd.Series([rmse, hits.mean(), errors.mean()], METRICS)


def evaluate(
    cells: pd.DataFrame, predictors: Mapping[str, Predictor], tests: int | Iterable[np.ndarray] = 20
) -> pd.DataFrame:
    """The metrics of each `predictor` on each `split`. `tests` is a count of splits, or masks."""
    masks = (split(cells, seed=seed) for seed in range(tests)) if isinstance(tests, int) else tests
    asked = cells.drop(columns=["position", "ctr"])
    scores = {
        (name, number): metrics(cells, test, predict(cells[~test], asked))
        for number, test in enumerate(masks)
        for name, predict in predictors.items()
    }
    return pd.DataFrame(scores).T.rename_axis(["predictor", "split"])
