"""Processes that each hold a share of every chunk of a log.

A chunk is its shares in order of rank. Work on rows stays with the member that holds them. Where a
decision needs the whole chunk, the members gather a few numbers a page, and each makes it alike.
Every member must make the same calls here in the same order, even if its share is empty.
"""

from collections import Counter
from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from bayesclick.errors import DataError

T = TypeVar("T")


class Team:
    """One process, working alone."""

    rank, size = 0, 1

    def all_gather(self, value: T) -> list[T]:
        """Every member's `value`, in order of rank."""
        return [value]

    def first(self, value: T | None) -> T:
        """The value of the first member that has one. Some member must."""
        return next(each for each in self.all_gather(value) if each is not None)

    def total(self, count: int) -> int:
        """The sum of every member's `count`."""
        return sum(self.all_gather(int(count)))

    def counted(self, report: Mapping[str, int]) -> Counter[str]:
        """The sum of every member's counts by reason."""
        return sum(map(Counter, self.all_gather(dict(report))), Counter[str]())

    def joined(self, values: np.ndarray) -> np.ndarray:
        """Every member's `values`, one after another."""
        return values if self.size == 1 else np.concatenate(self.all_gather(values))

    def joined_if_any(self, values: np.ndarray | None, size: int, fill: float) -> np.ndarray | None:
        """As `joined`, or None if no member has values. One that has none gives `size` `fill`s."""
        kinds = self.all_gather(None if values is None else values.dtype)
        kind = next((each for each in kinds if each is not None), None)
        if kind is None:
            return None
        return self.joined(np.full(size, fill, kind) if values is None else values)

    def own(self, size: int) -> slice:
        """Where this member's `size` values lie among those that `joined` gives."""
        start = sum(self.all_gather(size)[: self.rank])
        return slice(start, start + size)

    def among(self, places: np.ndarray, size: int) -> np.ndarray:
        """Those of some `places` in the whole that lie in this member's `size`, as places there."""
        own = self.own(size)
        return places[(own.start <= places) & (places < own.stop)] - own.start

    def share_of(self, start: int, stop: int) -> range:
        """This member's equal part of a range."""
        length = stop - start
        return range(*(start - (-length * i // self.size) for i in (self.rank, self.rank + 1)))

    def agree(self, value: object, what: str) -> None:
        """Stop every member unless all have the same `value`, which describes their `what`."""
        if any(other != value for other in self.all_gather(value)):
            raise DataError(
                f"The processes were given different {what}. Give each the same posterior and "
                "options, and the whole log in the same order: they divide it among themselves."
            )


ALONE = Team()
