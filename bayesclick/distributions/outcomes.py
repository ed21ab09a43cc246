"""Outcomes of results that nobody reads down: ad blocks, table cells, rows of a CTR model.

The last dimension is the block, which is one event. `shown` is 0 in its padding.
"""

import math
from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Generator, Tensor
from torch.nn import functional
from torch.special import log_ndtr, ndtr

from bayesclick.distributions.page import Visit

_LOG_ROOT_TAU = math.log(2 * math.pi) / 2


class Outcomes(TorchDistribution):
    """A subclass gives `log_prob`, `mean` (a click rate) and `draw`."""

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = constraints.real_vector

    def __init__(self, like: Tensor, shown: Tensor) -> None:
        self.shown, self.size = shown, torch.broadcast_shapes(like.shape, shown.shape)
        super().__init__(self.size[:-1], self.size[-1:], validate_args=False)

    def draw(self, generator: Generator | None = None) -> Tensor:
        raise NotImplementedError

    def rate(self, value: Tensor) -> Tensor:
        """An outcome on the scale of `mean`."""
        return value

    def conditional(self, value: Tensor) -> Tensor:
        return self.mean

    def visit(self, generator: Generator | None = None) -> Visit:
        outcome = self.draw(generator)
        seen = (self.shown > 0).expand_as(outcome)
        return Visit(outcome, seen, outcome > 0, seen)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        draws = [self.draw() for _ in range(math.prod(sample_shape))]
        return torch.stack(draws).view(*sample_shape, *self.size).to(self.shown.dtype)

    def _noise(self, generator: Generator | None) -> Tensor:
        like: dict[str, Any] = {"dtype": self.shown.dtype, "device": self.shown.device}
        return torch.randn(self.size, generator=generator, **like)


class Logistic(Outcomes):
    """Independent clicks, from their log odds."""

    def __init__(self, logits: Tensor, shown: Tensor) -> None:
        self.logits = logits
        super().__init__(logits, shown)

    @property
    def mean(self) -> Tensor:
        return self.logits.sigmoid() * self.shown

    def log_prob(self, value: Tensor) -> Tensor:
        return (value * self.logits - self.shown * functional.softplus(self.logits)).sum(-1)

    def draw(self, generator: Generator | None = None) -> Tensor:
        return torch.bernoulli(self.mean, generator=generator) > 0


class Counts(Outcomes):
    """Clicks among `shown` impressions, each with the same `chance`."""

    def __init__(self, chance: Tensor, shown: Tensor) -> None:
        self.chance = chance
        super().__init__(chance, shown)

    @property
    def mean(self) -> Tensor:
        return self.chance.expand(self.size)

    def log_prob(self, value: Tensor) -> Tensor:
        clicks, skips = value.double(), (self.shown - value).double()  # counts can be huge
        ways = (clicks + skips + 1).lgamma() - (clicks + 1).lgamma() - (skips + 1).lgamma()
        chance = self.chance.double()
        return (ways + clicks * chance.log() + skips * (-chance).log1p()).sum(-1)

    def draw(self, generator: Generator | None = None) -> Tensor:
        return torch.binomial(self.shown.expand(self.size), self.mean, generator)

    def rate(self, value: Tensor) -> Tensor:
        return value / self.shown.clamp_min(1)


class Rates(Outcomes):
    """Independent Gaussian click rates."""

    def __init__(self, centre: Tensor, log_sd: Tensor, shown: Tensor) -> None:
        self.centre, self.log_sd = centre, log_sd
        super().__init__(torch.broadcast_tensors(centre, log_sd)[0], shown)

    @property
    def mean(self) -> Tensor:
        return self.centre.expand(self.size)

    def log_prob(self, value: Tensor) -> Tensor:
        gap = (value - self.centre) * (-self.log_sd).exp()
        return -((gap * gap / 2 + self.log_sd + _LOG_ROOT_TAU) * self.shown).sum(-1)

    def draw(self, generator: Generator | None = None) -> Tensor:
        return self.centre + self.log_sd.exp() * self._noise(generator)


class Positions(Outcomes):
    """An ad's position, from 1: how many `cuts` lie above its score plus standard normal noise.

    Parameters
    ----------
    cuts
        [..., block, position - 1], falling.
    rates
        [position]: the click rate that each position stands for.
    """

    def __init__(self, score: Tensor, cuts: Tensor, rates: Tensor, shown: Tensor) -> None:
        self.gaps, self.rates = cuts - score[..., None], rates
        super().__init__(self.gaps[..., 0], shown)

    @property
    def mean(self) -> Tensor:
        return self.rates[0] + (ndtr(self.gaps) * self.rates.diff()).sum(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        place = (value.long() - 1).clamp_min(0).expand(self.size)[..., None]
        gaps = functional.pad(functional.pad(self.gaps, (1, 0), value=12.0), (0, 1), value=-12.0)
        upper, lower = gaps.gather(-1, place)[..., 0], gaps.gather(-1, place + 1)[..., 0]
        # The difference of two tails is exact only on the side where both are small.
        flip = upper + lower > 0
        upper, lower = torch.where(flip, -lower, upper), torch.where(flip, -upper, lower)
        larger = log_ndtr(upper)
        share = (log_ndtr(lower) - larger).clamp_max(-1e-7)
        return ((larger + (-share.expm1()).log()) * self.shown).sum(-1)

    def draw(self, generator: Generator | None = None) -> Tensor:
        return (self.gaps > self._noise(generator)[..., None]).sum(-1) + 1

    def rate(self, value: Tensor) -> Tensor:
        return self.rates[(value.long() - 1).clamp_min(0)]


class Field(Outcomes):
    """The Gaussian whose energy is `(y'Qy - 2 pull'y) / (2 sd^2)`, with `Q = factor factor'`.

    Its mean is `Q^-1 pull`. A shorter block takes the leading rows and columns of Q.

    Parameters
    ----------
    factor
        [..., rank, rank], lower triangular with a positive diagonal: Q cannot become improper.
    """

    def __init__(self, pull: Tensor, factor: Tensor, log_sd: Tensor, shown: Tensor) -> None:
        identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
        self.inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
        self.factor, self.log_sd = factor, log_sd
        self.whitened = ((pull * shown) @ self.inverse.mT) * shown
        super().__init__(self.whitened, shown)

    @property
    def mean(self) -> Tensor:
        return self.whitened @ self.inverse

    def log_prob(self, value: Tensor) -> Tensor:
        stretch = self.factor.diagonal(dim1=-2, dim2=-1).log()[..., None, :]
        plain = Rates(self.whitened, self.log_sd, self.shown)
        return plain.log_prob((value * self.shown) @ self.factor) + (stretch * self.shown).sum(-1)

    def draw(self, generator: Generator | None = None) -> Tensor:
        plain = Rates(self.whitened, self.log_sd, self.shown)
        return (plain.draw(generator) * self.shown) @ self.inverse
