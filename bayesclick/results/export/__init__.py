"""Judgment lists, in the formats that search tools take."""

import inspect
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayesclick.data.columns import listed
from bayesclick.data.readers.paths import suffix_of
from bayesclick.errors import DataError
from bayesclick.inference.state import FitState
from bayesclick.results.export import engines, lines, tables
from bayesclick.results.export.judgments import judgments
from bayesclick.results.export.listing import Listing
from bayesclick.results.export.privacy import private_queries, without_private


def _csv(listing: Listing) -> None:
    listing.report |= tables.write_table([listing.table], listing.path, "csv")


def _parquet(listing: Listing) -> None:
    tables.write_table([listing.table], listing.path, "parquet")


_WRITERS: dict[str, Callable[..., None]] = {
    "quepid": lines.quepid,
    "ranklib": lines.ranklib,
    "trec": lines.trec,
    "elasticsearch": engines.elasticsearch,
    "opensearch": engines.opensearch,
    "csv": _csv,
    "parquet": _parquet,
}
FORMATS = tuple(_WRITERS)
_BY_SUFFIX = {".csv": "csv", ".parquet": "parquet", ".qrels": "trec"}


@dataclass(frozen=True, repr=False)
class Exported:
    """What an export wrote.

    Attributes
    ----------
    files
        The judgment list, and any file written beside it.
    grades
        How many pairs have grade 0, grade 1, and so on.
    thresholds
        The least relevance that earned each grade from 1; None if graded within each query.
    report
        Counts of what was left out or rewritten, by reason.
    """

    files: list[str]
    format: str
    pairs: int
    queries: int
    grades: list[int]
    thresholds: list[float] | None
    report: dict[str, int]

    def __repr__(self) -> str:
        least = ["", *(f" (from {value:.3g})" for value in self.thresholds or ())]
        least += [""] * len(self.grades)
        return "\n  ".join(
            [
                f"Wrote {self.pairs:,} judgments for {self.queries:,} "
                f"{'query' if self.queries == 1 else 'queries'} as {self.format}: "
                + ", ".join(self.files),
                *(f"grade {k}{least[k]}: {count:,}" for k, count in enumerate(self.grades)),
                *(f"{count:,} {reason}" for reason, count in self.report.items()),
            ]
        )


def export(
    fit: FitState,
    path: str | os.PathLike[str],
    format: str | None,
    grading: dict[str, Any],
    include_private: bool,
    **options: Any,
) -> Exported:
    """See `Posterior.export`. `grading` holds the options of `judgments`."""
    format = format_of(path, format)
    table = judgments(fit, **grading)
    if not include_private:
        table = without_private(table, private_queries(fit))
    return write_judgments(table, path, format, by=grading["by"], **options)


def write_judgments(
    table: pd.DataFrame,
    path: str | os.PathLike[str],
    format: str,
    *,
    by: str = "mean",
    blank_query: str | None = None,
    skip_unfit: bool = False,
    **options: Any,
) -> Exported:
    """Write a table that `judgments` made, graded `by` one of its columns."""
    _check_options(options, format)
    listing = Listing(table, Path(path), format, by, skip_unfit)
    if blank_query is not None:
        listing.name_blank_query(blank_query)
    _WRITERS[format](listing, **options)
    for caution in listing.cautions:
        warnings.warn(caution, stacklevel=5)
    return Exported(
        [str(file) for file in listing.files],
        format,
        len(listing.table),
        len(listing.starts) - 1,
        np.bincount(listing.table["grade"]).tolist(),
        table.attrs["thresholds"],
        listing.report,
    )


def format_of(path: str | os.PathLike[str], format: str | None) -> str:
    """The format that was named, or else the one that the path implies."""
    format = _BY_SUFFIX.get(suffix_of(Path(path))) if format is None else str(format).lower()
    if format not in _WRITERS:
        problem = f"There is no format {format!r}" if format else f"{path} implies no format"
        raise DataError(f"{problem}. Give format= one of {listed(FORMATS)}.")
    return format


def _check_options(options: dict[str, Any], format: str) -> None:
    own = list(inspect.signature(_WRITERS[format]).parameters)[1:]
    for name in options:
        if name not in own:
            raise DataError(
                f"The option {name!r} does not apply to {format}. "
                f"Its own options are: {listed(own) or 'none'}."
            )
