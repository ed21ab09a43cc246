"""Saving a fit after each chunk, and resuming it."""

import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from bayesclick.data.log import ClickLog
from bayesclick.errors import DataError
from bayesclick.inference import storage
from bayesclick.inference.memory.same_job import fingerprint
from bayesclick.inference.state import FitState


class Checkpoint:
    """A saved posterior, with its job and a fingerprint of each chunk that went into it."""

    def __init__(self, path: Path, job: dict[str, Any], logs: Iterator[ClickLog]) -> None:
        self.path, self.job, self.fingerprints = path, job, list[int]()
        self.logs = map(self._fingerprinted, logs)

    def _fingerprinted(self, log: ClickLog) -> ClickLog:
        self.fingerprints.append(zlib.crc32(log.team.joined(np.array([fingerprint(log)])).data))
        return log

    def resume(self, fit: FitState) -> tuple[FitState, int]:
        """The fit to go on from, and how many chunks it holds. Those are read and skipped."""
        if not self.path.exists():
            return fit, 0
        saved, progress = storage.read(self.path, fit.model)
        done = progress.get("chunks", [])
        for _ in islice(self.logs, len(done)):
            pass
        if progress.get("job") != self.job or self.fingerprints != done:
            raise DataError(
                f"{self.path} is not a checkpoint of this fit: the log, the posterior, the "
                "options or the number of processes differ. Delete it, or give another path."
            )
        return saved, len(done)

    def write(self, fit: FitState, count: int) -> None:
        storage.write(fit, self.path, {"job": self.job, "chunks": self.fingerprints[:count]})
