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


# Impressions of a pair: below the first its posterior is wide, and above the second narrow.
_THIN, _THICK = 30, 200


class Rule(NamedTuple):
    """Quadrature: [draw, 1] standard normal `nodes`, and their `shares`.

    If `dealt`, a page meets just one of the nodes, in turn.
    """

    nodes: Tensor
    shares: Tensor
    dealt: bool

    @classmethod
    def for_results(cls, shown: np.ndarray, device: torch.device, can_deal: bool = False) -> "Rule":
        """The cheapest rule that will do for results whose pairs have been `shown` so often.

        That is an antithetic pair of draws. Wide posteriors get the mean as a third, since two miss
        the tail that rare clicks come from. Narrow ones have pages enough to share the pair.
        """
        dealt = can_deal and bool((shown < _THICK).mean() < 0.1)
        nodes, shares = np.polynomial.hermite_e.hermegauss(2 + int((shown < _THIN).mean() > 0.25))
        parts = nodes[:, None], shares / (shares[0] if dealt else shares.sum())
        rule = (torch.tensor(x, dtype=torch.float32, device=device) for x in parts)
        return cls(next(rule), next(rule), dealt)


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
    model: Program, heads: tuple[Head, ...], rows: Rows, shown: np.ndarray, device: torch.device
) -> tuple[Rows, list[Batch]]:
    """The chunk's contexts, with the `count` of each, and the batches that visit them.

    `shown` is each pair's impressions so far.
    """
    size = BATCH_RESULTS.get(device.type, BATCH_RESULTS["cpu"])
    if model.coupling == "rows":
        merged = replace(rows, starts=np.arange(rows.starts[-1] + 1))
        return merged, _in_order(merged, shown, size, device)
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
        return merged, _in_order(merged, shown, size, device)

    found, counts, result, start = [], [], [], 0
    for pages in batches(rows, size, device=device, key=_page_order(rows, shown)):
        positions = pages.positions()
        used, places = distinct(keys.keys.take(positions).ravel())
        real = places if pages.mask is None else places[pages.mask.ravel()]
        found.append(used)
        counts.append(np.bincount(real, minlength=len(used)))
        typical = positions[:, ::16] if pages.mask is None else positions[pages.mask][::13]
        rule = Rule.for_results(shown.take(rows.column("pair", typical)), device, can_deal=True)
        if rule.dealt:
            places.reshape(positions.shape)[:, 1::2] += len(used)
        index = torch.from_numpy(places).to(device)
        result.append(Batch(pages, slice(start, start := start + len(used)), index, rule))
    nothing = keys.keys[:0]
    merged = keys.decode(np.concatenate([nothing, *found]))
    return merged.adding(count=np.concatenate([nothing, *counts], dtype=np.float32)), result


def _page_order(rows: Rows, shown: np.ndarray) -> np.ndarray:
    """By which rule a page needs, and then by query, so that a batch meets few pairs."""
    query, top = rows.by_pair["query"], rows.column("pair", rows.starts[:-1])
    typical = np.bincount(query, shown**2) / np.bincount(query, shown).clip(1)
    return top + len(shown) * np.digitize(typical, [1.5 * _THIN, 2 * _THICK]).take(query.take(top))


def _in_order(rows: Rows, shown: np.ndarray, size: int, device: torch.device) -> list[Batch]:
    result, size = [], size // 2  # second derivatives keep twice as much in cache
    for start in range(0, len(rows), size):
        span = slice(start, min(start + size, len(rows)))
        rule = Rule.for_results(shown.take(rows.columns["pair"][span]), device)
        result.append(Batch(Pages(rows, np.r_[span], device=device), span, None, rule))
    return result
