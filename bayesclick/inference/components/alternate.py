"""Taking turns: the Gaussian weights settle, then each part learns from what they leave."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bayesclick.data.encoded import Rows
from bayesclick.data.pages import Pages
from bayesclick.inference.components.gaussian_noise import EarlierRates
from bayesclick.inference.components.initialiser import head_start
from bayesclick.inference.optim.elbo import State
from bayesclick.inference.optim.step import Settled, Settler
from bayesclick.inference.options import Work
from bayesclick.inference.primitives import compose, link, run
from bayesclick.inference.program.component import Examples, Lesson, Loss, Part
from bayesclick.inference.terms import Head, Term

_MOST_TURNS = 25
_SETTLED = 0.03  # a part's typical change, in units of its targets' noise
_HELD_OUT_ONE_IN = 10
_ROUGH = 5  # how much sooner the weights stop while the parts are still moving


def settle_with_parts(
    settler: Settler, state: State, rows: Rows, work: Work, rng: np.random.Generator
) -> tuple[Settled, Settler]:
    """The end of the turns, and the settler whose unknowns hold the parts that it ended with."""
    heads = [(head, term) for head in settler.unknowns.heads for term in head.part_terms]
    elbo: list[float] = []
    # A network learns at the old weights, or a bias would first swallow what is new in the chunk.
    earlier = state if settler.old.curvature.shared.nnz else None
    ahead, rates = head_start(settler, state, rows), EarlierRates.of(settler, state)
    state = ahead or state
    for turn in range(min(_MOST_TURNS, work.passes) if heads else 0):
        if turn or not ahead:
            settled = settler.run(state, work.passes, work.tolerance * _ROUGH, work.tick)
            state, elbo = settled.state, elbo + settled.elbo
        change = 0.0
        for head, term in heads:
            if head.local:
                settler, state, moved = _teach_by_pairs(
                    settler, state, head, term, work, rng, first=not turn
                )
                change = max(change, moved)
            elif not turn:  # it trains on the likelihood itself, to the end
                settler = _teach_by_rows(settler, earlier or state, head, term, rows, work, rng)
        if rates:
            settler, state = rates.reweighed(settler, state)
        if change < _SETTLED:
            break
    settled = settler.run(state, work.passes, work.tolerance, work.tick)
    settled = rates.credited(settler, settled) if rates else settled
    return settled._replace(elbo=elbo + settled.elbo), settler


def _with_part(settler: Settler, table: str, part: Part) -> Settler:
    unknowns = replace(settler.unknowns, parts=settler.unknowns.parts | {table: part})
    return Settler(settler.sweep.of(unknowns), settler.old, bool(settler.learned))


def _teach_by_pairs(
    settler: Settler,
    state: State,
    head: Head,
    term: Term,
    work: Work,
    rng: np.random.Generator,
    first: bool,
) -> tuple[Settler, State, float]:
    """Fit a part to what each pair's evidence asks of its prior mean."""
    unknowns, table = settler.unknowns, head.table(term)
    k, rows, part = unknowns.local_heads.index(head), unknowns.pairs.rows, unknowns.parts[table]
    tier = unknowns.tiers(state.own, state.precisions)[k]
    totals, shared = unknowns.split(state.point)
    weight = (tier.evidence * tier.follows).clip(1e-9)
    before = part.at(rows)[0]
    target = before + tier.pull(totals[k] - unknowns.centre(k, shared)) / weight
    wanted, weights = (
        torch.tensor(x, dtype=torch.float32, device=work.device) for x in (target, weight)
    )

    def loss(which: np.ndarray, values: Tensor) -> Tensor:
        return (weights[which] * (values - wanted[which]).square()).mean() / 2

    held_out = np.zeros(len(rows), bool)  # a part that needs some deals its own folds
    lesson = Lesson(
        Examples(rows, loss), held_out, rng, work.device, work.tick, target, weight, first
    )
    part = part.taught(lesson)
    change, point = part.at(rows)[0] - before, state.point.copy()
    unknowns.split(point)[0][k] += tier.follows * change
    moved = float(np.mean(weight * change**2) ** 0.5)
    return _with_part(settler, table, part), replace(state, point=point), moved


def _teach_by_rows(
    settler: Settler,
    state: State,
    head: Head,
    term: Term,
    rows: Rows,
    work: Work,
    rng: np.random.Generator,
) -> Settler:
    """Fit a part through the program's own likelihood, with every weight at its mean."""
    unknowns, model = settler.unknowns, settler.sweep.model
    shared = torch.tensor(unknowns.split(state.point)[1], dtype=torch.float32, device=work.device)

    def loss_on(rows: Rows) -> Loss:
        tables = {
            h.name: unknowns.weights.tables(h, h.direct_terms, rows, shared) for h in unknowns.heads
        }

        def loss(which: np.ndarray, values: Tensor) -> Tensor:
            def answer(asked: Head, pages: Pages) -> Tensor:
                added = values[:, None] if asked.name == head.name else 0
                return compose(tables[asked.name], pages, lambda x: link(asked, x + added))  # type: ignore[return-value]

            sites = run(model, Pages(rows, which, device=work.device), answer).values()
            return -torch.stack([s.distribution.log_prob(s.value).mean() for s in sites]).sum()

        return loss

    held_out: Examples | np.ndarray = rng.permutation(len(rows)) < len(rows) // _HELD_OUT_ONE_IN
    if work.valid is not None:
        valid = model.usable(work.valid)[0]
        held_out = Examples(valid, loss_on(valid))
    lesson = Lesson(Examples(rows, loss_on(rows)), held_out, rng, work.device, work.tick)
    return _with_part(settler, head.table(term), unknowns.parts[head.table(term)].taught(lesson))
