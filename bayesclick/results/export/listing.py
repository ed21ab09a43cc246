"""Judgments on their way into one format: what it can hold, and the pieces of its lines."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesclick.data.arrays import run_starts
from bayesclick.data.columns import shown
from bayesclick.errors import DataError
from bayesclick.files import replacing

TEXT = pa.large_string()
# Every character that a consumer may split on. Python's `split` and `splitlines` take the most.
SPACE = r"[\p{Z}\x00-\x20\x{85}]"
LINE_BREAK = r"[\x00\n\x0b\x0c\r\x1c-\x1e\x{85}\x{2028}\x{2029}]"


class Listing:
    """The judgments that are still to be written, and an account of the rest.

    Attributes
    ----------
    report
        Counts of what was left out or rewritten, by reason.
    cautions
        What the user must hear of, even without reading the report.
    """

    def __init__(
        self, judgments: pd.DataFrame, path: Path, format: str, by: str, skip_unfit: bool
    ) -> None:
        self.table = pa.Table.from_pandas(judgments).replace_schema_metadata()
        self.path, self.format, self.by, self.skip_unfit = path, format, by, skip_unfit
        self.report: dict[str, int] = dict(judgments.attrs["report"])
        self.cautions: list[str] = []
        self.files = [path]

    def text(self, name: str) -> pa.Array:
        """One column as text."""
        return self.table[name].cast(TEXT).combine_chunks()

    @property
    def starts(self) -> np.ndarray:
        """Each query's first row, and the end of the last."""
        return np.append(run_starts(self.table["qid"].to_numpy()), len(self.table))

    def per_query(self, name: str) -> pa.Array:
        """One column as text, once for each query."""
        return self.table[name].take(self.starts[:-1]).cast(TEXT).combine_chunks()

    def ratings(self, decimals: bool) -> pa.Array:
        """The grades, or the relevance behind them to six digits."""
        if not decimals:
            return self.text("grade")
        return self.table[self.by].cast(pa.float32()).cast(TEXT).combine_chunks()

    def matches(self, name: str, pattern: str) -> pa.Array:
        """Whether each id holds a regular expression."""
        return pc.match_substring_regex(self.text(name), pattern)

    def refuse(self, name: str, unfit: pa.Array, reason: str) -> None:
        """Stop at the ids marked `unfit`, or leave them out if that was asked for."""
        if not unfit.true_count:
            return
        if not self.skip_unfit:
            raise DataError(
                f"The {self.format} format cannot hold a {name} that {reason}, such as "
                f"{shown(self.text(name).filter(unfit)[0])} ({unfit.true_count:,} pairs). "
                "Leave those out with skip_unfit=True, or use format='parquet'."
            )
        self.leave_out(unfit, f"pairs with a {name} that {reason}, left out")

    def leave_out(self, rows: pa.Array, reason: str) -> None:
        """Drop and count the marked rows."""
        self.table, self.report[reason] = self.table.filter(pc.invert(rows)), rows.true_count
        if not len(self.table):
            raise DataError(f"Nothing is left to write: {rows.true_count:,} {reason}.")

    def name_blank_query(self, name: str) -> None:
        """Write `name` for the empty query."""
        queries = self.text("query")
        blank = pc.equal(queries, "")
        if not blank.true_count:
            return
        if not name.strip() or pc.equal(queries, name).true_count:
            raise DataError(f"blank_query= must be text that is no other query, not {name!r}.")
        self.table = self.table.set_column(0, "query", pc.if_else(blank, name, queries))
        self.report[f"pairs with no query, written under {name!r}"] = blank.true_count

    def need_query_text(self) -> None:
        """Name the empty query if the log has no other, and otherwise leave it out."""
        blank = pc.equal(self.text("query"), "")
        if not blank.false_count:
            self.name_blank_query("all")
        elif blank.true_count:
            self.leave_out(blank, "pairs with no query text, left out")
            self.cautions.append(
                f"{blank.true_count:,} pairs have no query text, which {self.format} needs, and "
                "were left out. To keep them, give blank_query= a text."
            )


def joined(*pieces: str | pa.Array) -> pa.Array:
    """Text and columns of text, end to end in each row."""
    return pc.binary_join_element_wise(
        *(pa.scalar(x, TEXT) if isinstance(x, str) else x for x in (*pieces, ""))
    )


def rewritten(text: pa.Array, pattern: str, rewrite: Callable[[str], str]) -> pa.Array:
    """`rewrite` applied to the few values that hold `pattern`."""
    chosen = pc.match_substring_regex(text, pattern)
    values = [rewrite(value) for value in text.filter(chosen).to_pylist()]
    return pc.replace_with_mask(text, chosen, pa.array(values, TEXT))


@contextmanager
def writing(path: Path) -> Iterator[pa.NativeFile]:
    """A stream that replaces `path` once it is whole, compressed if the name says so."""
    if path.suffix.lower() in (".xz", ".gzip", ".zip"):
        raise DataError(f"Cannot write {path}. To compress it, end its name in .gz, .bz2 or .zst.")
    with replacing(path) as draft, pa.output_stream(draft) as stream:
        yield stream


def write_text(stream: pa.NativeFile, pieces: Iterable[str | pa.Array]) -> None:
    """Text and columns of text, one after another."""
    for piece in pieces:
        text = pa.array([piece], TEXT) if isinstance(piece, str) else piece
        whole = pa.LargeListArray.from_arrays([0, len(text)], text)
        stream.write(pc.binary_join(whole, pa.scalar("", TEXT))[0].as_buffer())
