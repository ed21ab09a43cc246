"""The guide that Pyro's SVI gets when the user gives none.

In unconstrained space, with standard normal noise z and e, the sites are

    small sites      z -> m + A z + s z                 (A strictly lower triangular)
    a query's weight e -> m + A z + s e
    a pair's weight  e -> m + A z + s e + b e'          (e' is its query's noise)

and any other large site is as a query's weight is. A mean-field guide would hold each shared
quantity's neighbours fixed, and give it an interval several times too narrow. For the large sites,
the entropy leaves out the score function, whose mean is zero (Roeder, Wu and Duvenaud 2017,
"Sticking the landing").
"""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import biject_to

_MOST_SMALL = 64  # coordinates with a full covariance
_MOST_LOADINGS = 2_000_000  # entries of A
_FIRST_SCALE = 0.1
_LOADING_STEP = 0.05  # a coordinate has many loadings, whose noise adds up, so each moves slowly
_PARENT_STEP = 0.3


class StructuredNormal:
    """A Gaussian guide for the continuous `sites` of a trace, which start at their values there.

    `parents` gives, for a site of pairs, the site of their queries and each one's place in it.
    """

    def __init__(self, sites: Mapping[str, Any], parents: Mapping[str, tuple[str, Tensor]]) -> None:
        self.transforms = {name: biject_to(site["fn"].support) for name, site in sites.items()}
        starts = {k: self.transforms[k].inv(site["value"]).detach() for k, site in sites.items()}
        order = sorted(starts, key=lambda name: starts[name].numel())
        self._sites = {name: sites[name] for name in order}
        self._shapes = {name: starts[name].shape for name in order}
        self._sizes = [starts[name].numel() for name in order]
        self._start = torch.cat([starts[name].flatten() for name in order])
        self.size, ends = len(self._start), torch.tensor(self._sizes).cumsum(0).tolist()
        budget = min(_MOST_SMALL, _MOST_LOADINGS // self.size)
        self._small = max((end for end in ends if end <= budget), default=0)

        first = {k: end - n for k, end, n in zip(order, ends, self._sizes, strict=True)}
        self._parent = torch.zeros(self.size, dtype=torch.long)
        self._has_parent = torch.zeros(self.size)
        for child, (parent, places) in parents.items():
            if min(first.get(child, -1), first.get(parent, -1)) >= self._small:
                within = slice(first[child], first[child] + len(places))
                self._parent[within], self._has_parent[within] = first[parent] + places, 1

    def parameters(self) -> list[Tensor]:
        """m, s, A and b, from Pyro's parameter store."""

        def zeros(name: str, *shape: int) -> Tensor:
            return pyro.param(f"_guide.{name}", lambda: torch.zeros(shape))

        return [
            self._start + zeros("mean", self.size),
            zeros("log_scale", self.size).exp() * _FIRST_SCALE,
            zeros("loadings", self.size, self._small).tril(-1) * _LOADING_STEP,
            zeros("from_parent", self.size) * self._has_parent * _PARENT_STEP,
        ]

    def point(self, noise: Tensor, parameters: list[Tensor]) -> Tensor:
        """The unconstrained sites, end to end, that this standard normal noise leads to."""
        mean, scale, loadings, from_parent = parameters
        passed_on = loadings @ noise[: self._small] + from_parent * noise[self._parent]
        return mean + scale * noise + passed_on

    def _log_density(self, point: Tensor, noise: Tensor, scale: Tensor) -> Tensor:
        """log q(point). The large sites' gradient passes through `point` alone."""
        small, moved = self._small, (point - point.detach()) / scale.detach()
        large = noise[small:] + moved[small:]
        squares = noise[:small] @ noise[:small] + large @ large + self.size * math.log(math.tau)
        return -squares / 2 - scale[:small].log().sum() - scale[small:].detach().log().sum()

    def constrained(self, point: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Each site's value, and the log Jacobian of the map from `point` to them."""
        values, jacobian = {}, point.new_zeros(())
        for (name, shape), flat in zip(self._shapes.items(), point.split(self._sizes), strict=True):
            free, transform = flat.view(shape), self.transforms[name]
            values[name] = transform(free)
            jacobian = jacobian + transform.log_abs_det_jacobian(free, values[name]).sum()
        return values, jacobian

    def __call__(self, *_: object) -> None:
        parameters = self.parameters()
        point = self.point(noise := torch.randn(self.size), parameters)
        values, jacobian = self.constrained(point)
        log_density = self._log_density(point, noise, parameters[1])
        pyro.factor("_guide.log_density", log_density - jacobian, has_rsample=True)
        frames = {f.name: f for site in self._sites.values() for f in site["cond_indep_stack"]}
        plates = {k: pyro.plate(k, f.size, dim=f.dim) for k, f in frames.items() if f.vectorized}
        for name, site in self._sites.items():
            with ExitStack() as stack:
                for frame in site["cond_indep_stack"]:
                    if frame.vectorized:
                        stack.enter_context(plates[frame.name])
                pyro.sample(name, dist.Delta(values[name], event_dim=site["fn"].event_dim))
