"""The facts behind each section of the report."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from bayesclick.data.arrays import ranges
from bayesclick.data.encoded import docs_of, queries_of
from bayesclick.data.log import ClickLog
from bayesclick.errors import DataError
from bayesclick.inference.program import inputs
from bayesclick.inference.state import FitState
from bayesclick.results import display, estimates
from bayesclick.results.evaluate import diagnostics
from bayesclick.results.export.privacy import private_queries
from bayesclick.results.rankers import opportunities
from bayesclick.results.rankers.expected import expected_clicks
from bayesclick.results.rankers.provenance import unseen_pages
from bayesclick.results.report.charts import chart
from bayesclick.results.report.titles import titles_of

Facts = dict[str, Any]

DEEPEST_SHOWN, _MOST_LAYOUTS = 20, 6
_CHECKED_RESULTS, _CHECK_DRAWS = 100_000, 100
_STATISTICS = {
    "click rate": ("Click rate", "rank"),
    "clicks per page": ("Pages by their number of clicks", "clicks"),
    "last click": ("Pages by their last click", "rank (0: no click)"),
}
# A large log shows up any model's small faults. A miss must be sure, and large enough to matter.
_SURE_SDS, _LARGE_SHARE, _LARGE_GAP = 3.0, 0.1, 0.005


def contents(fit: FitState) -> Facts:
    """What the training log held, and what was left out of it."""
    pairs = fit.guide.all_pairs()
    return {
        "pages": fit.pages,
        "impressions": round(pairs.counts[0].sum()),
        "clicks": round(pairs.counts[1].sum()),
        "queries": len(np.unique(queries_of(pairs.keys))),
        "documents": len(np.unique(docs_of(pairs.keys))),
        "model": type(fit.model).__name__,
        "notes": display.notes(fit),
    }


def reading(fit: FitState, level: float) -> Facts:
    """How far down the page users look."""
    try:
        table = estimates.propensity_table(fit, level)
    except DataError as error:  # a page distribution of the user's own may not say
        return {"unknown": str(error)}
    layouts = []
    named = (
        table.groupby("layout", sort=False, dropna=False) if "layout" in table else [("", table)]
    )
    for name, ranks in list(named)[:_MOST_LAYOUTS]:
        shown = ranks.head(DEEPEST_SHOWN)
        facts = {"name": str(name), "chart": chart(shown["rank"], shown)}
        layouts.append(
            facts | {"rows": shown.to_dict("records"), "deeper": len(ranks) - len(shown)}
        )
    return {"layouts": layouts, "others": len(named) - len(layouts)}


def fit_check(fit: FitState, source: Any, level: float, seed: int) -> Facts:
    """Posterior predictive checks on a sample of the log."""
    log, pages = inputs.sample(fit, source, _CHECKED_RESULTS, seed)
    if not (people := fit.people(log)).all() and people.any():
        log = log.take(people)
    table = diagnostics.check(fit, log, level, _CHECK_DRAWS, _CHECKED_RESULTS, seed)
    gap = (table["observed"] - table["mean"]).abs()
    large = gap > np.maximum(_LARGE_SHARE * table["observed"], _LARGE_GAP)
    table["missed"] = large & (gap > _SURE_SDS * table["sd"])
    panels = []
    for name, (title, across) in _STATISTICS.items():
        part = table[table["statistic"] == name].head(DEEPEST_SHOWN + 1)
        panels.append({"title": title, "across": across, "chart": chart(part["value"], part)})
    rates = table[table["statistic"] == "click rate"]
    return {
        "pages": pages,
        "checked": len(log),
        "seen": len(log) - len(unseen_pages(fit, log, fit.model.encode(fit.encoder, log)[1])),
        "observed": float(rates["observed"] @ rates["pages"]) / len(log),
        "predicted": float(rates["mean"] @ rates["pages"]) / len(log),
        "figures": len(table),
        "misses": table[table["missed"]].to_dict("records"),
        "panels": panels,
    }


def gains(
    fit: FitState, titles: Any, top: int, include_private: bool, level: float, seed: int
) -> Facts:
    """The queries with most to gain, each with its two pages."""
    pages = opportunities.two_pages(fit, level)
    table = opportunities.table_of(fit, pages, level, 200, seed)
    private = table["query"].isin(private_queries(fit)) & (not include_private)
    listed = table[~private & (table["total"] > 0)].head(top)

    places = listed.index.to_numpy()
    results = ranges(pages.starts[places], pages.starts[places + 1])
    pairs = np.union1d(pages.usual[results], pages.better[results])
    docs = fit.encoder.ids("doc", docs_of(pages.pairs.keys[pairs]))
    about = pd.DataFrame({name: x[pairs] for name, x in pages.relevance.items()}, pairs)
    about["doc"], about["shown"] = docs.astype(str).tolist(), pages.pairs.counts[0, pairs]
    named = titles_of(fit, titles, docs)
    about["title"] = [title or "" for title in named]
    facts = about.to_dict("index")

    queries = []
    for place, query in listed.to_dict("index").items():
        span = slice(pages.starts[place], pages.starts[place + 1])
        usual, better = pages.usual[span].tolist(), pages.better[span].tolist()
        was = {pair: rank for rank, pair in enumerate(usual, 1)}
        queries.append(
            query
            | {
                "usual": [facts[pair] for pair in usual[:DEEPEST_SHOWN]],
                "better": [facts[x] | {"was": was.get(x)} for x in better[:DEEPEST_SHOWN]],
                "deeper": max(len(usual) - DEEPEST_SHOWN, 0),
                "scale": max(facts[pair]["upper"] for pair in (*usual, *better)) or 1.0,
            }
        )
    return {
        "queries": queries,
        "total": float(listed["total"].sum()),
        "scale": float(listed["upper"].max()) if len(listed) else 1.0,
        "private": int(private.sum()),
        "untitled": 0 if titles is None else named.count(None),
    }


def verdict(fit: FitState, scores: Any, log: ClickLog | None, level: float, seed: int) -> Facts:
    """Whether a candidate ranker would win clicks."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the page says them
        table = expected_clicks(fit, scores, log, level=level, seed=seed)
    return table.to_dict("index") | table.attrs
