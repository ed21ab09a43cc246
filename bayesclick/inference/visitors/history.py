"""Features of a page that come from the earlier pages of its session.

For a page that follows n pages with c clicks in all,

    session_clicks = log((c + m) / (n + 1) / m)
    session_place  = min(n, 3) / 3

where m is a typical page's clicks. `seen_before` is 1 for a document that one of those pages
showed, and `clicked_before` is 1 for one that was clicked there.
"""

from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd

from bayesclick.data.arrays import ranges, run_starts, unique_inverse
from bayesclick.data.ids import stable_hashes
from bayesclick.data.log import ClickLog

T = TypeVar("T")

HISTORY = ("session_clicks", "session_place", "seen_before", "clicked_before")

# An id with more pages than this is shared by many people, or is a program's. Its later pages get
# no history. Its earlier pages keep theirs, since a page's features cannot depend on what follows.
LONGEST_SESSION = 50
_TYPICAL_CLICKS = 0.5
_LAST_PLACE = 3


class _Pages(NamedTuple):
    """Each page's session, turn in time and length, and each row's document and click."""

    sessions: np.ndarray
    turns: np.ndarray
    lengths: np.ndarray
    docs: np.ndarray
    clicks: np.ndarray

    def take(self, pages: np.ndarray) -> "_Pages":
        stops = self.lengths.cumsum()[pages]
        rows = ranges(stops - self.lengths[pages], stops)
        return _Pages(
            self.sessions[pages],
            self.turns[pages],
            self.lengths[pages],
            self.docs[rows],
            self.clicks[rows],
        )


def session_history(log: ClickLog) -> dict[str, np.ndarray]:
    """The `HISTORY` columns, as float32 in the log's sorted row order.

    All are 0 on a session's first page and on a page with no session. Without clicks, so are
    `session_clicks` and `clicked_before`. Only the pages of `log`, or of the chunk that it is a
    share of, are read.
    """
    sessions = None if log.lone_results else _sessions(log)
    if not log.team.total(sessions is not None and bool(sessions.any())):
        return {name: np.zeros(len(log.rank), np.float32) for name in HISTORY}
    order = in_time_order(log)
    turns = np.empty_like(order)
    turns[order] = np.arange(len(order))
    pages = _Pages(
        np.zeros(len(log), np.uint64) if sessions is None else sessions,
        turns[log.team.own(len(log))],
        np.diff(log.starts),
        log.doc.codes,
        np.zeros(len(log.rank), bool) if log.click is None else log.click,
    )
    columns = _history(pages if log.team.size == 1 else _with_other_shares(pages, log))
    if log.click is None:
        columns["session_clicks"][:] = 0
    return {name: values[: len(log.rank)] for name, values in columns.items()}


def _with_other_shares(own: _Pages, log: ClickLog) -> _Pages:
    """The pages of a share, followed by those that other members have of the same sessions."""
    team, sessions = log.team, pd.unique(own.sessions[own.sessions != 0])

    def from_others(value: T) -> list[T]:
        return [x for rank, x in enumerate(team.all_gather(value)) if rank != team.rank]

    def of_sessions(pages: _Pages, wanted: np.ndarray) -> _Pages:
        return pages.take(np.flatnonzero(pd.Series(pages.sessions).isin(wanted)))

    # Each member numbers its documents in its own way, so their hashes travel.
    hashes, sent = (
        stable_hashes(log.doc.values),
        of_sessions(own, np.concatenate(from_others(sessions))),
    )
    others = [of_sessions(x, sessions) for x in from_others(sent._replace(docs=hashes[sent.docs]))]
    others = [x._replace(docs=pd.Index(hashes).get_indexer(x.docs) + 1) for x in others]
    own = own._replace(docs=own.docs + 1)  # 0 is any document that this share lacks
    return _Pages(*map(np.concatenate, zip(own, *others, strict=True)))


def _history(given: _Pages) -> dict[str, np.ndarray]:
    sessions, lengths, click = given.sessions, given.lengths, given.clicks
    columns = {name: np.zeros(len(click), np.float32) for name in HISTORY}
    pages = np.argsort(given.turns, kind="stable")
    pages = pages[sessions[pages] != 0]
    if not len(pages):
        return columns
    session = pd.factorize(sessions[pages])[0]
    grouped = np.argsort(session, kind="stable")
    pages, session = pages[grouped], session[grouped]
    first = run_starts(session)[session]
    earlier = np.arange(len(pages)) - first
    counted = earlier < LONGEST_SESSION

    def by_row(values: np.ndarray) -> np.ndarray:
        by_page = np.zeros(len(lengths), values.dtype)
        by_page[pages[counted]] = values[counted]
        return by_page.repeat(lengths)

    rows = np.flatnonzero(by_row(counted))
    place = by_row(earlier.astype(np.int16))[rows]
    docs, doc = unique_inverse(by_row(session)[rows] * (given.docs.max() + 1) + given.docs[rows])

    def after_first(marked: np.ndarray | slice) -> np.ndarray:
        """Whether an earlier page of each row's session has its document in a `marked` row."""
        first_place = np.full(len(docs), LONGEST_SESSION, place.dtype)
        np.minimum.at(first_place, doc[marked], place[marked])
        return first_place[doc] < place

    columns["session_place"][rows] = place.clip(max=_LAST_PLACE) / _LAST_PLACE
    columns["seen_before"][rows] = after_first(slice(None))
    clicks = np.add.reduceat(click, lengths.cumsum() - lengths, dtype=np.int64)[pages]
    before = clicks.cumsum() - clicks
    smoothed = (before - before[first] + _TYPICAL_CLICKS) / (earlier + 1)
    columns["session_clicks"][:] = by_row(np.log(smoothed / _TYPICAL_CLICKS))
    columns["clicked_before"][rows] = after_first(click[rows])
    return columns


def in_time_order(log: ClickLog) -> np.ndarray:
    """The pages of the whole chunk, from first to last.

    Ties, and pages with no time, follow the page before them.
    """
    times = log.team.joined_if_any(log.times(), len(log), np.nan)
    if times is None:
        return np.arange(log.team.total(len(log)))
    return np.argsort(pd.Series(times).ffill().fillna(-np.inf).to_numpy(), kind="stable")


def _sessions(log: ClickLog) -> np.ndarray | None:
    """Each page's session, or 0. Some sites number each user's sessions from 1."""
    sessions, users = log.sessions(), log.users()
    if sessions is None or users is None:
        return sessions
    return np.where(sessions == 0, sessions, pd.util.hash_array(sessions) ^ users)
