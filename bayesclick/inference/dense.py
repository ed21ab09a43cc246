"""A pass for programs that use few weights in any way at all, as a CRF's matrices do."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from bayesclick.data.pages import Pages, batches
from bayesclick.data.rows import Rows
from bayesclick.distributions.page import ByLastClick
from bayesclick.errors import DataError
from bayesclick.inference.derivatives import Derivatives
from bayesclick.inference.evidence import Curvature
from bayesclick.inference.primitives import compose, link, run
from bayesclick.inference.program import Program
from bayesclick.inference.sweep import Pass
from bayesclick.inference.terms import Head
from bayesclick.inference.unknowns import Unknowns
from bayesclick.inference.weights import FEW

_NUDGE = 1e-6
_NUMBERS_AT_ONCE = 500_000


class DenseSweep:
    """As `Sweep`, but differentiating in the weights themselves, with the whole Hessian."""

    def __init__(
        self,
        model: Program,
        rows: Rows,
        unknowns: Unknowns,
        rng: np.random.Generator,
        device: torch.device,
    ) -> None:
        if len(unknowns.weights) > FEW:
            raise DataError(
                f"{type(model).__name__} would need {len(unknowns.weights):,} weights, and takes "
                f"{FEW}. Fit features with many values by bc.CTR, and give that as the base."
            )
        self.model, self.rows, self.unknowns, self.device = model, rows, unknowns, device
        self.signs = rng.choice([-1.0, 1.0], len(unknowns.weights))

    def _gradients(self, draws: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """The mean log-likelihood of [draw, weight] weights, and each draw's gradient."""
        leaf = torch.tensor(draws, device=self.device, requires_grad=True)
        total, weights = leaf.new_zeros(()), self.unknowns.weights

        def answer(head: Head, pages: Pages) -> Tensor | ByLastClick:
            tables = weights.tables(head, head.terms, self.rows, leaf)
            return compose(tables, pages, lambda score: link(head, score))

        size = _NUMBERS_AT_ONCE // len(draws)
        for pages in batches(self.rows, size, torch.float64, self.device):
            with torch.enable_grad():
                sites = run(self.model, pages, answer).values()
                value = torch.stack([s.distribution.log_prob(s.value).sum() for s in sites]).sum()
                value.backward()
            total += value.detach() / len(draws)
        return total, np.zeros_like(draws) if leaf.grad is None else leaf.grad.cpu().numpy()

    def __call__(self, point: np.ndarray, variance: np.ndarray, thorough: bool = False) -> Pass:
        offset = self.signs * np.sqrt(variance)
        expected, gradients = self._gradients(point + np.array([offset, -offset]))
        at = {"weights": (torch.from_numpy(point), torch.from_numpy(offset))}
        own = np.zeros((0, len(self.unknowns.pairs)))
        return Pass(at, Derivatives(expected, {}, {}), gradients.mean(0), own)

    def curvature(self, last: Pass) -> Curvature:
        point = last.scores["weights"][0].numpy()
        _, gradients = self._gradients(point + _NUDGE * np.eye(len(point) + 1, len(point)))
        hessian = (gradients[-1] - gradients[:-1]) / _NUDGE
        return Curvature(last.own, (), sparse.csr_array((hessian + hessian.T) / 2))

    def exposure(self) -> np.ndarray:
        return np.full((2, len(self.unknowns.weights)), float(len(self.rows)))
