"""Times, however they are spelled."""

import numpy as np
import pandas as pd
import pyarrow as pa

from bayesclick.data.columns import decoded, shown, to_arrow
from bayesclick.errors import DataError


def chronological(times: pd.Series, starts: np.ndarray) -> np.ndarray:
    """Pages in the order of their earliest time. Ties keep the log's order."""
    orders = []
    for reading in _readings(times):
        earliest = np.fmin.reduceat(reading, starts[:-1])
        if np.isnan(earliest).all():
            return np.arange(len(earliest))
        # A page with no time stays beside the page before it.
        orders.append(np.argsort(pd.Series(earliest).ffill().bfill().to_numpy(), kind="stable"))
    if not orders or not np.array_equal(orders[0], orders[-1]):
        fault = "may put the day or the month first" if orders else "cannot all be read as times"
        raise DataError(
            f"The values of column {times.name!r}, such as {shown(times.dropna().iloc[0])}, "
            f"{fault}. Write them as 2024-01-31T09:30:00, or pass time=None to split by row order."
        )
    return orders[0]


def _readings(times: pd.Series) -> list[np.ndarray]:
    """Every way to read a column as numbers that grow with time."""
    if pd.api.types.is_datetime64_any_dtype(times.dtype):
        return [_seconds(times)]
    if pd.api.types.is_timedelta64_dtype(times.dtype):
        return [times.dt.total_seconds().to_numpy()]
    if pd.api.types.is_numeric_dtype(times.dtype):
        return [times.to_numpy(np.float64, na_value=np.nan)]
    column = decoded(to_arrow(times))
    if pa.types.is_nested(column.type):
        return []
    codes, unique_inverse = pd.factorize(column.to_pandas())
    texts = pd.Series(unique_inverse).astype(str).str.strip()
    return [np.append(reading, np.nan)[codes] for reading in _text_readings(texts)]


def _seconds(times: pd.Series) -> np.ndarray:
    return (times - pd.Timestamp(0, tz=times.dt.tz)).dt.total_seconds().to_numpy()


def _text_readings(texts: pd.Series) -> list[np.ndarray]:
    try:
        return [pd.to_numeric(texts).to_numpy(np.float64)]
    except ValueError:
        pass
    try:
        return [_seconds(pd.to_datetime(texts, format="ISO8601", utc=True))]
    except ValueError:
        pass
    short = texts.str.extract(r"^(\d{1,2})[./-](\d{1,2})[./-](\d{4}|\d{2})\b,?(.*)$")
    spellings = [texts]
    if short[0].notna().all():
        # Spelled year first, a date has one reading, or none: the parser cannot swap its parts.
        year = short[2].where(short[2].str.len() == 4, "20" + short[2])
        spellings = [
            year + "-" + short[month] + "-" + short[1 - month] + short[3]
            for month in (0, 1)
            if short[month].astype(int).max() <= 12
        ]
    try:
        return [_seconds(pd.to_datetime(each, format="mixed", utc=True)) for each in spellings]
    except (ValueError, OverflowError):
        return []
