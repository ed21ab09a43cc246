"""The options of a fit: as the user gives them, and as the optimiser takes them."""

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from bayesclick.data.encoded import EncodedLog
from bayesclick.errors import DataError, whole_number
from bayesclick.inference.collective import Collective

MOST_PASSES = 200
TOLERANCE = 0.04  # the typical remaining step, in posterior standard deviations


@dataclass(frozen=True)
class FitOptions:
    """`callback` is called after each pass. `valid` holds rows on which a network stops early."""

    seed: tuple[int, ...] = (0,)
    passes: int = MOST_PASSES
    tolerance: float = TOLERANCE
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    collective: Collective = field(default_factory=Collective)
    callback: Callable[[], object] = lambda: None
    valid: EncodedLog | None = None


Method = TypeVar("Method", bound=Callable[..., Any])


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options that every `fit` and `update` takes.

    Other Parameters
    ----------------
    seed
        Fixes every random choice.
    passes
        At most this many passes over each chunk. By default, until it converges. With 1, each page
        is read once, which is rougher.
    device
        "cpu" or "cuda": where the passes run.
    checkpoint
        A file that is rewritten after each chunk. If it exists, the fit resumes from it.
    distributed
        Share the work among the processes that `torchrun` started. Give each the same log.
    progress
        Show a progress bar on standard error once the work has taken two seconds.
    force
        Take a log that would be refused as unlike those before it, or as unfit to model.
    """

    seed: int = 0
    passes: int | None = None
    device: str = "cpu"
    checkpoint: str | os.PathLike[str] | None = None
    distributed: bool = False
    progress: bool = True
    force: bool = False

    def __post_init__(self) -> None:
        whole_number("seed", self.seed, 0)
        if self.passes is not None:
            whole_number("passes", self.passes, 1)
        kind = str(self.device).partition(":")[0]
        if kind != "cpu" and not (kind == "cuda" and torch.cuda.is_available()):
            raise DataError(f"The device {self.device!r} is not available here. Use device='cpu'.")


def takes_run_options(method: Method) -> Method:
    """Show the `RunOptions` in the signature and the help of a method that has `**options`."""
    signature = inspect.signature(method)
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    shared = inspect.signature(RunOptions).parameters.values()
    method.__signature__ = signature.replace(parameters=[*own, *shared])  # type: ignore[attr-defined]
    described = (inspect.getdoc(RunOptions) or "").partition("\n\n")[2]
    method.__doc__ = f"{inspect.getdoc(method)}\n\n{described}"
    return method
