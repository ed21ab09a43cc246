"""Two plain tables, impressions and clicks, which share a page id and a document or a rank."""

import numpy as np
import pyarrow as pa

from bayesclick.data.columns import decoded, listed, to_arrow
from bayesclick.data.ids import comparable
from bayesclick.data.numbers import counts, flags, ranks
from bayesclick.data.parsing.queries import named_as_ids
from bayesclick.data.parsing.results import rank_base
from bayesclick.data.parsing.spelling import spelled_ids
from bayesclick.data.readers.base import ORIGIN, Reading
from bayesclick.data.readers.database import Connection, as_block, scalar
from bayesclick.data.readers.events.base import Loaded
from bayesclick.data.readers.survey import survey
from bayesclick.data.readers.tables.base import Tables
from bayesclick.errors import DataError

_PAGES = """
CREATE TABLE pages AS
SELECT min(origin) AS n, page AS scope, NULL::BIGINT AS moment, min(origin) AS origin, page
FROM impressions GROUP BY page;

CREATE TABLE shown AS
SELECT n, {rank} AS rank, i.origin AS seen, i.* EXCLUDE (page, rank)
FROM impressions AS i JOIN pages ON i.page = scope;

DROP TABLE impressions;

CREATE TABLE actions AS
SELECT c.page AS scope, NULL::BIGINT AS moment, {doc} AS doc, c.rank + {shift} AS rank,
       click, satisfied
FROM clicks AS c {documents} WHERE click OR satisfied;
"""
# A click's "7" meets the integer 7, and its "007" meets nothing.
_AS_INTEGERS = """ALTER TABLE clicks ALTER {0} TYPE BIGINT
    USING CASE WHEN try_cast({0} AS BIGINT)::TEXT = {0} THEN try_cast({0} AS BIGINT) END"""
_DOCUMENTS = """LEFT JOIN (SELECT DISTINCT scope, rank, doc FROM shown JOIN pages USING (n)) AS s
    ON c.page = s.scope AND c.rank + {shift} = s.rank"""


def load(connection: Connection, reading: Reading, impressions: Tables, clicks: Tables) -> Loaded:
    """Fill the tables of the event join. Each row of `clicks` is a click, unless it counts 0."""
    integers, features = _load_impressions(connection, impressions)
    if len(reading.files) > 1:
        _refuse_unlike_files(impressions)
    _load_clicks(connection, clicks)
    for role in (role for role in integers if integers[role]):
        connection.execute(_AS_INTEGERS.format(role))
    by_rank = hasattr(clicks, "roles") and not clicks.roles.doc
    if by_rank and not (clicks.roles.rank and impressions.roles.rank):
        raise DataError(
            f"The clicks need a column {reading.roles.doc!r}, or both tables a column of ranks."
        )
    base = reading.first_rank
    if base is None:
        tops = "[count(*) FILTER (rank = 0), count(*) FILTER (rank = 1)]"
        base = rank_base(*scalar(connection, f"SELECT {tops} FROM impressions"))
    in_order = "row_number() OVER (PARTITION BY n ORDER BY i.origin)"
    connection.execute(
        _PAGES.format(
            rank=f"rank + {1 - base}" if impressions.roles.rank else in_order,
            shift=1 - base,
            doc="s.doc" if by_rank else "c.doc",
            documents=_DOCUMENTS.format(shift=1 - base) if by_rank else "",
        )
    )
    reading.report += impressions.reading.report + clicks.reading.report
    reading.usual_decimal = impressions.reading.usual_decimal
    loaded = _described(features, impressions, reading)
    loaded.has_satisfaction = hasattr(clicks, "roles") and bool(clicks.roles.satisfied)
    loaded.first_rank = base if impressions.roles.rank else None
    return loaded


def _refuse_unlike_files(impressions: Tables) -> None:
    found = survey(impressions)
    if found.reused_ids or found.bases is not None:
        fault = "Page ids start again" if found.reused_ids else "Ranks count from 0 and from 1"
        raise DataError(
            f"{fault} in the files of impressions, {listed(list(impressions.reading.files), 3)}, "
            "so a click cannot name its result. Read each day's impressions with that day's clicks."
        )


def _described(features: dict[str, str], impressions: Tables, reading: Reading) -> Loaded:
    """The impressions' other columns, under the names that they have in the joined log."""
    loaded = Loaded(repeats="drop", origin="shown.origin", roles={})
    for name, column in features.items():
        own = name
        if name == impressions.roles.query:
            own = "query"
            loaded.columns[own] = column
            if reading.fold_queries is None and named_as_ids(name):
                reading.fold_queries = False
        elif name == impressions.roles.time and name == "time":
            loaded.columns[own] = column
        else:
            own = loaded.add(name, column)
        for role in ("time", "user", "session"):
            if name == getattr(impressions.roles, role):
                loaded.roles[role] = own
        if name in impressions.reading.spelled:
            reading.spelled.add(own)
    return loaded


def _keys(tables: Tables, table: pa.Table) -> dict[str, pa.Array]:
    """The columns that the tables are joined on, with ids as integers or text."""
    keys = {"origin": to_arrow(table[ORIGIN])}
    for role in ("page", "doc"):
        name = getattr(tables.roles, role)
        ids = pa.nulls(len(table))
        if name in tables.reading.spelled:
            ids = comparable(to_arrow(spelled_ids(table[name], name, is_query=False)), name)
        elif name:
            ids = comparable(to_arrow(table[name]), name)
        keys[role] = decoded(ids)
    rank = tables.roles.rank
    keys["rank"] = pa.nulls(len(table), pa.int32())
    if rank:
        keys["rank"] = pa.array(ranks(to_arrow(table[rank]), rank))
    return keys


def _load_impressions(
    connection: Connection, tables: Tables
) -> tuple[dict[str, bool], dict[str, str]]:
    """Whether the page and document ids are integers, and the SQL name of each other column."""
    connection.execute("CREATE TABLE impressions (origin INT8, page INT8, doc INT8, rank INT)")
    features: dict[str, str] = {}
    integers, schema = {"page": True, "doc": True}, None
    for table in tables.read():
        with tables.reading.locating(table):
            keys = _keys(tables, table)
        for role in integers:
            if integers[role] and not pa.types.is_integer(keys[role].type):
                integers[role] = False
                connection.execute(f"ALTER TABLE impressions ALTER {role} TYPE TEXT")
        used = (tables.roles.page, tables.roles.doc, tables.roles.rank, ORIGIN)
        others = table.select([name for name in table.column_names if name not in used])
        # The database needs one type a column: the one that holds every batch so far.
        schema = others[:0] if schema is None else tables.concat([schema, others[:0]])
        for name in others.column_names:
            features.setdefault(name, f"feature_{len(features)}")
        as_block(
            connection, pa.table({features[name]: schema[name] for name in features} | {"_": []})
        )
        stored = dict(row[:2] for row in connection.execute("DESCRIBE impressions").fetchall())
        for column, kind, *_ in connection.execute("DESCRIBE block").fetchall()[:-1]:
            kind = "VARCHAR" if "NULL" in kind else kind
            if column not in stored:
                connection.execute(f"ALTER TABLE impressions ADD {column} {kind}")
            elif stored[column] != kind:
                connection.execute(f"ALTER TABLE impressions ALTER {column} TYPE {kind}")
        as_block(connection, pa.table(keys | {features[n]: others[n] for n in others.column_names}))
        connection.execute("INSERT INTO impressions BY NAME FROM block")
    if schema is None:
        raise tables.reading.empty()
    return integers, features


def _load_clicks(connection: Connection, tables: Tables) -> None:
    connection.execute("""CREATE TABLE clicks
        (origin BIGINT, page TEXT, doc TEXT, rank INT, click BOOL, satisfied BOOL)""")
    for table in tables.read():
        roles, reading = tables.roles, tables.reading
        if reading.long_dwell is not None and not roles.satisfied:
            raise DataError("long_dwell= needs the column of dwell times. Name it with satisfied=.")
        click, satisfied = np.ones(len(table), bool), np.zeros(len(table), bool)
        with reading.locating(table):
            keys = _keys(tables, table)
            if roles.click:
                click = counts(to_arrow(table[roles.click]), roles.click) > 0
            if roles.satisfied:
                column = to_arrow(table[roles.satisfied])
                satisfied = flags(column, roles.satisfied, reading.long_dwell)
        as_block(connection, pa.table({**keys, "click": click, "satisfied": satisfied}))
        connection.execute("INSERT INTO clicks BY NAME FROM block")
