"""The one error that bad input raises."""

from numbers import Integral


class DataError(ValueError):
    """Input that cannot be used. The message names the cause and the fix."""


def whole_number(name: str, value: object, least: int) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise DataError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)
