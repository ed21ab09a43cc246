"""A chunk in batches, and each linear predictor's covariate patterns there.

A covariate pattern is a distinct row of the predictor's design matrix. The predictor and its link
are computed once for each pattern, and not once for each impression.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesclick.data.arrays import unique_inverse
from bayesclick.data.encoded import EncodedLog
from bayesclick.data.pages import Pages
from bayesclick.inference.likelihood.keys import Keys
from bayesclick.inference.likelihood.quadrature import Order, Rule

RESULTS_A_RULE = 81_920  # results that get one quadrature rule between them
RULE_SAMPLE = slice(None, None, 13)  # the pages that choose it
# Results times nodes in a batch: enough to keep threads out of Python, or to fill a GPU.
BATCH_VALUES = {"cpu": 750_000, "cuda": 15_000_000}
_DEEP = 150  # each rank is a step of its own, which needs enough pages to be worth a call


class Run(NamedTuple):
    """Pages of one depth that need the same quadrature rule."""

    pages: np.ndarray
    depth: int
    order: Order


class PatternIndex(NamedTuple):
    """Which of a predictor's patterns each result of a batch has. Results go rank by rank.

    Attributes
    ----------
    span
        The batch's patterns. No two batches share one.
    inverse
        Each result's place in the span. None if there is one for all, or one for each in order.
    results
        The results that the predictor bears on, if not all.
    """

    span: slice
    inverse: Tensor | None = None
    results: Tensor | None = None


class Batch(NamedTuple):
    """`repeats` is how many pages each one stands for, if not one. `patterns` is by predictor."""

    pages: Pages
    rule: Rule
    repeats: Tensor | None
    patterns: dict[str, PatternIndex]

    def by_page(self, values: Tensor, results: Tensor | None) -> Tensor:
        """Values at all results, at these `results`, or one a page, put in order of page."""
        if results is None:
            return values.view(-1, len(self.pages)).T.flatten()
        return values[(results % len(self.pages)).argsort(stable=True)]


Patterns = tuple[EncodedLog, list[PatternIndex]]
"""A predictor's patterns, as pages of one result, and each batch's index into them."""


def make_batches(
    rows: EncodedLog,
    runs: Iterable[Run],
    values: int,
    repeats: np.ndarray | None,
    device: torch.device,
) -> Iterator[Batch]:
    """Runs of one depth and rule, joined, and cut into batches of about `values` values."""
    for (depth, order), alike in groupby(runs, lambda run: (run.depth, run.order)):
        pages = np.concatenate([run.pages for run in alike])
        count = min(-(-len(pages) * min(depth, _DEEP) * order.value // values), len(pages))
        for which in np.array_split(pages, count):
            times = None if repeats is None else torch.from_numpy(repeats.take(which)).to(device)
            yield Batch(Pages(rows, which, device=device), order.rule(device), times, {})


def one_pattern(rows: EncodedLog, batches: list[Batch]) -> Patterns:
    """For a predictor that is the same at every result."""
    starts = np.arange(len(batches) + 1)
    patterns = EncodedLog(starts, {}, rows.levels, rows.by_pair, rows.deepest)
    return patterns, [PatternIndex(slice(i, i + 1)) for i in starts[:-1]]


def unique_patterns(keys: Keys, batches: list[Batch], at_clicks: bool = False) -> Patterns:
    """The distinct `keys` of each batch's results, or of its clicked results alone."""
    found, indexes, start = [keys.keys[:0]], [], 0
    for pages, rule, *_ in batches:
        positions = pages.positions().ravel()
        results = np.flatnonzero(pages.outcomes("click")) if at_clicks else None
        used, inverse = unique_inverse(
            keys.keys.take(positions if results is None else positions[results])
        )
        if rule.alternating:  # the values at the second node follow those at the first
            if results is None:
                inverse.reshape(pages.depth, -1)[:, 1::2] += len(used)
            else:
                inverse += (results % len(pages) & 1) * len(used)
        found.append(used)
        span = slice(start, start := start + len(used))
        where = None if results is None else torch.from_numpy(results).to(pages.device)
        indexes.append(PatternIndex(span, torch.from_numpy(inverse).to(pages.device), where))
    return keys.decode(np.concatenate(found)), indexes
