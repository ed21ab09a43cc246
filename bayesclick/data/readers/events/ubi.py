"""OpenSearch User Behavior Insights: query records and events, joined on ``query_id``."""

import json
from collections.abc import Sequence

from bayesclick.data.columns import listed
from bayesclick.data.parsing.results import rank_base
from bayesclick.data.readers.base import Reading
from bayesclick.data.readers.database import Connection, scalar
from bayesclick.data.readers.events.base import Loaded, choose_actions, count_each, names_of
from bayesclick.data.readers.events.json_events import field_names, load_records
from bayesclick.errors import DataError

_VISITOR = ("client_id", "session_id", "user_id")
_SHAPE = {
    **dict.fromkeys(("application", "action_name", "query_id", "user_query"), "VARCHAR"),
    **dict.fromkeys(("timestamp", *_VISITOR), "VARCHAR"),
    # The hit list, as OpenSearch, its older plugins and Elasticsearch's, and Solr name it.
    **{name: ["VARCHAR"] for name in ("query_response_hit_ids", "query_response_object_ids")},
    "doc_ids": "VARCHAR",
    "query": "VARCHAR",  # the request, whose `from` is the number of results on earlier pages
    "query_attributes": "MAP(VARCHAR, VARCHAR)",
    "event_attributes": {
        "object": {"object_id": "VARCHAR"},
        "position": {"ordinal": "VARCHAR"},
        "dwell_time": "DOUBLE",
    },
}
# Bulk files put a line of instructions before each record.
_RECORDS = f"""
SELECT origin, coalesce(r.application, '') AS application, lower(trim(r.action_name)) AS action,
       nullif(r.query_id, '') AS id, nullif(r.user_query, '') AS query,
       r.timestamp AS stamp, microseconds(r.timestamp) AS moment,
       {", ".join(f"nullif(r.{name}, '') AS {name}" for name in _VISITOR)},
       coalesce(r.query_response_hit_ids, r.query_response_object_ids,
                CASE WHEN r.doc_ids LIKE '[%' THEN try(from_json(r.doc_ids, '["VARCHAR"]'))
                     ELSE regexp_split_to_array(nullif(r.doc_ids, ''), ' *, *') END) AS hit_ids,
       coalesce(CASE WHEN contains(r.query, '"from"') THEN whole(try(r.query::JSON ->> 'from')) END,
                0) AS skipped,
       r.query_attributes AS fields,
       nullif(r.event_attributes.object.object_id, '') AS doc,
       r.event_attributes.dwell_time AS dwell,
       whole(CASE WHEN r.event_attributes.position.ordinal LIKE '{{%'
                  THEN try(r.event_attributes.position.ordinal::JSON ->> 'index')
                  ELSE r.event_attributes.position.ordinal END) AS ordinal
FROM (SELECT origin, from_json(text, '{json.dumps(_SHAPE)}') AS r
      FROM block WHERE NOT regexp_matches(text, '^{{\\s*"(index|create)"\\s*:\\s*{{'))
"""
_MACROS = """
CREATE MACRO words(query) AS regexp_replace(lower(trim(query)), ' +', ' ', 'g');
CREATE MACRO whole(text) AS CASE WHEN try_cast(text AS DOUBLE) = try_cast(text AS INT)
    AND try_cast(text AS INT) BETWEEN 0 AND 1e9 THEN try_cast(text AS INT) END
"""
_PLACED = """list_contains($impressions, action)
    AND id IS NOT NULL AND doc IS NOT NULL AND ordinal IS NOT NULL"""
# Impressions say what was seen, and a hit list only what was sent. So hit lists are used
# - for all of an application's searches, if most of them have no impression, and
# - otherwise for those with none, unless they are so seldom clicked that most went unseen, as
#   happens to the searches that are sent while a user types.
_HIT_LISTS = f"""
CREATE TABLE hit_lists AS
WITH listed AS (SELECT id, min(application) AS application FROM records
                WHERE action IS NULL AND len(hit_ids) > 0 AND id IS NOT NULL GROUP BY id),
searches AS (
    SELECT id, application, id IN (SELECT id FROM records WHERE {_PLACED}) AS tracked,
           id IN (SELECT id FROM records WHERE list_contains($clicks, action) AND id IS NOT NULL)
               AS clicked
    FROM listed)
SELECT id FROM searches
WINDOW app AS (PARTITION BY application)
QUALIFY avg(tracked::INT) OVER app < 0.5 OR NOT tracked
    AND 2 * avg(clicked::INT) FILTER (NOT tracked) OVER app
        >= avg(clicked::INT) FILTER (tracked) OVER app
"""
_RESULTS = f"""
CREATE TABLE results AS
SELECT origin, application, id, query, moment, {", ".join(_VISITOR)}, doc,
       ordinal + 1 - base AS rank
FROM records JOIN bases USING (application) ANTI JOIN hit_lists USING (id) WHERE {_PLACED}
UNION ALL
SELECT * FROM (
    SELECT origin, application, id, query, moment, {", ".join(_VISITOR)},
           unnest(hit_ids) AS doc, (skipped + generate_subscripts(hit_ids, 1))::INT
    FROM records SEMI JOIN hit_lists USING (id) WHERE action IS NULL)
WHERE doc IS NOT NULL
"""
# An id that is used again keeps the text under which most of its results were shown.
_PAGES = f"""
CREATE TABLE pages AS
WITH texts AS (
    SELECT id, query, count(*) AS size, min(moment) AS moment, min(origin) AS origin,
           min(application) AS application, {", ".join(f"min({n}) AS {n}" for n in _VISITOR)}
    FROM results GROUP BY id, query),
searches AS (
    SELECT * REPLACE (min(moment) OVER (PARTITION BY id) AS moment) FROM texts
    QUALIFY row_number() OVER (PARTITION BY id ORDER BY query IS NULL, size DESC, query) = 1),
requests AS (
    SELECT id, records.query, fields, records.client_id
    FROM records JOIN searches USING (id) WHERE action IS NULL
    QUALIFY row_number() OVER (PARTITION BY id ORDER BY
        coalesce(records.query = searches.query, false) DESC, records.query IS NULL,
        coalesce(len(hit_ids), 0) DESC, records.moment DESC, records.query, fields::VARCHAR) = 1)
SELECT row_number() OVER (ORDER BY moment, id) AS n, id AS scope, moment, origin, id AS page,
       coalesce(searches.query, requests.query, '') AS query,
       nullif(application, '') AS application,
       coalesce(searches.client_id, requests.client_id) AS client_id, session_id, user_id, fields,
       requests.id IS NOT NULL AS requested
FROM searches LEFT JOIN requests USING (id);

CREATE TABLE shown AS
SELECT n, doc, rank, results.moment AS seen, results.origin
FROM results JOIN pages ON id = scope
WHERE coalesce(results.query = pages.query, true) OR words(results.query) = words(pages.query)
"""
_ACTIONS = """
CREATE TABLE actions AS
SELECT id AS scope, moment, doc, ordinal + 1 - base AS rank,
       list_contains($clicks, action) AS click,
       list_contains($satisfying, action) OR coalesce(dwell >= $dwell, false) AS satisfied
FROM records LEFT JOIN bases USING (application) WHERE action IS NOT NULL AND (click OR satisfied)
"""
_COUNTS = {
    "query ids with no impression, left out": """count(DISTINCT id) FROM records
        ANTI JOIN pages ON id = scope WHERE action IS NULL""",
    "further query records of one id, not used": """count(*) - count(DISTINCT (id, skipped))
        FROM records WHERE action IS NULL AND id IS NOT NULL""",
    "records with no action and no query id, dropped": """count(*) FROM records
        WHERE action IS NULL AND id IS NULL""",
    "pages with no query record": "count(*) FROM pages WHERE NOT requested",
    "pages with no query text, kept as the query ''": "count(*) FROM pages WHERE query = ''",
    "pages taken from hit lists, for want of impressions": "count(*) FROM hit_lists",
    "impressions under a second query text of one id, dropped": """
        (SELECT count(*) FROM results) - (SELECT count(*) FROM shown)""",
}


def load(
    connection: Connection,
    reading: Reading,
    click_actions: str | Sequence[str] | None = None,
    satisfied_actions: str | Sequence[str] | None = None,
    impression_actions: str | Sequence[str] = "impression",
    application: str | None = None,
) -> Loaded:
    """Fill the tables of the event join. A page is one ``query_id``."""
    connection.execute(_MACROS)
    load_records(connection, reading, _RECORDS)
    if application is not None:
        _keep_application(connection, reading, application)
    seen = dict(connection.execute("SELECT action, count(*) FROM records GROUP BY ALL").fetchall())
    impressions = names_of(impression_actions)
    others = {name: count for name, count in seen.items() if name not in (None, *impressions)}
    clicks, satisfying = choose_actions(others, reading, click_actions, satisfied_actions)

    shared = {"impressions": impressions}
    first_rank = _create_bases(connection, reading, impressions)
    connection.execute(_HIT_LISTS, {**shared, "clicks": clicks})
    connection.execute(_RESULTS, shared)
    connection.execute(_PAGES)
    dwell = reading.long_dwell
    connection.execute(_ACTIONS, {"clicks": clicks, "satisfying": satisfying, "dwell": dwell})
    count_each(connection, reading, _COUNTS)
    placed, replaced = connection.execute(
        f"SELECT count(*), count(*) FILTER (id IN (FROM hit_lists)) FROM records WHERE {_PLACED}",
        shared,
    ).fetchall()[0]
    logged = sum(seen.get(name, 0) for name in set(impressions))
    reading.report["impressions with no query id, document or ordinal, dropped"] += logged - placed
    reading.report["impressions of searches read from their hit lists, not used"] += replaced

    loaded = Loaded(
        {"query": "pages.query", "time": "make_timestamp(pages.moment)"},
        has_satisfaction=dwell is not None,
        first_rank=first_rank,
        repeats="replace",
        unmatched_documents=(
            "The likely cause is that the searches name no object_id_field, so the plugin logs "
            "Lucene's document numbers. Set it to the field that the clicks' object_id holds"
        ),
        origin="shown.origin",
        empty=(
            f"no event with the action {listed(impressions)} has a query id, a document and an "
            f"ordinal, and no query has a hit list. Its other actions are "
            f"{listed(sorted(others)) or 'none'}; name those that are impressions with "
            "impression_actions="
        ),
    )
    for name in ("application", *_VISITOR):
        if scalar(connection, f"SELECT count({name}) FROM pages"):
            loaded.add(name, f"pages.{name}")
    # Every visitor has a client id, and only those who signed in have a user id.
    loaded.roles["user"] = "client_id" if "client_id" in loaded.columns else "user_id"
    loaded.roles["session"] = "session_id"
    names = field_names(connection, reading, "SELECT unnest(map_keys(fields)) FROM pages")
    for name, key in names.items():
        reading.spelled.add(loaded.add(name, f"pages.fields[{key}]"))
    return loaded


def _create_bases(connection: Connection, reading: Reading, impressions: list[str]) -> int | None:
    """Fill ``bases(application, base)``, since the schema fixes no base for ordinals.

    Returns the base, if all applications have the same.
    """
    tops = connection.execute(
        "SELECT application, count(*) FILTER (ordinal = 0), count(*) FILTER (ordinal = 1) "
        "FROM records WHERE list_contains(?, action) AND ordinal IS NOT NULL GROUP BY ALL",
        [impressions],
    ).fetchall()
    given = reading.first_rank
    bases = {name: rank_base(*counts) if given is None else given for name, *counts in tops}
    connection.execute(
        "CREATE TABLE bases (application, base) AS SELECT unnest(?::VARCHAR[]), unnest(?::INT[])",
        [list(bases), list(bases.values())],
    )
    return next(iter(bases.values())) if len(set(bases.values())) == 1 else None


def _keep_application(connection: Connection, reading: Reading, application: str) -> None:
    found = scalar(connection, "SELECT list(DISTINCT application) FROM records") or []
    if application not in found:
        raise DataError(f"No record is from {application!r}. There are {listed(sorted(found))}.")
    reading.report["records of other applications, left out"] += scalar(
        connection, "DELETE FROM records WHERE application <> ?", application
    )
