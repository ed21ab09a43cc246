"""The processes that share a fit. Each owns some queries; only shared sums travel."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist

T = TypeVar("T")


class Collective:
    """One process, working alone."""

    rank, size = 0, 1

    def all_reduce(self, values: np.ndarray) -> np.ndarray:
        """The sum of every member's `values`."""
        return values

    def all_gather(self, value: T) -> list[T]:
        """Every member's `value`, in order of rank."""
        return [value]


class ProcessCollective(Collective):
    """The processes that `torchrun` started, joined through `torch.distributed`."""

    def __init__(self) -> None:
        if not dist.is_initialized():
            if "RANK" not in os.environ:
                raise RuntimeError("distributed=True needs the program to be started by torchrun.")
            dist.init_process_group("gloo")
            atexit.register(dist.destroy_process_group)
        # The sums are small and on the CPU, whichever backend the program itself uses.
        self.group = None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def all_reduce(self, values: np.ndarray) -> np.ndarray:
        total = torch.tensor(values, dtype=torch.float64)
        with self._failing_clearly():
            dist.all_reduce(total, group=self.group)
        return total.numpy()

    def all_gather(self, value: T) -> list[T]:
        values = [value] * self.size
        with self._failing_clearly():
            dist.all_gather_object(values, value, group=self.group)
        return values

    @contextmanager
    def _failing_clearly(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise ConnectionError(
                f"Process {self.rank} lost contact with another process of the fit. Start the "
                "command again; with checkpoint= it resumes from the last chunk that was finished."
            ) from error
