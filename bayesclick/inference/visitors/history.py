"""Features of a page that come from the earlier pages of its session.

For a page that follows n pages with c clicks in all,

    session_clicks = log((c + m) / (n + 1) / m)
    session_place  = min(n, 3) / 3

where m is a typical page's clicks. `seen_before` is 1 for a document that one of those pages
showed, and `clicked_before` is 1 for one that was clicked there.
"""

import numpy as np
import pandas as pd

from bayesclick.data.arrays import run_starts, unique_inverse
from bayesclick.data.log import ClickLog

HISTORY = ("session_clicks", "session_place", "seen_before", "clicked_before")

# An id with more pages than this is shared by many people, or is a program's. Its later pages get
# no history. Its earlier pages keep theirs, since a page's features cannot depend on what follows.
LONGEST_SESSION = 50
_TYPICAL_CLICKS = 0.5
_LAST_PLACE = 3


def session_history(log: ClickLog) -> dict[str, np.ndarray]:
    """The `HISTORY` columns, as float32 in the log's sorted row order.

    All are 0 on a session's first page and on a page with no session. Without clicks, so are
    `session_clicks` and `clicked_before`. Only the pages of `log` are read.
    """
    columns = {name: np.zeros(len(log.rank), np.float32) for name in HISTORY}
    sessions = None if log.lone_results else _sessions(log)
    if sessions is None or not sessions.any():
        return columns
    pages = in_time_order(log)
    pages = pages[sessions[pages] != 0]
    session = pd.factorize(sessions[pages])[0]
    grouped = np.argsort(session, kind="stable")
    pages, session = pages[grouped], session[grouped]
    first = run_starts(session)[session]
    earlier = np.arange(len(pages)) - first
    counted = earlier < LONGEST_SESSION
    lengths = np.diff(log.starts)

    def by_row(values: np.ndarray) -> np.ndarray:
        by_page = np.zeros(len(log), values.dtype)
        by_page[pages[counted]] = values[counted]
        return by_page.repeat(lengths)

    rows = np.flatnonzero(by_row(counted))
    place = by_row(earlier.astype(np.int16))[rows]
    docs, doc = unique_inverse(by_row(session)[rows] * len(log.doc.values) + log.doc.codes[rows])

    def after_first(marked: np.ndarray | slice) -> np.ndarray:
        """Whether an earlier page of each row's session has its document in a `marked` row."""
        first_place = np.full(len(docs), LONGEST_SESSION, place.dtype)
        np.minimum.at(first_place, doc[marked], place[marked])
        return first_place[doc] < place

    columns["session_place"][rows] = place.clip(max=_LAST_PLACE) / _LAST_PLACE
    columns["seen_before"][rows] = after_first(slice(None))
    if log.click is not None:
        clicks = np.add.reduceat(log.click, log.starts[:-1], dtype=np.int64)[pages]
        before = clicks.cumsum() - clicks
        smoothed = (before - before[first] + _TYPICAL_CLICKS) / (earlier + 1)
        columns["session_clicks"][:] = by_row(np.log(smoothed / _TYPICAL_CLICKS))
        columns["clicked_before"][rows] = after_first(log.click[rows])
    return columns


def in_time_order(log: ClickLog) -> np.ndarray:
    """The pages from first to last. Ties, and pages with no time, follow the page before them."""
    times = log.times()
    if times is None:
        return np.arange(len(log))
    return np.argsort(pd.Series(times).ffill().fillna(-np.inf).to_numpy(), kind="stable")


def _sessions(log: ClickLog) -> np.ndarray | None:
    """Each page's session, or 0. Some sites number each user's sessions from 1."""
    sessions, users = log.sessions(), log.users()
    if sessions is None or users is None:
        return sessions
    return np.where(sessions == 0, sessions, pd.util.hash_array(sessions) ^ users)
