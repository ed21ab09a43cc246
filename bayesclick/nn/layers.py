"""Layers that draw from a generator passed in, where torch's own draw from the global seed.

None of them mixes rows, as batch normalisation would: a row's output is its own in training too.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional


def normal(shape: Sequence[int], scale: float, generator: Generator) -> Tensor:
    """Draw centred Gaussians, on the generator's device."""
    return scale * torch.randn(
        tuple(shape), generator=generator, dtype=torch.float32, device=generator.device
    )


def keep_mask(shape: Sequence[int], rate: float, generator: Generator, like: Tensor) -> Tensor:
    """Draw zeros with probability `rate` (to within 2**-16) and ones elsewhere, typed as `like`."""
    # The generator is the cost of a mask, so each 64-bit word that it gives serves four entries.
    count = math.prod(shape)
    words = torch.empty(-(-count // 4), dtype=torch.int64, device=generator.device)
    draws = words.random_(-(2**63), None, generator=generator).view(torch.int16)[:count]
    return draws.ge_(int(rate * 2**16) - 2**15).view(tuple(shape)).to(like)


class Dense(nn.Module):
    """An affine map of the last dimension."""

    def __init__(self, inputs: int, outputs: int, generator: Generator) -> None:
        super().__init__()
        self.weight = nn.Parameter(normal((outputs, inputs), max(inputs, 1) ** -0.5, generator))
        self.bias = nn.Parameter(self.weight.new_zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


class Dropout(nn.Module):
    """Inverted dropout; the identity outside training."""

    def __init__(self, rate: float, generator: Generator) -> None:
        super().__init__()
        self.rate = rate
        self.generator = generator

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.rate == 0:
            return x
        return x * keep_mask(x.shape, self.rate, self.generator, x).div_(1 - self.rate)


def perceptron(widths: Sequence[int], dropout: float, generator: Generator) -> nn.Sequential:
    """Build ReLU layers from ``widths[0]`` inputs to ``widths[-1]`` outputs."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [Dense(inputs, outputs, generator), nn.ReLU(), Dropout(dropout, generator)]
    return nn.Sequential(*layers)


class CrossNetwork(nn.Module):
    """DCN-V2's low-rank cross layers: ``x <- x + x0 * (U V x + b)``, one degree higher each."""

    def __init__(self, width: int, rank: int, depth: int, generator: Generator) -> None:
        super().__init__()
        rank = min(rank, width)
        self.down = nn.ParameterList(
            normal((width, rank), width**-0.5, generator) for _ in range(depth)
        )
        self.up = nn.ModuleList(Dense(rank, width, generator) for _ in range(depth))

    def forward(self, first: Tensor) -> Tensor:
        x = first
        for down, up in zip(self.down, self.up, strict=True):
            x = torch.addcmul(x, first, up(x @ down))
        return x


def pair_products(left: Tensor, right: Tensor) -> Tensor:
    """``left_f * right_g`` for each f < g: ``[rows, fields, dim]`` to ``[rows, pairs, dim]``."""
    first, second = torch.triu_indices(left.shape[1], left.shape[1], 1, device=left.device)
    return left.index_select(1, first) * right.index_select(1, second)


class CompressedInteraction(nn.Module):
    """xDeepFM's layers: ``x_h <- sum_ij W_hij x_i * e_j``, each map summed over its dimensions."""

    def __init__(self, fields: int, maps: int, depth: int, generator: Generator) -> None:
        super().__init__()
        inputs = [fields * (maps if layer else fields) for layer in range(depth)]
        self.weights = nn.ParameterList(normal((n, maps), n**-0.5, generator) for n in inputs)

    def forward(self, embedded: Tensor) -> Tensor:
        """Map ``[rows, fields, dim]`` to ``[rows, depth * maps]``."""
        x = first = embedded.mT.contiguous()
        pooled = []
        for weight in self.weights:
            x = (x[..., None] * first[..., None, :]).flatten(2) @ weight
            pooled.append(x.sum(1))
        return torch.cat(pooled, 1)


class SqueezeExcitation(nn.Module):
    """Scales each field by a weight that two ReLU layers compute from all the fields' means."""

    def __init__(self, fields: int, generator: Generator) -> None:
        super().__init__()
        self.excite = perceptron([fields, max(fields // 3, 1), fields], 0.0, generator)

    def forward(self, embedded: Tensor) -> Tensor:
        return embedded * self.excite(embedded.mean(2))[..., None]


class Interacting(nn.Module):
    """AutoInt's layer: multi-head attention over the fields, a linear residual, and a ReLU."""

    def __init__(self, inputs: int, outputs: int, heads: int, generator: Generator) -> None:
        super().__init__()
        self.heads = heads
        self.weight = nn.Parameter(normal((inputs, 4 * outputs), inputs**-0.5, generator))

    def forward(self, x: Tensor) -> Tensor:
        """Map ``[rows, fields, inputs]`` to ``[rows, fields, outputs]``."""
        *parts, residual = (x @ self.weight).chunk(4, -1)
        query, key, value = (y.unflatten(-1, (self.heads, -1)).transpose(1, 2) for y in parts)
        attended = (query @ key.mT).softmax(-1) @ value
        return (attended.transpose(1, 2).flatten(2) + residual).relu()


class SelfAttention(nn.Module):
    """A one-head transformer layer over the fields of a row, normalised after each residual."""

    def __init__(self, dim: int, hidden: int, generator: Generator) -> None:
        super().__init__()
        # With one head, the query and key maps act only through their product, and so do the
        # value and output maps. Learning the two products halves the attention's cost.
        self.query = Dense(dim, dim, generator)
        self.value = Dense(dim, dim, generator)
        self.expand = Dense(dim, hidden, generator)
        self.contract = Dense(hidden, dim, generator)
        self.norms = nn.ModuleList(
            nn.LayerNorm(dim, dtype=torch.float32, device=generator.device) for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        """Map ``[rows, fields, dim]`` to the same shape."""
        attention = (self.query(x) @ x.mT * x.shape[-1] ** -0.5).softmax(-1)
        tokens = self.norms[0](self.value((attention @ x).flatten(0, 1)).add_(x.flatten(0, 1)))
        tokens = self.norms[1](self.contract(self.expand(tokens).relu_()).add_(tokens))
        return tokens.view_as(x)
