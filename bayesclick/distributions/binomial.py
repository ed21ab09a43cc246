"""The log-likelihood of clicks among impressions, with its two derivatives written out.

Autograd would take several times as long over the second.
"""

from typing import Any

import torch
from torch import Tensor


class BinomialLogProb(torch.autograd.Function):
    """`clicks log(chance) + skips log(1 - chance)`, for a chance strictly between 0 and 1."""

    @staticmethod
    def forward(ctx: Any, chance: Tensor, clicks: Tensor, skips: Tensor) -> Tensor:
        ctx.save_for_backward(chance, clicks, skips)
        return (chance.log() * clicks).addcmul_(chance.neg().log1p_(), skips)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return _Slope.apply(*ctx.saved_tensors) * upstream, None, None


class _Slope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chance: Tensor, clicks: Tensor, skips: Tensor) -> Tensor:
        miss = chance - 1
        ctx.parts = clicks / chance, skips / miss, chance.detach(), miss
        ctx.bend = None
        return ctx.parts[0] + ctx.parts[1]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        if ctx.bend is None:  # asked for once for each head
            up, down, chance, miss = ctx.parts
            ctx.bend = (up / chance).addcdiv_(down, miss).neg_()
        return ctx.bend * upstream, None, None
