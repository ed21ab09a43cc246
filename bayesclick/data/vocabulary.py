"""Append-only numbering of opaque ids."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_INTEGER = r"^(0|-?[1-9][0-9]{0,17})$"
_MOST_CHUNKS = 64


@dataclass(frozen=True)
class Vocabulary:
    """Ids in the order in which they arrived. The integer 7 and the text "7" are one id.

    A grown vocabulary shares its memory with the one it came from, which stays as it was.
    """

    values: pa.ChunkedArray = field(default_factory=lambda: pa.chunked_array([], pa.int64()))

    def __len__(self) -> int:
        return len(self.values)

    def extend(self, ids: pa.Array) -> tuple["Vocabulary", np.ndarray]:
        """The vocabulary with any new ones among the distinct `ids`, and the code of each."""
        if not len(self):
            return Vocabulary(pa.chunked_array([ids])), np.arange(len(ids))
        known, ids = self._alike(ids)
        # Hashing the few that arrive and scanning the many known needs no index to be kept.
        found = pc.index_in(known, value_set=ids, skip_nulls=False).combine_chunks()
        codes = np.full(len(ids), -1)
        codes[found.drop_null().to_numpy()] = pc.indices_nonzero(found.is_valid()).to_numpy()
        new = np.flatnonzero(codes < 0)
        if not len(new):
            return Vocabulary(known), codes
        codes[new] = len(known) + np.arange(len(new))
        chunks = [*known.chunks, ids.take(new)]
        if len(chunks) > _MOST_CHUNKS:
            chunks = [chunks[0], pa.concat_arrays(chunks[1:])]
        return Vocabulary(pa.chunked_array(chunks)), codes

    def _alike(self, ids: pa.Array) -> tuple[pa.ChunkedArray, pa.Array]:
        """Both sets of ids in one type: integers if that loses nothing, and otherwise text."""
        if ids.type == self.values.type:
            return self.values, ids
        text = ids.cast(pa.large_string())
        integers = pa.types.is_integer(self.values.type)
        if integers and pc.all(pc.match_substring_regex(text, _INTEGER), min_count=0).as_py():
            return self.values, text.cast(pa.int64())
        return self.values.cast(pa.large_string()), text


def as_ids(labels: pd.Series) -> pa.Array:
    """Python values as integers or text, with null for a missing one."""
    kind = pd.api.types.infer_dtype(labels.dropna())
    if kind == "integer" and labels.dropna().abs().max() < 2**63:
        return pa.array(labels, pa.int64(), from_pandas=True)
    if kind != "string":
        labels = labels.map(_label, na_action="ignore")
    return pa.array(labels.astype(object), pa.large_string(), from_pandas=True)


def _label(value: object) -> str:
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value)
