"""Finding a table's columns, and reading one as ranks or as counts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesclick.errors import DataError

MAX_RANK = 100_000

# Going on without a column that is there under another name would be a silent misreading.
_LOOKALIKES = {
    "query": (
        *("query_id", "queryid", "qid", "query_text", "user_query", "search_query"),
        *("search_term", "keyword", "keywords", "queries"),
    ),
    "rank": ("position", "pos", "ordinal", "ranks", "positions"),
    "click": ("clicks", "clicked", "is_click", "is_clicked"),
}
_NUMBER = re.compile(r"\+?\d+(?:[.,]\d*)?(?:e[+-]?\d+)?")
_TRUE = ("true", "t", "yes", "y")
_FALSE = ("false", "f", "no", "n")


class RowError(DataError):
    """A fault in one row of a table. A reader catches it to name the row's file."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(row, problem)
        self.row, self.problem = int(row), problem

    def __str__(self) -> str:
        return f"Row {self.row} (counting from 0): {self.problem}"


@dataclass(frozen=True)
class Roles:
    """The name of the column that plays each part, or None where none does."""

    page: str | None = "page"
    query: str | None = "query"
    doc: str | None = "doc"
    rank: str | None = "rank"
    click: str | None = "click"
    time: str | None = "time"
    satisfied: str | None = "satisfied"

    def found_in(
        self,
        names: Sequence[str],
        required: Sequence[str] = ("page", "doc"),
        optional: Sequence[str] = (),
    ) -> "Roles":
        """Match the names against a table's, in any letter case.

        A column may be absent if it is `optional`, or has its default name and is not `required`.
        """
        found = {role: name and find(name, names) for role, name in vars(self).items()}
        if self.time == "time" and not found["time"]:
            found["time"] = find("timestamp", names)
        spare = [name for name in names if name not in found.values()]
        for role, wanted in vars(self).items():
            if found[role] or role in optional:
                continue
            if role in required and wanted is None:
                raise DataError(f"A log needs a {role} column, so {role}= cannot be None.")
            if role in required or wanted not in (role, None):
                raise DataError(
                    f"There is no column {wanted!r}. The columns are {listed(names)}. "
                    f"Name the right one with {role}=."
                )
            for name in spare:
                if wanted and plain(name) in _LOOKALIKES.get(role, ()):
                    raise DataError(
                        f"There is no column {role!r}, but there is {name!r}. "
                        f"Pass {role}={name!r} to use it, or {role}=None to go without."
                    )
        return Roles(**found)


def columns_of(frame: pd.DataFrame | pa.Table) -> dict[str, Any]:
    """A table's columns by name. A named index counts as columns."""
    if isinstance(frame, pd.DataFrame):
        pairs = [(str(name), column) for name, column in frame.items()]
        levels = [name for name in frame.index.names if name is not None and name not in frame]
        pairs += [(str(name), pd.Series(frame.index.get_level_values(name))) for name in levels]
    elif isinstance(frame, pa.Table | pa.RecordBatch):
        pairs = list(zip(frame.schema.names, frame.columns, strict=True))
    else:
        raise DataError(
            f"Expected a pandas DataFrame or an Arrow table, not {type(frame).__name__}. "
            "To read a file, use read_log."
        )
    columns = {name: _in_native_byte_order(column) for name, column in pairs}
    if len(columns) < len(pairs):
        for name in columns:
            find(name, [name for name, _ in pairs])  # raises at the repeated name
    return columns


def _in_native_byte_order(column: Any) -> Any:
    kind = getattr(column, "dtype", None)
    swapped = isinstance(kind, np.dtype) and not kind.isnative
    return column.astype(column.dtype.newbyteorder()) if swapped else column


def looks_like_role(name: str) -> bool:
    """Whether a column has one of the other names that a standard column often has."""
    return plain(name) == "timestamp" or any(plain(name) in each for each in _LOOKALIKES.values())


def plain(name: str) -> str:
    """A column's name without its letter case and spacing."""
    return "_".join(str(name).casefold().replace("-", " ").split())


def find(wanted: str, names: Sequence[str]) -> str | None:
    """The column called `wanted`: exactly, or else but for letter case and spacing."""
    matches = [name for name in names if name == str(wanted)]
    matches = matches or [name for name in names if plain(name) == plain(wanted)]
    if len(matches) > 1:
        raise DataError(f"Several columns are called {wanted!r}: {listed(matches)}. Keep one.")
    return matches[0] if matches else None


def listed(values: Sequence[object], most: int = 20) -> str:
    """The first few values, for a message."""
    return ", ".join(map(shown, values[:most])) + (", ..." if len(values) > most else "")


def shown(value: object) -> str:
    """One value, cut to fit in a message."""
    text = repr(value.as_py() if isinstance(value, pa.Scalar) else value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def is_text(column: pa.Array) -> bool:
    """Whether a column holds strings."""
    return column.type in (pa.string(), pa.large_string(), pa.string_view())


def to_arrow(column: pd.Series | pa.ChunkedArray | pa.Array) -> pa.Array:
    """One Arrow array. Python objects of mixed types become text."""
    chunks = to_chunks(column)
    return chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()


def to_chunks(column: pd.Series | pa.ChunkedArray | pa.Array) -> pa.ChunkedArray:
    """As `to_arrow`, but without the copy that joins a column's chunks."""
    if isinstance(column, pd.Series):
        try:
            column = pa.array(column, from_pandas=True)
        except (pa.ArrowException, OverflowError, UnicodeError):
            texts = column.astype(object).map(_object_as_text, na_action="ignore")
            column = pa.array(texts, pa.large_string(), from_pandas=True)
    if column.type == pa.float16():
        column = column.cast(pa.float32())
    if is_text(column):
        column = column.cast(pa.large_string())
    return column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])


def _object_as_text(value: object) -> str:
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    return text.encode(errors="backslashreplace").decode()  # Arrow cannot hold half a character


def decoded(column: pa.Array) -> pa.Array:
    """A column's own values, whether or not it is dictionary-encoded."""
    return to_arrow(column.dictionary_decode()) if pa.types.is_dictionary(column.type) else column


def first_true(flags: pa.Array) -> int:
    """The position of the first true flag, or -1."""
    return pc.index(flags, True).as_py()


def refuse_missing(column: pa.Array, name: str) -> None:
    """Raise at a column's first empty cell."""
    if column.null_count:
        raise RowError(
            first_true(column.is_null()),
            f"column {name!r} is empty ({column.null_count:,} such rows). "
            "Fill the cells, or remove the rows.",
        )


def counts(column: pa.Array, name: str) -> np.ndarray:
    """A column of counts, which may be written as true and false, or yes and no."""
    return _numbers(column, name, "a count. Use 0, 1, 2, ..., true, false, yes or no", words=True)


def flags(column: pa.Array, name: str, least: float | None = None) -> np.ndarray:
    """Whether each count is above 0, or each time reaches `least`. An empty cell means no."""
    column = decoded(column)
    known = np.flatnonzero(column.is_valid().to_numpy(zero_copy_only=False))
    marks = np.zeros(len(column), bool)
    try:
        if least is None:
            marks[known] = counts(column.drop_null(), name) > 0
        else:
            marks[known] = _numbers(column.drop_null(), name, "a dwell time", whole=False) >= least
    except RowError as error:
        raise RowError(known[error.row], error.problem) from None
    return marks


def ranks(column: pa.Array, name: str) -> np.ndarray:
    """A column of ranks as they are written, in a new int32 array."""
    numbers = _numbers(column, name, "a rank. Use whole numbers from 0 or from 1")
    if len(numbers) and numbers.max() > MAX_RANK:
        row = int(np.argmax(numbers > MAX_RANK))
        raise RowError(
            row,
            f"column {name!r} holds {shown(column[row])}, past the deepest rank supported "
            f"({MAX_RANK:,}). Check that the column holds positions on the page.",
        )
    return numbers.astype(np.int32)


def _numbers(
    column: pa.Array, name: str, meaning: str, words: bool = False, whole: bool = True
) -> np.ndarray:
    column = decoded(column)
    refuse_missing(column, name)
    if is_text(column):
        spellings = column.dictionary_encode()
        values = [_spelled_number(text, words) for text in spellings.dictionary.to_pylist()]
        numbers = np.array(values, np.float64)[spellings.indices.to_numpy()]
    elif pa.types.is_decimal(column.type):
        numbers = column.cast(pa.float64()).to_numpy()
    elif pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        numbers = column.to_numpy()
    elif words and pa.types.is_boolean(column.type):
        return column.to_numpy(zero_copy_only=False).view(np.uint8)
    else:
        numbers = np.full(len(column), np.nan)
    wrong = numbers < 0
    if numbers.dtype.kind == "f":
        wrong |= ~np.isfinite(numbers) | (whole & (numbers != np.floor(numbers)))
    if wrong.any():
        row = int(wrong.argmax())
        raise RowError(row, f"column {name!r} holds {shown(column[row])}, which is not {meaning}.")
    return numbers


def _spelled_number(text: str, words: bool) -> float:
    text = text.strip().casefold()
    if words and text in _TRUE + _FALSE:
        return float(text in _TRUE)
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else np.nan
