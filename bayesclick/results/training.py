"""Running the loop for a user: checked options, a progress bar, and checkpoints."""

import os
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from bayesclick.data.log import ClickLog
from bayesclick.data.source import chunks
from bayesclick.errors import DataError
from bayesclick.inference.fit import Fit, learn
from bayesclick.inference.loop import Work
from bayesclick.inference.settle import MOST_PASSES
from bayesclick.inference.shards import joined, own_part
from bayesclick.inference.team import Distributed, Team
from bayesclick.results import storage

_QUIET_SECONDS = 2.0


def train(
    fit: Fit,
    source: Any,
    *,
    discount: float = 1.0,
    seed: int = 0,
    passes: int | None = None,
    device: str = "cpu",
    checkpoint: str | os.PathLike[str] | None = None,
    distributed: bool = False,
    progress: bool = True,
) -> Fit:
    """`fit` after it has taken in `source`. The options are those of `Posterior.update`."""
    _check(discount, seed, passes, device)
    team = Distributed() if distributed else Team()
    logs, done, ledger = chunks(source), 0, None
    if checkpoint is not None:
        job = {"seed": seed, "passes": passes, "discount": discount, "from": fit.impressions}
        ledger = _Ledger(Path(checkpoint), job, logs)
        fit, done = ledger.resume(fit)
        logs, discount = ledger.logs, 1.0 if done else discount

    before, fit = fit.pages, replace(fit, guide=own_part(fit.guide, team))
    quiet = not progress or team.rank > 0
    with tqdm(
        desc="Fitting", unit=" passes", delay=_QUIET_SECONDS, disable=quiet, leave=False
    ) as bar:
        work = Work((seed,), passes or MOST_PASSES, device=torch.device(device), team=team)
        for grown, count in learn(fit, logs, replace(work, tick=bar.update), discount):
            fit = grown
            bar.set_postfix_str(f"{fit.pages:,} pages", refresh=False)
            if ledger is not None:
                whole = replace(fit, guide=joined(fit.guide, team))
                fit = replace(fit, guide=own_part(whole.guide, team))  # as a resumed fit has it
                if team.rank == 0:
                    ledger.write(whole, done + count)
    if fit.pages == before and not done:
        raise DataError("The log is empty: no chunk came. Was the iterator already used up?")
    if not fit.converged and passes is None and (not before or fit.pages > before):
        warnings.warn("This posterior did not meet the test of convergence.", stacklevel=3)
    return replace(fit, guide=joined(fit.guide, team))


def _check(discount: float, seed: int, passes: int | None, device: str) -> None:
    if not 0 < discount <= 1:
        raise DataError(f"discount must be above 0 and at most 1 (keep all), not {discount}.")
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise DataError(f"seed must be a whole number, 0 or more, not {seed!r}.")
    if passes is not None and (not isinstance(passes, int | np.integer) or passes < 1):
        raise DataError(f"passes must be a whole number, 1 or more, not {passes!r}.")
    kind = str(device).partition(":")[0]
    if kind != "cpu" and not (kind == "cuda" and torch.cuda.is_available()):
        raise DataError(f"The device {device!r} is not available here. Use device='cpu'.")


class _Ledger:
    """A checkpoint: a posterior, with a fingerprint of each chunk that went into it."""

    def __init__(self, path: Path, job: dict[str, Any], logs: Iterator[ClickLog]) -> None:
        self.path, self.job, self.fingerprints = path, job, list[int]()
        self.logs = map(self._noted, logs)

    def _noted(self, log: ClickLog) -> ClickLog:
        code = 0
        for values in (log.starts, log.rank, log.click, log.doc.codes, log.query.codes):
            code = zlib.crc32(b"" if values is None else np.ascontiguousarray(values).data, code)
        self.fingerprints.append(code)
        return log

    def resume(self, fit: Fit) -> tuple[Fit, int]:
        """The fit to go on from, and how many chunks it holds. Those are read past."""
        if not self.path.exists():
            return fit, 0
        saved, progress = storage.read(self.path, fit.model)
        done = progress.get("chunks", [])
        for _ in islice(self.logs, len(done)):
            pass
        if progress.get("job") != self.job or self.fingerprints != done:
            raise DataError(
                f"{self.path} is not a checkpoint of this fit: the log or the options differ. "
                "Delete it, or give another path."
            )
        return saved, len(done)

    def write(self, fit: Fit, count: int) -> None:
        storage.write(fit, self.path, {"job": self.job, "chunks": self.fingerprints[:count]})
