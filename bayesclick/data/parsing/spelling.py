"""Giving types to columns that a file spelled as text."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bayesclick.data.columns import RowError, first_true, is_text, shown, to_chunks
from bayesclick.data.ids import as_dictionary

_MISSING = pa.array(["", "na", "n/a", "#n/a", "nan", "null", "none", "\\n", "-"])
_FLAGS = pa.array(["false", "true"])
_SPACES = "[ '\u00a0\u202f\u2019]"


def exact_integers(text: pa.Array) -> pa.Array | None:
    """The integers that `text` spells, if writing them back gives the same text: not ``007``."""
    try:
        text[:16].cast(pa.int64())  # a cast that fails is slow, so fail on a few
        numbers = text.cast(pa.int64())
    except pa.ArrowInvalid:
        return None
    if all(map(_plain_digits, getattr(text, "chunks", [text]))):
        return numbers
    same = pc.all(pc.equal(numbers.cast(text.type), text), min_count=0).as_py()
    return numbers if same else None


def bytes_of(text: pa.Array) -> np.ndarray:
    """The characters of a large_string array, without a copy."""
    return np.frombuffer(text.buffers()[2] or b"", np.uint8)[slice(*_offsets(text)[[0, -1]])]


def _offsets(text: pa.Array) -> np.ndarray:
    return np.frombuffer(text.buffers()[1], np.int64, len(text) + 1, 8 * text.offset)


def _plain_digits(text: pa.Array) -> bool:
    """A quick proof from the bytes alone: only digits, and no zero in front of another."""
    if text.type != pa.large_string() or text.null_count or not len(text):
        return False
    used = bytes_of(text)
    if used.min() < ord("0") or used.max() > ord("9"):
        return False
    if len(used) == len(text):
        return True
    starts = _offsets(text)
    zeros = np.flatnonzero(used[starts[:-1] - starts[0]] == ord("0"))
    return bool((starts[zeros + 1] - starts[zeros] == 1).all())


def spelled_ids(text: pa.ChunkedArray, name: str, is_query: bool) -> pa.ChunkedArray:
    """Ids stay text, unless every one is an integer, perhaps written from a float as ``7.0``."""
    if not is_text(text):
        return text
    text = text.cast(pa.large_string())
    from_floats = all(pc.all(pc.ends_with(part, ".0")).as_py() is not False for part in text.chunks)
    numbers = exact_integers(pc.utf8_slice_codeunits(text, 0, -2) if from_floats else text)
    if numbers is not None:
        return numbers
    if not is_query and any(ord("+") in bytes_of(part) for part in text.chunks if len(part)):
        row = first_true(pc.match_substring_regex(text, r"^\d(?:[.,]\d+)?[Ee]\+[1-3]\d$"))
        if row >= 0:
            raise RowError(
                row,
                f"column {name!r} holds {shown(text[row])}, a long id that was rounded, as by a "
                "spreadsheet. Export the column as text.",
            )
    return text


def spelled_categories(column: pa.ChunkedArray, name: str) -> pa.Array:
    """A feature that the user called categorical, whose values are kept as ids are."""
    values = spelled_ids(column, name, is_query=True)
    return as_dictionary(values) if is_text(values) else values


def spelled_feature(
    column: pa.ChunkedArray, name: str, decimal: str | None, usual: str
) -> pa.Array:
    """A feature as integers, floats or flags if all its values are, and otherwise as text.

    `decimal` is the decimal mark if the user named it, and `usual` the one that goes with the
    file's separator.
    """
    if not is_text(column) or column.null_count == len(column):
        return column
    if (integers := exact_integers(column)) is not None:
        return integers
    text = to_chunks(column)
    unique_inverse = as_dictionary(text)
    words = _words(unique_inverse.dictionary)
    known = len(words) - words.null_count
    if not known:
        return text
    flags = pc.index_in(words, _FLAGS.cast(words.type))
    if flags.null_count == words.null_count:
        return flags.cast(pa.bool_()).take(unique_inverse.indices)
    if pc.all(pc.match_substring_regex(words, r"^[+-]?\d+$")).as_py():
        integers = exact_integers(words)
        return text if integers is None else integers.take(unique_inverse.indices)

    readings = [_numbers(words, mark) for mark in decimal or ".,"]
    whole = [each for each in readings if np.count_nonzero(~np.isnan(each)) == known]
    readings = whole or readings
    numbers = np.where(np.isnan(readings[0]), readings[-1], readings[0])
    if np.count_nonzero(~np.isnan(numbers)) < known:
        return text
    doubtful = pa.array((readings[0] < readings[-1]) | (readings[0] > readings[-1]))
    if doubtful.true_count:
        unusual = pc.match_substring(words, "," if usual == "." else ".")
        if not whole or unusual.true_count:
            row = first_true(doubtful.take(unique_inverse.indices))
            raise RowError(
                row,
                f"column {name!r} holds {shown(text[row])}, whose mark may be a decimal point or "
                "may group thousands. Pass decimal='.' or decimal=','.",
            )
        numbers = readings[".,".index(usual)]
    return pa.array(numbers, from_pandas=True).take(unique_inverse.indices)


def strays_among_numbers(text: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """The cells that are not numbers, if most of a column's are. A code like ``007`` is neither."""
    if not is_text(text):
        return None
    unique_inverse = as_dictionary(text)
    words = _words(unique_inverse.dictionary)
    readable = pa.array(~np.isnan(np.fmax(_numbers(words, "."), _numbers(words, ","))))
    numbers = pc.and_not(readable, pc.match_substring_regex(words, r"^0\d")).take(
        unique_inverse.indices
    )
    if 2 * numbers.true_count <= len(numbers) - numbers.null_count:
        return None
    strays = pc.and_not(words.is_valid(), readable)
    # Words such as NA are to blame only if nothing else is.
    return text.filter(
        (strays if strays.true_count else words.is_null()).take(unique_inverse.indices)
    )


def _words(text: pa.Array) -> pa.Array:
    """Text in lower case and without padding, or null where it says that a value is missing."""
    words = pc.utf8_lower(pc.utf8_trim_whitespace(text))
    return pc.if_else(pc.is_in(words, _MISSING.cast(words.type)), None, words)


def _numbers(words: pa.Array, mark: str) -> np.ndarray:
    """Each word as a number with this decimal mark, or NaN."""
    group = "[,]" if mark == "." else "[.]"
    digits = rf"(?:\d+|[1-9]\d{{0,2}}(?:(?:{group}|{_SPACES})\d{{3}})+)"
    number = rf"^[+-]?(?:(?:{digits}(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[+-]?\d{{1,3}})?|inf)$"
    valid = pc.if_else(pc.match_substring_regex(words, number), words, None)
    bare = pc.replace_substring_regex(valid, f"{group}|{_SPACES}", "")
    return pc.replace_substring(bare, ",", ".").cast(pa.float64()).to_numpy(zero_copy_only=False)
