"""Splitting a JSON file into its records: one a line, one after another, or in an array."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from bayesclick.data.readers import paths
from bayesclick.data.readers.database import Connection, as_block, scalar
from bayesclick.data.readers.prefetch import ahead
from bayesclick.errors import DataError

_BETWEEN = re.compile(r"[ \t\r\n,]*")
_MOST_RECORD_CHARACTERS = 32 << 20


def records(path: Path, encoding: str, connection: Connection) -> Iterator[pa.Table]:
    """The `text` of each JSON object, and the `line` that it starts on."""
    blocks = ahead(paths.blocks(path, encoding, long_lines=True))
    line = 1
    for block in blocks:
        table, next_line = paths.lines_of(block, line)
        if _first_invalid(connection, table) is not None:
            for table in _split(path, block, blocks, line):
                if (invalid := _first_invalid(connection, table)) is not None:
                    raise _malformed(path, invalid, "an escape is not a character")
                yield table
            return
        if len(table):
            yield table
        line = next_line


def _first_invalid(connection: Connection, table: pa.Table) -> int | None:
    as_block(connection, table)
    return scalar(
        connection, "SELECT min(line) FROM block WHERE NOT (text LIKE '{%' AND json_valid(text))"
    )


def _malformed(path: Path, line: int, reason: str) -> DataError:
    return DataError(
        f"{path}, line {line}: this is not a whole JSON object ({reason}). "
        "If the file is cut short, copy it again; otherwise mend or remove the record."
    )


def _split(path: Path, block: bytes, blocks: Iterator[bytes], line: int) -> Iterator[pa.Table]:
    """The slower way, for records that are not one a line."""
    decoder = json.JSONDecoder(parse_int=len, parse_float=len)  # only the extent matters here
    text, in_array = "", False
    while block:
        text, block = text + block.decode(), next(blocks, b"")
        texts, lines, end = [], [], 0
        while (start := _BETWEEN.match(text, end).end()) < len(text):  # type: ignore[union-attr]
            line += text.count("\n", end, start)
            end = start
            if text[start] == ("]" if in_array else "["):
                in_array, end = not in_array, start + 1
                continue
            if text[start] != "{":
                raise _malformed(path, line, f"it starts with {text[start]!r}")
            try:
                end = decoder.raw_decode(text, start)[1]
            except (json.JSONDecodeError, RecursionError) as error:
                if block and len(text) - start < _MOST_RECORD_CHARACTERS:
                    break  # the record may end in the next block
                raise _malformed(path, line, getattr(error, "msg", "too deep")) from None
            texts.append(text[start:end])
            lines.append(line)
            line += texts[-1].count("\n")
        text = text[end:]
        if texts:
            yield pa.table({"text": pa.array(texts, pa.large_string()), "line": lines})
    if in_array:
        raise _malformed(path, line, "the array is never closed")
