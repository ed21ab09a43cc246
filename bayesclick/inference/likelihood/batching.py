"""A chunk in batches, and each score's *contexts* there: the results on which it agrees.

A score and its link are computed once a context, and not once an impression.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesclick.data.arrays import unique_inverse
from bayesclick.data.encoded import EncodedLog, last_click_ranks
from bayesclick.data.pages import Pages, batches
from bayesclick.inference.likelihood.keys import Keys
from bayesclick.inference.likelihood.quadrature import Kind, Rule, page_order, wide_first
from bayesclick.inference.program.base import Program
from bayesclick.inference.terms import LinearPredictor

_RULE_RESULTS = 81_920  # results that get one rule between them
# Results times draws in a batch: what keeps threads out of Python, and what fills a GPU.
BATCH_VALUES = {"cpu": 750_000, "cuda": 15_000_000}
_DEEP = 150  # each rank is a step of its own, which needs enough pages to be worth a call

_Run = tuple[np.ndarray, int, Kind]  # pages, their depth, and the rule that they need


class Reach(NamedTuple):
    """How one score meets a batch, whose results are numbered rank by rank.

    Attributes
    ----------
    contexts
        Those that the batch uses. Every batch has its own.
    places
        Each result's place among them. None if there is one for all, or one for each in order.
    results
        The results that the score bears on, if not all.
    """

    contexts: slice
    places: Tensor | None = None
    results: Tensor | None = None


class Batch(NamedTuple):
    """`repeats` is how many pages each one stands for, if not one."""

    pages: Pages
    rule: Rule
    repeats: Tensor | None
    reach: dict[str, Reach]


class Layout:
    """A chunk, ready to be passed over. `shown` is each pair's impressions so far.

    Attributes
    ----------
    rows, repeats
        The results that the batches hold, and how many impressions each stands for, if not one.
    contexts
        Each head's, as pages of one result.
    """

    def __init__(
        self,
        model: Program,
        predictors: tuple[LinearPredictor, ...],
        rows: EncodedLog,
        shown: np.ndarray,
        device: torch.device,
    ) -> None:
        self.coupling, self.device, self.repeats = model.coupling, device, None
        reads = {"pair", "rank"}.union(*map(_reads, predictors))
        if "last_click" in reads:
            rows = rows.adding(last_click=last_click_ranks(rows))
        if self.coupling == "counts":
            rows, self.repeats = Keys(rows, reads).merged()
        elif self.coupling == "rows":
            rows = replace(rows, starts=np.arange(rows.starts[-1] + 1))
        self.rows = rows
        runs = self._of_pages(shown) if self.coupling == "page" else self._of_results(shown)
        self.batches = list(self._batches(runs))
        self.contexts: dict[str, EncodedLog] = {}
        keys, alike = cache(partial(Keys, rows)), {}
        for predictor in predictors:
            kind = _reads(predictor), predictor.constant, predictor.at_clicks
            if kind not in alike:
                alike[kind] = self._contexts_of(predictor, keys)
            self.contexts[predictor.name], reaches = alike[kind]
            for batch, reach in zip(self.batches, reaches, strict=True):
                batch.reach[predictor.name] = reach

    def _of_pages(self, shown: np.ndarray) -> Iterator[_Run]:
        for pages in batches(self.rows, _RULE_RESULTS, key=page_order(self.rows, shown)):
            some = Pages(self.rows, pages.which[::13])
            pairs = some.column("pair") if some.mask is None else some.column("pair")[some.mask]
            yield pages.which, pages.depth, Kind.for_results(shown.take(pairs), can_deal=True)

    def _of_results(self, shown: np.ndarray) -> Iterator[_Run]:
        shown = shown.take(self.rows.columns["pair"])
        order = np.arange(len(shown)) if self.repeats is None else wide_first(shown)
        for start in range(0, len(order), _RULE_RESULTS // 2):
            which = order[start : start + _RULE_RESULTS // 2]
            yield which, 1, Kind.for_results(shown.take(which[::13]))

    def _batches(self, runs: Iterator[_Run]) -> Iterator[Batch]:
        """Runs of one depth and rule are joined, and cut to size."""
        values = BATCH_VALUES[self.device.type] // (1 if self.coupling == "page" else 2)
        for (depth, kind), alike in groupby(runs, lambda run: run[1:]):
            pages = np.concatenate([run[0] for run in alike])
            count = min(-(-len(pages) * min(depth, _DEEP) * kind.value // values), len(pages))
            for which in np.array_split(pages, count):
                repeats = None if self.repeats is None else self._tensor(self.repeats.take(which))
                batch = Pages(self.rows, which, device=self.device)
                yield Batch(batch, kind.rule(self.device), repeats, {})

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    def _contexts_of(
        self, predictor: LinearPredictor, keys: Callable[[frozenset[str]], Keys]
    ) -> tuple[EncodedLog, list[Reach]]:
        if predictor.constant and self.coupling != "counts":
            starts = np.arange(len(self.batches) + 1)
            rows = replace(self.rows, starts=starts, columns={}, reach=self.rows.deepest)
            return rows, [Reach(slice(i, i + 1)) for i in starts[:-1]]
        if self.coupling == "rows":
            spans = (batch.pages.which for batch in self.batches)
            return self.rows, [Reach(slice(which[0], which[-1] + 1)) for which in spans]
        return self._distinct(
            keys(_reads(predictor)), predictor.at_clicks and self.coupling == "page"
        )

    def _distinct(self, keys: Keys, at_clicks: bool) -> tuple[EncodedLog, list[Reach]]:
        contexts, reaches, start = [keys.keys[:0]], [], 0
        for pages, rule, *_ in self.batches:
            positions = pages.positions().ravel()
            results = np.flatnonzero(pages.outcomes("click")) if at_clicks else None
            used, places = unique_inverse(
                keys.keys.take(positions if results is None else positions[results])
            )
            if rule.dealt:  # every other page meets the second draw
                if results is None:
                    places.reshape(pages.depth, -1)[:, 1::2] += len(used)
                else:
                    places += (results % len(pages) & 1) * len(used)
            contexts.append(used)
            span = slice(start, start := start + len(used))
            where = None if results is None else self._tensor(results)
            reaches.append(Reach(span, self._tensor(places), where))
        return keys.decode(np.concatenate(contexts)), reaches

    def meeting(self, predictor: str, other: str) -> tuple[np.ndarray, np.ndarray]:
        """The two heads' contexts at each of the cross terms that `differentiate` finds."""
        if self.coupling == "counts" and predictor != other:
            return self._at_results(predictor), self._at_results(other)
        own = np.arange(len(self.contexts[predictor]), dtype=np.int32)
        return own, own if self.contexts[predictor] is self.contexts[other] else 0 * own

    def _at_results(self, predictor: str) -> np.ndarray:
        reaches = [batch.reach[predictor] for batch in self.batches]
        parts = [x.places.cpu().numpy() + x.contexts.start for x in reaches if x.places is not None]
        return np.concatenate([np.zeros(0, np.int32), *parts])


def _reads(predictor: LinearPredictor) -> frozenset[str]:
    names = frozenset(name for term in predictor.direct_terms for name in term.reads)
    return names | {"pair"} if predictor.local else names
