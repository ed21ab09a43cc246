"""A first look at a log: its format, and the names of its columns."""

from bayesclick.data.columns import columns_of, is_table
from bayesclick.data.readers.formats import open_batches
from bayesclick.data.readers.source import Scan
from bayesclick.data.readers.tables.base import Tables


def first_look(scan: Scan) -> tuple[str | None, list[str] | None]:
    """The format that was named or detected, and the columns; None for events, which have none."""
    options = dict(scan.options)
    clicks = options.pop("clicks", None)
    opened = open_batches(scan.path, scan.format, options)
    format = opened.reading.options.get("format")
    if not isinstance(opened, Tables):
        return format, None
    names = list(columns_of(scan.path)) if is_table(scan.path) else opened.column_names()
    if clicks is not None:
        names += first_look(Scan(clicks, scan.format, options))[1] or []
    return format, names
