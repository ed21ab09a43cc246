"""Tables whose rows stand alone (a keyword and an ad; one impression), as pages of one result."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bayesclick.data.columns import Roles, RowError, columns_of, find, listed, plain
from bayesclick.data.encoder import RESERVED
from bayesclick.data.log import ClickLog
from bayesclick.data.parsing.features import typed_features
from bayesclick.data.readers.base import ORIGIN
from bayesclick.data.readers.formats import open_batches
from bayesclick.data.readers.source import CHUNK_ROWS, Scan
from bayesclick.data.readers.tables.base import Tables
from bayesclick.errors import DataError

_NO_ROLES = dict.fromkeys(vars(Roles()))
_HINTS = {"query": " Name yours with MF(keyword=...).", "doc": " Name yours with MF(ad=...)."}
_TAKEN, _SUFFIX = (*RESERVED, "query", "doc"), " (field)"


class Cells(ClickLog):
    """A log that was made here, and needs no second reading."""


def feature_name(column: str) -> str:
    """What a table without documents calls a column: `rank` is then a feature like any other."""
    return f"{column}{_SUFFIX}" if plain(column) in _TAKEN else column


def given_name(feature: str) -> str:
    return feature.removesuffix(_SUFFIX)


def cell_logs(
    source: Any,
    roles: dict[str, str],
    categorical: Sequence[str] = (),
    numeric: Sequence[str] = (),
    features: Sequence[str] | None = None,
) -> Iterator[ClickLog]:
    """The chunks of a table, a log, a path (which is streamed), or an iterable of those.

    `roles` names the columns that play `query`, `doc` or `click`. The others are features: all of
    them, unless `features` names some.
    """
    done = 0
    for part in _parts(source):
        first = done
        for log in _Layout(roles, categorical, numeric, features).logs(part):
            yield log.shifted(first)
            done += len(log.rank)
    if not done:
        raise DataError("The log is empty: it gave no rows. If it is an iterator, it is used up.")


def _parts(source: Any) -> Iterator[Any]:
    if isinstance(source, pd.DataFrame | pa.Table | pa.RecordBatch):
        yield from [source] if len(source) else []
    elif isinstance(source, ClickLog | Scan):
        yield source
    elif isinstance(source, str | os.PathLike):
        yield Scan(source, None, {})
    elif isinstance(source, Iterable) and not isinstance(source, bytes | dict | np.ndarray):
        for part in source:
            yield from _parts(part)
    else:
        raise DataError(f"Expected a table or a path, not {type(source).__name__}.")


@dataclass(frozen=True)
class _Layout:
    """What each column of a table is for."""

    roles: dict[str, str]
    categorical: Sequence[str]
    numeric: Sequence[str]
    features: Sequence[str] | None

    def logs(self, part: Any) -> Iterator[ClickLog]:
        if isinstance(part, Scan):
            yield from self._streamed(part)
        elif isinstance(part, ClickLog):
            yield self._of_log(part.placed(0))
        else:
            yield self._of_columns(columns_of(part), len(part))

    def _streamed(self, scan: Scan) -> Iterator[ClickLog]:
        opened = open_batches(scan.path, scan.format, scan.options)
        if not isinstance(opened, Tables) or {"page", "doc"} & {*scan.options}:  # a click log
            yield from map(self._of_log, scan.chunks())
            return
        reading, done = opened.reading, 0
        layout = replace(
            self,
            roles={role: scan.options.get(role) or name for role, name in self.roles.items()},
            categorical=(*self.categorical, *reading.categorical),
            numeric=(*self.numeric, *reading.numeric),
        )
        files = _Files(opened, layout)
        for table in files.chunks():
            with reading.locating(table):
                log = layout._of_columns(files.columns(table), len(table))
            log.report = dict(+reading.report + Counter(log.report))
            reading.report.clear()
            yield log.placed(done)
            done += len(table)
        if not done:
            raise reading.empty("it has no rows")

    def _of_log(self, log: ClickLog) -> ClickLog:
        wanted = {feature_name(name) for name in self.features or ()}
        if "doc" in self.roles or (isinstance(log, Cells) and wanted <= {*log.features}):
            return log
        # A log that was made of these cells has their columns beside its own.
        columns = {given_name(name): x for name, x in columns_of(log.to_pandas()).items()}
        cells = self._of_columns(columns, len(log.rank))
        cells.report = dict(log.report)
        return cells.placed(np.sort(log.source_rows))

    def _of_columns(self, columns: dict[str, Any], rows: int) -> Cells:
        played: dict[str, Any] = {}
        for role, wanted in self.roles.items():
            if role != "click" or find(wanted, list(columns)):
                played[role] = _found(wanted, columns, _HINTS.get(role, ""))
        values = {name: _bare(columns.pop(name)) for name in dict.fromkeys(played.values())}
        frame = pd.DataFrame(values | {" page": np.arange(rows), " doc": 0})
        names: dict[str, Any] = _NO_ROLES | {"page": " page", "doc": " doc"} | played
        log = Cells(frame, **names)
        if self.features is not None:
            columns = {name: columns[_found(name, columns)] for name in self.features}
        log.features = typed_features(columns, rows, self.categorical, self.numeric, log.report)
        if "doc" not in self.roles:
            log.features = log.features.rename(columns=feature_name)
        return log


class _Files(Tables):
    """The rows of some files, which need have no pages."""

    def __init__(self, opened: Tables, layout: _Layout) -> None:
        super().__init__(opened.reading, opened._reader_for, (), tuple(_NO_ROLES))
        # A header is found by the roles' names; `time` is the role that changes no value.
        landmark = {"time": layout.features[0]} if layout.features else {}
        self.reading.roles = Roles(**_NO_ROLES | landmark | layout.roles)
        self.layout = layout

    def chunks(self) -> Iterator[pa.Table]:
        waiting: list[pa.Table] = []
        for table in self.read():
            waiting.append(table)
            if sum(map(len, waiting)) >= CHUNK_ROWS:
                table, waiting = self.concat(waiting), []
                yield table
        if waiting:
            yield self.concat(waiting)

    def columns(self, table: pa.Table) -> dict[str, Any]:
        """A chunk's columns, with types for those that are used and were spelled as text."""
        columns = {name: table[name] for name in table.column_names if name != ORIGIN}
        names, layout = list(columns), self.layout
        wanted = names if layout.features is None else [*layout.features, *layout.roles.values()]
        as_written = {find(name, names) for name in layout.categorical}
        for name in self.reading.spelled & {find(name, names) for name in wanted}:
            columns[name] = self._typed(columns[name], name, name in as_written)
        return columns


def _found(wanted: str, columns: dict[str, Any], hint: str = "") -> str:
    if (name := find(wanted, list(columns))) is None:
        known = listed(list(columns))
        raise DataError(f"There is no column {wanted!r}. The columns are: {known}.{hint}")
    return name


def _bare(column: Any) -> Any:
    """Values without the index that would have to line up."""
    return (column if isinstance(column, pd.Series) else column.to_pandas()).array


def numbers(
    log: ClickLog, name: str, low: float, high: float, whole: bool = False
) -> np.ndarray | None:
    """A feature column that must hold numbers from `low` to `high`; None if there is none."""
    found = find(name, list(log.features))
    if found is None:
        return None
    given = log.features[found]
    plain = given.astype(object) if isinstance(given.dtype, pd.CategoricalDtype) else given
    values = pd.to_numeric(plain, errors="coerce").to_numpy(float, na_value=np.nan)
    bad = ~((values >= low) & (values <= high)) | (whole & (values != values.round()))
    if bad.any():
        row, kind = int(bad.argmax()), "whole number" if whole else "number"
        value = given.iloc[[row]].tolist()[0]
        problem = f"{found!r} is {value!r}. Give a {kind} from {low:,g} to {high:,g}."
        raise RowError(int(log.source_rows[row]), problem)
    return values
