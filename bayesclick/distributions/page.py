"""A page's clicks as one event, with examination summed out."""

from collections.abc import Callable
from functools import cached_property
from math import prod
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from bayesclick.distributions.recursion import PageLogProb, Taken, advance, walk

ByLastClick = Callable[[Tensor, slice], Tensor]
"""A chance that depends on the last click: (its place from 1, or 0; which results) -> chances."""

Chance = Tensor | float | ByLastClick


class Visit(NamedTuple):
    """One simulated visit, as boolean tensors [..., rank]."""

    clicked: Tensor
    examined: Tensor
    attracted: Tensor
    went_on: Tensor


def last_click(clicks: Tensor) -> Tensor:
    """For each result, the position (from 1) of the last click above it, or 0."""
    positions = torch.arange(1, clicks.shape[-1] + 1, device=clicks.device)
    upto = (positions * (clicks > 0)).cummax(-1).values
    return torch.nn.functional.pad(upto[..., :-1], (1, 0))


class Chain(TorchDistribution):
    """The user starts at the top, goes down, and never resumes after stopping.

    Parameters
    ----------
    attract, after_click, after_skip
        [..., rank]: the chances of clicking an examined result, and of going on after a click
        and after a skip. Each may be a number, or a function of the last click.
    shown
        [..., rank]: 1 for a result and 0 for padding.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = constraints.independent(constraints.boolean, 1)

    def __init__(
        self, attract: Chance, after_click: Chance, after_skip: Chance, shown: Tensor
    ) -> None:
        self.shown = shown
        self._chances = (attract, after_click, after_skip, *self._more_chances())
        self._remembers = any(callable(chance) for chance in self._chances)
        top = self._at(shown.new_zeros((*shown.shape[:-1], 1), dtype=torch.long), slice(1), False)
        pages = torch.Size(np.broadcast_shapes(shown.shape[:-1], *(x.shape[:-1] for x in top)))
        super().__init__(pages, shown.shape[-1:], validate_args=False)

    def _more_chances(self) -> tuple[Chance, ...]:
        return ()

    @cached_property
    def _padded(self) -> bool:
        return not self.shown[..., -1].min()

    def _at(self, last: Tensor | None, results: slice, masked: bool = True) -> list[Tensor]:
        """Every chance at some results, given the last click above them."""

        def resolve(chance: Chance) -> Tensor:
            if callable(chance):
                assert last is not None
                return chance(last, results)
            if not isinstance(chance, Tensor):
                return self.shown.new_full((1,), chance)
            whole = results == slice(None) or chance.shape[-1:] in ((), (1,))
            return torch.atleast_1d(chance) if whole else chance[..., results]

        chances = [resolve(chance) for chance in self._chances]
        if masked and self._padded:
            chances[0] = chances[0] * self.shown[..., results]
        return chances

    def _given(self, clicks: Tensor) -> list[Tensor]:
        return self._at(last_click(clicks) if self._remembers else None, slice(None))

    def _rank_first(self, clicks: Tensor) -> list[Tensor]:
        tensors = [clicks, *self._given(clicks)]
        dims = max(x.dim() for x in tensors)
        return [x[(None,) * (dims - x.dim())].movedim(-1, 0) for x in tensors]

    def log_prob(self, value: Tensor) -> Tensor:
        return PageLogProb.apply(*self._rank_first(value))

    def conditional(self, clicks: Tensor) -> Tensor:
        """[..., rank]: each result's click chance, given the `clicks` above it."""
        clicks, attract, *going_on = self._rank_first(clicks)
        _, looking = walk(*Taken(clicks).steps(attract, *going_on))
        # Below an impossible click nothing is defined. Take the limit: the user was looking.
        if looking.isnan().any():
            tiny = torch.finfo(looking.dtype).tiny ** 0.5
            possible = (x.clamp_min(tiny) for x in (attract, *going_on))
            _, looking = walk(*Taken(clicks).steps(*possible))
        return (looking * attract).movedim(0, -1)

    @property
    def mean(self) -> Tensor:
        """[..., rank]: each result's click chance, before any click is seen."""
        return self.marginals()[0]

    def marginals(self) -> tuple[Tensor, Tensor]:
        """[..., rank]: each result's chance of a click and of a look, before any click is seen."""
        return self._marginals_by_last_click() if self._remembers else self._plain_marginals()

    def _plain_marginals(self) -> tuple[Tensor, Tensor]:
        """A walk on which nothing is observed, so that every outcome is certain."""
        attract, after_click, after_skip, *examine = self._at(None, slice(None))
        attract = prod(examine, start=attract)
        goes_on = torch.lerp(after_skip, after_click, attract)
        goes_on = goes_on.expand(*self.batch_shape, *self.event_shape).movedim(-1, 0)
        certain = goes_on.new_ones((len(goes_on), *[1] * len(self.batch_shape)))
        looking = walk(certain, certain, goes_on)[1].movedim(0, -1)
        return looking * attract, prod(examine, start=looking)

    def _marginals_by_last_click(self) -> tuple[Tensor, Tensor]:
        # One state for each place that the last click may have: its chance, and `looking` given it.
        mass = looking = self.shown.new_ones((*self.batch_shape, 1))
        one, tiny, chances = mass.new_ones(1), torch.finfo(mass.dtype).tiny, []
        looks = []
        for i in range(self.event_shape[0]):
            last = torch.arange(i + 1, device=mass.device).expand(*self.shown.shape[:-1], -1)
            attract, after_click, after_skip, *examine = self._at(last, slice(i, i + 1))
            looks.append(prod(examine, start=mass * looking).sum(-1, keepdim=True))
            attract = prod(examine, start=attract)
            clicks = mass * looking * attract
            chances.append(clicks.sum(-1, keepdim=True))
            resumes = (clicks * after_click).sum(-1, keepdim=True)
            skips, looking = advance(looking, one, (1 - attract).clamp_min(tiny), after_skip)
            mass = torch.cat([mass * skips, chances[-1]], -1)
            looking = torch.cat([looking, resumes / chances[-1].clamp_min(tiny)], -1)
        return torch.cat(chances, -1), torch.cat(looks, -1)

    def visit(self, shape: tuple[int, ...] = (), generator: torch.Generator | None = None) -> Visit:
        """Draw clicks, with the hidden behaviour that led to them."""
        size = (*shape, *self.batch_shape, 1)
        like: dict[str, Any] = {"dtype": self.shown.dtype, "device": self.shown.device}

        def happens(chance: Tensor) -> Tensor:
            return torch.rand(size, generator=generator, **like) < chance

        looking = self.shown.new_ones(size, dtype=torch.bool)
        last, steps = torch.zeros_like(looking, dtype=torch.long), []
        for i in range(self.event_shape[0]):
            attract, after_click, after_skip, *examine = self._at(last, slice(i, i + 1))
            examined, attracted = (
                looking & happens(*examine) if examine else looking,
                happens(attract),
            )
            clicked = examined & attracted
            *_, goes_on = Taken(clicked.to(attract.dtype)).steps(attract, after_click, after_skip)
            looking = looking & happens(goes_on)
            if self._remembers:
                last = torch.maximum(last, clicked * (i + 1))
            steps.append((clicked, examined, attracted, looking))
        return Visit(*(torch.stack(x)[..., 0].movedim(0, -1) for x in zip(*steps, strict=True)))

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.visit(tuple(sample_shape)).clicked.to(self.shown.dtype)


class Examined(Chain):
    """A result is clicked if it is examined and attractive; the user never leaves.

    Parameters
    ----------
    attract, examine
        [..., rank]: the two chances. Each may be a function of the last click.
    shown
        [..., rank]: 1 for a result and 0 for padding.
    """

    def __init__(self, attract: Chance, examine: Chance, shown: Tensor) -> None:
        self._examine = examine
        super().__init__(attract, 1.0, 1.0, shown)

    def _more_chances(self) -> tuple[Chance, ...]:
        return (self._examine,)

    def conditional(self, clicks: Tensor) -> Tensor:
        attract, _, _, examine = self._given(clicks)
        return attract * examine

    def log_prob(self, value: Tensor) -> Tensor:
        each = Taken(value).chance(self.conditional(value)).log()
        return each.sum(-1) if each.shape[-1] > 1 else each.squeeze(-1)
