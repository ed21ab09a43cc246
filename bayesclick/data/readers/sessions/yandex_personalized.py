"""Yandex's personalised web search log: a click names its session and its page."""

from bayesclick.data.readers.base import Reading
from bayesclick.data.readers.database import Connection
from bayesclick.data.readers.events.base import Loaded, count_each
from bayesclick.data.readers.sessions.base import create_actions, load_lines

_CONTEST_LONG_DWELL = 400

# The fourth and fifth cells mean something else on each kind of line.
_COLUMNS = "cells[3] AS day, cells[4] AS serp, cells[5] AS doc, cells[7:] AS results"
_VALID = """CASE kind
    WHEN 'M' THEN len(cells) = 4 AND try_cast(day AS INT) IS NOT NULL
    WHEN 'C' THEN len(cells) = 5 AND passed IS NOT NULL
    ELSE kind IN ('Q', 'T') AND passed IS NOT NULL
         AND regexp_full_match(text, '(?:[^\t]+\t){5}[^\t]*(?:\t[^\t,]+,[^\t,]+)*') END"""
_EXPECTED = (
    "a session line (session, M, day, user), a query line (session, time, Q or T, page, query, "
    "terms, and URL,domain pairs) or a click (session, time, C, page, URL)"
)
_PAGES = """
CREATE TABLE pages AS
SELECT q.origin AS n, q.session || ':' || q.serp AS scope, q.origin AS moment, q.origin,
       row_number() OVER (ORDER BY q.origin) - 1 AS page, q.doc AS query, q.session, q.passed,
       m.day::INT AS day, m.serp AS visitor
FROM (FROM lines WHERE kind = 'Q') AS q
ASOF LEFT JOIN (FROM lines WHERE kind = 'M') AS m ON q.session = m.session AND q.origin >= m.origin;

CREATE TABLE shown AS
SELECT n, result[:strpos(result, ',') - 1] AS doc, rank, result[strpos(result, ',') + 1:] AS domain
FROM (SELECT origin AS n, unnest(results) AS result, generate_subscripts(results, 1)::INT AS rank
      FROM lines WHERE kind = 'Q');
"""
_COUNTS = {
    "test pages, whose clicks are withheld, left out": "count(*) FROM lines WHERE kind = 'T'",
    "pages with no session line, kept with no day": "count(*) FROM pages WHERE day IS NULL",
}


def load(connection: Connection, reading: Reading) -> Loaded:
    """Fill the tables of the event join. A long dwell is the contest's, unless the user set one."""
    load_lines(connection, reading, _COLUMNS, _VALID, _EXPECTED)
    connection.execute(_PAGES)
    dwell = reading.long_dwell
    create_actions(
        connection, "session || ':' || serp", _CONTEST_LONG_DWELL if dwell is None else dwell
    )
    count_each(connection, reading, _COUNTS)
    reading.spelled.update(["query", "doc", "session", "user", "domain"])
    columns = {name: name for name in ("query", "session", "day", "domain")}
    columns |= {"user": "visitor", "time_passed": "passed"}
    roles = {"time": "day", "user": "user", "session": "session"}
    return Loaded(
        columns, roles, has_page_ids=False, clicks_follow_pages=True, has_satisfaction=True
    )
