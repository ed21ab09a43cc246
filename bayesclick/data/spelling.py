"""Giving types to columns that a file spelled as text."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bayesclick.data.columns import RowError, first_true, is_text, shown, to_arrow
from bayesclick.data.layout import runs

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


def _plain_digits(text: pa.Array) -> bool:
    """A quick proof from the bytes alone: only digits, and no zero in front of another."""
    if text.type != pa.large_string() or text.null_count or not len(text):
        return False
    _, offsets, data = text.buffers()
    starts = np.frombuffer(offsets, np.int64, len(text) + 1, 8 * text.offset)
    characters = np.frombuffer(data, np.uint8)
    used = characters[starts[0] : starts[-1]]
    if used.min() < ord("0") or used.max() > ord("9"):
        return False
    if len(used) == len(text):
        return True
    zeros = np.flatnonzero(characters[starts[:-1]] == ord("0"))
    return bool((starts[zeros + 1] - starts[zeros] == 1).all())


def _distinct(text: pa.Array) -> pa.DictionaryArray:
    """What belongs to a page repeats down its rows, and needs hashing only once a run."""
    if text.null_count or len(text) < 1000 or len(runs(text[:1000])) > 500:
        return text.dictionary_encode()
    starts = runs(text)
    heads = text.take(starts[:-1]).dictionary_encode()
    codes = np.repeat(heads.indices.to_numpy(), np.diff(starts))
    return pa.DictionaryArray.from_arrays(codes, heads.dictionary, safe=False)


def spelled_ids(column: pa.ChunkedArray, name: str, is_query: bool) -> pa.Array:
    """Ids stay text, unless every one is an integer, perhaps written from a float as ``7.0``."""
    text = to_arrow(column)
    if not is_text(text):
        return text
    distinct = _distinct(text)
    values = distinct.dictionary
    if pc.all(pc.ends_with(values, ".0")).as_py():
        numbers = exact_integers(pc.utf8_slice_codeunits(values, 0, -2))
    else:
        numbers = exact_integers(values)
    if numbers is not None:
        return numbers.take(distinct.indices)
    rounded = pc.match_substring_regex(values, r"^\d(?:[.,]\d+)?[Ee]\+[1-3]\d$")
    if not is_query and rounded.true_count:
        row = first_true(rounded.take(distinct.indices))
        raise RowError(
            row,
            f"column {name!r} holds {shown(text[row])}, a long id that was rounded, as by a "
            "spreadsheet. Export the column as text.",
        )
    return distinct


def spelled_feature(
    column: pa.ChunkedArray, name: str, decimal: str | None, usual: str, report: Counter[str]
) -> pa.Array:
    """A feature as integers, floats or flags if all its values are, and otherwise as text.

    `decimal` is the decimal mark if the user named it, and `usual` the one that goes with the
    file's separator.
    """
    text = to_arrow(column)
    if not is_text(text):
        return text
    distinct = _distinct(text)
    words = pc.utf8_lower(pc.utf8_trim_whitespace(distinct.dictionary))
    words = pc.if_else(pc.is_in(words, _MISSING.cast(words.type)), None, words)
    known = len(words) - words.null_count
    if not known:
        return text
    flags = pc.index_in(words, _FLAGS.cast(words.type))
    if flags.null_count == words.null_count:
        return flags.cast(pa.bool_()).take(distinct.indices)
    if pc.all(pc.match_substring_regex(words, r"^[+-]?\d+$")).as_py():
        integers = exact_integers(words)
        return text if integers is None else integers.take(distinct.indices)

    readings = [_numbers(words, mark) for mark in decimal or ".,"]
    whole = [each for each in readings if np.count_nonzero(~np.isnan(each)) == known]
    readings = whole or readings
    numbers = np.where(np.isnan(readings[0]), readings[-1], readings[0])
    read = np.count_nonzero(~np.isnan(numbers))
    if read < known:
        if np.count_nonzero(np.nan_to_num(numbers, posinf=0, neginf=0) % 1) > known / 2:
            other = words[first_true(pc.and_(words.is_valid(), pa.array(np.isnan(numbers))))]
            report[f"column read as categories because of {shown(other)}: {name}"] = 1
        return text
    doubtful = pa.array((readings[0] < readings[-1]) | (readings[0] > readings[-1]))
    if doubtful.true_count:
        unusual = pc.match_substring(words, "," if usual == "." else ".")
        if not whole or unusual.true_count:
            row = first_true(doubtful.take(distinct.indices))
            raise RowError(
                row,
                f"column {name!r} holds {shown(text[row])}, whose mark may be a decimal point or "
                "may group thousands. Pass decimal='.' or decimal=','.",
            )
        numbers = readings[".,".index(usual)]
    return pa.array(numbers, from_pandas=True).take(distinct.indices)


def _numbers(words: pa.Array, mark: str) -> np.ndarray:
    """Each word as a number with this decimal mark, or NaN."""
    group = "[,]" if mark == "." else "[.]"
    digits = rf"(?:\d+|[1-9]\d{{0,2}}(?:(?:{group}|{_SPACES})\d{{3}})+)"
    number = rf"^[+-]?(?:(?:{digits}(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[+-]?\d{{1,3}})?|inf)$"
    valid = pc.if_else(pc.match_substring_regex(words, number), words, None)
    bare = pc.replace_substring_regex(valid, f"{group}|{_SPACES}", "")
    return pc.replace_substring(bare, ",", ".").cast(pa.float64()).to_numpy(zero_copy_only=False)
