"""The options of one run of the loop."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from bayesclick.data.encoded import EncodedLog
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
