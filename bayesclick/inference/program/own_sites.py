"""A program's own Pyro statements: `pyro.sample`, `pyro.param` and `pyro.module`.

They are found by running the program, and given stored values when it runs again. Pyro's parameter
store, torch's generator and the user's modules are all left as they were.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from bayesclick.data.pages import Pages
from bayesclick.distributions.base import lending
from bayesclick.errors import DataError
from bayesclick.inference.primitives import PYRO_STACK, link, run
from bayesclick.inference.terms import LinearPredictor, Matrix, Vector


class OwnValues(NamedTuple):
    """One value for each site, by name. A latent variable with none is drawn with `seed`."""

    latents: Mapping[str, np.ndarray] = {}
    parameters: Mapping[str, np.ndarray] = {}
    seed: int = 0


@dataclass
class Declared:
    """What one run of a program declared.

    Attributes
    ----------
    latents
        The shape of each latent variable of its own.
    parameters
        The names of its parameters, a module's among them.
    factors
        The names of its other terms of the log density, such as `pyro.factor`'s.
    """

    predictors: dict[str, LinearPredictor] = field(default_factory=dict)
    latents: dict[str, torch.Size] = field(default_factory=dict)
    parameters: list[str] = field(default_factory=list)
    factors: list[str] = field(default_factory=list)

    @property
    def own_sites(self) -> list[str]:
        return [*self.latents, *self.parameters, *self.factors]


class BorrowedWeights:
    """Puts other values into a module's weights, which a program reads directly, until restored."""

    def __init__(self) -> None:
        self._originals: dict[Tensor, Tensor] = {}

    def __contains__(self, weight: Tensor) -> bool:
        return weight in self._originals

    def put(self, weight: Tensor, value: Tensor) -> None:
        self._originals.setdefault(weight, weight.data)
        weight.data = value

    def restore(self) -> None:
        for weight, original in self._originals.items():
            weight.data = original
        self._originals.clear()


def module_weight(msg: Any) -> Tensor | None:
    """The weight that a `pyro.param` message registers, if it belongs to a torch module."""
    given = msg["args"][1] if len(msg["args"]) > 1 else None
    return given if isinstance(given, torch.nn.Parameter) else None


class _Replaying(Messenger):
    def __init__(self, values: OwnValues, dtype: torch.dtype) -> None:
        super().__init__()
        self.values, self.dtype = values, dtype
        self.declared, self.weights = Declared(), BorrowedWeights()
        self._generator = torch.Generator().manual_seed(values.seed)

    def _tensor(self, values: np.ndarray) -> Tensor:
        tensor = torch.tensor(values)
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

    def _pyro_sample(self, msg: Any) -> None:
        name = msg["name"]
        if name == "clicks":
            return
        msg["stop"] = True
        if site_is_subsample(msg) or msg["infer"].get("_deterministic"):
            return
        if msg["is_observed"]:
            self.declared.factors.append(name)
            return
        shape = self.declared.latents[name] = msg["fn"].shape()
        stored = self._tensor(self.values.latents[name]) if name in self.values.latents else None
        if stored is not None and stored.shape == shape:
            msg.update(value=stored, done=True)
            return
        with lending(self._generator):
            value = msg["fn"].sample()
        if stored is not None:  # it has a value for each rank, and these pages have another depth
            common = tuple(map(slice, map(min, shape, stored.shape)))
            value = value.to(stored.dtype)
            value[common] = stored[common]
        msg.update(value=value, done=True)

    def _pyro_param(self, msg: Any) -> None:
        name, weight = msg["name"], module_weight(msg)
        self.declared.parameters.append(name)
        msg["stop"] = True
        if name not in self.values.parameters:
            return
        value = self._tensor(self.values.parameters[name])
        if weight is not None:
            if weight.shape != value.shape:
                raise DataError(
                    f"The weight {name!r} was fitted with the shape {tuple(value.shape)}, and now "
                    f"has {tuple(weight.shape)}. Give the module that was fitted."
                )
            self.weights.put(weight, value)
        msg.update(value=value if weight is None else weight, done=True)


@contextmanager
def replaying(
    program: Callable[[Pages], object], values: OwnValues, dtype: torch.dtype
) -> Iterator[tuple[Callable[[Pages], object], Declared]]:
    """The program with these values at its own sites, and what it declares once it has run.

    A module has the stored weights only inside the block, so use the distribution there too.
    """
    handler = _Replaying(values, dtype)

    def replayed(pages: Pages) -> object:
        with handler, lending(torch.Generator().manual_seed(values.seed)):
            return program(pages)

    with PYRO_STACK, pyro.get_param_store().scope(), torch.no_grad():
        try:
            yield replayed, handler.declared
        finally:
            handler.weights.restore()


def declared_by(program: Callable[[Pages], object], pages: Pages) -> Declared:
    """What the program declares on these pages, with every linear predictor at zero."""
    with replaying(program, OwnValues(), pages.dtype) as (replayed, declared):

        def zero(predictor: LinearPredictor, pages: Pages) -> Tensor:
            declared.predictors[predictor.name] = predictor
            first = predictor.terms[0]
            whole = isinstance(first, Matrix | Vector)
            size = (len(first.levels(pages.rows)),) if whole else (len(pages), pages.depth)
            return link(predictor, torch.zeros(size, dtype=pages.dtype))

        run(replayed, pages, zero)
    return declared
