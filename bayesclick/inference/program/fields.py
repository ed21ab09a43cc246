"""A CTR model's fields: which columns to use by default, and fields with several values.

A field with several values is encoded as several columns that share one vocabulary. The first has
the field's name. A row with fewer values than there are columns repeats its first.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, takewhile

import numpy as np
import pandas as pd
from scipy.special import bdtrc

from bayesclick.data.columns import RowError, find, plain
from bayesclick.data.encoded import EncodedLog
from bayesclick.data.encoder import Encoder
from bayesclick.data.log import ClickLog
from bayesclick.data.readers.flat import given_name
from bayesclick.data.vocabulary import Vocabulary, as_ids
from bayesclick.errors import DataError

MOST_VALUES = 100  # of one field in one row

_COLLECTIONS = list, tuple, set, frozenset, np.ndarray
_ADDRESS = r"[\w.+-](?:@|%40)[\w-]+\.[A-Za-z]{2}"
_ADDRESS_SHARE = 0.05  # of a column's distinct values; a few queries are addresses too
_UNIQUE_SHARE, _FEWEST_ROWS = 0.9, 20
_IDS = re.compile(r"(user|visitor|customer|query|keyword|doc|ad|item|product)(id)?")
_PURITY, _COINCIDENCE = 0.95, 1e-6
_METRICS = re.compile(
    r"\b(ctr|cpc|cpm|cpa|roas|cost|spen[dt]|revenue|sales|rate|clicks|interactions|conv\w*)\b"
)


def default_fields(log: ClickLog, named: Sequence[str]) -> tuple[list[str], dict[str, int]]:
    """The columns that are safe to predict from, and a report of the others. `named` ones stay."""
    columns = {given_name(name): log.features[name] for name in log.features}
    never = ("satisfied", "page") if find("doc", list(columns)) else ("satisfied",)
    kept = {find(name, list(columns)) for name in named}
    fields, report = [], {}
    for name, values in columns.items():
        if plain(name) in never:
            continue
        if name not in kept and (fault := _fault(name, values, log)):
            reason = f"values of {name!r}, left out since {fault} (name it in fields= to keep it)"
            report[reason] = int(values.count())
        else:
            fields.append(name)
    if not fields:
        raise DataError(
            "The table has no column to predict clicks from. Add a field or more."
            + "".join(f" It has {cells:,} {reason}." for reason, cells in report.items())
        )
    return fields, report


def _fault(name: str, values: pd.Series, log: ClickLog) -> str | None:
    """Why a column should not be a field, if it should not."""
    if _is_structured(values):
        return "it holds records or vectors"
    several, numeric = holds_several(values), pd.api.types.is_float_dtype(values.dtype)
    distinct = pd.Series((values.explode() if several else values).dropna().unique())
    text = not pd.api.types.is_numeric_dtype(distinct.dtype)
    if text and distinct.astype(str).str.contains(_ADDRESS).mean() >= _ADDRESS_SHARE:
        return "it holds e-mail addresses"
    totals = log.impressions
    is_id = _IDS.fullmatch(re.sub(r"[\W_]", "", name.casefold()))
    if log.click is not None and not is_id:
        comparable = values.map(_members).map(len) if several else values
        if _gives_click_away(comparable, log.click > 0):
            return "it gives the click away"
        if totals is not None and not text and _measures_clicks(name, values, log.click, totals):
            return "it gives the clicks away"
    impressions = values.count() if totals is None else totals.sum()
    unique = len(distinct) >= max(_UNIQUE_SHARE * impressions, _FEWEST_ROWS)
    if unique and not (numeric or several or is_id):
        return "it is nearly unique in each row"
    return None


def _gives_click_away(values: pd.Series, clicked: np.ndarray) -> bool:
    """Whether some state of the column occurs on clicked rows alone, too often for coincidence."""
    if clicked.all() or not clicked.any():
        return False
    codes = pd.factorize(values, use_na_sentinel=False)[0]
    states = [values.isna().to_numpy(), codes != np.bincount(codes[~clicked]).argmax()]
    if pd.api.types.is_numeric_dtype(values.dtype):
        numbers = values.to_numpy(float, na_value=np.nan)
        beyond = (numbers > np.fmax.reduce(numbers[~clicked])) | (
            numbers < np.fmin.reduce(numbers[~clicked])
        )
        # A strong, honest predictor also has a few clicked rows at its extreme.
        states += [beyond] if 2 * beyond.sum() >= clicked.sum() else []
    return any(
        (hits := int(clicked[state].sum())) >= max(_PURITY * state.sum(), 1)
        and bdtrc(hits - 1, int(state.sum()), clicked.mean()) < _COINCIDENCE
        for state in states
    )


def _measures_clicks(name: str, values: pd.Series, clicks: np.ndarray, shown: np.ndarray) -> bool:
    """Whether a report's column of numbers is a result of its clicks, as cost and CTR are."""
    if _METRICS.search(name.casefold().replace("_", " ")):
        return True
    table = pd.DataFrame(
        {"x": values.astype(float), "clicks": clicks, "rate": clicks / shown.clip(1)}
    )
    return len(table) >= _FEWEST_ROWS and table.corr("spearman")["x"].iloc[1:].max() > _PURITY


def holds_several(values: pd.Series) -> bool:
    """Whether any cell is a list or the like."""
    mixed = values.dtype == object and pd.api.types.infer_dtype(values).startswith("mixed")
    return mixed and any(isinstance(cell, _COLLECTIONS) for cell in values)


def _is_structured(values: pd.Series) -> bool:
    """Whether some cell is neither one value nor a list of labels."""
    if values.dtype != object or not pd.api.types.infer_dtype(values).startswith("mixed"):
        return False
    listed = (x for cell in values if isinstance(cell, _COLLECTIONS) for x in cell)
    return any(isinstance(cell, dict) for cell in values) or any(
        isinstance(x, (dict, *_COLLECTIONS)) or (isinstance(x, float | np.floating) and x % 1 > 0)
        for x in listed
    )


def _members(cell: object) -> list[object]:
    """A cell's distinct values, in an order that does not depend on the one they came in."""
    if not isinstance(cell, _COLLECTIONS):
        return [] if pd.isna(cell) else [cell]  # type: ignore[call-overload]
    return [value for _, value in sorted({str(each): each for each in cell}.items())]


def _column(field: str, place: int) -> str:
    return f"{field} (value {place + 1})" if place else field


def columns_of_field(field: str, rows: EncodedLog) -> list[str]:
    """The encoded columns that hold a categorical field's values."""
    return list(takewhile(rows.levels.__contains__, (_column(field, i) for i in count())))


def encode(encoder: Encoder, log: ClickLog, fields: Sequence[str]) -> tuple[Encoder, EncodedLog]:
    """As `Encoder.encode`, for fields of which some may hold several values in a row."""
    found = {name: find(name, list(log.features)) for name in fields}
    for name, column in found.items():
        if column and _is_structured(log.features[column]):
            raise DataError(f"{name!r} holds records or vectors. Give each entry its own column.")
    several = {k: log.features[v] for k, v in found.items() if v and holds_several(log.features[v])}
    encoder, rows = encoder.encode(log, tuple(name for name in fields if name not in several))
    for name, cells in several.items():
        if name in encoder.scalings:
            raise DataError(f"The field {name!r} is numeric, but holds lists. Give one number.")
        members = [_members(cell) or [None] for cell in cells]
        lengths = np.array([len(each) for each in members])
        if lengths.max() > MOST_VALUES:
            raise RowError(
                int(log.source_rows[lengths.argmax()]),
                f"{name!r} holds {lengths.max():,} values. A field takes up to {MOST_VALUES}.",
            )
        flat = pd.Series([value for each in members for value in each], dtype=object)
        ids = as_ids(flat).dictionary_encode("encode")
        vocabulary, levels = encoder.vocabularies.get(name, Vocabulary()).extend(ids.dictionary)
        encoder = replace(encoder, vocabularies=encoder.vocabularies | {name: vocabulary})
        places, starts = ids.indices.to_numpy(), lengths.cumsum() - lengths
        columns = {
            _column(name, i): places[starts + i * (i < lengths)] for i in range(lengths.max())
        }
        rows = replace(rows.adding(**columns), levels=rows.levels | dict.fromkeys(columns, levels))
    return encoder, rows


def global_codes(field: str, rows: EncodedLog) -> np.ndarray:
    """[row, place]: the global codes of a categorical field's values, padded with -1."""
    codes = np.column_stack([rows.levels[k][rows.column(k)] for k in columns_of_field(field, rows)])
    codes[:, 1:][codes[:, 1:] == codes[:, :1]] = -1
    return codes
