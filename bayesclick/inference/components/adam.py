"""Adam (Kingma and Ba 2015) for one weight tensor, with elastic weight consolidation.

After earlier rows, the loss gains `(penalty + 5 F) (w - w_old)^2 / (2 rows)`, where F is their
diagonal Fisher information (Kirkpatrick et al. 2017). Adam's second moment estimates F for free.
"""

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

_MOMENTUM, _MEMORY = 0.9, 0.999
_STIFFNESS = 5.0  # a diagonal understates the curvature where many weights move a logit together


class Adam:
    """Steps on `weight`, down the gradient of a batch's mean loss.

    Parameters
    ----------
    penalty
        The precision of a Gaussian: about zero, or after earlier rows about the present value.
    earlier
        What `curvature` gave for the earlier rows, if there were any.
    rows, batch
        How many rows there are to train on, and in a step.
    """

    def __init__(
        self,
        weight: nn.Parameter,
        rate: float,
        penalty: float,
        earlier: Tensor | None,
        rows: int,
        batch: int,
    ) -> None:
        self.weight, self.rate, self.penalty, self.earlier = weight, rate, penalty, earlier
        self.rows, self.batch = rows, batch
        self.anchor = None if earlier is None else weight.detach().clone()
        self.mean, self.square = torch.zeros_like(weight), torch.zeros_like(weight)
        self.steps = torch.zeros((), dtype=torch.float32, device=weight.device)

    @torch.no_grad()
    def step(self, share: float) -> None:
        """Use up the weight's gradient, at this share of the rate."""
        if self.weight.grad is None:
            return
        if self.earlier is not None:
            # Adam divides by the root mean square gradient. With the earlier rows counted in that,
            # a new row moves a weight only as far as it would in one fit of all the rows.
            self.square.add_(self.earlier, alpha=(1 / _MEMORY - 1) / (self.rows * self.batch))
        adam(  # `torch.optim.Adam` would import torch's compiler, which takes seconds
            [self.weight],
            [self.weight.grad],
            [self.mean],
            [self.square],
            [],
            [self.steps],
            fused=True,
            amsgrad=False,
            beta1=_MOMENTUM,
            beta2=_MEMORY,
            lr=share * self.rate,
            weight_decay=self.penalty / self.rows if self.earlier is None else 0.0,
            eps=1e-8,
            maximize=False,
        )
        if self.earlier is not None and self.anchor is not None:
            # The consolidation term is applied as a proximal step, which cannot overshoot.
            pull = share * self.rate / self.rows * (self.penalty + _STIFFNESS * self.earlier)
            self.weight.lerp_(self.anchor, pull / self._mean_square().sqrt_().add_(pull + 1e-12))

    def _mean_square(self) -> Tensor:
        return self.square / (1 - _MEMORY ** self.steps.clamp(min=1))

    def curvature(self) -> Tensor:
        """All rows' diagonal Fisher information, averaged along a matrix's last dimension."""
        if self.earlier is not None and not self.steps:
            return self.earlier
        squares = self._mean_square() * (self.rows * self.batch)
        return squares.mean(-1, keepdim=True) if squares.dim() > 1 else squares
