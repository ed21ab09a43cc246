"""What the two Yandex formats share: tab-separated lines in sessions, and dwell times."""

import pyarrow.compute as pc

from bayesclick.data.columns import shown
from bayesclick.data.readers.base import FILE_SHIFT, Reading
from bayesclick.data.readers.database import Connection, as_block
from bayesclick.data.readers.paths import text_lines
from bayesclick.errors import DataError


def load_lines(
    connection: Connection, reading: Reading, columns: str, valid: str, expected: str
) -> None:
    """Fill ``lines(origin, session, passed, kind, ...)``, with more `columns` made of ``cells``."""
    verb = "CREATE TABLE lines AS"
    for number, path in enumerate(reading.files.values()):
        for table in text_lines(path, reading.encoding, reading.report):
            origin = pc.add(table["line"], number << FILE_SHIFT)
            as_block(connection, table.append_column("origin", origin))
            connection.execute(f"""
                {verb} SELECT origin, cells[1] AS session, try_cast(cells[2] AS BIGINT) AS passed,
                    CASE WHEN cells[2] = 'M' THEN 'M' ELSE cells[3] END AS kind, {columns},
                    CASE WHEN NOT coalesce({valid}, false) THEN text END AS malformed
                FROM (SELECT origin, text, string_split(text, '\t') AS cells FROM block)
            """)
            verb = "INSERT INTO lines"
            wrong = connection.execute(
                "SELECT origin, malformed FROM lines WHERE origin >= ? AND malformed IS NOT NULL "
                "ORDER BY origin LIMIT 1",
                [origin[0].as_py()],
            ).fetchall()
            for where, text in wrong:
                raise DataError(
                    f"{reading.locate(where, 'line')}: {shown(text)} is not {expected}. "
                    "Check the format, or copy the file again if it is cut short."
                )
    if verb.startswith("CREATE"):
        raise reading.empty("it has no lines")


def create_actions(connection: Connection, scope: str, long_dwell: float | None) -> None:
    """Fill ``actions`` from the click lines. A session's last action counts as a long dwell."""
    satisfied, parameters = "false", []
    if long_dwell is not None:
        following = "lead(passed) OVER (PARTITION BY session ORDER BY origin)"
        satisfied, parameters = f"coalesce({following}::DOUBLE - passed >= ?, true)", [long_dwell]
    connection.execute(
        f"""
        CREATE TABLE actions AS
        SELECT scope, origin AS moment, doc, NULL::INT AS rank, true AS click, satisfied
        FROM (SELECT {scope} AS scope, origin, kind, doc, {satisfied} AS satisfied FROM lines)
        WHERE kind = 'C'
        """,
        parameters,
    )
