"""Taking turns: the Gaussian weights settle, then each part learns from what they leave."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bayesclick.data.encoded import EncodedLog
from bayesclick.data.pages import Pages
from bayesclick.inference.components.gaussian_noise import EarlierRates
from bayesclick.inference.components.initialiser import head_start
from bayesclick.inference.optim.elbo import State
from bayesclick.inference.optim.step import Settled, Settler
from bayesclick.inference.options import FitOptions
from bayesclick.inference.primitives import compose, link, run
from bayesclick.inference.program.component import Component, Examples, Loss, Target
from bayesclick.inference.terms import LinearPredictor, Term

_MOST_TURNS = 25
_SETTLED = 0.03  # a part's typical change, in units of its targets' noise
_HELD_OUT_ONE_IN = 10
_ROUGH = 5  # how much sooner the weights stop while the parts are still moving


def settle_with_parts(
    settler: Settler, state: State, rows: EncodedLog, options: FitOptions, rng: np.random.Generator
) -> tuple[Settled, Settler]:
    """The end of the turns, and the settler whose unknowns hold the parts that it ended with."""
    predictors = [
        (predictor, term)
        for predictor in settler.variables.predictors
        for term in predictor.component_terms
    ]
    elbo: list[float] = []
    # A network learns at the old weights, or a bias would first swallow what is new in the chunk.
    earlier = state if settler.old.curvature.shared.nnz else None
    ahead, rates = head_start(settler, state, rows), EarlierRates.of(settler, state)
    state = ahead or state
    for turn in range(min(_MOST_TURNS, options.passes) if predictors else 0):
        if turn or not ahead:
            settled = settler.run(
                state, options.passes, options.tolerance * _ROUGH, options.callback
            )
            state, elbo = settled.state, elbo + settled.elbo
        change = 0.0
        for predictor, term in predictors:
            if predictor.local:
                settler, state, moved = _teach_by_pairs(
                    settler, state, predictor, term, options, rng, first=not turn
                )
                change = max(change, moved)
            elif not turn:  # it trains on the likelihood itself, to the end
                settler = _teach_by_rows(
                    settler, earlier or state, predictor, term, rows, options, rng
                )
        if rates:
            settler, state = rates.reweighed(settler, state)
        if change < _SETTLED:
            break
    settled = settler.run(state, options.passes, options.tolerance, options.callback)
    settled = rates.credited(settler, settled) if rates else settled
    return settled._replace(elbo=elbo + settled.elbo), settler


def _with_part(settler: Settler, table: str, part: Component) -> Settler:
    variables = replace(settler.variables, components=settler.variables.components | {table: part})
    return Settler(settler.sweep.of(variables), settler.old, bool(settler.learned))


def _teach_by_pairs(
    settler: Settler,
    state: State,
    predictor: LinearPredictor,
    term: Term,
    options: FitOptions,
    rng: np.random.Generator,
    first: bool,
) -> tuple[Settler, State, float]:
    """Fit a part to what each pair's evidence asks of its prior mean."""
    variables, table = settler.variables, predictor.table(term)
    k, rows, part = (
        variables.local_predictors.index(predictor),
        variables.pairs.rows,
        variables.components[table],
    )
    local_block = variables.local_blocks(state.local_precision, state.precisions)[k]
    totals, shared = variables.split(state.point)
    weight = (local_block.evidence * local_block.shrinkage).clip(1e-9)
    before = part.at(rows)[0]
    target = before + local_block.pull(totals[k] - variables.centre(k, shared)) / weight
    wanted, weights = (
        torch.tensor(x, dtype=torch.float32, device=options.device) for x in (target, weight)
    )

    def loss(which: np.ndarray, values: Tensor) -> Tensor:
        return (weights[which] * (values - wanted[which]).square()).mean() / 2

    held_out = np.zeros(len(rows), bool)  # a part that needs some deals its own folds
    lesson = Target(
        Examples(rows, loss), held_out, rng, options.device, options.callback, target, weight, first
    )
    part = part.fit(lesson)
    change, point = part.at(rows)[0] - before, state.point.copy()
    variables.split(point)[0][k] += local_block.shrinkage * change
    moved = float(np.mean(weight * change**2) ** 0.5)
    return _with_part(settler, table, part), replace(state, point=point), moved


def _teach_by_rows(
    settler: Settler,
    state: State,
    predictor: LinearPredictor,
    term: Term,
    rows: EncodedLog,
    options: FitOptions,
    rng: np.random.Generator,
) -> Settler:
    """Fit a part through the program's own likelihood, with every weight at its mean."""
    variables, model = settler.variables, settler.sweep.model
    shared = torch.tensor(
        variables.split(state.point)[1], dtype=torch.float32, device=options.device
    )

    def loss_on(rows: EncodedLog) -> Loss:
        tables = {
            h.name: variables.weights.tables(h, h.direct_terms, rows, shared)
            for h in variables.predictors
        }

        def loss(which: np.ndarray, values: Tensor) -> Tensor:
            def answer(asked: LinearPredictor, pages: Pages) -> Tensor:
                added = values[:, None] if asked.name == predictor.name else 0
                return compose(tables[asked.name], pages, lambda x: link(asked, x + added))  # type: ignore[return-value]

            sites = run(model, Pages(rows, which, device=options.device), answer).values()
            return -torch.stack([s.distribution.log_prob(s.value).mean() for s in sites]).sum()

        return loss

    held_out: Examples | np.ndarray = rng.permutation(len(rows)) < len(rows) // _HELD_OUT_ONE_IN
    if options.valid is not None:
        valid = model.usable(options.valid)[0]
        held_out = Examples(valid, loss_on(valid))
    lesson = Target(Examples(rows, loss_on(rows)), held_out, rng, options.device, options.callback)
    return _with_part(
        settler, predictor.table(term), variables.components[predictor.table(term)].fit(lesson)
    )
