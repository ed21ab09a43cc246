"""A chunk reduced to its distinct *contexts*: results on which every score agrees.

Scores and their links are computed once a context, and not once an impression.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bayesclick.data.numbering import distinct, representatives, run_starts
from bayesclick.data.pages import Pages, batches
from bayesclick.data.rows import Rows
from bayesclick.inference.program import Program
from bayesclick.inference.terms import Head

# Results a batch: what stays in a core's cache, and what fills a GPU.
BATCH_RESULTS = {"cpu": 81_920, "cuda": 5_000_000}


_THIN_SHARE = 0.25  # of a batch's results, above which it needs the finer rule


class Rule(NamedTuple):
    """Gauss-Hermite quadrature: [draw, 1] standard normal `nodes`, and their `shares`."""

    nodes: Tensor
    shares: Tensor

    @classmethod
    def for_results(cls, thin: np.ndarray, device: torch.device) -> "Rule":
        """An antithetic pair, with the mean as a third draw where posteriors are wide.

        There two draws miss the tail that rare clicks come from, which biases the fit.
        """
        nodes, shares = np.polynomial.hermite_e.hermegauss(2 + int(thin.mean() > _THIN_SHARE))
        parts = nodes[:, None], shares / shares.sum()
        return cls(*(torch.tensor(x, dtype=torch.float32, device=device) for x in parts))


class Batch(NamedTuple):
    """Pages, the contexts that they use, and each result's place among those (None: in order)."""

    pages: Pages
    contexts: slice
    places: Tensor | None
    rule: Rule


def last_click_ranks(rows: Rows) -> np.ndarray:
    """For each result, the rank of the last click above it, or 0."""
    clicked = np.flatnonzero(rows.columns["click"])
    page_ends = rows.starts[np.searchsorted(rows.starts, clicked, "right")]
    ends = np.minimum(page_ends, np.r_[clicked[1:] + 1, rows.starts[-1]])
    change, rank = np.zeros(rows.starts[-1] + 1, np.int32), rows.columns["rank"][clicked]
    change[clicked + 1] = rank
    np.subtract.at(change, ends, rank)
    return change[:-1].cumsum(dtype=np.int32)


class _Keys:
    """One integer a result, which holds all that its scores depend on."""

    def __init__(self, rows: Rows, features: Iterable[str], by_rank: bool, by_last: bool) -> None:
        self.rows, self.features = rows, [name for name in features if name in rows.columns]
        keys, size = rows.columns["pair"], len(rows.keys)
        for name in self.features:
            codes, values = pd.factorize(rows.columns[name], use_na_sentinel=False)
            variants, keys = distinct(keys.astype(np.int64) * len(values) + codes)
            size = len(variants)
        self.example = representatives(keys, size) if self.features else None
        self.digits: dict[str, np.ndarray] = {}
        digits = {"rank": rows.columns["rank"]} if by_rank else {}
        for name, column in (
            digits | {"last_click": last_click_ranks(rows)} if by_last else digits
        ).items():
            if rows.deepest < 256:
                self.digits[name], places = np.arange(rows.deepest + 1, dtype=np.int32), column
            else:
                self.digits[name], places = distinct(column)
            size *= len(self.digits[name])
            keys = keys.astype(np.int32 if size < 2**30 else np.int64, copy=False)
            keys = keys * len(self.digits[name]) + places
        self.keys = keys

    def decode(self, keys: np.ndarray) -> Rows:
        """The contexts with these keys, as pages of one result."""
        columns = {}
        for name, values in reversed(self.digits.items()):
            keys, places = np.divmod(keys, len(values))
            columns[name] = values.take(places)
        if self.example is None:
            columns["pair"] = keys
        else:
            at = self.example.take(keys)
            columns |= {name: self.rows.column(name, at) for name in ("pair", *self.features)}
        return replace(self.rows, starts=np.arange(len(keys) + 1), columns=columns)


def contexts(
    model: Program, heads: tuple[Head, ...], rows: Rows, thin: np.ndarray, device: torch.device
) -> tuple[Rows, list[Batch]]:
    """The chunk's contexts, with the `count` of each, and the batches that visit them.

    `thin` marks the pairs that have been shown little.
    """
    size = BATCH_RESULTS.get(device.type, BATCH_RESULTS["cpu"])
    if model.coupling == "rows":
        merged = replace(rows, starts=np.arange(rows.starts[-1] + 1))
        return merged, _in_order(merged, thin, size, device)
    reads = {name for head in heads for term in head.direct_terms for name in term.reads}
    counted = model.coupling == "counts"
    keys = _Keys(
        rows,
        sorted(reads - {"rank", "last_click"}),
        counted or "rank" in reads,
        "last_click" in reads,
    )
    if counted:
        ordered = keys.keys * 2 + rows.columns["click"]
        ordered.sort()
        starts = run_starts(ordered >> 1)
        merged = keys.decode(ordered[starts] >> 1).adding(
            count=np.diff(starts, append=len(ordered)).astype(np.float32),
            click=np.add.reduceat(ordered & 1, starts).astype(np.float32),
        )
        return merged, _in_order(merged, thin, size, device)

    found, shown, result, start = [], [], [], 0
    top = rows.column("pair", rows.starts[:-1])
    for pages in batches(
        rows, size, device=device, key=top + len(thin) * _thin_query(rows, thin)[top]
    ):
        used, places = distinct(keys.keys.take(pages.positions()).ravel())
        real = places if pages.mask is None else places[pages.mask.ravel()]
        found.append(used)
        shown.append(np.bincount(real, minlength=len(used)).astype(np.float32))
        rule = Rule.for_results(thin.take(rows.column("pair", pages.positions()[:, ::16])), device)
        index = torch.from_numpy(places).to(device)
        result.append(Batch(pages, slice(start, start := start + len(used)), index, rule))
    nothing = keys.keys[:0]
    merged = keys.decode(np.concatenate([nothing, *found]))
    return merged.adding(count=np.concatenate([nothing, *shown], dtype=float)), result


def _thin_query(rows: Rows, thin: np.ndarray) -> np.ndarray:
    """For each pair, whether most of its query's pairs are thin."""
    query = rows.by_pair["query"]
    return (np.bincount(query, thin) > 0.75 * np.bincount(query)).take(query)


def _in_order(rows: Rows, thin: np.ndarray, size: int, device: torch.device) -> list[Batch]:
    result = []
    for start in range(0, len(rows), size):
        span = slice(start, min(start + size, len(rows)))
        rule = Rule.for_results(thin.take(rows.columns["pair"][span]), device)
        result.append(Batch(Pages(rows, np.r_[span], device=device), span, None, rule))
    return result
