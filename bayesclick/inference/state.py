"""All that a posterior is made of."""

from dataclasses import dataclass, field

from bayesclick.data.encoded import EncodedLog
from bayesclick.data.encoder import Encoder
from bayesclick.inference.guide.gaussian import Guide
from bayesclick.inference.program.base import Program


@dataclass(frozen=True)
class FitState:
    """All that a posterior is made of.

    Attributes
    ----------
    sample
        A random few of the pages seen, to average over where a quantity depends on the rankings.
    backlog
        All the pages seen, while they are few. A quadratic made from so little would stand far from
        where the fit will end, and hold it back; so an update fits these again.
    report
        Counts of what was repaired or left out, by reason.
    elbo
        At each pass over the latest chunk, per impression.
    converged
        Whether every chunk met the loop's test of convergence.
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

    @classmethod
    def start(cls, model: Program) -> "FitState":
        return cls(model, Encoder(), Guide.prior(model.predictors()))
