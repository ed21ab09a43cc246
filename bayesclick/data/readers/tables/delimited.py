"""CSV and TSV: text with a header, read with every cell as it is written."""

import csv
import io
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from bayesclick.data.columns import listed, plain, shown, to_arrow
from bayesclick.data.parsing.spelling import unescaped
from bayesclick.data.parsing.totals import USUAL_NAMES
from bayesclick.data.readers import paths
from bayesclick.data.readers.base import ORIGIN, Reading
from bayesclick.data.readers.prefetch import ahead
from bayesclick.errors import DataError

_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 100
_THREAD_BYTES = 1 << 21


@dataclass
class _Header:
    names: list[str]
    separator: str
    padded: bool  # a space follows each separator
    line: int = 0


def read(
    path: Path,
    reading: Reading,
    choose: Callable[[list[str]], list[str]],
    separator: str | None = None,
    quoted: bool | None = None,
) -> Iterator[pa.Table]:
    """Batches of text, with empty cells as nulls, and rows numbered as in a spreadsheet."""
    if separator is not None and not (len(separator) == 1 and separator.isascii()):
        raise DataError(f"separator= must be one ASCII character, not {separator!r}.")
    blocks = paths.blocks(path, reading.encoding)
    first = next(blocks, b"")
    if len(first) < 1 << 16:
        first += b"".join(itertools.islice(blocks, 1))
    lines = first[: 1 << 20].splitlines(keepends=True)[:_MOST_TITLE_LINES]
    if not first.strip():
        return
    header = _find_header(path, lines, reading, separator or _SEPARATORS)
    titles = sum(bool(line.strip(b',;\t|" \r\n')) for line in lines[: header.line])
    reading.report["lines above the header, skipped"] += titles
    reading.report["columns with no name, left out"] += header.names.count("")
    reading.usual_decimal = "," if header.separator == ";" else "."
    wanted = choose([name for name in header.names if name])

    body = first[sum(map(len, lines[: header.line + 1])) :]
    if quoted is None:
        # Many tab-separated files are written with no quoting, and queries do hold quotes.
        quoted = header.separator != "\t" or _quoting(body, header) != "broken"
    blocks = _whole_rows(path, itertools.chain([body], blocks), header, quoted)
    for table, block in ahead(_tables(path, blocks, header, quoted)):
        if not block.endswith((b"\n", b"\r")) and plain(header.names[-1]) != "click":
            reading.report[paths.NO_FINAL_LINE_BREAK] += 1
        yield _cleaned(table, header, wanted, reading, escapes=b"'" in block)


def _find_header(path: Path, lines: list[bytes], reading: Reading, separators: str) -> _Header:
    """The first line that names the most of the columns that we look for."""
    roles = reading.roles
    key = roles.page if isinstance(roles.page, tuple) else (roles.page,)
    named = [
        *key,
        *reading.landmarks,
        *(name for role, name in vars(roles).items() if role != "page"),
    ]
    known = {plain(name) for name in named if name}
    needed = {plain(name) for name in (*key, roles.doc) if name}
    needed = needed if len(needed) > 1 else known or {"doc"}  # a title may be one such word
    if roles.impressions:
        known.update(*USUAL_NAMES.values())
    best, best_score = _Header([], ",", False), (-1, -1)
    for number, line in enumerate(lines):
        text = line.decode(errors="ignore").strip("\r\n")[:100_000]
        for separator in separators:
            cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells]
            padded = separator != " " and text.count(f"{separator} ") >= len(names) - 1 > 0
            header = _Header(names, separator, padded, number)
            found = known & set(map(plain, names))
            if needed <= found:
                return header
            if (score := (len(found), sum(map(bool, names)))) > best_score:
                best, best_score = header, score
    if not best_score[0] and any(name[:1].isdigit() for name in best.names):
        raise DataError(
            f"{path} has no header: no line at its top has the columns "
            f"{listed(sorted(needed)[:4])}. Add one, or name the file's format, "
            "as in format='yandex'."
        )
    return best


def _quoting(block: bytes, header: _Header) -> str:
    """Whether a block's quotes are "closed", "open" in its last cell, or "broken"."""
    if b'"' not in block:
        return "closed"
    separator = f"\\x{ord(header.separator):02x}"
    opened = r'"(?:[^"]|"")*'
    cell = rf'(?:{opened}"|[^"\r\n{separator}][^\r\n{separator}]*|)'
    cells = rf"\A(?:{cell}[\r\n{separator}])*"
    for state, last in (("closed", cell), ("open", opened)):
        if pc.match_substring_regex(paths.as_text(block), rf"{cells}{last}\z")[0].as_py():
            return state
    return "broken"


def _whole_rows(
    path: Path, blocks: Iterator[bytes], header: _Header, quoted: bool
) -> Iterator[bytes]:
    """Blocks that end outside quotes. Arrow would read past a stray quote without a word."""
    held, line = b"", header.line + 2
    for block in blocks:
        held += block
        state = _quoting(held, header) if quoted else "closed"
        if state == "closed":
            if held:
                yield held
            line += int(np.count_nonzero(np.frombuffer(held, np.uint8) == ord("\n")))
            held = b""
        elif state == "broken" or len(held) > 64 * paths.BLOCK_BYTES:
            break
    if held:
        rows = csv.reader(
            io.StringIO(held.decode(), newline=""), delimiter=header.separator, strict=True
        )
        good = 0
        try:
            for _ in rows:
                good = rows.line_num
        except csv.Error:
            pass
        raise DataError(
            f"{path}, line {line + good}: a quote opens a cell and does not close it. If the file "
            "is cut short, copy it again. If its quotes are plain text, pass quoted=False."
        )


def _tables(
    path: Path, blocks: Iterator[bytes], header: _Header, quoted: bool
) -> Iterator[tuple[pa.Table, bytes]]:
    """Each block's rows, and the block."""
    row = header.line + 2
    for block in blocks:
        table, row = _parse(path, block, header, quoted, row)
        yield table, block


def _parse(
    path: Path, block: bytes, header: _Header, quoted: bool, first_row: int
) -> tuple[pa.Table, int]:
    names = [str(column) for column in range(len(header.names))]
    misfits: list[pa.csv.InvalidRow] = []

    def note(row: pa.csv.InvalidRow) -> str:
        misfits.append(row)
        return "error" if row.text.strip(f' \t"{header.separator}') else "skip"

    def attempt(careful: bool) -> pa.Table:
        return pa.csv.read_csv(
            pa.BufferReader(block),
            pa.csv.ReadOptions(
                column_names=names,
                use_threads=not careful and len(block) > _THREAD_BYTES,
                block_size=len(block) + 1 if careful else _THREAD_BYTES,
            ),
            pa.csv.ParseOptions(
                delimiter=header.separator,
                quote_char='"' if quoted else False,
                newlines_in_values=quoted and b'"' in block,
                ignore_empty_lines=False,
                invalid_row_handler=note if careful else None,
            ),
            pa.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()),
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )

    try:
        table = attempt(careful=False)
    except pa.ArrowInvalid:
        try:
            table = attempt(careful=True)  # on one thread, Arrow knows each row's number
        except pa.ArrowInvalid as error:
            if not misfits:
                raise paths.unreadable(path, error) from None
            row = misfits[-1]
            raise DataError(
                f"{path}, row {first_row + row.number - 1}: there are {row.actual_columns} cells "
                f"under a header of {row.expected_columns}, in {shown(row.text)}. If the file is "
                f"cut short, copy it again; if a cell holds {header.separator!r}, quote it."
            ) from None
    rows = np.arange(first_row, first_row + len(table) + len(misfits))
    kept = np.delete(rows, [row.number - 1 for row in misfits]) if misfits else rows
    return table.append_column(ORIGIN, [kept]), first_row + len(rows)


def _cleaned(
    table: pa.Table, header: _Header, wanted: list[str], reading: Reading, escapes: bool
) -> pa.Table:
    """Without empty rows, repeats of the header, padding, `escapes` and the columns not wanted."""
    cells = table.columns[:-1]
    if header.padded:
        cells = [_unpadded(column) for column in cells]
    named = [(name, column) for name, column in zip(header.names, cells, strict=True) if name]
    keep = None
    if all(column.null_count for column in cells):
        keep = pc.is_valid(pc.coalesce(*cells))
    # Files joined end to end repeat the header, perhaps behind a byte-order mark.
    repeats = pc.equal(named[-1][1], named[-1][0])
    if pc.any(repeats).as_py():
        for name, column in named:
            repeats = pc.and_(repeats, pc.equal(pc.utf8_trim(column, '\ufeff" '), name))
        repeats = repeats.fill_null(False)
        reading.report["repeats of the header, skipped"] += to_arrow(repeats).true_count
        keep = pc.invert(repeats) if keep is None else pc.and_not(keep, repeats)
    chosen = [(name, column) for name, column in named if name in wanted]
    if escapes:
        chosen = [(name, unescaped(column, reading.report)) for name, column in chosen]
    table = pa.table(
        [*(column for _, column in chosen), table[ORIGIN]], [*(name for name, _ in chosen), ORIGIN]
    )
    return table if keep is None else table.filter(keep)


def _unpadded(column: pa.ChunkedArray) -> pa.ChunkedArray:
    text = pc.replace_substring_regex(pc.utf8_trim(column, " "), '^"([^"]*)"$', r"\1")
    return pc.if_else(pc.equal(text, ""), None, text)
