"""Running a fitted model over new pages."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from bayesclick.data.log import ClickLog
from bayesclick.data.pages import Pages, batches
from bayesclick.data.source import chunks
from bayesclick.errors import DataError
from bayesclick.inference.answers import Scene
from bayesclick.inference.fit import Fit
from bayesclick.inference.primitives import Answer, run

_BATCH_RESULTS = 400_000


def scene_of(fit: Fit, log: ClickLog, logged: bool) -> Scene:
    """The posterior's view of a log. Ids never seen get codes that last for this view alone."""
    _, rows = fit.encoder.encode(log, fit.model.features)
    return Scene(fit.guide, rows.without("satisfied"), logged)


def distributions(
    fit: Fit, scene: Scene, answer: Answer, dtype: torch.dtype = torch.float64, draws: int = 1
) -> Iterator[tuple[Pages, Any]]:
    """Batches of the scene's pages, each with the distribution of its clicks."""
    for pages in batches(scene.rows, max(_BATCH_RESULTS // draws, 1000), dtype):
        yield pages, run(fit.model, pages, answer)["clicks"].distribution


def chances(fit: Fit, log: ClickLog, conditional: bool, logged: bool = True) -> np.ndarray:
    """Each result's click chance, in the log's sorted order."""
    if conditional and log.click is None:
        raise DataError(
            "The log has no click column. Add one, or use predict(..., conditional=False)."
        )
    scene, result = scene_of(fit, log, logged), np.empty(len(log.rank))
    for pages, clicks in distributions(fit, scene, scene.means):
        pages.unpad(clicks.conditional(pages.clicks) if conditional else clicks.mean, result)
    return result


def predict(fit: Fit, source: Any, conditional: bool, logged: bool) -> np.ndarray:
    """Click chances in input order, a chunk at a time."""
    if not isinstance(source, ClickLog) and isinstance(source, Iterator | list | tuple):
        return np.concatenate([[], *(predict(fit, x, conditional, logged) for x in source)])
    result = np.empty(0)
    for log in chunks(source):
        values, rows = chances(fit, log, conditional, logged), log.source_rows
        if not len(result) and log.order is None and rows[-1] == len(rows) - 1:
            result = values
            continue
        result.resize(max(len(result), rows.max() + 1), refcheck=False)
        result[rows] = values
    return result
