"""A deterministic torch module as a term of a score. Its weights are point estimates."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Generator, Tensor, nn

from bayesclick.data.rows import Rows
from bayesclick.errors import DataError
from bayesclick.inference.parts import Examples, Lesson, Part, PartTerm
from bayesclick.nn import CL4CTR, FieldEmbeddings, grow

_PREDICT_ROWS = 8192
_IMPROVEMENT = 1e-4  # in held-out loss; an epoch that gains less has stalled
_SLOWDOWN, _AUXILIARY_RATE = 0.3, 0.001


@dataclass(frozen=True)
class Recipe:
    """How to build and train a module.

    Attributes
    ----------
    build
        (vocabulary sizes, number of numeric fields, generator) -> module.
    penalty
        The precision of the Gaussian penalty on embeddings.
    learning_rate, batch_size
        None sets them by the number of rows.
    """

    build: Callable[[tuple[int, ...], int, Generator], nn.Module]
    contrastive: CL4CTR | None = None
    penalty: float = 2.0
    learning_rate: float | None = None
    batch_size: int | None = None
    epochs: int = 100


@dataclass(frozen=True)
class Network(PartTerm):
    """A module's output for some feature columns."""

    fields: tuple[str, ...] = ()
    recipe: Recipe | None = field(default=None, compare=False)

    @property
    def reads(self) -> tuple[str, ...]:
        return self.fields

    def part(self, arrays: dict[str, np.ndarray]) -> "FittedNetwork":
        assert self.recipe is not None
        if not arrays:
            return FittedNetwork(self.fields, self.recipe)
        sizes = tuple(arrays["sizes"].tolist())
        numeric = len(self.fields) - len(sizes)
        module = self.recipe.build(sizes, numeric, Generator())
        state = {k.removeprefix("state/"): torch.tensor(v) for k, v in arrays.items() if "/" in k}
        module.load_state_dict(state)
        return FittedNetwork(self.fields, self.recipe, module.eval(), sizes, arrays["losses"])


@dataclass(frozen=True)
class FittedNetwork(Part):
    """`losses` is the held-out loss after each epoch of its latest training."""

    fields: tuple[str, ...]
    recipe: Recipe
    module: nn.Module | None = None
    sizes: tuple[int, ...] = ()
    losses: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def inputs(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """[row, field] lasting codes, and [row, field] numbers."""
        count = rows.starts[-1]
        codes = [rows.levels[k][rows.column(k)] for k in self.fields if k in rows.levels]
        numbers = [rows.column(k) for k in self.fields if k not in rows.levels]
        return (
            torch.from_numpy(np.array(codes, np.int64).reshape(len(codes), count).T.copy()),
            torch.from_numpy(np.array(numbers, np.float32).reshape(len(numbers), count).T.copy()),
        )

    def at(self, rows: Rows) -> np.ndarray:
        result = np.zeros((2, rows.starts[-1]))
        if self.module is not None and result.size:
            result[0] = _outputs(self.module, *self.inputs(rows)).numpy()
        return result

    def taught(self, lesson: Lesson) -> "FittedNetwork":
        rows, device = lesson.examples.rows, lesson.device
        generator = Generator(device).manual_seed(int(lesson.rng.integers(2**62)))
        sizes = tuple(int(rows.levels[k].max()) + 1 for k in self.fields if k in rows.levels)
        module = self.recipe.build(self.sizes or sizes, len(self.fields) - len(sizes), generator)
        if self.module is not None:
            module.load_state_dict(self.module.state_dict())
            sizes = tuple(map(max, sizes, self.sizes))
            grow(module, sizes, generator)
        module = module.to(device)
        codes, numbers = (x.to(device) for x in self.inputs(rows))

        if isinstance(lesson.held_out, Examples):
            train, check = np.arange(len(rows)), np.arange(len(lesson.held_out.rows))
            inputs, loss = self.inputs(lesson.held_out.rows), lesson.held_out.loss
        else:  # with too few rows to spare any, the training loss is all there is
            spare = lesson.held_out.any() and not lesson.held_out.all()
            train, check = (
                np.flatnonzero(x | (not spare)) for x in (~lesson.held_out, lesson.held_out)
            )
            inputs, loss = (codes[check], numbers[check]), lesson.examples.loss

        def held_out_loss(module: nn.Module) -> float:
            return float(loss(check, _outputs(module, *(x.to(device) for x in inputs))))

        training = _Training(self.recipe, module, len(train), generator)
        best, losses, stalls = (
            copy.deepcopy(module.state_dict()),
            [held_out_loss(training.average)],
            0,
        )
        while stalls < 2 and len(losses) <= self.recipe.epochs:
            for batch in training.batches(train, lesson.rng):
                training.step(codes[batch], numbers[batch], batch, lesson.examples.loss)
            lesson.tick()
            record, latest = min(losses), held_out_loss(training.average)
            losses.append(latest if np.isfinite(latest) else np.inf)
            if latest < record:
                best = copy.deepcopy(training.average.state_dict())
            if not latest < record - _IMPROVEMENT:
                stalls += 1
                training.slow_down()
        module.load_state_dict(best)
        module.zero_grad()
        return FittedNetwork(self.fields, self.recipe, module.cpu().eval(), sizes, np.array(losses))

    def arrays(self) -> dict[str, np.ndarray]:
        if self.module is None:
            return {}
        state = {f"state/{k}": v.numpy() for k, v in self.module.state_dict().items()}
        return state | {"sizes": np.array(self.sizes, np.int64), "losses": self.losses}


@torch.no_grad()
def _outputs(module: nn.Module, codes: Tensor, numbers: Tensor) -> Tensor:
    batches = zip(codes.split(_PREDICT_ROWS), numbers.split(_PREDICT_ROWS), strict=True)
    outputs = torch.cat([module(*batch) for batch in batches])
    if outputs.shape != (len(codes),):
        raise DataError(f"A backbone must return one logit a row, not {list(outputs.shape)}.")
    return outputs


class _Training:
    """Adam's steps, and a running `average` of the weights, which predicts better than they do."""

    def __init__(self, recipe: Recipe, module: nn.Module, rows: int, generator: Generator) -> None:
        self.module, self.average, self.steps = module.train(), copy.deepcopy(module).eval(), 0
        self.size = recipe.batch_size or int(np.clip(rows // 16, 32, 1024))
        self.window = np.clip(rows / self.size / 2, 1, 100)
        rate = recipe.learning_rate or 0.02 * float(np.clip((rows / 200_000) ** 0.5, 0.25, 1))
        tables = [m for m in module.modules() if isinstance(m, FieldEmbeddings | nn.Embedding)]
        embedded = [p for table in tables for p in table.parameters()]
        others = [p for p in module.parameters() if all(p is not q for q in embedded)]
        groups = [{"params": embedded, "weight_decay": recipe.penalty / rows}, {"params": others}]
        self.extra = recipe.contrastive and recipe.contrastive.build(module, generator)
        if self.extra is not None:
            groups.append({"params": list(self.extra.parameters()), "lr": _AUXILIARY_RATE})
        self.optimiser = torch.optim.Adam([g for g in groups if g["params"]], rate, fused=True)

    def batches(self, rows: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
        yield from np.array_split(rng.permutation(rows), -(-len(rows) // self.size))

    @torch.enable_grad()
    def step(self, codes: Tensor, numbers: Tensor, rows: np.ndarray, loss: Callable) -> None:
        total = loss(rows, self.module(codes, numbers))
        if self.extra is not None:
            total = total + self.extra(self.module.embeddings, codes, numbers)
        self.optimiser.zero_grad()
        total.backward()
        self.optimiser.step()
        self.steps += 1
        with torch.no_grad():
            for slow, live in zip(self.average.parameters(), self.module.parameters(), strict=True):
                slow.lerp_(live, 1 / min(self.window, self.steps))
            for slow, live in zip(self.average.buffers(), self.module.buffers(), strict=True):
                slow.copy_(live)

    def slow_down(self) -> None:
        for group in self.optimiser.param_groups:
            group["lr"] *= _SLOWDOWN
