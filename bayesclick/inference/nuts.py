"""NUTS on a model's own program, in coordinates where the variational fit is a standard normal.

The change of coordinates is exact, so the draws are of the true posterior however poor that fit
is. A good one only makes trajectories short.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from pyro import poutine
from pyro.infer import NUTS
from pyro.ops import stats
from pyro.poutine.messenger import Messenger
from torch import Tensor

from bayesclick.data.encoded import EncodedLog
from bayesclick.data.pages import Pages
from bayesclick.inference.guide.gaussian import Guide, Samples
from bayesclick.inference.guide.marginals import Marginals
from bayesclick.inference.guide.predictive import with_usual_rank
from bayesclick.inference.primitives import PYRO_STACK
from bayesclick.inference.program.base import Program
from bayesclick.inference.terms import PAIR, QUERY

_LOG_PRECISION_SD = 0.3  # typical of the small logs that NUTS is for


class _FittedPriors(Messenger):
    """Gives each linear predictor the prior that the variational fit used."""

    def __init__(self, guide: Guide) -> None:
        super().__init__()
        self.guide = guide

    def _pyro_score(self, msg: Any) -> None:
        predictor, pages = msg["args"]
        msg["args"] = self.guide.predictor(predictor.name), pages


class _Coordinates:
    """The map from a flat vector to the program's sample sites."""

    def __init__(self, guide: Guide, rows: EncodedLog) -> None:
        self.guide, self.rows, self.marginals = guide, rows, Marginals(guide, guide.all_pairs())
        self.variables = variables = self.marginals.variables
        self.query = torch.from_numpy(rows.by_pair["query"]).long()
        local = [len(variables.queries.sizes), len(rows.keys)] * len(variables.local_predictors)
        self.sizes = [len(variables.learned), len(guide.dense), len(guide.independent), *local]
        self.order = np.argsort(np.r_[guide.dense, guide.independent])
        self.cross_precision = [x.tocoo() for x in self.marginals.cross_precision]
        self.free = variables.shared_precision(guide.precisions) * guide.variance
        self.members = {
            table: guide.weights.find(table, term.levels(rows).astype(np.int64))
            for table, term in guide.weights.terms.items()
        }

    def __call__(self, flat: Tensor) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """The sites' values, the log Jacobian up to a constant, and the point that they make."""
        guide, tensor = self.guide, flat.new_tensor
        scales, dense, diagonal, *local = flat.split(self.sizes)
        precision = {table: tensor(value) for table, value in guide.precisions.items()}
        sites, jacobian = {}, flat.new_zeros(())
        for table, z in zip(self.variables.learned, scales, strict=True):
            precision[table] = precision[table] * (z * _LOG_PRECISION_SD).exp()
            sites[f"{table}_precision"] = precision[table]
            jacobian = jacobian + precision[table].log()

        spread = tensor(guide.variance[guide.independent] ** 0.5)
        shared = tensor(guide.mean - guide.weights.prior_mean)
        shared = (
            shared
            + torch.cat([tensor(guide.covariance_factor) @ dense, spread * diagonal])[self.order]
        )
        # A weight follows its table's scale as far as the Gaussian sites leaves it free.
        grown = torch.stack([precision[t] / guide.precisions[t] for t in guide.weights.terms]).log()
        stretch = -grown[guide.weights.table_of] * tensor(self.free) / 2
        shared = tensor(guide.weights.prior_mean) + shared * stretch.exp()
        jacobian = jacobian + stretch.sum()
        weights = {t: shared[m] - guide.weights.terms[t].mean for t, m in self.members.items()}
        totals = []
        for k, predictor in enumerate(self.variables.local_predictors):
            pair, query = predictor.table(PAIR), predictor.table(QUERY)
            (numbers, multipliers), cross = self.variables.centres[k], self.cross_precision[k]
            centre = shared[numbers] @ tensor(multipliers)
            centre = centre + tensor(self.variables.centre(k, 0 * guide.mean))
            evidence = tensor(self.marginals.pairs.local_precision[k])
            slope = (tensor(self.marginals.pairs.precision_mean[k]) - evidence * centre).index_add(
                0, torch.from_numpy(cross.row), -tensor(cross.data) * shared[cross.col]
            )
            # The local block given these scales: a fixed map would leave NUTS a funnel.
            conditional_variance, by_query = 1 / (evidence + precision[pair]), 0 * evidence
            if query in precision:
                shrinkage, zeros = (
                    precision[pair] * conditional_variance,
                    torch.zeros_like(local[2 * k]),
                )
                variance = 1 / (
                    precision[query] + zeros.index_add(0, self.query, evidence * shrinkage)
                )
                mean = variance * zeros.index_add(0, self.query, shrinkage * slope)
                weights[query] = mean + variance.sqrt() * local[2 * k]
                by_query, jacobian = weights[query][self.query], jacobian + variance.log().sum() / 2
            else:
                jacobian = jacobian - local[2 * k].square().sum() / 2  # unused: keep them proper
            weights[pair] = (
                conditional_variance * (slope - evidence * by_query)
                + conditional_variance.sqrt() * local[2 * k + 1]
            )
            jacobian = jacobian + conditional_variance.log().sum() / 2
            totals.append(centre + by_query + weights[pair])
        for table, values in weights.items():
            sites[table] = values * precision[table].sqrt()
            jacobian = jacobian + len(values) / 2 * precision[table].log()
        return sites, jacobian, torch.cat([*totals, shared])


def sample(
    guide: Guide,
    model: Program,
    rows: EncodedLog,
    chains: int,
    draws: int,
    warmup: int,
    seed: int,
    callback: Callable[[], object],
) -> Guide:
    """`guide`, which was fitted to `rows` alone, with NUTS draws of the same posterior."""
    used = model.usable(with_usual_rank(rows))[0]
    pages, coordinates = Pages(used, np.arange(len(used)), torch.float64), _Coordinates(guide, rows)

    def potential(position: dict[str, Tensor]) -> Tensor:
        sites, jacobian, _ = coordinates(position["flat"])
        if not jacobian.isfinite():
            return position["flat"].sum() * 0 + torch.inf
        with _FittedPriors(guide):
            trace = poutine.trace(poutine.condition(model, sites)).get_trace(pages)
        return -(poutine.util.prune_subsample_sites(trace).log_prob_sum() + jacobian)

    runs = [
        _chain(potential, sum(coordinates.sizes), draws, warmup, int(chain_seed), callback)
        for chain_seed in np.random.SeedSequence(seed).generate_state(chains)
    ]
    points = torch.stack([torch.stack([coordinates(x)[2] for x in run]) for run, _ in runs])
    local, shared = np.split(points.numpy(), [points.shape[-1] - len(guide.mean)], -1)
    diagnostics = {
        "r_hat": float(stats.split_gelman_rubin(points).max()),
        "ess": min(
            float(stats.effective_sample_size(x).abs().min()) for x in points.split(256, -1)
        ),
        "divergences": sum(count for _, count in runs),
    }
    totals = local.reshape(chains, draws, len(coordinates.cross_precision), len(rows.keys)).astype(
        np.float32
    )
    samples = Samples(shared.copy(), totals, diagnostics)
    return replace(guide, samples=samples, mean=shared.mean((0, 1)))


def _chain(
    potential: Callable[[dict[str, Tensor]], Tensor],
    size: int,
    draws: int,
    warmup: int,
    seed: int,
    callback: Callable[[], object],
) -> tuple[list[Tensor], int]:
    """One chain's draws, and how many diverged. Chains run in turn, so notebooks need no forks."""
    generator = torch.Generator().manual_seed(seed)
    position = {"flat": torch.randn(size, generator=generator, dtype=torch.float64)}
    step_size, kept = size**-0.25, list[Tensor]()
    for steps, adapting in ((warmup, True), (draws, False)):
        # Near a standard normal half an orbit is enough; a longer path can circle past its U-turn.
        depth = round(np.log2(3 / step_size).clip(3, 6))
        options = {"adapt_step_size": adapting, "adapt_mass_matrix": False, "max_tree_depth": depth}
        kernel = NUTS(potential_fn=potential, step_size=step_size, **options)
        kernel.initial_params, kept = position, []
        for step in range(steps):
            # Pyro draws from the global generator: lend it ours, and put the user's back.
            with PYRO_STACK, poutine.block(), torch.random.fork_rng([]), torch.enable_grad():
                torch.set_rng_state(generator.get_state())
                if not step:
                    kernel.setup(steps * adapting)
                position = kernel.sample(position)
                generator.set_state(torch.get_rng_state())
            kept.append(position["flat"].detach())
            callback()
        step_size = kernel.step_size
    return kept, len(kernel.diagnostics()["divergences"])
