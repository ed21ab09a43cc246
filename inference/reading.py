"""Time the readers on simulated logs, each in a fresh process.

python inference/reading.py
python inference/reading.py --pages 2000000 20000000 --cases parquet-streamed
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import duckdb
import pandas as pd

from bayesclick.data.log import ClickLog
from bayesclick.data.source import chunks, read_log

# Ten results a page, 400,000 pairs, and about one click a page.
ROWS = """
CREATE MACRO results(pages, step) AS TABLE
SELECT j // 10 AS page, (hash(page) % 20000)::BIGINT AS query,
       query * 20 + (hash(page + pages) % 2)::BIGINT * 10 + j % 10 AS doc,
       j % 10 + 1 AS rank, (hash(j) % 10 = 0)::INT AS click
FROM (SELECT i * step % (pages * 10) AS j FROM range(pages * 10) AS numbers(i));
"""
TABLE = "FROM results({pages}, 1)"
TEXT_IDS = f"""SELECT 'search-' || page AS page, 'red shoes ' || query AS query,
    'SKU-' || doc AS doc, rank, click {TABLE}"""
SCATTERED = "FROM results({pages}, 1000003)"
LISTS = f"""SELECT page, query, list(doc ORDER BY rank) AS doc, list(click ORDER BY rank) AS click
    {TABLE} GROUP BY page, query ORDER BY page"""
TIME = "strftime(make_timestamp(1700000000000000 + page * 1000000), '%Y-%m-%dT%H:%M:%SZ')"
UBI = f"""
SELECT 'shop' AS application, action AS action_name, 'search-' || page AS query_id,
       'red shoes ' || query AS user_query, 'client-' || page // 5 AS client_id,
       {TIME} AS timestamp,
       struct_pack(object := struct_pack(object_id := 'SKU-' || doc),
                   position := struct_pack(ordinal := rank)) AS event_attributes
FROM (SELECT *, unnest(['impression', 'click'][:click + 1]) AS action {TABLE})"""
METARANK = f"""
SELECT 'ranking' AS event, 'search-' || page AS id, {TIME} AS timestamp,
       [struct_pack(name := 'query', value := 'red shoes ' || query)] AS fields,
       list_transform(doc, lambda d: struct_pack(id := 'SKU-' || d)) AS items FROM ({LISTS})
UNION ALL BY NAME
SELECT 'interaction' AS event, 'click' AS type, 'search-' || page AS ranking, 'SKU-' || doc AS item,
       {TIME} AS timestamp {TABLE} WHERE click = 1"""
YANDEX = f"""
SELECT line FROM (
    SELECT page, 0 AS rank,
           concat_ws('\t', page, 0, 'Q', query, 1, array_to_string(doc, '\t')) AS line
    FROM ({LISTS})
    UNION ALL SELECT page, rank, concat_ws('\t', page, rank, 'C', doc) {TABLE} WHERE click = 1)
ORDER BY page, rank"""
PERSONALIZED = f"""
SELECT line FROM (
    SELECT page, -1 AS rank, concat_ws('\t', page, 'M', page % 30, page // 5) AS line FROM ({LISTS})
    UNION ALL SELECT page, 0, concat_ws('\t', page, 0, 'Q', 0, query, '1,2',
        array_to_string(list_transform(doc, lambda d: d || ',' || d // 7), '\t')) FROM ({LISTS})
    UNION ALL SELECT page, rank, concat_ws('\t', page, rank, 'C', 0, doc) {TABLE} WHERE click = 1)
ORDER BY page, rank"""
CLICKMODELS = f"""
SELECT concat_ws('\t', page, query, 1, 0, to_json(doc::VARCHAR[]), '[]', to_json(click))
FROM ({LISTS})"""
LINES = "(FORMAT csv, HEADER false, QUOTE '')"

# Each case: its SQL, how to write it, and its format. Its rate counts the rows of that SQL.
CASES = {
    "dataframe": (TABLE, "(FORMAT parquet)", "parquet"),
    "parquet": (TABLE, "(FORMAT parquet)", "parquet"),
    "parquet-text-ids": (TEXT_IDS, "(FORMAT parquet)", "parquet"),
    "parquet-streamed": (TABLE, "(FORMAT parquet)", "parquet"),
    "parquet-scattered-streamed": (SCATTERED, "(FORMAT parquet)", "parquet"),
    "parquet-lists": (LISTS, "(FORMAT parquet)", "parquet"),
    "csv": (TABLE, "(FORMAT csv)", "csv"),
    "csv-text-ids": (TEXT_IDS, "(FORMAT csv)", "csv"),
    "csv-streamed": (TABLE, "(FORMAT csv)", "csv"),
    "two-tables": (f"SELECT * EXCLUDE (click) {TABLE}", "(FORMAT csv)", "csv"),
    "jsonl": (TABLE, "(FORMAT json)", "jsonl"),
    "ubi": (UBI, "(FORMAT json)", "ubi"),
    "metarank": (METARANK, "(FORMAT json)", "metarank"),
    "yandex": (YANDEX, LINES, "yandex"),
    "yandex-personalized": (PERSONALIZED, LINES, "yandex-personalized"),
    "clickmodels": (CLICKMODELS, LINES, "clickmodels"),
}


def write(case: str, pages: int, path: Path) -> int:
    """Write a case's file, and count its records."""
    query, layout, _ = CASES[case]
    with duckdb.connect() as connection:
        connection.execute(f"SET enable_progress_bar = false; {ROWS}")
        if case == "two-tables":
            clicks = f"SELECT page, doc {TABLE} WHERE click = 1".format(pages=pages)
            connection.execute(f"COPY ({clicks}) TO ? (FORMAT csv)", [f"{path}-clicks"])
        copy = f"COPY ({query.format(pages=pages)}) TO ? {layout}"
        return connection.execute(copy, [str(path)]).fetchall()[0][0]


def measure(case: str, path: Path) -> tuple[int, float, float, float]:
    """The pages read, the seconds by the clock and of CPU, and the peak MiB (on Linux)."""
    frame = pd.read_parquet(path) if case == "dataframe" else None
    options = {"clicks": f"{path}-clicks"} if case == "two-tables" else {}
    start, busy = time.perf_counter(), time.process_time()
    if frame is not None:
        pages = len(ClickLog(frame))
    elif case.endswith("streamed"):
        pages = sum(map(len, chunks(path, format=CASES[case][2])))
    else:
        pages = len(read_log(path, CASES[case][2], **options))
    seconds, busy = time.perf_counter() - start, time.process_time() - busy
    return pages, seconds, busy, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    """Print one line a case and size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    print(f"{'case':28}{'pages':>12}{'records':>13}  seconds   CPU s    records/s  peak MiB")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for case in arguments.cases:
            for pages in arguments.pages:
                with tempfile.TemporaryDirectory() as folder:
                    path = Path(folder, "log")
                    records = pool.apply(write, (case, pages, path))
                    found, seconds, busy, peak = pool.apply(measure, (case, path))
                if found != pages:
                    raise SystemExit(f"{case}: read {found:,} of {pages:,} pages.")
                rates = f"{seconds:9.2f}{busy:8.2f}{records / seconds:13,.0f}{peak:10,.0f}"
                print(f"{case:28}{pages:12,}{records:13,}{rates}", flush=True)


if __name__ == "__main__":
    main()
