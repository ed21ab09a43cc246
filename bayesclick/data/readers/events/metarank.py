"""Metarank events: rankings, interactions that name them, and item and user metadata."""

import json
from collections.abc import Sequence

from bayesclick.data.columns import listed
from bayesclick.data.readers.base import Reading
from bayesclick.data.readers.database import Connection, scalar
from bayesclick.data.readers.events.base import Loaded, choose_actions, count_each
from bayesclick.data.readers.events.json_events import field_names, load_records, variable
from bayesclick.errors import DataError

_FIELDS = [{"name": "VARCHAR", "value": "VARCHAR"}]
_SHAPE = {
    **dict.fromkeys(("event", "id", "timestamp", "tenant", "user", "session"), "VARCHAR"),
    **dict.fromkeys(("type", "item", "ranking"), "VARCHAR"),
    "fields": _FIELDS,
    "items": [{"id": "VARCHAR", "relevancy": "DOUBLE", "label": "BIGINT", "fields": _FIELDS}],
}
_RECORDS = f"""
SELECT origin, r.timestamp AS stamp, microseconds(r.timestamp) AS moment,
       replace(lower(trim(r.event)), 'metadata', 'item') AS event, r.id,
       coalesce(r.tenant, 'default') AS tenant, r.user AS visitor, r.session,
       lower(trim(coalesce(r.type, ''))) AS action, r.item, r.ranking, r.fields, r.items,
       hash(r.items, r.fields, r.user, r.session) AS content
FROM (SELECT origin, from_json(text, '{json.dumps(_SHAPE)}') AS r FROM block)
"""
# A click often has its ranking's id, so only rankings are compared by id, and with their content.
_PAGES = """
CREATE MACRO field(fields, wanted) AS list_filter(fields, lambda f: f.name = wanted)[1].value;

CREATE TABLE rankings AS
SELECT row_number() OVER (ORDER BY moment, id, tenant, content) AS n, *,
       row_number() OVER (PARTITION BY id ORDER BY moment, tenant, content) AS use
FROM (SELECT tenant, id, moment, content, min(rowid) AS row FROM records
      WHERE event = 'ranking' AND id IS NOT NULL GROUP BY ALL);

CREATE TABLE pages AS
SELECT n, hash(r.tenant) || ':' || r.id AS scope, r.moment, origin,
       CASE WHEN use = 1 THEN r.id ELSE r.id || '#' || use END AS page,
       r.tenant, visitor, session, fields, use
FROM rankings JOIN records AS r ON r.rowid = row;

CREATE TABLE listed AS
SELECT n, item.id AS doc, rank, item.relevancy, item.label, item.fields
FROM (SELECT n, unnest(items) AS item, generate_subscripts(items, 1)::INT AS rank
      FROM rankings JOIN records ON records.rowid = row);
"""
_ACTIONS = """
CREATE TABLE actions AS
SELECT hash(tenant) || ':' || ranking AS scope, moment, item AS doc, NULL::INT AS rank,
       list_contains($clicks, action) AS click, list_contains($satisfying, action) AS satisfied
FROM records WHERE event = 'interaction' AND (click OR satisfied)
"""
_COUNTS = {
    "repeated rankings, counted once": """
        count(id) - (SELECT count(*) FROM rankings) FROM records WHERE event = 'ranking'""",
    "rankings with no id, dropped": "count(*) FROM records WHERE event = 'ranking' AND id IS NULL",
    "rankings that use an id again, kept apart as id#2": "count(*) FROM pages WHERE use > 1",
    "results with no id, dropped": "count(*) FROM listed WHERE doc IS NULL",
    "records that are no Metarank event, dropped": """count(*) FROM records
        WHERE coalesce(event, '') NOT IN ('ranking', 'interaction', 'item', 'user')""",
}


def load(
    connection: Connection,
    reading: Reading,
    click_actions: str | Sequence[str] | None = None,
    satisfied_actions: str | Sequence[str] | None = None,
    query: str | None = "query",
) -> Loaded:
    """Fill the tables of the event join. `query` names the ranking's field with the query."""
    if reading.long_dwell is not None:
        raise DataError("Metarank events hold no dwell time. Use satisfied_actions= instead.")
    load_records(connection, reading, _RECORDS)
    seen = connection.execute(
        "SELECT action, count(*) FROM records WHERE event = 'interaction' GROUP BY ALL"
    ).fetchall()
    clicks, satisfying = choose_actions(dict(seen), reading, click_actions, satisfied_actions)
    connection.execute(_PAGES)
    connection.execute(_ACTIONS, {"clicks": clicks, "satisfying": satisfying})
    count_each(connection, reading, _COUNTS)

    loaded = Loaded({"time": "make_timestamp(pages.moment)"}, empty="it has no ranking with items")
    _add_page_fields(connection, reading, loaded, query)
    for name in ("relevancy", "label"):
        if scalar(connection, f"SELECT count({name}) FROM listed"):
            loaded.add(name, f"shown.{name}")
    for name, key in field_names(
        connection, reading, "SELECT unnest(fields).name FROM listed"
    ).items():
        reading.spelled.add(loaded.add(name, f"field(shown.fields, {key})"))
    joins = [_metadata(connection, reading, loaded, event) for event in ("item", "user")]
    if any(joins):
        kept = "".join(f", {event}s.* EXCLUDE (tenant, subject, since)" for event in joins if event)
        kept += ", items.since IS NULL AS undescribed" if joins[0] else ""
        source = "listed JOIN pages USING (n)" + "".join(_as_of(event) for event in joins if event)
        connection.execute(f"CREATE TABLE shown AS SELECT listed.* {kept} FROM {source}")
    else:
        connection.execute("ALTER TABLE listed RENAME TO shown")
    connection.execute("DELETE FROM shown WHERE doc IS NULL")
    if joins[0]:  # one day's events describe only the items that changed
        reason = "results with no earlier item event, kept without its fields"
        count_each(connection, reading, {reason: "count(*) FROM shown WHERE undescribed"})
    return loaded


def _add_page_fields(
    connection: Connection, reading: Reading, loaded: Loaded, query: str | None
) -> None:
    names = field_names(connection, reading, "SELECT unnest(fields).name FROM pages")
    if query not in (None, "query", *names):
        raise DataError(f"No ranking has a field {query!r}. They have {listed(list(names))}.")
    if query is not None:
        names[query] = variable(connection, query)
    # Looked up here, a field costs one search a page and not one a result.
    columns = {name: f"field_{number}" for number, name in enumerate(names)}
    values = "".join(f", field(fields, {names[name]}) AS {columns[name]}" for name in names)
    connection.execute(
        f"CREATE OR REPLACE TABLE pages AS SELECT * EXCLUDE (fields) {values} FROM pages"
    )
    if query is not None:
        text = columns.pop(query)
        loaded.columns["query"] = f"coalesce({text}, '')"
        blank = f"count(*) FROM pages WHERE {text} IS NULL"
        count_each(connection, reading, {"pages with no query text, kept as the query ''": blank})
    for name, column in (("user", "visitor"), ("session", "session"), ("tenant", "tenant")):
        if scalar(connection, f"SELECT count(*) FROM pages WHERE {column} <> 'default'"):
            loaded.add(name, f"pages.{column}")
    for name, column in columns.items():
        reading.spelled.add(loaded.add(name, column))


def _metadata(connection: Connection, reading: Reading, loaded: Loaded, event: str) -> str | None:
    """Make a table of each item's or user's fields over time, if it has any."""
    source = f"FROM records WHERE event = '{event}'"
    names = field_names(connection, reading, f"SELECT unnest(fields).name {source}")
    if not names:
        return None
    latest = ", ".join(
        f"last_value(field(fields, {key}) IGNORE NULLS) OVER past AS {event}_{number}"
        for number, key in enumerate(names.values())
    )
    connection.execute(f"""
        CREATE TABLE {event}s AS
        SELECT tenant, {"item" if event == "item" else "visitor"} AS subject,
               coalesce(moment, 0) AS since, {latest} {source}
        WINDOW past AS (PARTITION BY tenant, subject ORDER BY since, content
                        ROWS UNBOUNDED PRECEDING)
        QUALIFY lead(since) OVER (PARTITION BY tenant, subject ORDER BY since, content)
                IS DISTINCT FROM since
    """)
    for number, name in enumerate(names):
        reading.spelled.add(loaded.add(name, f"shown.{event}_{number}"))
    return event


def _as_of(event: str) -> str:
    """A page sees the metadata that was known when it was shown, and none from its future."""
    subject = "listed.doc" if event == "item" else "pages.visitor"
    return f"""
        ASOF LEFT JOIN {event}s ON {event}s.tenant = pages.tenant AND {event}s.subject = {subject}
        AND coalesce(pages.moment, 9e18::BIGINT) >= {event}s.since"""
