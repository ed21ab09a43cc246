"""The formats with a judgment on each line: Quepid, RankLib and TREC."""

import json

import pyarrow as pa
import pyarrow.compute as pc

from bayesclick.data.readers.judgments import topics_path
from bayesclick.results.export.listing import (
    LINE_BREAK,
    SPACE,
    Listing,
    joined,
    rewritten,
    write_text,
    writing,
)

_QUEPID_LONGEST = {"query": 2048, "doc": 500}
# Quepid keeps document ids in a MySQL column of type latin1, which is Windows-1252.
_NOT_LATIN_1 = rf"[^\x00-\xff{bytes(range(0x80, 0xA0)).decode('cp1252', 'ignore')}]"
_NOT_ONE_WORD = f"^$|{SPACE}"


def quepid(listing: Listing, decimals: bool = False) -> None:
    """`query,docid,rating`."""
    listing.need_query_text()
    for name, longest in _QUEPID_LONGEST.items():
        listing.refuse(name, listing.matches(name, LINE_BREAK), "has a line break")
        listing.refuse(name, listing.matches(name, f"^{SPACE}*$"), "is blank")
        too_long = pc.greater(pc.utf8_length(listing.text(name)), longest)
        listing.refuse(name, too_long, f"is longer than {longest:,} characters")
    listing.refuse("doc", listing.matches("doc", _NOT_LATIN_1), "has a letter outside Latin-1")
    # Quepid trims both. A trimmed query still finds the same results; a trimmed id finds nothing.
    listing.refuse("doc", listing.matches("doc", r"^\s|\s$"), "starts or ends with a space")
    listing.refuse("query", _merged_by_trimming(listing), "differs from another by outer spaces")

    def lines() -> pa.Array:
        query, doc = _csv_cell(listing.text("query")), _csv_cell(listing.text("doc"))
        return joined(query, ",", doc, ",", listing.ratings(decimals), "\n")

    # Quepid's upload form passes a line with extra commas only if it has exactly two quotes.
    text = lines()
    commas, quotes = (pc.count_substring(text, mark) for mark in ',"')
    flagged = pc.and_(pc.greater(commas, 2), pc.not_equal(quotes, 2))
    if flagged.true_count and listing.skip_unfit:
        listing.refuse("query", flagged, "puts both a comma and a quote in its line")
        text = lines()
    elif flagged.true_count:
        listing.cautions.append(
            f"Quepid's upload form rejects {flagged.true_count:,} of these lines, which have both "
            "a comma and a quote in their ids. Leave them out with skip_unfit=True."
        )
    with writing(listing.path) as stream:
        write_text(stream, ["query,docid,rating\n", text])


def _csv_cell(text: pa.Array) -> pa.Array:
    return rewritten(text, '[,"]', lambda value: '"' + value.replace('"', '""') + '"')


def _merged_by_trimming(listing: Listing) -> pa.Array:
    queries = listing.per_query("query")
    trimmed = pc.ascii_trim_whitespace(queries)
    spellings = trimmed.value_counts()
    shared = spellings.field("values").filter(pc.greater(spellings.field("counts"), 1))
    merged = pc.and_(pc.not_equal(queries, trimmed), pc.is_in(trimmed, shared))
    return pc.is_in(listing.text("query"), queries.filter(merged))


def ranklib(listing: Listing, header: bool = False) -> None:
    """`grade qid:n # doc query`."""
    listing.need_query_text()
    listing.refuse("doc", listing.matches("doc", _NOT_ONE_WORD), "is empty or has a space")
    listing.refuse("query", listing.matches("query", LINE_BREAK), "has a line break")
    pieces: list[str | pa.Array] = []
    if header:
        listing.refuse("query", listing.matches("query", r"\*"), "has a * under header=True")
        numbers, queries = listing.per_query("qid"), listing.per_query("query")
        pieces = [joined("# qid:", numbers, ": ", queries, "*1\n"), "\n"]
    grade, qid, doc, query = map(listing.text, ("grade", "qid", "doc", "query"))
    with writing(listing.path) as stream:
        write_text(stream, [*pieces, joined(grade, " qid:", qid, " # ", doc, " ", query, "\n")])


def trec(listing: Listing) -> None:
    """`topic 0 doc grade`, and beside it each topic's query.

    Queries that are all single words, as ids are, serve as their own topics. Others are numbered.
    """
    listing.refuse("doc", listing.matches("doc", _NOT_ONE_WORD), "is empty or has a space")
    # trec_eval skips a line that starts with #.
    topic = "qid" if listing.matches("query", f"^#|{_NOT_ONE_WORD}").true_count else "query"
    topics, queries = (listing.per_query(name).to_pylist() for name in (topic, "query"))
    listing.files.append(topics_path(listing.path))
    lines = joined(
        listing.text(topic), " 0 ", listing.text("doc"), " ", listing.text("grade"), "\n"
    )
    with writing(listing.path) as stream:
        write_text(stream, [lines])
        stream.close()  # both files are whole before either replaces an earlier one
        with writing(listing.files[1]) as beside:
            table = dict(zip(topics, queries, strict=True))
            write_text(beside, [json.dumps(table, ensure_ascii=False, indent=0), "\n"])
