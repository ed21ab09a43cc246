"""The processes that share a fit. Each owns some queries, and they add up their shared sums."""

import atexit
import os
import pickle
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from bayesclick.errors import DataError
from bayesclick.team import Team

T = TypeVar("T")

TIMEOUT_VARIABLE, _TIMEOUT_SECONDS = "BAYESCLICK_TIMEOUT_SECONDS", "600"
_HEAD_BYTES = 496
_HEAD = f"qq{_HEAD_BYTES}s"


class Collective(Team):
    """A team that fits together. This one has a single member."""

    def all_reduce(self, values: np.ndarray) -> np.ndarray:
        """The sum of every member's `values`."""
        return values

    def all_to_all(self, values: Sequence[T]) -> list[T]:
        """What each member has for this one, given what this one has for each, in order of rank."""
        return list(values)

    def all_gather(self, value: T) -> list[T]:
        return _unless_refused(self.all_to_all([value] * self.size))

    @contextmanager
    def refusing_together(self) -> Iterator[None]:
        """Raise one member's `DataError` in all. Inside, they may use `all_gather` alone."""
        try:
            yield
        except DataError as error:
            if not isinstance(error, _RefusedElsewhereError):
                self.all_to_all([_Refusal(str(error))] * self.size)
            raise
        self.all_gather(None)


class _Refusal(NamedTuple):
    message: str


class _RefusedElsewhereError(DataError):
    """Another member has refused its share of the log."""


def _unless_refused(values: list[T]) -> list[T]:
    for value in values:
        if isinstance(value, _Refusal):
            raise _RefusedElsewhereError(value.message)
    return values


class ProcessCollective(Collective):
    """The processes that `torchrun` started, joined through `torch.distributed`."""

    def __init__(self) -> None:
        self.seconds = _timeout_seconds()
        if not dist.is_initialized():
            if "RANK" not in os.environ:
                raise RuntimeError("distributed=True needs the program to be started by torchrun.")
            dist.init_process_group("gloo", timeout=timedelta(seconds=self.seconds))
            atexit.register(dist.destroy_process_group)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    @property
    def group(self) -> dist.ProcessGroup:
        return _own_group(dist.group.WORLD, self.seconds)

    def all_reduce(self, values: np.ndarray) -> np.ndarray:
        total = torch.tensor(values, dtype=torch.float64)
        with self._failing_clearly():
            dist.all_reduce(total, group=self.group)
        return total.numpy()

    def all_to_all(self, values: Sequence[T]) -> list[T]:
        others = {id(value): value for i, value in enumerate(values) if i != self.rank}
        pickled = {key: pickle.dumps(value, protocol=5) for key, value in others.items()}
        sent = [b"" if i == self.rank else pickled[id(value)] for i, value in enumerate(values)]
        del pickled
        # The first message has the length of the value and its start, which is often all of it.
        longest = max(map(len, sent))
        heads = [struct.pack(_HEAD, longest, len(each), each) for each in sent]
        heads = self._swapped(heads, [struct.calcsize(_HEAD)] * self.size)
        longests, sizes, received = zip(*(struct.unpack(_HEAD, x) for x in heads), strict=True)
        if max(longests) > _HEAD_BYTES:
            received = self._swapped(sent, sizes)
        return [values[i] if i == self.rank else pickle.loads(x) for i, x in enumerate(received)]

    def _swapped(self, sent: Sequence[Any], sizes: Sequence[int]) -> Any:
        """The bytes that each member has for this one, whose `sizes` are known."""
        data = torch.from_numpy(np.frombuffer(bytearray().join(sent), np.uint8))
        received = torch.empty(sum(sizes), dtype=torch.uint8)
        with self._failing_clearly():
            dist.all_to_all_single(received, data, sizes, list(map(len, sent)), group=self.group)
        return [part.numpy().data for part in received.split(sizes)]

    @contextmanager
    def _failing_clearly(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise ConnectionError(
                f"Process {self.rank} lost contact with another process of the fit, which has "
                f"ended or has not answered for {self.seconds:g} seconds ({TIMEOUT_VARIABLE}). "
                "Start the command again; with checkpoint= it resumes from the last chunk that "
                "was finished."
            ) from error


@cache
def _own_group(world: object, seconds: float) -> dist.ProcessGroup:
    """A group on the CPU with our time limit, whichever backend and limit the `world` has."""
    atexit.register(_own_group.cache_clear)  # a group that outlives Python aborts the process
    return dist.new_group(backend="gloo", timeout=timedelta(seconds=seconds))


def _timeout_seconds() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE, _TIMEOUT_SECONDS)
    if not text.isdecimal() or not int(text):
        raise DataError(f"{TIMEOUT_VARIABLE} must be a whole number from 1, not {text!r}.")
    return float(text)
