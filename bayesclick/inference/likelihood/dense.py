"""A pass for programs that use few weights in any way at all, as a CRF's matrices do."""

from collections.abc import Callable

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from bayesclick.data.encoded import EncodedLog
from bayesclick.data.pages import Pages
from bayesclick.distributions.outcomes import Logistic
from bayesclick.distributions.page import ByLastClick
from bayesclick.errors import DataError
from bayesclick.inference.guide.sites import Curvature
from bayesclick.inference.guide.variables import Variables
from bayesclick.inference.guide.weights import MAX_DENSE
from bayesclick.inference.likelihood.derivatives import Derivatives
from bayesclick.inference.likelihood.sparse import Pass
from bayesclick.inference.primitives import Observation, compose, link, run
from bayesclick.inference.program.base import Program
from bayesclick.inference.terms import LinearPredictor

_NUDGE = 1e-6
_NUMBERS_AT_ONCE = 250_000
_PAGES_A_WEIGHT = 1500  # from which its curvature is estimated, to a few percent
_USUAL_DEPTH = 10

_Batch = tuple[Pages, Tensor]  # and how many pages each stands for


class DenseSweep:
    """As `Sweep`, but differentiating in the weights themselves, with the whole Hessian.

    Every gradient is exact. The Hessian costs a gradient for each weight, so a large chunk's is
    taken on a sample of its pages.
    """

    def __init__(
        self,
        model: Program,
        rows: EncodedLog,
        variables: Variables,
        rng: np.random.Generator,
        device: torch.device,
    ) -> None:
        if len(variables.weights) > MAX_DENSE:
            raise DataError(
                f"{type(model).__name__} would need {len(variables.weights):,} weights, and takes "
                f"{MAX_DENSE}. Fit features with many values by bc.CTR, and give that as the base."
            )
        self.model, self.rows, self.variables, self.device = model, rows, variables, device
        self.signs = rng.choice([-1.0, 1.0], len(variables.weights))
        self.batches = self._batches(np.arange(len(rows)), 2, np.ones(len(rows)))
        chances = _inclusion_chances(rows, variables.predictors)
        chosen = np.flatnonzero(rng.random(len(rows)) < chances)
        self.sample = self._batches(chosen, len(self.signs) + 1, 1 / chances)

    def _batches(self, which: np.ndarray, draws: int, stands_for: np.ndarray) -> list[_Batch]:
        """Some of the pages, those of like length together."""
        lengths = np.diff(self.rows.starts)
        which, result = which[np.argsort(-lengths[which], kind="stable")], []
        while len(which):
            depth = int(lengths[which[0]])
            # A program may relate every two results of a page.
            size = _NUMBERS_AT_ONCE // (draws * depth * -(-depth // _USUAL_DEPTH))
            batch, which = np.split(which, [max(size, 1)])
            pages = Pages(self.rows, batch, torch.float64, self.device)
            result.append((pages, torch.tensor(stands_for[batch], device=self.device)))
        return result

    @torch.enable_grad()
    def _gradients(
        self,
        draws: np.ndarray,
        batches: list[_Batch],
        outcome: Callable[[Observation], Tensor | None],
    ) -> tuple[Tensor, np.ndarray]:
        """The mean log-likelihood of [draw, weight] weights, and each draw's gradient."""
        leaf = torch.tensor(draws, device=self.device, requires_grad=True)
        total, predictors = leaf.new_zeros(()), self.variables.predictors
        tables = {
            h.name: self.variables.weights.tables(h, h.terms, self.rows, leaf) for h in predictors
        }

        def answer(predictor: LinearPredictor, pages: Pages) -> Tensor | ByLastClick:
            return compose(tables[predictor.name], pages, lambda score: link(predictor, score))

        for pages, stands_for in batches:
            sites = run(self.model, pages, answer).values()
            each = torch.stack([site.distribution.log_prob(outcome(site)) for site in sites])
            value = (each * stands_for).sum()
            value.backward(retain_graph=True)
            total += value.detach() / len(draws)
        return total, np.zeros_like(draws) if leaf.grad is None else leaf.grad.cpu().numpy()

    def __call__(self, point: np.ndarray, variance: np.ndarray, thorough: bool = False) -> Pass:
        offset = self.signs * np.sqrt(variance)
        draws = point + np.array([offset, -offset])
        expected, gradients = self._gradients(draws, self.batches, lambda site: site.value)
        at = {"weights": (torch.from_numpy(point), torch.from_numpy(offset))}
        own = np.zeros((0, len(self.variables.pairs)))
        return Pass(at, Derivatives(expected, {}, {}), gradients.mean(0), own)

    def curvature(self, last: Pass) -> Curvature:
        point = last.scores["weights"][0].numpy()
        nudged = point + _NUDGE * np.eye(len(point) + 1, len(point))
        gradients = self._gradients(nudged, self.sample, _expected_outcome)[1]
        hessian = (gradients[-1] - gradients[:-1]) / _NUDGE
        return Curvature(last.local_precision, (), sparse.csr_array((hessian + hessian.T) / 2))

    def exposure(self) -> np.ndarray:
        return np.full((2, len(self.variables.weights)), float(len(self.rows)))


def _expected_outcome(site: Observation) -> Tensor | None:
    """For clicks, their chances at the last draw.

    The likelihood is linear in them, so its Hessian is then the Fisher information. That is never
    negative, and the sampled clicks add no noise to it.
    """
    clicks = site.distribution
    return clicks.mean[-1].detach() if isinstance(clicks, Logistic) else site.value


def _inclusion_chances(rows: EncodedLog, predictors: tuple[LinearPredictor, ...]) -> np.ndarray:
    """Each page's chance of being sampled: enough for the rarest weight that it touches."""
    lengths = np.diff(rows.starts)
    rarest = np.bincount(lengths)[::-1].cumsum()[::-1][lengths]  # pages as long, or longer
    for term in (term for predictor in predictors for term in predictor.terms):
        if (places := term.lookup(rows.column)[0]) is not None:
            shown = np.bincount(places)[places]
            rarest = np.minimum(rarest, np.minimum.reduceat(shown, rows.starts[:-1]))
    return (_PAGES_A_WEIGHT / rarest).clip(max=1)
