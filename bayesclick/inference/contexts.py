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


class Batch(NamedTuple):
    """Pages, the contexts that they use, and each result's place among those (None: in order)."""

    pages: Pages
    contexts: slice
    places: Tensor | None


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
    model: Program, heads: tuple[Head, ...], rows: Rows, device: torch.device
) -> tuple[Rows, list[Batch]]:
    """The chunk's contexts, with the `count` of each, and the batches that visit them."""
    size = BATCH_RESULTS.get(device.type, BATCH_RESULTS["cpu"])
    if model.coupling == "rows":
        merged = replace(rows, starts=np.arange(rows.starts[-1] + 1))
        return merged, _in_order(merged, size, device)
    reads = {name for head in heads for term in head.direct_terms for name in term.reads}
    counted = model.coupling == "counts"
    keys = _Keys(rows, model.features, counted or "rank" in reads, "last_click" in reads)
    if counted:
        ordered = keys.keys * 2 + rows.columns["click"]
        ordered.sort()
        starts = run_starts(ordered >> 1)
        merged = keys.decode(ordered[starts] >> 1).adding(
            count=np.diff(starts, append=len(ordered)).astype(np.float32),
            click=np.add.reduceat(ordered & 1, starts).astype(np.float32),
        )
        return merged, _in_order(merged, size, device)

    found, shown, result, start = [], [], [], 0
    for pages in batches(rows, size, device=device, by_query=True):
        used, places = distinct(keys.keys.take(pages.positions()).ravel())
        real = places if pages.mask is None else places[pages.mask.ravel()]
        found.append(used)
        shown.append(np.bincount(real, minlength=len(used)).astype(np.float32))
        index = torch.from_numpy(places).to(device)
        result.append(Batch(pages, slice(start, start := start + len(used)), index))
    nothing = keys.keys[:0]
    merged = keys.decode(np.concatenate([nothing, *found]))
    return merged.adding(count=np.concatenate([nothing, *shown], dtype=float)), result


def _in_order(rows: Rows, size: int, device: torch.device) -> list[Batch]:
    spans = [(start, min(start + size, len(rows))) for start in range(0, len(rows), size)]
    return [Batch(Pages(rows, np.arange(*s), device=device), slice(*s), None) for s in spans]
