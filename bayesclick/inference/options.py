"""The options of one run of the loop."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from bayesclick.data.encoded import Rows
from bayesclick.inference.collective import Team

MOST_PASSES = 200
TOLERANCE = 0.04  # the typical remaining step, in posterior standard deviations


@dataclass(frozen=True)
class Work:
    """`tick` is called after each pass. `valid` holds rows on which a network stops early."""

    seed: tuple[int, ...] = (0,)
    passes: int = MOST_PASSES
    tolerance: float = TOLERANCE
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    team: Team = field(default_factory=Team)
    tick: Callable[[], object] = lambda: None
    valid: Rows | None = None
