"""The expected log-likelihood of one batch, with its slope and curvature in each score."""

import math
from collections.abc import Collection
from functools import cached_property, reduce
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayesclick.inference.likelihood.batching import Batch
from bayesclick.inference.primitives import link, run
from bayesclick.inference.program.base import Program
from bayesclick.inference.terms import LinearPredictor

_LOG_PEAK = -math.log(2 * math.pi) / 2

Block = tuple[str, str]


class Derivatives(NamedTuple):
    """A slope for each context of each head. `Layout.meeting` says where curvatures belong."""

    expected: Tensor
    slope: dict[str, Tensor]
    curvature: dict[Block, Tensor]


class Drawn:
    """One head in one batch, at [draw, context] `scores`."""

    def __init__(
        self, predictor: LinearPredictor, batch: Batch, scores: Tensor, by_result: bool = False
    ) -> None:
        self.predictor, self.batch, self.by_result = predictor, batch, by_result
        _, places, self.results = batch.reach[predictor.name]
        self.places = None if places is None else places.long()
        shared = batch.rule.dealt and places is None  # by pages that meet either draw
        self.scores = scores.mean(0, keepdim=True) if shared else scores
        self.value = self.at_results(link(predictor, self.scores))
        self.uses: list[Tensor] = []

    def at_results(self, values: Tensor) -> Tensor:
        if self.places is None:
            return values.expand(-1, len(self.batch.pages)) if self.by_result else values
        return self._as_met(values).index_select(1, self.places)

    def _as_met(self, values: Tensor) -> Tensor:
        return values.view(1, values.numel()) if self.batch.rule.dealt else values

    def by_context(self, values: Tensor) -> Tensor:
        if self.places is None:
            return values
        sums = torch.zeros_like(self.scores)
        self._as_met(sums).scatter_add_(1, self.places.expand_as(values), values)
        return sums

    def use(self) -> Tensor:
        """[draw, page, rank]: the value for the program, with a derivative of its own."""
        self.uses.append(value := self.value.detach().requires_grad_())
        depth, pages = self.batch.pages.depth, len(self.batch.pages)
        if self.results is not None:
            elsewhere = value.new_full((len(value), depth * pages), 0.5)
            value = elsewhere.scatter_(1, self.results.expand_as(value), value)
        return value[..., None] if value.shape[1] == 1 else value.view(-1, depth, pages).mT

    @cached_property
    def density(self) -> Tensor:
        """The link's slope."""
        x = self.scores
        if self.predictor.link != "probit":
            return torch.ones_like(x)
        exponent = torch.addcmul(x.new_tensor(_LOG_PEAK), x, x, value=-0.5)
        return exponent.clamp_min_(-30).exp_()  # denormal numbers are slow

    def averaged(self, values: Tensor) -> Tensor:
        means = self.batch.rule.shares[: len(values)] @ values
        return means.sum_to_size(1) if self.scores.shape[1] == 1 and self.places is None else means


def log_likelihood(model: Program, batch: Batch, drawn: dict[str, Drawn]) -> Tensor:
    """[draw, page]: each page's log-likelihood, times its repeats."""
    given = {name: each.use() for name, each in drawn.items()}

    def reuse(chance: Tensor) -> Tensor:
        name = next((name for name, tensor in given.items() if tensor is chance), None)
        return drawn[name].use() if name and model.coupling == "page" else chance

    sites = run(model, batch.pages, lambda predictor, _: given[predictor.name], reuse).values()
    by_page = reduce(add, (site.distribution.log_prob(site.value) for site in sites))
    return by_page if batch.repeats is None else by_page * batch.repeats


@torch.enable_grad()
def differentiate(
    model: Program,
    predictors: tuple[LinearPredictor, ...],
    batch: Batch,
    draws: dict[str, Tensor],
    wanted: Collection[Block],
) -> Derivatives:
    """Run the program at the batch's few draws, and average over them.

    Parameters
    ----------
    draws
        [draw, context] scores for each head.
    wanted
        The pairs of heads whose curvature to find. Where results are coupled, only a head's own.
    """
    linear = model.coupling != "rows"  # a page's probability, in each use of a result's chance
    drawn = {
        predictor.name: Drawn(predictor, batch, draws[predictor.name], not linear)
        for predictor in predictors
    }
    expected = log_likelihood(model, batch, drawn).sum(-1)
    twice = [(k, j) for k, j in wanted if k != j or not linear]
    first = _by_use(expected.sum(), drawn, list(drawn), create_graph=bool(twice))
    second = _second_derivatives(first, drawn, twice)

    slope, curvature = {}, {}
    with torch.no_grad():
        for name, each in drawn.items():
            by_draw = each.by_context(reduce(add, first[name])) * each.density
            slope[name] = each.averaged(by_draw)
            if (name, name) in wanted:
                own = _squared(first[name], batch) if linear else second.pop((name, name))
                own = each.by_context(own) * each.density.square()
                if each.predictor.link == "probit":  # the link's own bend
                    own.addcmul_(by_draw, each.scores)
                curvature[name, name] = each.averaged(own)
        for (k, j), values in second.items():
            left, right = (x.at_results(x.density) for x in (drawn[k], drawn[j]))
            curvature[k, j] = drawn[k].averaged((values * left).mul_(right))
        total = expected.double() @ batch.rule.shares[: len(expected)].double()
    return Derivatives(total, slope, curvature)


def _by_use(
    total: Tensor, drawn: dict[str, Drawn], names: list[str], **options: Any
) -> dict[str, list[Tensor]]:
    """The derivative of `total` in each use of the heads with these names."""
    uses = [use for name in names for use in drawn[name].uses]
    found = iter(torch.autograd.grad(total, uses, materialize_grads=True, **options))
    return {name: [next(found) for _ in drawn[name].uses] for name in names}


def _squared(slopes: list[Tensor], batch: Batch) -> Tensor:
    """Minus the second derivative of the log of something linear."""
    total = slopes[0].square()
    for slope in slopes[1:]:
        total.addcmul_(slope, slope)
    return total if batch.repeats is None else total.div_(batch.repeats)


def _second_derivatives(
    first: dict[str, list[Tensor]], drawn: dict[str, Drawn], wanted: Collection[Block]
) -> dict[Block, Tensor]:
    """Minus the second derivatives of independent results: one backward pass a head."""
    result: dict[Block, Tensor] = {}
    for j in dict.fromkeys(j for _, j in wanted):
        names = [k for k, other in wanted if other == j]
        found = _by_use(-reduce(add, first[j]).sum(), drawn, names, retain_graph=True)
        result |= {(k, j): reduce(add, parts) for k, parts in found.items()}
    return result
