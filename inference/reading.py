"""Time the readers by the clock, on two cores, at two sizes, each in a fresh process.

python inference/reading.py
python inference/reading.py --cases csv ubi --repeats 3
python inference/reading.py --huge
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.pool import Pool
from pathlib import Path

import duckdb
import pandas as pd
import pyarrow as pa

from bayesclick.data.log import ClickLog
from bayesclick.data.readers.source import CHUNK_ROWS, chunks, read_log

CORES = 2
# A log of one chunk is read in one pass, so chunks must be small for both sizes to be streamed.
SMALL_CHUNK_ROWS = 500_000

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
LAYOUTS = {"parquet": "(FORMAT parquet)", "csv": "(FORMAT csv)", "jsonl": "(FORMAT json)"}
LAYOUTS |= dict.fromkeys(["ubi", "metarank"], "(FORMAT json)")
LINES = "(FORMAT csv, HEADER false, QUOTE '')"


@dataclass(frozen=True)
class Case:
    """A log to write and read. Its rate counts the rows of `query`."""

    label: str
    query: str
    format: str
    pages: int = 1_000_000  # in the larger of its two sizes
    frame_ids: str | None = None  # to time a DataFrame, the type of its ids
    chunk_rows: int | None = None  # to stream
    clicks: str | None = None  # a second table


CASES = {
    "dataframe": Case("DataFrame, integer ids", TABLE, "parquet", frame_ids="int64"),
    **{
        f"dataframe-{kind}": Case(f"DataFrame, `{kind}` ids", TEXT_IDS, "parquet", frame_ids=kind)
        for kind in ("str", "object", "category")
    },
    "parquet": Case("Parquet, integer ids", TABLE, "parquet"),
    "parquet-text-ids": Case("Parquet, text ids", TEXT_IDS, "parquet"),
    "parquet-lists": Case("Parquet, a list a page", LISTS, "parquet"),
    "csv": Case("CSV, integer ids", TABLE, "csv"),
    "csv-text-ids": Case("CSV, text ids", TEXT_IDS, "csv"),
    "two-tables": Case(
        "Two CSV tables",
        f"SELECT * EXCLUDE (click) {TABLE}",
        "csv",
        clicks=f"SELECT page, doc {TABLE} WHERE click = 1",
    ),
    "jsonl": Case("JSON Lines", TABLE, "jsonl", 500_000),
    "ubi": Case("`ubi`", UBI, "ubi", 100_000),
    "metarank": Case("`metarank`", METARANK, "metarank", 300_000),
    "yandex": Case("`yandex`", YANDEX, "yandex", 300_000),
    "yandex-personalized": Case(
        "`yandex-personalized`", PERSONALIZED, "yandex-personalized", 300_000
    ),
    "clickmodels": Case("`clickmodels`", CLICKMODELS, "clickmodels", 300_000),
    "streamed": Case("Parquet, in 500k-row chunks", TABLE, "parquet", chunk_rows=SMALL_CHUNK_ROWS),
    "scattered": Case(
        "Parquet, in 500k-row chunks, scattered", SCATTERED, "parquet", chunk_rows=SMALL_CHUNK_ROWS
    ),
}
HUGE = Case("Parquet, in default chunks", TABLE, "parquet", 20_000_000, chunk_rows=CHUNK_ROWS)


def write(case: Case, pages: int, path: Path) -> int:
    """Write a case's file, and count its records."""
    with duckdb.connect() as connection:
        connection.execute(f"SET enable_progress_bar = false; {ROWS}")

        def copy(query: str, target: str) -> int:
            command = f"COPY ({query.format(pages=pages)}) TO ? {LAYOUTS.get(case.format, LINES)}"
            return connection.execute(command, [target]).fetchall()[0][0]

        if case.clicks:
            copy(case.clicks, f"{path}-clicks")
        return copy(case.query, str(path))


def measure(case: Case, pages: int, path: Path) -> tuple[float, float, float]:
    """The seconds by the clock and of CPU, and the peak GiB (on Linux)."""
    pa.set_cpu_count(CORES)  # DuckDB is given as many
    options = {"clicks": f"{path}-clicks"} if case.clicks else {}
    if case.frame_ids:
        ids = dict.fromkeys(["page", "query", "doc"], case.frame_ids)
        frame = pd.read_parquet(path).astype(ids)
    start, busy = time.perf_counter(), time.process_time()
    if case.frame_ids:
        found = len(ClickLog(frame))
    elif case.chunk_rows:
        found = sum(map(len, chunks(path, case.chunk_rows, format=case.format)))
    else:
        found = len(read_log(path, case.format, **options))
    seconds, busy = time.perf_counter() - start, time.process_time() - busy
    if found != pages:
        raise RuntimeError(f"{case.label}: read {found:,} of {pages:,} pages.")
    return seconds, busy, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def table_row(pool: Pool, case: Case, repeats: int) -> str:
    """A case's figures at its full size, and their ratio to those at a tenth of it."""
    timings = []
    for pages in (case.pages // 10, case.pages):
        with tempfile.TemporaryDirectory() as folder:
            job = (case, pages, Path(folder, "log"))
            records = pool.apply(write, job)
            timings.append(min(pool.apply(measure, job) for _ in range(repeats)))
    (tenth, _, _), (seconds, busy, peak) = timings
    cells = [
        case.label,
        short(records),
        f"{seconds:.2f}",
        short(records / seconds),
        f"{seconds / tenth:.1f}x",
        f"{busy / seconds:.1f}",
        f"{peak:.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def short(number: float) -> str:
    """A number in thousands or millions."""
    return f"{number / 1e6:.3g}M" if number >= 999_500 else f"{number / 1e3:.0f}k"


def main() -> None:
    """Print a Markdown table, with a row for each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=1, help="keep the best of this many reads")
    parser.add_argument("--huge", action="store_true", help="also stream 20M and 200M rows")
    arguments = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    print("| Input | Records | Seconds | Records a second | Tenfold ratio | Cores | Peak GiB |")
    print("|---" * 7 + "|")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bayesclick.data.readers.source"])
    with context.Pool(1, maxtasksperchild=1) as pool:
        for case in [CASES[name] for name in arguments.cases] + [HUGE] * arguments.huge:
            print(table_row(pool, case, arguments.repeats), flush=True)


if __name__ == "__main__":
    main()
