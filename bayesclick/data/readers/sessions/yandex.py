"""Yandex's relevance prediction log: a click names its session and its URL, but no page."""

from bayesclick.data.readers.base import Reading
from bayesclick.data.readers.database import Connection
from bayesclick.data.readers.events.base import Loaded
from bayesclick.data.readers.sessions.base import create_actions, load_lines

_COLUMNS = "cells[4] AS doc, cells[5] AS region, cells[6:] AS docs"
_VALID = """passed IS NOT NULL AND NOT list_contains(cells, '')
    AND (kind = 'Q' AND len(cells) >= 5 OR kind = 'C' AND len(cells) = 4)"""
_EXPECTED = (
    "a query line (session, time, Q, query, region, URLs) or a click (session, time, C, URL)"
)
_PAGES = """
CREATE TABLE pages AS
SELECT origin AS n, session AS scope, origin AS moment, origin,
       row_number() OVER (ORDER BY origin) - 1 AS page, doc AS query, region, passed
FROM lines WHERE kind = 'Q';

CREATE TABLE shown AS
SELECT origin AS n, unnest(docs) AS doc, generate_subscripts(docs, 1)::INT AS rank
FROM lines WHERE kind = 'Q';
"""


def load(connection: Connection, reading: Reading, region: bool = False) -> Loaded:
    """Fill the tables of the event join. With `region`, a query is ``query_region``."""
    load_lines(connection, reading, _COLUMNS, _VALID, _EXPECTED)
    connection.execute(_PAGES)
    dwell = reading.long_dwell
    create_actions(connection, "session", dwell)
    reading.spelled.update(["query", "doc", "session"])
    columns = {
        "query": "query || '_' || region" if region else "query",
        "session": "pages.scope",
        "region": "region",
        "time_passed": "passed",
    }
    return Loaded(
        columns, clicks_follow_pages=True, has_satisfaction=dwell is not None, has_page_ids=False
    )
