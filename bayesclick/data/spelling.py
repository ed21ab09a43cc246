"""Giving types to columns that a file spelled as text."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bayesclick.data.columns import RowError, first_true, is_text, shown, to_arrow

_MISSING = pa.array(["", "na", "n/a", "#n/a", "nan", "null", "none", "\\n", "-"])
_FLAGS = pa.array(["false", "true"])
_SPACES = "[ '\u00a0\u202f\u2019]"


def exact_integers(text: pa.Array) -> pa.Array | None:
    """The integers that `text` spells, if writing them back gives the same text: not ``007``."""
    try:
        numbers = text.cast(pa.int64())
    except pa.ArrowInvalid:
        return None
    same = pc.all(pc.equal(numbers.cast(text.type), text), min_count=0).as_py()
    return numbers if same else None


def spelled_ids(column: pa.ChunkedArray, name: str, is_query: bool) -> pa.Array:
    """Ids stay text, unless every one is an integer, perhaps written from a float as ``7.0``."""
    text = to_arrow(column)
    if not is_text(text):
        return text
    distinct = text.dictionary_encode()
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
    distinct = text.dictionary_encode()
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
