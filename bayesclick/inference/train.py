"""Running a fit for a user: checked options, a progress bar, and checkpoints."""

import os
import warnings
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from bayesclick.data.encoded import EncodedLog, concatenate
from bayesclick.data.log import ClickLog
from bayesclick.data.overview import obstacle
from bayesclick.errors import DataError, whole_number
from bayesclick.inference import nuts, pyro_svi, storage
from bayesclick.inference.checkpoint import Checkpoint
from bayesclick.inference.collective import Collective, ProcessCollective
from bayesclick.inference.memory.likeness import Likeness
from bayesclick.inference.memory.same_job import fingerprint, in_step
from bayesclick.inference.options import MOST_PASSES, FitOptions, RunOptions
from bayesclick.inference.program.base import Program
from bayesclick.inference.program.inputs import whole
from bayesclick.inference.sharding import joined, joined_by_first, own_part
from bayesclick.inference.state import FitState
from bayesclick.inference.stream import admitted, learn, resampled

_QUIET_SECONDS = 2.0
NUTS_RESULTS, PYRO_RESULTS = 200_000, 5_000_000


def train(
    fit: FitState, source: Any, *, discount: float = 1.0, valid: Any = None, **options: Any
) -> FitState:
    """`fit` after it has taken in `source`. The options are those of `Posterior.update`."""
    run = RunOptions(**options)
    if not 0 < discount <= 1:
        raise DataError(f"discount must be above 0 and at most 1 (keep all), not {discount}.")
    if fit.guide.samples is not None and not fit.guide.samples.has_sites:
        raise DataError(
            "This posterior is kept as draws from Pyro's own inference, which cannot take in more "
            "pages. Fit the model again on the old and the new pages together."
        )
    if run.distributed and (fit.guide.components or not fit.model.of_pages):
        raise DataError("distributed=True is for click models without factors or a backbone.")
    collective = ProcessCollective() if run.distributed else Collective()
    start, logs, valid = fit, fit.chunks(source, collective), _validation_log(fit, valid)
    done, checkpoint = 0, None
    if run.checkpoint is not None or collective.size > 1:
        job = _job(fit, run, discount, valid)
        logs = in_step(logs, job, collective) if collective.size > 1 else logs
    if run.checkpoint is not None:
        checkpoint = Checkpoint(Path(run.checkpoint), job, logs)
        with collective.refusing_together():
            fit, done = checkpoint.resume(fit)
        logs, discount = checkpoint.logs, 1.0 if fit.pages > start.pages else discount

    likeness = Likeness(start.guide, start.encoder, start.memory.rates) if start.pages else None
    admit = partial(admitted, force=run.force, likeness=likeness)
    fit, count = replace(fit, guide=own_part(fit.guide, collective)), 0
    with _bar("Fitting", "passes", run.progress and not collective.rank) as bar:
        fit_options = FitOptions(
            (run.seed,),
            run.passes or MOST_PASSES,
            device=_device(run),
            collective=collective,
            callback=bar.update,
        )
        for grown, count in learn(fit, logs, admit, fit_options, discount, valid):
            fit = grown
            bar.set_postfix_str(f"{fit.pages:,} pages", refresh=False)
            if checkpoint is not None:
                all_shards, shard = joined_by_first(fit.guide, collective)
                if all_shards is not None:
                    checkpoint.write(replace(fit, guide=all_shards), done + count)
                fit = replace(fit, guide=shard)
                del all_shards
    if not done + count:
        raise DataError("The log is empty: no chunk came. Was the iterator already used up?")
    fit = replace(fit, guide=joined(fit.guide, collective))
    if not start.pages and not run.force:
        _refuse_unfit(fit.model, fit.guide.all_pairs().counts)
    if start.converged and not fit.converged and run.passes is None:
        warnings.warn("This posterior did not meet the test of convergence.", stacklevel=3)
    return fit


def _device(run: RunOptions) -> torch.device:
    """Unless one is named, each process on a machine takes the next of its GPUs."""
    device = torch.device(run.device)
    if run.distributed and device.type == "cuda" and device.index is None:
        return torch.device(
            "cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()
        )
    return device


def _validation_log(fit: FitState, valid: Any) -> ClickLog | None:
    if valid is None:
        return None
    if not any(each.component_terms and not each.local for each in fit.guide.predictors):
        raise DataError("valid= is for bc.CTR, which stops early. Other models need none.")
    log = whole(fit, valid)
    if log.click is None:
        raise DataError(f"valid=: {fit.model.no_outcome}")
    return log


def _job(fit: FitState, run: RunOptions, discount: float, valid: ClickLog | None) -> dict[str, Any]:
    """All but the log that decides where a run ends."""
    options = {"seed": run.seed, "passes": run.passes, "discount": discount}
    return options | {"from": storage.checksum(fit), "valid": valid and fingerprint(valid)}


def _refuse_unfit(model: Program, counts: np.ndarray) -> None:
    """Refuse a first log whose pairs have these counts, if it has no clicks or only clicks."""
    impressions, clicks = counts[:2].sum(1)
    if model.of_pages and (reason := obstacle(round(clicks), round(impressions))):
        raise DataError(f"This log is not fit to model. {reason}")


def sample(
    fit: FitState, source: Any, chains: int, draws: int, warmup: int, **options: Any
) -> FitState:
    """A first fit by NUTS, which starts from the variational one."""
    run = RunOptions(**options)
    _check_draws(fit, "NUTS", chains, draws, warmup)
    logs = _all_chunks(fit, source, "NUTS", NUTS_RESULTS)
    fit, rows = train(fit, logs, **options), _all_admitted(fit, logs, run)[1]
    rows = fit.guide.completed(rows, learning=False)
    with _bar("NUTS", "draws", run.progress, chains * (warmup + draws)) as bar:
        guide = nuts.sample(fit.guide, fit.model, rows, chains, draws, warmup, run.seed, bar.update)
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
    run = RunOptions(**options)
    seed, progress = run.seed, run.progress
    _check_draws(fit, name, chains, draws, 1 if warmup is None else warmup)
    if run.checkpoint is not None or run.distributed or run.device != "cpu":
        raise DataError(f"{name} runs in one process on the CPU, with no checkpoint.")
    fit, rows = _all_admitted(fit, _all_chunks(fit, source, name, most), run)
    if not run.force:
        _refuse_unfit(fit.model, rows.pair_counts())
    problem = pyro_svi.Problem(fit.model, fit.guide.completed(rows, learning=True))
    pyro_svi.check_size(problem, chains * draws)
    if warmup is not None and problem.declared.parameters:
        raise DataError(
            f"NUTS cannot train the parameter {problem.declared.parameters[0]!r}. Give it a prior "
            "with pyro.sample, or use method='pyro'."
        )

    with _bar("Fitting", "steps", progress) as bar:
        trained = pyro_svi.optimise(problem, pyro_options, run.passes, seed, bar.update)
    if warmup is None:
        guide = pyro_svi.drawn(problem, trained, chains, draws)
        if not trained.converged and not (run.passes or pyro_options.steps):
            warnings.warn("Pyro's SVI has not converged. Raise steps=.", stacklevel=3)
    else:
        with _bar("NUTS", "draws", progress, chains * (warmup + draws)) as bar:
            guide = nuts.sample_own(problem, trained, chains, draws, warmup, seed, bar.update)
    impressions = int(rows.starts[-1])
    return replace(
        fit,
        guide=guide,
        sample=resampled(fit, rows, np.random.default_rng(seed)),
        pages=len(rows),
        impressions=impressions,
        report=dict(Counter(fit.report) + Counter(problem.left_out)),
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
    for log in fit.chunks(source):
        logs.append(log)
        if (size := size + len(log.rank)) > most:
            raise DataError(
                f"{method} takes up to {most:,} results, and this log has more. "
                "Use the default method, or a part of the log."
            )
    if not logs:
        raise DataError("The log is empty: no chunk came. Was the iterator already used up?")
    return logs


def _all_admitted(
    fit: FitState, logs: list[ClickLog], run: RunOptions
) -> tuple[FitState, EncodedLog]:
    """The state with the ids and the memory of these logs, and their pages, each once."""
    chunks = []
    for log in logs:
        fit, rows = admitted(fit, log, run.force)
        chunks += [] if rows is None else [rows]
    return fit, concatenate(chunks)


def _bar(title: str, unit: str, shown: bool, total: int | None = None) -> tqdm:
    return tqdm(
        desc=title,
        total=total,
        unit=f" {unit}",
        delay=_QUIET_SECONDS,
        disable=not shown,
        leave=False,
    )
