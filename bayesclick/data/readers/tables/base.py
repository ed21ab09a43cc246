"""Tables in one file or many, as batches with the same columns and one row a result."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesclick.data.columns import (
    Roles,
    RowError,
    columns_of,
    decoded,
    find,
    is_text,
    listed,
    looks_like_role,
    plain,
    to_arrow,
)
from bayesclick.data.parsing.lists import column_for, explode, holds_lists, is_list
from bayesclick.data.parsing.spelling import exact_integers
from bayesclick.data.readers.base import FILE_SHIFT, ORIGIN, Batches, Reading
from bayesclick.data.readers.tables import delimited
from bayesclick.errors import DataError

Choose = Callable[[list[str]], list[str]]
FileReader = Callable[[Any, Reading, Choose], Iterator[pa.Table]]


def read_frame(frame: Any, reading: Reading, choose: Choose) -> Iterator[pa.Table]:
    """A table that is already in memory, with rows numbered from 0."""
    columns = {name: to_arrow(column) for name, column in columns_of(frame).items()}
    yield pa.table({**columns, ORIGIN: np.arange(len(frame))})


class Tables(Batches):
    """The rows of every file, each read by the reader that `reader_for` gives."""

    def __init__(
        self,
        reading: Reading,
        reader_for: Callable[[Path | pd.DataFrame], FileReader],
        required: tuple[str, ...] = ("page", "doc"),
        optional: tuple[str, ...] = (),
    ) -> None:
        self._optional = optional
        self.reading, self._reader_for, self._required = reading, reader_for, required
        self._found_before = Counter(reading.report)
        self._had_lists = False
        self._unread: list[str] = []  # the file's other columns, for the messages that list them

    def read(self, keys_only: bool = False) -> Iterator[pa.Table]:
        """One pass over the files."""
        self.reading.report = Counter(self._found_before)
        self._names: set[str] = set()
        self._pages = 0
        for number, (name, file) in enumerate(self.reading.files.items()):
            reader = self._reader_for(file)
            is_csv = getattr(reader, "func", reader) is delimited.read
            rows, self._unread = 0, []
            for table in reader(file, self.reading, self._keys if keys_only else self._chosen):
                origin = pc.add(table[ORIGIN], number << FILE_SHIFT) if number else table[ORIGIN]
                table = table.set_column(table.num_columns - 1, ORIGIN, origin)
                try:
                    table = self._standard(table, _partitions(name), is_csv, keys_only)
                except RowError as error:
                    where = self.reading.locate(origin[error.row].as_py())
                    raise DataError(f"{where}: {error.problem}") from None
                except DataError as error:
                    raise DataError(
                        f"{file if isinstance(file, Path) else name}: {error}"
                    ) from None
                rows += len(table)
                if len(table):
                    yield table
            self.reading.report["files with no rows"] += not rows

    def _chosen(self, names: list[str]) -> list[str]:
        """The columns to read. Without the documents, all are: a list of records may hold them."""
        roles = self.reading.roles
        if self.reading.features is None or not column_for("doc", roles, names):
            return names
        kept = {column_for(role, roles, names) for role in vars(roles)}
        kept.update(self.wanted_features(names))
        records = {name.partition(".")[0] for name in self.reading.features}
        kept.update(records, [name for name in names if looks_like_role(name)])
        self._unread = [name for name in names if name not in kept]
        return [name for name in names if name in kept]

    def _keys(self, names: list[str]) -> list[str]:
        page, rank = (column_for(role, self.reading.roles, names) for role in ("page", "rank"))
        if page is None or (rank is None and self.roles.rank) or self._had_lists:
            return names
        return [name for name in names if name in (page, rank)]

    def _standard(
        self, table: pa.Table, partitions: dict[str, str], is_csv: bool, keys_only: bool
    ) -> pa.Table:
        columns = _flattened(columns_of(table))
        for key, value in partitions.items():
            if not find(key, list(columns)):
                columns[key] = pa.repeat(pa.scalar(value, pa.large_string()), len(table))
        if holds_lists(columns, self.reading.roles):
            self._had_lists = True
            columns, _ = explode(columns, self.reading.roles, self._pages, self.reading.report)
            self._pages += len(table)
        origin = columns.pop(ORIGIN)
        if keys_only:
            keys = [name for name in (self.roles.page, self.roles.rank) if name]
            wanted = Roles(self.roles.page, None, None, self.roles.rank, None, None, None)
            found = wanted.found_in(list(columns), ("page", "rank")[: len(keys)])
            names = dict(zip([found.page, found.rank], keys, strict=False))
        else:
            names = self._matched(list(columns))  # type: ignore[assignment]
        standard = {}
        for own, name in names.items():
            column = columns[str(own)]
            if is_csv or own in partitions:
                self.reading.spelled.add(name)
                column = self._early_ids(column, name)
            if pa.types.is_nested(column.type) and name not in vars(self.roles).values():
                self.reading.report[
                    f"column left out because it is not one value a result: {name}"
                ] = 1
            else:
                standard[name] = _plain_values(column)
        return pa.table({**standard, ORIGIN: origin})

    def _matched(self, names: list[str]) -> dict[str, str]:
        """Each column to keep, and its name in the first file that had it."""
        offered = list(dict.fromkeys([*names, *self._unread]))
        found = self.reading.roles.found_in(offered, self._required, self._optional)
        if not self._names:
            self.roles = found
            for name in self.reading.features or ():
                if not find(name, names):
                    raise DataError(f"features= names {name!r}. The columns are {listed(offered)}.")
        matched = {}
        for role, own in vars(found).items():
            first = getattr(self.roles, role)
            if own and first:
                matched[own] = first
            elif own != first and role not in ("time", "satisfied"):
                raise DataError(
                    f"Column {own or first!r} is in some of the log's files or records and not in "
                    f"others. Give them all the same columns, or pass {role}=None."
                )
            elif own:
                self.roles = Roles(**{**vars(self.roles), role: own})
                matched[own] = own
        spelling = {plain(name): name for name in sorted(self._names)}
        for own in self.wanted_features([name for name in names if name not in matched]):
            earlier = spelling.get(plain(own), own)
            matched[own] = own if earlier in names else earlier
        self._names.update(matched.values())
        return {name: matched[name] for name in names if name in matched}

    def _early_ids(self, column: Any, name: str) -> Any:
        """Integers take less room than their text, and turn back into it if a later batch must."""
        roles = self.roles
        if name not in (roles.page, roles.query, roles.doc, roles.rank, roles.click):
            return column
        if name == roles.query and column.null_count:
            self.reading.report["rows with an empty query, kept as the query ''"] += (
                column.null_count
            )
            return column.fill_null("")
        integers = exact_integers(column)
        return column if integers is None else integers


def _partitions(name: str) -> dict[str, str]:
    """The columns that folders such as ``date=2024-01-31`` stand for."""
    folders = [folder.partition("=") for folder in name.split("/")[:-1]]
    return {key: unquote(value) for key, equals, value in folders if key and equals}


def _flattened(columns: dict[str, Any]) -> dict[str, Any]:
    """A record's fields become columns ``record.field``, and those of a list of records, lists."""
    flat = {}
    for name, column in columns.items():
        kind = column.type
        if pa.types.is_struct(kind):
            names = [f"{name}.{field.name}" for field in kind]
            flat.update(_flattened(dict(zip(names, column.flatten(), strict=True))))
        elif is_list(kind) and pa.types.is_struct(kind.value_type):
            lists = to_arrow(column)
            lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
            offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
            for field, values in zip(kind.value_type, lists.flatten().flatten(), strict=True):
                taken = field.name in columns or field.name in flat
                own = f"{name}.{field.name}" if taken else field.name
                flat[own] = pa.LargeListArray.from_arrays(offsets, values)
        else:
            flat[name] = column
    return flat


def _plain_values(column: Any) -> Any:
    """One type for text, and no dictionaries, but for floats, which one marks as categories."""
    if pa.types.is_dictionary(column.type) and not pa.types.is_floating(column.type.value_type):
        column = decoded(to_arrow(column))
    if column.null_count == len(column):
        return pa.nulls(len(column))
    return column.cast(pa.large_string()) if is_text(column) else column
