"""Request bodies for Elasticsearch's `_rank_eval` and OpenSearch's Search Relevance Workbench."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bayesclick.errors import DataError
from bayesclick.results.export.listing import (
    TEXT,
    Listing,
    joined,
    rewritten,
    write_text,
    writing,
)

QUERY_MARK = "{{query}}"
WORKBENCH_LIMIT = 10_000  # queries plus pairs: each is a nested object of one stored document
_LONGEST_NAME = 50
_NOT_IN_A_NAME = r'["\\<>]'
_NOT_IN_AN_INDEX = r'[\\/*?"<>|,#\s]|^[-_+]'
_NOT_IN_A_RATED_SEARCH = ("aggs", "aggregations", "highlight", "suggest", "explain", "profile")


def elasticsearch(
    listing: Listing,
    index: str | None = None,
    fields: str | Sequence[str] = (),
    request: Mapping[str, Any] | None = None,
) -> None:
    """The body of `POST /index/_rank_eval`."""
    search = _search(fields, request).split(QUERY_MARK)
    if not index:
        index = re.sub(_NOT_IN_AN_INDEX, "", _stem(listing).lower()) or "judgments"
        listing.cautions.append(
            f"Ratings count only for hits from their own index, and these name {index!r}, after "
            "the file. If yours is another, name it with index=."
        )
    if index != index.lower() or re.search(_NOT_IN_AN_INDEX, index):
        raise DataError(
            f"No index can be called {index!r}, so no hit would get its rating. Give index= the "
            "name of one real index: lower case, and neither a pattern nor a list."
        )
    listing.need_query_text()
    listing.refuse("doc", listing.matches("doc", "^$"), "is empty")

    queries = _escaped(listing.per_query("query"))
    # Filling the request here, not in a search template, keeps a query from being read as one.
    searches = [piece for part in search for piece in (queries, part)][1:]
    doc, grade = _escaped(listing.text("doc")), listing.text("grade")
    ratings = joined(f'{{"_index": {json.dumps(index)}, "_id": "', doc, '", "rating": ', grade, "}")
    requests = joined(
        *('{"id": "', queries, '", "request": ', *searches),
        *(', "ratings": [', _by_query(listing, ratings), "]}"),
    )
    _write(listing, {"metric": {"dcg": {"k": 10, "normalize": True}}}, "requests", requests)


def _search(fields: str | Sequence[str], request: Mapping[str, Any] | None) -> str:
    if request is None:
        where = {"fields": [fields] if isinstance(fields, str) else list(fields)} if fields else {}
        return json.dumps({"query": {"multi_match": {"query": QUERY_MARK, **where}}})
    if fields:
        raise DataError("request= is the whole search. Leave out fields=.")
    if not isinstance(request, Mapping) or QUERY_MARK not in json.dumps(dict(request)):
        raise DataError(f'request= must be a search body with "{QUERY_MARK}" in place of the text.')
    if refused := [key for key in _NOT_IN_A_RATED_SEARCH if request.get(key)]:
        raise DataError(f"_rank_eval takes no search with {refused[0]!r}. Remove it from request=.")
    return json.dumps(dict(request))


def opensearch(listing: Listing, name: str | None = None, decimals: bool = False) -> None:
    """The body of `PUT _plugins/_search_relevance/judgments`."""
    if name is None:
        name = re.sub(_NOT_IN_A_NAME, "_", _stem(listing))[:_LONGEST_NAME]
    if not 0 < len(name) <= _LONGEST_NAME or re.search(_NOT_IN_A_NAME, name):
        raise DataError(
            f"name= must have 1 to {_LONGEST_NAME} characters, with no quote, backslash, < or >."
        )
    listing.need_query_text()
    listing.refuse("doc", listing.matches("doc", "^$"), "is empty")
    _fit_workbench(listing)

    doc, queries = _escaped(listing.text("doc")), _escaped(listing.per_query("query"))
    ratings = joined('{"docId": "', doc, '", "rating": "', listing.ratings(decimals), '"}')
    entries = joined('{"query": "', queries, '", "ratings": [', _by_query(listing, ratings), "]}")
    about = {"name": name, "description": "From clicks, by bayesclick", "type": "IMPORT_JUDGMENT"}
    _write(listing, about, "judgmentRatings", entries)


def _fit_workbench(listing: Listing) -> None:
    """Keep the most shown queries that fit, whole. Only a query too large by itself is cut."""
    starts, shown = listing.starts, listing.table["impressions"].to_numpy()
    sizes = np.diff(starts)
    if len(shown) + len(sizes) <= WORKBENCH_LIMIT:
        return
    order, fits = np.argsort(-np.add.reduceat(shown, starts[:-1]), kind="stable"), sizes < 0
    fits[order] = (sizes[order] + 1).cumsum() <= WORKBENCH_LIMIT
    kept = fits.repeat(sizes)
    if not fits.any():
        rows = np.arange(*starts[order[0] : order[0] + 2])
        kept[rows[np.argsort(-shown[rows], kind="stable")[: WORKBENCH_LIMIT - 1]]] = True
    listing.leave_out(pa.array(~kept), "pairs beyond the Workbench's limit, left out")
    listing.cautions.append(
        f"The Workbench takes {WORKBENCH_LIMIT:,} queries and pairs in one list, so the "
        f"{np.count_nonzero(~kept):,} pairs of the least shown queries were left out. To fit more "
        "queries, raise min_impressions=."
    )


def _stem(listing: Listing) -> str:
    return listing.path.name.split(".")[0] or "judgments"


def _escaped(text: pa.Array) -> pa.Array:
    """Each value as the inside of a JSON string."""
    return rewritten(text, r'["\\\x00-\x1f]', lambda value: json.dumps(value)[1:-1])


def _by_query(listing: Listing, items: pa.Array) -> pa.Array:
    lists = pa.LargeListArray.from_arrays(listing.starts, items)
    return pc.binary_join(lists, pa.scalar(", ", TEXT))


def _write(listing: Listing, members: dict[str, Any], key: str, entries: pa.Array) -> None:
    """An object of `members`, and under `key` a list with a query on each line."""
    opening = f'{json.dumps(members)[:-1]}, "{key}": [\n'
    with writing(listing.path) as stream:
        write_text(stream, [opening, joined(entries[:-1], ",\n"), entries[-1:], "\n]}\n"])
