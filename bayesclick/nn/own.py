"""Working with a user's own module, which may use torch's global seed and plain tables."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

UNSEEN = 0
"""The code that such a module gets for a value it was not trained on."""

_GLOBAL_SEED = threading.RLock()


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Lend torch's global generator at `seed`, and give it back as it was."""
    gpus = [device] if device.type == "cuda" else []
    with _GLOBAL_SEED, torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield


def widened(
    values: Tensor, shape: Sequence[int], old: Sequence[int], new: Sequence[int], zeros: bool
) -> Tensor:
    """A table for vocabularies of the `old` sizes, at the `shape` it has for the `new` ones.

    A dimension that grows lists all fields' values in turn, or one field's. A new value's entries
    are zeros, or else copies of the unseen value's.
    """
    for dim, (before, after) in enumerate(zip(values.shape, shape, strict=False)):
        if after <= before:
            continue
        together = (before, after) == (sum(old), sum(new))
        blocks = []
        for block, size in zip(
            values.split(list(old) if together else before, dim),
            new if together else [after],
            strict=True,
        ):
            more = block.index_select(dim, torch.full((size - block.shape[dim],), UNSEEN))
            blocks += [block, more * 0 if zeros else more]
        values = torch.cat(blocks, dim)
    return values


def carry_over(
    source: nn.Module, target: nn.Module, old: Sequence[int], new: Sequence[int]
) -> None:
    """Give `target`, built for the `new` sizes, what `source` has learned at the `old` ones."""
    learned = source.state_dict()
    for name, values in target.state_dict().items():
        # Integers, such as the fields' offsets, belong to the new sizes.
        if name in learned and values.is_floating_point():
            grown = widened(learned[name], values.shape, old, new, zeros=False)
            if grown.shape == values.shape:
                values.copy_(grown)
