"""Totals: tables whose rows count impressions and clicks, as reports and warehouses give them."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bayesclick.data import numbers
from bayesclick.data.columns import Roles, RowError, decoded, find, is_text, plain, to_arrow
from bayesclick.errors import DataError

# The headers of Search Console, the ad consoles and plain English.
USUAL_NAMES = {
    "impressions": ("impr.", "impr", "imps", "total_impressions"),
    "click": ("clicks", "total_clicks", "url_clicks"),
    "rank": (
        *("position", "avg._position", "avg_position", "average_position"),
        *("avg._pos.", "avg_rank", "average_rank"),
    ),
    "query": ("top_queries", "queries", "search_query", "search_term", "keyword", "query_id"),
    "doc": ("url", "top_pages", "landing_page", "ad"),
}
_NO_IDS = ("ctr", "url_ctr", "date", "day", "time", "timestamp", "device", "country")
_TOTAL = "(?:grand total|subtotal|totals?|gesamt|итого|всего|합계)"
_MENTION = rf"^{_TOTAL}(?:$|[ :])| {_TOTAL}$"
_HEADING = rf"^{_TOTAL}(?: ?:| - )"


def roles_of_totals(columns: dict[str, Any], roles: Roles, known: bool | None) -> Roles | None:
    """The roles' names if the table holds totals, and otherwise None.

    `known` is the answer that the log's earlier rows gave.
    """
    names = list(columns)
    found = {role: roles.column_for(role, names, USUAL_NAMES) for role in USUAL_NAMES}
    if known is False or not found["impressions"]:
        return None
    page = find(roles.page, names) if isinstance(roles.page, str) else None
    if roles.doc == "doc" and not found["doc"] and page and _holds_addresses(columns[page]):
        found["doc"], page = page, None  # Search Console calls the document's address `page`
    named = roles.impressions != "impressions"
    if not (known or named or _counts_many(columns, found["click"], page)):
        return None
    spare = [name for name in names if name not in found.values() and not name.startswith("\0")]
    # Going without documents would merge them, unless no column could be theirs.
    lone = roles.doc == "doc" and not found["doc"] and all(plain(x) in _NO_IDS for x in spare)
    given: dict[str, Any] = {role: name for role, name in found.items() if name}
    return replace(roles, page=None, **given | ({"doc": None} if lone else {}))


def _holds_addresses(column: Any) -> bool:
    values = decoded(to_arrow(column))
    return is_text(values) and pc.match_substring(values, "/").true_count > 0


def _counts_many(columns: dict[str, Any], click: str | None, page: str | None) -> bool:
    """Whether rows stand for many impressions. If not, `impressions` is only a feature."""
    lone = page is None or len(pc.unique(ids := to_arrow(columns[page]))) == len(ids)
    if click is None:
        return lone
    clicks = numbers.parse(columns[click], kind="count").values
    several = np.count_nonzero(clicks > 1)
    if lone:
        return bool(several) or plain(click) in USUAL_NAMES["click"]
    return bool(2 * several > np.count_nonzero(clicks > 0))


def total_rows(columns: dict[str, Any], roles: Roles) -> np.ndarray:
    """Which rows of a report add up other rows.

    The word "total" is not enough, since ``total gym`` is a keyword. The row must also lack a value
    that the others have, or hold their sum, or be headed ``Total:`` at the top or the foot.
    """
    arrays = {name: decoded(to_arrow(column)) for name, column in columns.items()}
    texts = {name: _Cells(array) for name, array in arrays.items() if is_text(array)}
    nothing = np.zeros(len(next(iter(arrays.values()))), bool)

    def matching(pattern: str) -> np.ndarray:
        return np.any([nothing, *(cells.matching(pattern) for cells in texts.values())], 0)

    mentions = matching(_MENTION)
    if not mentions.any():
        return mentions
    headed = matching(_HEADING)
    found = headed & (np.minimum.accumulate(mentions) | np.minimum.accumulate(mentions[::-1])[::-1])
    labelled = headed | matching(f"^{_TOTAL}$")
    for name, array in arrays.items():
        missing = array.is_null().to_numpy(zero_copy_only=False)
        missing = texts[name].matching(None) if name in texts else missing
        if not (missing[~mentions].any() or missing.all()):
            # A keyword may lack a measure, such as its cost, but never an id.
            found |= missing & (mentions if name in (roles.query, roles.doc) else labelled)
    if roles.impressions is not None:
        shown = np.nan_to_num(numbers.parse(columns[roles.impressions], kind="count").values)
        found |= mentions & (shown > 0) & (2 * shown == shown[~found].sum())
    return found


class _Cells:
    """A column of text, in which each distinct value is looked at once."""

    def __init__(self, text: pa.Array) -> None:
        encoded = text.dictionary_encode("encode")
        self._words, self._places = numbers.words_of(encoded.dictionary), encoded.indices.to_numpy()

    def matching(self, pattern: str | None) -> np.ndarray:
        """The rows that match `pattern`, or for None, those whose value is missing."""
        words = self._words
        found = words.is_null() if pattern is None else pc.match_substring_regex(words, pattern)
        return found.fill_null(False).to_numpy(zero_copy_only=False)[self._places]


def count_column(column: Any, name: str, marks: numbers.Marks = numbers.UNMARKED) -> np.ndarray:
    """Impressions or clicks as floats. Reports write ``--`` for none."""
    numbers.refuse_missing(to_arrow(column), name)
    meaning = "a count. Use a whole number from 0"
    return numbers.bounded(
        column,
        name,
        meaning,
        numbers.MAX_COUNT,
        whole=True,
        kind="count",
        marks=marks,
        missing=0,
    ).astype(np.float64)


def read_totals(
    columns: dict[str, Any], roles: Roles, marks: numbers.Marks
) -> tuple[np.ndarray, np.ndarray | None]:
    """Each row's impressions, and its clicks if the table has them."""
    if roles.satisfied is not None:
        raise DataError("Totals cannot say which clicks satisfied. Pass satisfied=None.")
    shown = count_column(columns[str(roles.impressions)], str(roles.impressions), marks)
    if roles.click is None:
        return shown, None
    clicks = count_column(columns[roles.click], roles.click, marks)
    if (clicks > shown).any():
        row = int((clicks > shown).argmax())
        raise RowError(
            row,
            f"there are more clicks than impressions, {clicks[row]:,.0f} in {roles.click!r} and "
            f"{shown[row]:,.0f} in {roles.impressions!r}. Swap or correct them. If the rows are "
            "not totals, pass impressions=None.",
        )
    return shown, clicks


def marks_of(columns: dict[str, Any], roles: Roles, marks: numbers.Marks) -> numbers.Marks:
    """A count such as ``1,109`` shows which mark groups thousands in the whole report."""
    if marks.decimal or roles.impressions is None:
        return marks
    written = to_arrow(columns[roles.impressions])
    for group, decimal in (",.", ".,") if is_text(written) else ():
        grouped = pc.match_substring_regex(written, rf"^\s*[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+\s*$")
        if grouped.true_count and pc.match_substring(written, group).false_count:
            return marks._replace(decimal=decimal)
    return marks
