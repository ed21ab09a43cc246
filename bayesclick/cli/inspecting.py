"""`inspect`: what a log holds, and whether it is fit to model. It runs without torch."""

from typing import TYPE_CHECKING

import click

from bayesclick.cli import options
from bayesclick.cli.printing import counted, report_lines, show, table_lines, tracked

if TYPE_CHECKING:
    from bayesclick.data.readers.source import Scan

_RANKS_SHOWN = 10


@click.command(cls=options.Command, short_help="Say what a log holds, and if it is fit to model.")
@options.reporting
@options.reads_log
def inspect(log: "Scan", as_json: bool, quiet: bool) -> None:
    """Say what LOG holds, and whether it is fit to model.

    LOG is a file, a folder, or a pattern in quotes.
    """
    from bayesclick.data.overview import overview

    facts = overview(tracked(log, "Reading", quiet))
    whole = not facts["lone_results"]
    sizes = zip(
        ("pages", "impressions", "queries", "documents", "pairs"),
        ("page" if whole else "row", "impression", "query", "document", "pair"),
        strict=True,
    )
    lines = [
        ", ".join(counted(facts[key], thing) for key, thing in sizes),
        f"Results a page: {facts['impressions'] / facts['pages']:.1f} on average, "
        f"{facts['longest_page']:,} at most"
        if whole
        else "Each row stands alone, so only a model that needs no whole pages can fit it",
        f"Impressions a pair: {facts['median_impressions']:g} at the median; "
        f"{facts['pairs_that_moved'] / facts['pairs']:.0%} of pairs were shown at several ranks",
    ]
    if facts["clicks"] is not None:
        rate = facts["clicks"] / facts["impressions"]
        lines.append(f"Clicks: {facts['clicks']:,}, on {rate:.1%} of impressions")
    if facts["clicks"] is not None and whole:
        lines[-1] += (
            f"; {facts['pages_without_click'] / facts['pages']:.0%} of pages have none, "
            f"and {facts['pages_with_several_clicks'] / facts['pages']:.0%} have several"
        )
    if facts["satisfied"] is not None:
        lines.append(f"Clicks seen to satisfy: {facts['satisfied']:,}")
    if facts["features"]:
        lines.append("Features: " + ", ".join(f"{k} ({v})" for k, v in facts["features"].items()))
    lines += ["", *table_lines(facts["by_rank"].head(_RANKS_SHOWN))]
    if len(facts["by_rank"]) > _RANKS_SHOWN:
        lines.append(f"  ... down to rank {facts['by_rank']['rank'].max():,}")
    if facts["report"]:
        lines += ["", "Repaired or left out:", *report_lines(facts["report"])]
    verdict = "Fit to model" + (", with care:" if facts["cautions"] else ".")
    lines += ["", verdict if facts["fit_to_model"] else "Not fit to model:"]
    show(facts, [*lines, *(f"  {caution}" for caution in facts["cautions"])], as_json)
