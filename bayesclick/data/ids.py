"""Opaque ids as small integer codes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesclick.data.arrays import unique_inverse
from bayesclick.data.columns import (
    RowError,
    decoded,
    is_text,
    shown,
    to_arrow,
    to_chunks,
)
from bayesclick.data.numbers import refuse_missing, words_of
from bayesclick.errors import DataError

PLAIN_INTEGER = r"^(0|-?[1-9][0-9]{0,17})$"
# What sites log for a visitor whom they do not know.
_NOBODY = pa.array(["anonymous", "anon", "guest", "unknown", "undefined", "(not set)"])


@dataclass(frozen=True)
class Ids:
    """A column of ids, stored as ``values[codes]``.

    Attributes
    ----------
    codes : numpy.ndarray
        An int32 position in `values` for each entry.
    values : pyarrow.Array
        Distinct ids: int64 if they were integers, else large_string. Some may be unused.
    """

    codes: np.ndarray
    values: pa.Array

    def take(self, indices: np.ndarray) -> "Ids":
        """The entries at `indices`."""
        return Ids(self.codes[indices], self.values)

    def decode(self) -> pa.Array:
        """The id of each entry."""
        return self.values.take(self.codes)


def read_ids(column: pa.ChunkedArray, name: str) -> pa.Array:
    """A column of ids as integers, or as dictionary-encoded text."""
    if not is_text(column) or column.null_count:  # joining chunks of text would be a large copy
        column = comparable(to_arrow(column), name)
    return as_dictionary(to_chunks(column)) if is_text(column) else column


def as_dictionary(text: pa.ChunkedArray) -> pa.DictionaryArray:
    """A column as one dictionary-encoded array, with its values in order of first appearance."""
    if len(text) < 1000:
        return to_arrow(text).dictionary_encode()
    if text.null_count or len(runs(to_arrow(text[:1000]))) > 500:
        chunks = text.dictionary_encode().chunks
        codes = pa.concat_arrays([chunk.indices for chunk in chunks])
        return pa.DictionaryArray.from_arrays(codes, chunks[-1].dictionary, safe=False)
    # What belongs to a page repeats down its rows, and needs hashing only once a run.
    pieces = [(chunk, runs(chunk)) for chunk in text.chunks if len(chunk)]
    heads = pa.concat_arrays([chunk.take(starts[:-1]) for chunk, starts in pieces])
    lengths = np.concatenate([np.diff(starts) for _, starts in pieces])
    hashed = heads.dictionary_encode()
    codes = np.repeat(hashed.indices.to_numpy(), lengths)
    return pa.DictionaryArray.from_arrays(codes, hashed.dictionary, safe=False)


def comparable(column: pa.Array, name: str) -> pa.Array:
    """A column of ids as integers or text, either of them perhaps dictionary-encoded."""
    refuse_missing(column, name)
    kind = column.type
    if pa.types.is_dictionary(kind):
        words = column.dictionary
        if is_text(words) and not words.null_count and len(words.unique()) == len(words):
            return column
        return comparable(decoded(column), name)
    if pa.types.is_floating(kind):
        return _floats_as_ids(column, name)
    if kind == pa.uint64() or (pa.types.is_decimal(kind) and kind.scale == 0):
        try:
            return column.cast(pa.int64())
        except pa.ArrowInvalid:
            return column.cast(pa.large_string())
    if pa.types.is_integer(kind):
        return column
    if pa.types.is_nested(getattr(kind, "storage_type", kind)):
        raise DataError(f"Column {name!r} holds lists or records, not ids. Give one id a row.")
    try:
        if not isinstance(kind, pa.BaseExtensionType):
            return column.cast(pa.large_string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        pass
    distinct = getattr(column, "storage", column).dictionary_encode()
    values = distinct.dictionary.cast(kind).to_pylist()
    texts = [value.hex() if isinstance(value, bytes) else str(value) for value in values]
    return pa.array(texts, pa.large_string()).take(distinct.indices)


def _floats_as_ids(column: pa.Array, name: str) -> pa.Array:
    numbers = column.to_numpy()
    inexact = ~(np.abs(numbers) < 2.0 ** (np.finfo(numbers.dtype).nmant + 1))
    if inexact.any():
        row = int(inexact.argmax())
        raise RowError(
            row,
            f"column {name!r} holds the float {shown(column[row])}, which cannot be an exact id. "
            "Read the column as text or as integers.",
        )
    whole = numbers.astype(np.int64)
    if (whole == numbers).all():
        return pa.array(whole)
    text = pa.large_string()
    return pc.if_else(whole == numbers, pa.array(whole).cast(text), column.cast(text))


def encode(column: pa.Array) -> Ids:
    """Number the distinct values of a `comparable` column."""
    if pa.types.is_dictionary(column.type):
        used = encode(column.indices)
        return Ids(used.codes, column.dictionary.take(used.values).cast(pa.large_string()))
    if pa.types.is_integer(column.type) and len(column):
        numbers = column.to_numpy()
        low, high = int(numbers.min()), int(numbers.max())
        if high - low < 4 * len(numbers) + 1024:
            values, codes = unique_inverse(
                numbers, (low, high)
            )  # several times faster than hashing
            return Ids(codes, pa.array(values, pa.int64()))
    hashed = column.dictionary_encode()
    kind = pa.large_string() if is_text(column) else pa.int64()
    return Ids(hashed.indices.to_numpy().copy(), hashed.dictionary.cast(kind))


def changes(column: pa.Array) -> np.ndarray:
    """Whether each entry of a `comparable` column, after the first, differs from the one before."""
    if is_text(column):
        return pc.not_equal(column[1:], column[:-1]).to_numpy(zero_copy_only=False)
    numbers = (column.indices if pa.types.is_dictionary(column.type) else column).to_numpy()
    return numbers[1:] != numbers[:-1]


def runs(column: pa.Array) -> np.ndarray:
    """The offsets of a column's runs of equal ids, and its length."""
    return np.flatnonzero(np.concatenate([[True], changes(column), [True]]))


def as_values(column: pa.Array) -> pa.Array:
    """A `comparable` column as plain int64 or large_string."""
    column = decoded(column)
    return column.cast(pa.large_string() if is_text(column) else pa.int64())


def stable_hashes(ids: pa.Array) -> np.ndarray:
    """A 64-bit hash of each `comparable` id, which is the same in every run, and for 7 and "7"."""
    ids = as_values(ids)
    if not is_text(ids):
        values = ids.to_numpy()
        hashes = pd.util.hash_array(values ^ 0x5BD1E995)  # or the id 0 would have the hash 0
        if (long := (values >= 10**18) | (values <= -(10**18))).any():  # as text, these stay text
            hashes[long] = stable_hashes(ids.filter(long).cast(pa.large_string()))
        return hashes
    integers = pc.match_substring_regex(ids, PLAIN_INTEGER).to_numpy(zero_copy_only=False)
    hashes = np.empty(len(ids), np.uint64)
    hashes[integers] = stable_hashes(ids.filter(integers).cast(pa.int64()))
    texts = ids.filter(~integers).to_numpy(zero_copy_only=False)
    hashes[~integers] = pd.util.hash_array(texts, categorize=False)
    return hashes


def visitor_hashes(column: pa.Array) -> np.ndarray | None:
    """The `stable_hashes` of users or sessions, with 0 for nobody; None if these are not ids."""
    column = decoded(column)
    known = column.is_valid().to_numpy(zero_copy_only=False)
    hashes = np.zeros(len(column), np.uint64)
    if not known.any():
        return hashes
    present = column.drop_null()
    try:
        ids = encode(comparable(present, ""))
    except RowError:  # floats that have lost digits still tell most people apart
        ids = encode(present.cast(pa.large_string()))
    except DataError:
        return None
    distinct = stable_hashes(ids.values)
    if is_text(ids.values):
        words = words_of(ids.values)
        nobody = pc.or_(words.is_null(), pc.is_in(words, _NOBODY.cast(words.type)))
        distinct[nobody.to_numpy(zero_copy_only=False)] = 0
    hashes[known] = distinct[ids.codes]
    return hashes
