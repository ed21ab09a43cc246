"""The tab-separated format of varepsilon/clickmodels: one line a page, with JSON lists."""

from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa

from bayesclick.data.columns import first_true, to_arrow
from bayesclick.data.readers.base import ORIGIN, Reading
from bayesclick.data.readers.database import as_block, database, fetch
from bayesclick.data.readers.paths import text_lines
from bayesclick.errors import DataError

_TRIMMED = "pages with more click entries than documents, trimmed"
# The extended form has objects keyed by rank from 0, among other keys, in place of lists.
_MACROS = """
CREATE MACRO ranks_in(cell) AS
    list_sort(list_filter(list_transform(json_keys(cell), lambda k: try_cast(k AS INT)),
                          lambda r: r >= 0));
CREATE MACRO listed(cell) AS try(from_json(cell, '["VARCHAR"]'));
CREATE MACRO keyed(cell, ranks, absent) AS CASE WHEN json_valid(cell) AND cell LIKE '{%' THEN
    list_transform(ranks, lambda r: coalesce(cell::JSON ->> r::VARCHAR, absent)) END;
"""
_PAGES = """
SELECT line, len(cells) AS width, cells[2] AS query, cells[3] AS region, cells[4] AS intent,
       CASE WHEN ranks IS NULL THEN listed(cells[5]) ELSE keyed(cells[5], ranks, NULL) END AS doc,
       CASE WHEN ranks IS NULL THEN listed(cells[6]) ELSE keyed(cells[6], ranks, 'false') END
           AS layout,
       CASE WHEN ranks IS NULL THEN listed(cells[7]) ELSE keyed(cells[7], ranks, '0') END AS click,
       coalesce(ranks, range(len(doc))) AS places
FROM (SELECT line, string_split(text, '\t') AS cells,
             CASE WHEN cells[5] LIKE '{%' AND json_valid(cells[5]) THEN ranks_in(cells[5]) END
                 AS ranks
      FROM block)
"""
_RESULT = f"""
SELECT CASE WHEN ? THEN query || '_' || region ELSE query END AS query, doc,
       list_transform(places, lambda r: r + 1) AS rank, click[:len(doc)] AS click, region, intent,
       list_resize(coalesce(layout, []), len(doc)) AS layout, line,
       width <> 7 OR NOT coalesce(len(click) >= len(doc), false) AS malformed,
       len(click) > len(doc) AS trimmed
FROM ({_PAGES})
"""


def read(
    path: Path, reading: Reading, choose: Callable[[list[str]], list[str]], region: bool = False
) -> Iterator[pa.Table]:
    """Batches of pages, numbered by line. With `region`, a query is ``query_region``."""
    reading.spelled.update(["query", "region", "intent", "layout"])
    with database() as connection:
        connection.execute(_MACROS)
        for lines in text_lines(path, reading.encoding, reading.report):
            as_block(connection, lines)
            for table in fetch(connection, _RESULT, region):
                if (row := first_true(table["malformed"])) >= 0:
                    raise DataError(
                        f"{path}, line {table['line'][row]}: expected seven tab-separated cells, "
                        "ending in JSON lists of documents, layouts and a click count for each "
                        "document. Mend the line, or copy the file again if it is cut short."
                    )
                reading.report[_TRIMMED] += to_arrow(table["trimmed"]).true_count
                yield table.drop_columns(["malformed", "trimmed"]).rename_columns({"line": ORIGIN})
