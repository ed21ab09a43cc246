"""The one recursion behind every click model: is the user still looking?

    outcome_i     = looking_i acts_i + (1 - looking_i) skipped_i
    looking_{i+1} = looking_i acts_i goes_on_i / outcome_i

It is the scaled forward algorithm of a two-state hidden Markov model (Rabiner 1989), and a page's
probability is the product of the outcomes.

Down a long run of skips, `looking` shrinks geometrically, and a click below would divide by almost
nothing. But a user who clicks has not left at any result above. So the likelihood drops the paths
on which the user leaves before the last click. The product is the same, and no factor underflows.

Tensors here have the rank as their *first* dimension, so that each step reads contiguous memory.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor


def advance(
    looking: Tensor, skipped: Tensor, acts: Tensor, goes_on: Tensor
) -> tuple[Tensor, Tensor]:
    """Pass one result.

    Parameters
    ----------
    looking
        The probability that the user has reached this result, given the clicks above.
    skipped
        1 for a skip and 0 for a click: also the outcome's probability for a user who has left.
    acts
        The outcome's probability for a user who is looking.
    goes_on
        The probability that such a user then moves to the next result.

    Returns
    -------
    The outcome's probability given the clicks above, and `looking` for the next result.
    """
    outcome = torch.lerp(skipped, acts, looking)
    return outcome, (looking * acts).div_(outcome).mul_(goes_on)


def walk(skipped: Tensor, acts: Tensor, goes_on: Tensor) -> tuple[Tensor, Tensor]:
    """The probability of each result's outcome, and of having reached it, down a whole page."""
    looking, outcomes = [acts.new_ones(np.broadcast_shapes(acts.shape, goes_on.shape)[1:])], []
    for step in zip(skipped, acts, goes_on, strict=True):
        outcome, next_looking = advance(looking[-1], *step)
        outcomes.append(outcome)
        looking.append(next_looking)
    return torch.stack(outcomes), torch.stack(looking[:-1])


def reached(skipped: Tensor, acts: Tensor, goes_on: Tensor) -> Tensor:
    """The probability of having reached each result, given only the outcomes above it.

    An outcome whose probability is 0, or underflows to 0, has the limit that the user was looking.
    """
    one = acts.new_ones(())
    looking = [one.expand(np.broadcast_shapes(acts.shape, goes_on.shape)[1:])]
    for passed, acted, goes in zip(skipped[:-1], acts[:-1], goes_on[:-1], strict=True):
        looking.append(advance(looking[-1], passed, acted, one)[1].nan_to_num(1.0) * goes)
    return torch.stack(looking)


class Taken:
    """The branch that each result's outcome took: `skipped` is 1 or 0, and `sign` -1 or 1."""

    def __init__(self, clicks: Tensor) -> None:
        self.clicks, self.skipped = clicks, 1 - clicks
        self.sign = clicks - self.skipped

    def probability(self, of_click: Tensor) -> Tensor:
        return torch.addcmul(self.skipped, self.sign, of_click)

    def below_last_click(self) -> Tensor:
        """1 at each result that has no click at or below it, which the user may not have read."""
        unread = self.skipped.clone()
        for below, above in pairwise(reversed(unread.unbind())):
            above.mul_(below)
        return unread

    def steps(
        self, attract: Tensor, after_click: Tensor, after_skip: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`advance`'s last three arguments."""
        goes_on = torch.lerp(after_skip, after_click, self.clicks)
        return self.skipped, self.probability(attract), goes_on


class PageLogProb(torch.autograd.Function):
    """A page's log-probability, differentiated by the forward-backward algorithm.

    Autograd through `walk` is slower, and loses all precision on a long page that the user
    cannot leave, where it subtracts two huge equal numbers.
    """

    @staticmethod
    def forward(ctx: Any, clicks: Tensor, *probabilities: Tensor) -> Tensor:
        taken = Taken(clicks)
        _, acts, goes_on = taken.steps(*probabilities)
        outcomes, looking = walk(unread := taken.below_last_click(), acts, goes_on)
        saved = clicks, taken.sign, taken.skipped, unread, acts, goes_on, outcomes, looking
        ctx.save_for_backward(*saved)
        return _log_product(outcomes)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        clicks, sign, skipped, unread, acts, goes_on, outcomes, looking = ctx.saved_tensors
        acts_scaled, unread_scaled = acts / outcomes, unread / outcomes
        d_acts, d_goes_on = torch.empty_like(outcomes), torch.empty_like(outcomes)
        rows = zip(goes_on, acts_scaled, unread_scaled, d_acts, d_goes_on, strict=True)
        huge = torch.finfo(acts.dtype).max ** 0.5

        # The scaled probability of all that lies below, if the user goes on and if they leave.
        if_on = if_off = upstream
        for goes, if_looking, if_gone, either, gap in reversed(list(rows)):
            torch.sub(if_on, if_off, out=gap).mul_(if_looking)
            if_on = if_looking.mul_(torch.lerp(if_off, if_on, goes, out=either))
            if_off = if_gone.mul_(if_off).clamp_(-huge, huge)

        d_attract = d_acts.mul_(looking).div_(outcomes).mul_(sign)
        d_goes_on.mul_(looking)
        _, _, after_click, after_skip = ctx.needs_input_grad
        return (
            None,
            d_attract,
            d_goes_on * clicks if after_click else None,
            d_goes_on.mul_(skipped) if after_skip else None,
        )


def _log_product(outcomes: Tensor) -> Tensor:
    """The sum of the logs. They are slow, so ten ranks share one unless that underflows."""
    products = torch.stack([part.prod(0) for part in outcomes.split(10)])
    if products.min() > torch.finfo(outcomes.dtype).tiny:
        return products.log_().sum(0)
    # The sum is NaN only below a click whose probability is zero, where the answer is log 0.
    return outcomes.log().sum(0).nan_to_num_(-torch.inf, neginf=-torch.inf)
