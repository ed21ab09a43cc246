"""All that a posterior is made of."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from bayesclick.data.encoded import EncodedLog
from bayesclick.data.encoder import Encoder
from bayesclick.data.log import ClickLog
from bayesclick.data.readers.source import chunks
from bayesclick.inference.guide.gaussian import Guide
from bayesclick.inference.memory.memory import Memory
from bayesclick.inference.memory.searches import Searches
from bayesclick.inference.program.base import Program
from bayesclick.team import ALONE, Team


@dataclass(frozen=True)
class FitState:
    """A model, the codes of its ids, its variational posterior, and statistics of its logs.

    Attributes
    ----------
    sample
        A random few of the pages seen, to average over where a quantity depends on the rankings.
    replay_buffer
        All the pages seen, while they are few. Gaussian sites made from so little data are expanded
        far from where the fit will end, and would bias it; so an update fits these pages again.
    report
        Counts of what was repaired or left out, by reason.
    elbo
        At each pass over the latest chunk, per impression.
    converged
        Whether every chunk met the test of convergence.
    memory
        How the logs were read, and which pages and searches they had.
    """

    model: Program
    encoder: Encoder
    guide: Guide
    sample: EncodedLog | None = None
    replay_buffer: EncodedLog | None = None
    pages: int = 0
    impressions: int = 0
    report: dict[str, int] = field(default_factory=dict)
    elbo: tuple[float, ...] = ()
    converged: bool = True
    memory: Memory = field(default_factory=Memory)

    @classmethod
    def start(cls, model: Program) -> "FitState":
        return cls(model, Encoder(), Guide.prior(model.predictors()))

    def chunks(self, source: Any, team: Team = ALONE) -> Iterator[ClickLog]:
        """What the user has given, as logs that are read as the earlier ones were.

        A member of a `team` may get only its share of a chunk.
        """
        read = self.model.chunks if team.size == 1 else partial(chunks, team=team)
        return self.memory.reading.chunks(source, read, self.sample)

    def people(self, log: ClickLog) -> np.ndarray:
        """[page]: the pages of `log` that a fit would keep, as neither bots' nor heavy repeats."""
        if not self.model.screens_users:
            return np.ones(len(log), bool)
        return self.memory.visitors.screen(log, self.memory.salt)[1].kept

    @property
    def searches(self) -> Searches:
        """Each query's searches; for a file of format version 1, as far as its pairs tell."""
        if len(self.memory.searches.count) or not self.pages:
            return self.memory.searches
        pairs = self.guide.all_pairs()
        return Searches.from_impressions(pairs.keys, pairs.counts[0])
