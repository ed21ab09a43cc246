"""The distribution of clicks under a posterior, for programs with and without sites of their own.

A program with its own sites was fitted one draw at a time, and nothing says that it broadcasts
over many. So it is run once for each draw, and the results are stacked or averaged.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bayesclick.data.pages import Pages
from bayesclick.distributions.base import PageDistribution, Visit
from bayesclick.distributions.mixture import Mixture
from bayesclick.distributions.page import ByLastClick
from bayesclick.errors import DataError
from bayesclick.inference.primitives import Substitution, run
from bayesclick.inference.program.own_sites import OwnValues, replaying
from bayesclick.inference.terms import LinearPredictor

_Program = Callable[[Pages], object]


@dataclass(frozen=True)
class Replay:
    """A `Substitution` for each draw, with that draw's values of the program's own sites.

    If `averaged`, the draws make one distribution. Otherwise they make its first dimension.
    """

    substitutions: Sequence[Substitution]
    own: Sequence[OwnValues]
    averaged: bool

    def __call__(self, predictor: LinearPredictor, pages: Pages) -> Tensor | ByLastClick:
        return self.substitutions[0](predictor, pages)


def with_predictors(answer: Substitution, predictors: Substitution) -> Substitution:
    """`answer`, with its linear predictors taken from another substitution."""
    if isinstance(answer, Replay):
        return replace(answer, substitutions=[predictors] * len(answer.own))
    return predictors


def click_distribution(program: _Program, pages: Pages, answer: Substitution) -> Any:
    """The distribution of the pages' clicks, with the program's unknowns given by `answer`."""
    if not isinstance(answer, Replay):
        return run(program, pages, answer)["clicks"].distribution
    each = [
        _OneDraw(program, pages, *draw)
        for draw in zip(answer.substitutions, answer.own, strict=True)
    ]
    if not answer.averaged:
        return _Stacked(each)
    return each[0] if len(each) == 1 else Mixture([1 / len(each)] * len(each), each)


class _OneDraw(PageDistribution):
    """Runs the program anew for each question, while any modules hold the posterior's weights."""

    def __init__(
        self, program: _Program, pages: Pages, answer: Substitution, own: OwnValues
    ) -> None:
        # Single precision, in which it was fitted: the user's own tensors will not mix with double.
        single = pages if pages.dtype == torch.float32 else replace(pages, dtype=torch.float32)
        self._program, self._pages, self._answer, self._own = program, single, answer, own
        super().__init__((len(pages),), pages.shown)

    def _ask(self, question: Callable[[Any], Any]) -> Any:
        with replaying(self._program, self._own, torch.float32) as (program, _):
            return question(run(program, self._pages, self._answer)["clicks"].distribution)

    def _by_result(self, values: Tensor) -> Tensor:
        return values.to(self.shown.dtype).expand_as(self.shown)

    def lacks(self, method: str, job: str) -> DataError:
        return self._ask(lambda clicks: clicks.lacks(method, job))

    def log_prob(self, value: Tensor) -> Tensor:
        return self._ask(lambda clicks: clicks.log_prob(value.float())).to(self.shown.dtype)

    def conditional(self, clicks: Tensor) -> Tensor:
        return self._by_result(self._ask(lambda page: page.conditional(clicks.float())))

    @property
    def mean(self) -> Tensor:
        return self._by_result(self._ask(lambda clicks: clicks.mean))

    def marginals(self) -> tuple[Tensor, Tensor]:
        clicked, examined = self._ask(lambda clicks: clicks.marginals())
        return self._by_result(clicked), self._by_result(examined)

    def visit(self, shape: tuple[int, ...] = (), generator: torch.Generator | None = None) -> Visit:
        return self._ask(lambda clicks: clicks.visit(shape, generator))


class _Stacked(PageDistribution):
    def __init__(self, draws: list[_OneDraw]) -> None:
        self._draws = draws
        super().__init__((len(draws), *draws[0].batch_shape), draws[0].shown)

    def lacks(self, method: str, job: str) -> DataError:
        return self._draws[0].lacks(method, job)

    def log_prob(self, value: Tensor) -> Tensor:
        return torch.stack([draw.log_prob(value) for draw in self._draws])

    def conditional(self, clicks: Tensor) -> Tensor:
        return torch.stack([draw.conditional(clicks) for draw in self._draws])

    @property
    def mean(self) -> Tensor:
        return torch.stack([draw.mean for draw in self._draws])

    def marginals(self) -> tuple[Tensor, Tensor]:
        clicked, examined = zip(*(draw.marginals() for draw in self._draws), strict=True)
        return torch.stack(clicked), torch.stack(examined)

    def visit(self, shape: tuple[int, ...] = (), generator: torch.Generator | None = None) -> Visit:
        states: Any = zip(*(draw.visit(shape, generator) for draw in self._draws), strict=True)
        return Visit._make(None if x[0] is None else torch.stack(x, len(shape)) for x in states)
