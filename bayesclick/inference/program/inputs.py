"""Getting the pages that a posterior is asked about: as a stream, whole, or as a sample."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from bayesclick.data.encoded import EncodedLog
from bayesclick.data.encoder import Encoder
from bayesclick.data.log import ClickLog
from bayesclick.errors import DataError, whole_number
from bayesclick.inference.program.base import Program


class Reader(Protocol):
    """A model, or a fit of one, which reads logs with the options that it remembers."""

    def chunks(self, source: Any) -> Iterator[ClickLog]: ...


class Fitted(Reader, Protocol):
    @property
    def model(self) -> Program: ...


def clicked(fit: Fitted, source: Any) -> Iterator[ClickLog]:
    """The chunks of `source`, for a job that needs observed outcomes."""
    for log in fit.chunks(source):
        if log.click is None and "click" not in _first_page(fit.model, log).columns:
            raise DataError(fit.model.no_outcome)
        yield log


def refuse_rates(model: Program, log: ClickLog, job: str) -> None:
    if model.measures_rates(_first_page(model, log)):
        raise DataError(
            f"{job} is for single clicks, and {model!r} measures click rates here. "
            "Use score, predict_interval or to_arviz."
        )


def _first_page(model: Program, log: ClickLog) -> EncodedLog:
    return model.encode(Encoder(), log.take([0]))[1]


def whole(reader: Reader, source: Any) -> ClickLog:
    """All of `source` as one log, in input order."""
    return joined(list(reader.chunks(source)))


def sample(fit: Fitted, source: Any, results: int, seed: int) -> tuple[ClickLog, int]:
    """Random pages with about `results` results, and how many pages there were.

    The choice depends on the log and the seed alone, so every model gets the same pages.
    """
    rng, pages, bar = np.random.default_rng(whole_number("seed", seed, 0)), 0, 1.0
    kept: list[tuple[ClickLog, np.ndarray]] = []
    for log in clicked(fit, source):
        pages += len(log)
        kept.append((log, rng.random(len(log))))
        lots = np.concatenate([lot for _, lot in kept])
        order = np.argsort(lots)
        sizes = np.concatenate([np.diff(part.starts) for part, _ in kept])[order].cumsum()
        bar = lots[order[max(np.searchsorted(sizes, results, "right"), 1) :]].min(initial=bar)
        if bar < 1:
            kept = [(x.take(lot < bar), lot[lot < bar]) for x, lot in kept if lot.min() < bar]
    firsts = np.cumsum([0, *(len(log.rank) for log, _ in kept)]).tolist()
    return joined([log.placed(row) for (log, _), row in zip(kept, firsts, strict=False)]), pages


def joined(logs: list[ClickLog]) -> ClickLog:
    if not logs:
        raise DataError("The log is empty: no chunk came. Was the iterator already used up?")
    return ClickLog.concat(logs)


def page_of_rows(log: ClickLog | EncodedLog) -> np.ndarray:
    return np.repeat(np.arange(len(log)), np.diff(log.starts))


def input_order(log: ClickLog) -> np.ndarray:
    """The sorted row at each row of the input."""
    return np.arange(len(log.rank)) if log.order is None else np.argsort(log.order)
