"""Training a torch module: Adam's steps, averaged, until held-out rows say stop."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor, nn

from bayesclick.errors import DataError
from bayesclick.nn import CL4CTR, FieldEmbeddings

RATE = 0.02
_FULL_RATE_ROWS = 200_000  # fewer rows get a lower rate
_AUXILIARY_RATE = 0.001  # CL4CTR's cross encoder diverges at the backbone's rate
_BATCH, _LEAST_BATCH, _LEAST_STEPS = 1024, 32, 16
_WEIGHTS_A_ROW = 1024  # a step over this many weights costs about as much as one row's gradient
_IMPROVEMENT = 1e-4  # in held-out loss; an epoch that gains less has stalled
_STALLS, _SLOWDOWN = 2, 0.3
_STIFFNESS = 10.0  # a diagonal understates the curvature where many weights move a logit together

State = dict[str, Tensor]


@dataclass(frozen=True)
class Recipe:
    """How to build and train a module.

    Attributes
    ----------
    build
        (vocabulary sizes, number of numeric fields, generator) -> module.
    own
        Whether the module is the user's, so that nothing can be assumed of it.
    penalty
        The precision of the Gaussian penalty on embeddings.
    learning_rate, batch_size
        None sets them by the size of the data.
    """

    build: Callable[[tuple[int, ...], int, Generator], nn.Module]
    own: bool = False
    contrastive: CL4CTR | None = None
    penalty: float = 2.0
    learning_rate: float | None = None
    batch_size: int | None = None
    epochs: int = 100


class Course(NamedTuple):
    """The rows to train on, their inputs and mean loss by number, and a module's held-out loss."""

    rows: np.ndarray
    inputs: Callable[[np.ndarray], tuple[Tensor, Tensor]]
    loss: Callable[[np.ndarray, Tensor], Tensor]
    held_out_loss: Callable[[nn.Module], float]


class Descent:
    """One training of `module`, which is changed in place.

    Parameters
    ----------
    curvature
        What earlier rows left, by parameter: each weight is held near its present value with this
        precision. Without any, the penalty draws the embeddings towards zero.
    """

    def __init__(
        self,
        recipe: Recipe,
        module: nn.Module,
        course: Course,
        curvature: State,
        generator: Generator,
    ) -> None:
        self.recipe, self.course, self.earlier = recipe, course, curvature
        self.average = copy.deepcopy(module).eval()  # it predicts better than the weights do
        self.module, self.steps, self.batches = module.train(), 0, 0
        self.weights = {k: p for k, p in module.named_parameters() if p.requires_grad}
        if not self.weights:
            raise DataError("The backbone has no parameter to train.")
        self.anchors = {name: self.weights[name].detach().clone() for name in curvature}
        self.tables = [m for m in module.modules() if isinstance(m, FieldEmbeddings | nn.Embedding)]
        self.extra = recipe.contrastive.build(module, generator) if recipe.contrastive else None
        self._plan_steps(len(course.rows))
        self.optimiser = self._optimiser(len(course.rows))

    def _plan_steps(self, rows: int) -> None:
        """A step moves every embedding, so with many it waits for the gradients of many batches."""
        count = sum(weight.numel() for table in self.tables for weight in table.parameters())
        usual = np.clip(rows // _LEAST_STEPS, _LEAST_BATCH, max(_BATCH, count // _WEIGHTS_A_ROW))
        self.size = min(self.recipe.batch_size or int(usual), rows)
        self.pieces = 1 if self.recipe.batch_size else round(max(self.size / _BATCH, 1))
        self.window = float(np.clip(rows / self.size / 2, 1, 100))
        for table in self.tables:
            if self.pieces > 1 or table.sparse:
                table.sparse = True
                for weight in table.parameters():
                    weight.grad = torch.zeros_like(weight) if weight.requires_grad else None

    def _optimiser(self, rows: int) -> torch.optim.Adam:
        embedded = {id(weight) for table in self.tables for weight in table.parameters()}
        decay = 0.0 if self.earlier else self.recipe.penalty / rows
        weights = self.weights.values()
        groups: list[dict] = [
            {"params": [p for p in weights if id(p) in embedded], "weight_decay": decay},
            {"params": [p for p in weights if id(p) not in embedded]},
            {"params": list(self.extra.parameters()) if self.extra else [], "lr": _AUXILIARY_RATE},
        ]
        share = float(np.clip((rows / _FULL_RATE_ROWS) ** 0.5, 0.25, 1))
        rate = self.recipe.learning_rate or RATE * share
        return torch.optim.Adam(groups, rate, fused=True)

    def run(
        self, rng: np.random.Generator, tick: Callable[[], object], grace: int
    ) -> tuple[nn.Module, list[float]]:
        """The best module met, which may be the first, and the held-out loss of each.

        No epoch counts as stalled before `grace` batches are done.
        """
        course, stalls = self.course, 0
        best, losses = copy.deepcopy(self.average), [course.held_out_loss(self.average)]
        while stalls < _STALLS and len(losses) <= self.recipe.epochs:
            order = rng.permutation(course.rows)
            for rows in np.array_split(order, -(-len(order) // self.size)):
                self._step(rows)
            tick()
            record, latest = min(losses), course.held_out_loss(self.average)
            if not np.isfinite(latest):
                raise DataError(
                    f"The backbone's loss became {latest} in epoch {len(losses)}. "
                    "Lower learning_rate=, or check your module for a division by zero."
                )
            losses.append(latest)
            if latest < record:
                best.load_state_dict(self.average.state_dict())
            if latest > record - _IMPROVEMENT and self.batches >= grace:
                stalls += 1
                for group in self.optimiser.param_groups:
                    group["lr"] *= _SLOWDOWN
        return best, losses

    def _step(self, rows: np.ndarray) -> None:
        with torch.enable_grad():
            for piece in np.array_split(rows, self.pieces):
                codes, numbers = self.course.inputs(piece)
                loss = self.course.loss(piece, self.module(codes, numbers))
                if self.extra is not None:
                    loss = loss + self.extra(self.module.embeddings, codes, numbers)
                (loss / self.pieces).backward()
        self.optimiser.step()
        # A sparse gradient is added to the dense one that is kept, at the cost of its own rows.
        self.optimiser.zero_grad(set_to_none=not any(table.sparse for table in self.tables))
        self.steps, self.batches = self.steps + 1, self.batches + self.pieces
        with torch.no_grad():
            self._hold()
            for slow, live in zip(self.average.parameters(), self.module.parameters(), strict=True):
                slow.lerp_(live, 1 / min(self.window, self.steps))
            for kept, latest in zip(self.average.buffers(), self.module.buffers(), strict=True):
                kept.copy_(latest)

    def _mean_square(self, weight: Tensor) -> Tensor:
        """Adam's running mean of the squared gradient of a step."""
        state, decay = self.optimiser.state.get(weight), self.optimiser.defaults["betas"][1]
        return state["exp_avg_sq"] / (1 - decay**self.steps) if state else torch.zeros_like(weight)

    def _hold(self) -> None:
        """The earlier rows' pull, as a proximal step: however stiff, it cannot overshoot."""
        rate = self.optimiser.param_groups[0]["lr"] / len(self.course.rows)
        for name, anchor in self.anchors.items():
            weight = self.weights[name]
            pull = rate * (self.recipe.penalty + _STIFFNESS * self.earlier[name])
            weight.lerp_(anchor, pull / self._mean_square(weight).sqrt_().add_(pull).add_(1e-12))

    def curvature(self) -> State:
        """The earlier rows' and these rows': the diagonal Fisher information, averaged by row."""
        result = {}
        for name, weight in self.weights.items():
            squares = self._mean_square(weight) * (len(self.course.rows) * self.size)
            squares = squares.mean(-1, keepdim=True) if squares.dim() > 1 else squares
            result[name] = (squares + self.earlier.get(name, 0)).cpu()
        return result
