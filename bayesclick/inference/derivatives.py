"""The expected log-likelihood of one batch, with its slope and curvature in each score."""

import math
from collections.abc import Collection
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayesclick.inference.contexts import Batch
from bayesclick.inference.primitives import link, run
from bayesclick.inference.program import Program
from bayesclick.inference.terms import Head

_LOG_PEAK = -math.log(2 * math.pi) / 2


class Derivatives(NamedTuple):
    """By head, a value a context; one value in all for a constant head."""

    expected: Tensor
    slope: dict[str, Tensor]
    curvature: dict[tuple[str, str], Tensor]


@torch.enable_grad()
def differentiate(
    model: Program,
    heads: tuple[Head, ...],
    batch: Batch,
    draws: dict[str, Tensor],
    wanted: Collection[tuple[str, str]],
) -> Derivatives:
    """Run the program at the batch's few draws, and average over them.

    Parameters
    ----------
    draws
        [draw, context] scores for each head.
    wanted
        The pairs of heads whose curvature to find. Where results are coupled, only a head's own.
    """
    places, (depth, pages) = batch.places, (batch.pages.depth, len(batch.pages))
    places, leaves, density = None if places is None else places.long(), {}, {}
    for head in heads:
        if head.constant and batch.rule.dealt:
            draws[head.name] = draws[head.name].mean(0, keepdim=True)
        x = draws[head.name]
        value = link(head, x)
        if head.link == "probit":
            density[head.name] = torch.addcmul(x.new_tensor(_LOG_PEAK), x, x, value=-0.5)
            density[head.name].clamp_min_(-30).exp_()  # denormal numbers are slow
        if places is None:
            value = value.expand(len(x), pages)
        elif not head.constant:
            value = (value.view(1, -1) if batch.rule.dealt else value).index_select(1, places)
        leaves[head.name] = value.requires_grad_()

    given: dict[str, Tensor] = {}
    copies: list[tuple[str, Tensor]] = []

    def shaped(leaf: Tensor) -> Tensor:
        return leaf[..., None] if leaf.shape[1] == 1 else leaf.view(-1, depth, pages).mT

    def answer(head: Head, _: object) -> Tensor:
        return given.setdefault(head.name, shaped(leaves[head.name]))

    def reuse(chance: Tensor) -> Tensor:
        name = next((name for name, tensor in given.items() if tensor is chance), None)
        if name is None or places is None:
            return chance
        copies.append((name, leaves[name].detach().requires_grad_()))
        return shaped(copies[-1][1])

    sites = run(model, batch.pages, answer, reuse).values()
    by_page: Any = sum(site.distribution.log_prob(site.value) for site in sites)
    expected, uses = by_page.sum(-1, dtype=torch.float64), [*leaves.items(), *copies]
    found = torch.autograd.grad(
        expected.sum(),
        [leaf for _, leaf in uses],
        create_graph=places is None and bool(wanted),
        materialize_grads=True,
    )
    by_use = {k: [d for (name, _), d in zip(uses, found, strict=True) if name == k] for k in leaves}
    first = {name: reduce(add, parts) for name, parts in by_use.items()}
    if places is None:
        second = _second_derivatives(first, leaves, wanted)
    else:  # the likelihood is linear in each use of a result's chance
        squares = {k: reduce(add, map(torch.square, by_use[k])) for k, _ in wanted}
        second = {(k, k): _by_context(values, places, draws[k]) for k, values in squares.items()}
        for head in heads:
            if not head.constant:
                first[head.name] = _by_context(first[head.name], places, draws[head.name])

    def in_score(values: Tensor, *names: str) -> Tensor:
        for name in names:
            values = values * density[name] if name in density else values
        return values

    slope = {name: in_score(values.detach(), name) for name, values in first.items()}
    curvature = {(k, j): in_score(values, k, j) for (k, j), values in second.items()}
    for k, j in curvature:
        if k == j and k in density:  # the link's own bend
            curvature[k, k].addcmul_(slope[k], draws[k])

    def average(values: Tensor, name: str) -> Tensor:
        return (batch.rule.shares[: len(values)] @ values).sum_to_size(draws[name].shape[1:])

    return Derivatives(
        expected.detach() @ batch.rule.shares[: len(expected)].double(),
        {name: average(values, name) for name, values in slope.items()},
        {(k, j): average(values, k) for (k, j), values in curvature.items()},
    )


def _by_context(values: Tensor, places: Tensor, like: Tensor) -> Tensor:
    sums = torch.zeros_like(like)
    sums.view(len(values), -1).scatter_add_(1, places.expand_as(values), values)
    return sums


def _second_derivatives(
    first: dict[str, Tensor], leaves: dict[str, Tensor], wanted: Collection[tuple[str, str]]
) -> dict[tuple[str, str], Tensor]:
    """Minus the second derivatives of independent results: one backward pass a head."""
    result: dict[tuple[str, str], Tensor] = {}
    for j in dict.fromkeys(j for _, j in wanted):
        names = [k for k, other in wanted if other == j]
        total, inputs = -first[j].sum(), [leaves[k] for k in names]
        found = torch.autograd.grad(total, inputs, retain_graph=True, materialize_grads=True)
        result |= {(k, j): values for k, values in zip(names, found, strict=True)}
    return result
