"""Running the loop for a user: checked options, a progress bar, and checkpoints."""

import os
import warnings
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from bayesclick.data.encoded import concatenate
from bayesclick.data.log import ClickLog
from bayesclick.errors import DataError, whole_number
from bayesclick.inference import nuts, pyro_svi, storage
from bayesclick.inference.collective import Collective, ProcessCollective
from bayesclick.inference.options import MOST_PASSES, FitOptions
from bayesclick.inference.program.inputs import whole
from bayesclick.inference.sharding import joined, own_part
from bayesclick.inference.state import FitState
from bayesclick.inference.stream import learn, resampled

_QUIET_SECONDS = 2.0
NUTS_RESULTS, PYRO_RESULTS = 200_000, 5_000_000


def train(
    fit: FitState,
    source: Any,
    *,
    discount: float = 1.0,
    valid: Any = None,
    seed: int = 0,
    passes: int | None = None,
    device: str = "cpu",
    checkpoint: str | os.PathLike[str] | None = None,
    distributed: bool = False,
    progress: bool = True,
) -> FitState:
    """`fit` after it has taken in `source`. The options are those of `Posterior.update`."""
    _check(discount, seed, passes, device)
    if fit.guide.samples is not None and not fit.guide.samples.has_sites:
        raise DataError(
            "This posterior is kept as draws from Pyro's own inference, which cannot take in more "
            "pages. Fit the model again on the old and the new pages together."
        )
    if valid is not None:
        if not any(
            predictor.component_terms and not predictor.local for predictor in fit.guide.predictors
        ):
            raise DataError("valid= is for bc.CTR, which stops early. Other models need none.")
        valid = whole(fit.model, valid)
        if valid.click is None:
            raise DataError(f"valid=: {fit.model.no_outcome}")
    if distributed and (fit.guide.components or not fit.model.of_pages):
        raise DataError("distributed=True is for click models without factors or a backbone.")
    collective = ProcessCollective() if distributed else Collective()
    logs, done, ledger = fit.model.chunks(source), 0, None
    if checkpoint is not None:
        job = {"seed": seed, "passes": passes, "discount": discount, "from": fit.impressions}
        ledger = _Checkpoint(Path(checkpoint), job, logs)
        fit, done = ledger.resume(fit)
        logs, discount = ledger.logs, 1.0 if done else discount

    before, converged, fit = (
        fit.pages,
        fit.converged,
        replace(fit, guide=own_part(fit.guide, collective)),
    )
    with _bar("Fitting", "passes", progress and not collective.rank) as bar:
        fit_options = FitOptions(
            (seed,), passes or MOST_PASSES, device=torch.device(device), collective=collective
        )
        for grown, count in learn(
            fit, logs, replace(fit_options, callback=bar.update), discount, valid
        ):
            fit = grown
            bar.set_postfix_str(f"{fit.pages:,} pages", refresh=False)
            if ledger is not None:
                merged = replace(fit, guide=joined(fit.guide, collective))
                fit = replace(
                    fit, guide=own_part(merged.guide, collective)
                )  # as a resumed fit has it
                if collective.rank == 0:
                    ledger.write(merged, done + count)
    if fit.pages == before and not done:
        raise DataError("The log is empty: no chunk came. Was the iterator already used up?")
    if converged and not fit.converged and passes is None:
        warnings.warn("This posterior did not meet the test of convergence.", stacklevel=3)
    return replace(fit, guide=joined(fit.guide, collective))


def sample(
    fit: FitState, source: Any, chains: int, draws: int, warmup: int, **options: Any
) -> FitState:
    """A first fit by NUTS, which starts from the variational one."""
    _check_draws(fit, "NUTS", chains, draws, warmup)
    logs = _all_chunks(fit, source, "NUTS", NUTS_RESULTS)
    fit = train(fit, logs, **options)
    rows = concatenate([fit.model.encode(fit.encoder, log)[1] for log in logs])
    rows = fit.guide.completed(rows, learning=False)
    with _bar("NUTS", "draws", options["progress"], chains * (warmup + draws)) as bar:
        guide = nuts.sample(
            fit.guide, fit.model, rows, chains, draws, warmup, options["seed"], bar.update
        )
    return replace(fit, guide=guide)


def train_with_pyro(
    fit: FitState,
    source: Any,
    pyro_options: pyro_svi.PyroOptions,
    chains: int,
    draws: int,
    warmup: int | None,
    **options: Any,
) -> FitState:
    """A first fit by Pyro's own SVI; and then by NUTS, if there is a `warmup`."""
    name, most = ("Pyro's SVI", PYRO_RESULTS) if warmup is None else ("NUTS", NUTS_RESULTS)
    seed, progress = options["seed"], options["progress"]
    _check(1.0, seed, options["passes"], options["device"])
    _check_draws(fit, name, chains, draws, 1 if warmup is None else warmup)
    if options["checkpoint"] is not None or options["distributed"] or options["device"] != "cpu":
        raise DataError(f"{name} runs in one process on the CPU, with no checkpoint.")
    encoder, encoded, report = fit.encoder, [], Counter[str]()
    for log in _all_chunks(fit, source, name, most):
        encoder, rows = fit.model.encode(encoder, log)
        if "click" not in rows.columns:
            raise DataError(fit.model.no_outcome)
        encoded.append(rows)
        report.update(log.report)
    rows = concatenate(encoded)
    problem = pyro_svi.Problem(fit.model, fit.guide.completed(rows, learning=True))
    pyro_svi.check_size(problem, chains * draws)
    if warmup is not None and problem.declared.parameters:
        raise DataError(
            f"NUTS cannot train the parameter {problem.declared.parameters[0]!r}. Give it a prior "
            "with pyro.sample, or use method='pyro'."
        )

    with _bar("Fitting", "steps", progress) as bar:
        trained = pyro_svi.optimise(problem, pyro_options, options["passes"], seed, bar.update)
    if warmup is None:
        guide = pyro_svi.drawn(problem, trained, chains, draws)
        if not trained.converged and not (options["passes"] or pyro_options.steps):
            warnings.warn("Pyro's SVI has not converged. Raise steps=.", stacklevel=3)
    else:
        with _bar("NUTS", "draws", progress, chains * (warmup + draws)) as bar:
            guide = nuts.sample_own(problem, trained, chains, draws, warmup, seed, bar.update)
    impressions = int(rows.starts[-1])
    return replace(
        fit,
        encoder=encoder,
        guide=guide,
        sample=resampled(fit, rows, np.random.default_rng(seed)),
        pages=len(rows),
        impressions=impressions,
        report=dict(report + Counter(problem.left_out)),
        elbo=tuple(value / impressions for value in trained.elbo),
        converged=trained.converged or warmup is not None,
    )


def _check_draws(fit: FitState, method: str, chains: int, draws: int, warmup: int) -> None:
    for name, value, least in (("chains", chains, 1), ("draws", draws, 4), ("warmup", warmup, 1)):
        whole_number(name, value, least)
    if fit.guide.components:
        raise DataError(f"{method} cannot sample factors or a network. Use the default method.")


def _all_chunks(fit: FitState, source: Any, method: str, most: int) -> list[ClickLog]:
    """The log for a method that holds it whole, which takes up to `most` results."""
    logs, size = [], 0
    for log in fit.model.chunks(source):
        logs.append(log)
        if (size := size + len(log.rank)) > most:
            raise DataError(
                f"{method} takes up to {most:,} results, and this log has more. "
                "Use the default method, or a part of the log."
            )
    if not logs:
        raise DataError("The log is empty: no chunk came. Was the iterator already used up?")
    return logs


def _bar(title: str, unit: str, shown: bool, total: int | None = None) -> tqdm:
    return tqdm(
        desc=title,
        total=total,
        unit=f" {unit}",
        delay=_QUIET_SECONDS,
        disable=not shown,
        leave=False,
    )


def _check(discount: float, seed: int, passes: int | None, device: str) -> None:
    if not 0 < discount <= 1:
        raise DataError(f"discount must be above 0 and at most 1 (keep all), not {discount}.")
    whole_number("seed", seed, 0)
    if passes is not None:
        whole_number("passes", passes, 1)
    kind = str(device).partition(":")[0]
    if kind != "cpu" and not (kind == "cuda" and torch.cuda.is_available()):
        raise DataError(f"The device {device!r} is not available here. Use device='cpu'.")


class _Checkpoint:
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

    def resume(self, fit: FitState) -> tuple[FitState, int]:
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

    def write(self, fit: FitState, count: int) -> None:
        storage.write(fit, self.path, {"job": self.job, "chunks": self.fingerprints[:count]})
