"""A chunk in batches, and each score's *contexts* there: the results on which it agrees.

A score and its link are computed once a context, and not once an impression.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesclick.data.numbering import distinct
from bayesclick.data.pages import Pages, batches
from bayesclick.data.rows import Rows
from bayesclick.inference.keys import Keys
from bayesclick.inference.program import Program
from bayesclick.inference.quadrature import Rule, page_order, wide_first
from bayesclick.inference.terms import Head

# Results a batch. The least is worth the calls, and the most stays in cache, or fills a GPU.
BATCH_RESULTS = {"cpu": (81_920, 245_760), "cuda": (5_000_000, 5_000_000)}
_BATCHES = 12  # wanted in between, so that each can have the rule that suits it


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
        heads: tuple[Head, ...],
        rows: Rows,
        shown: np.ndarray,
        device: torch.device,
    ) -> None:
        self.coupling, self.device, self.repeats = model.coupling, device, None
        size = int(np.clip(rows.starts[-1] // _BATCHES, *BATCH_RESULTS[device.type]))
        if self.coupling == "counts":
            rows, self.repeats = Keys(rows, {"pair", "rank"}.union(*map(_reads, heads))).merged()
        elif self.coupling == "rows":
            rows = replace(rows, starts=np.arange(rows.starts[-1] + 1))
        self.rows = rows
        self.batches = list(
            self._of_pages(shown, size)
            if self.coupling == "page"
            else self._of_results(shown, size // 2)
        )
        self.contexts: dict[str, Rows] = {}
        keys, alike = cache(partial(Keys, rows)), {}
        for head in heads:
            kind = _reads(head), head.constant, head.at_clicks
            if kind not in alike:
                alike[kind] = self._contexts_of(head, keys)
            self.contexts[head.name], reaches = alike[kind]
            for batch, reach in zip(self.batches, reaches, strict=True):
                batch.reach[head.name] = reach

    def _of_pages(self, shown: np.ndarray, size: int) -> Iterator[Batch]:
        for pages in batches(self.rows, size, device=self.device, key=page_order(self.rows, shown)):
            some = Pages(self.rows, pages.which[::13])
            pairs = some.column("pair") if some.mask is None else some.column("pair")[some.mask]
            yield Batch(pages, Rule.for_results(shown.take(pairs), self.device, True), None, {})

    def _of_results(self, shown: np.ndarray, size: int) -> Iterator[Batch]:
        shown = shown.take(self.rows.columns["pair"])
        order = np.arange(len(shown)) if self.repeats is None else wide_first(shown)
        for start in range(0, len(order), size):
            which = order[start : start + size]
            rule = Rule.for_results(shown.take(which[::13]), self.device)
            repeats = None if self.repeats is None else self._tensor(self.repeats.take(which))
            yield Batch(Pages(self.rows, which, device=self.device), rule, repeats, {})

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    def _contexts_of(
        self, head: Head, keys: Callable[[frozenset[str]], Keys]
    ) -> tuple[Rows, list[Reach]]:
        if head.constant and self.coupling != "counts":
            starts = np.arange(len(self.batches) + 1)
            rows = replace(self.rows, starts=starts, columns={}, reach=self.rows.deepest)
            return rows, [Reach(slice(i, i + 1)) for i in starts[:-1]]
        if self.coupling == "rows":
            spans = (batch.pages.which for batch in self.batches)
            return self.rows, [Reach(slice(which[0], which[-1] + 1)) for which in spans]
        return self._distinct(keys(_reads(head)), head.at_clicks and self.coupling == "page")

    def _distinct(self, keys: Keys, at_clicks: bool) -> tuple[Rows, list[Reach]]:
        contexts, reaches, start = [keys.keys[:0]], [], 0
        for pages, rule, *_ in self.batches:
            positions = pages.positions().ravel()
            results = np.flatnonzero(pages.outcomes("click")) if at_clicks else None
            used, places = distinct(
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

    def meeting(self, head: str, other: str) -> tuple[np.ndarray, np.ndarray]:
        """The two heads' contexts at each of the cross terms that `differentiate` finds."""
        if self.coupling == "counts" and head != other:
            return self._at_results(head), self._at_results(other)
        own = np.arange(len(self.contexts[head]), dtype=np.int32)
        return own, own if self.contexts[head] is self.contexts[other] else 0 * own

    def _at_results(self, head: str) -> np.ndarray:
        reaches = [batch.reach[head] for batch in self.batches]
        parts = [x.places.cpu().numpy() + x.contexts.start for x in reaches if x.places is not None]
        return np.concatenate([np.zeros(0, np.int32), *parts])


def _reads(head: Head) -> frozenset[str]:
    names = frozenset(name for term in head.direct_terms for name in term.reads)
    return names | {"pair"} if head.local else names
