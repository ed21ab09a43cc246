"""CTR backbones: a row's fields in, the logit of a click out.

A backbone is any torch module with ``forward(codes, numbers)``, where `codes` is integer
``[rows, categorical fields]``, `numbers` is float ``[rows, numeric fields]``, and the result is
``[rows]``. If it keeps a `FieldEmbeddings` as `embeddings`, CL4CTR can attach to it.

Those here are all built as ``Backbone(sizes, numeric, generator)``, with the vocabulary size of
each categorical field, the number of numeric fields, and the source of first weights and dropout.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Generator, Tensor, nn

from bayesclick.nn.embeddings import FieldEmbeddings
from bayesclick.nn.layers import CrossNetwork, Dense, perceptron


class LR(nn.Module):
    """Logistic regression: a bias, a weight for each value, and a slope for each number."""

    def __init__(self, sizes: Sequence[int], numeric: int, generator: Generator) -> None:
        super().__init__()
        self.weights = FieldEmbeddings(sizes, numeric, 1, generator, scale=0.0)
        self.bias = nn.Parameter(self.weights.table.new_zeros(()))

    def forward(self, codes: Tensor, numbers: Tensor) -> Tensor:
        return self.bias + self.weights(codes, numbers).sum((1, 2))


class FM(nn.Module):
    """Factorisation machine (Rendle 2010): `LR` plus ``<e_f, e_g>`` for each pair of fields.

    `dim` is the length of an embedding.
    """

    def __init__(
        self, sizes: Sequence[int], numeric: int, generator: Generator, *, dim: int = 64
    ) -> None:
        super().__init__()
        self.linear = LR(sizes, numeric, generator)
        self.embeddings = FieldEmbeddings(sizes, numeric, dim, generator)

    def forward(self, codes: Tensor, numbers: Tensor) -> Tensor:
        return self.linear(codes, numbers) + self.interact(self.embeddings(codes, numbers))

    def interact(self, embedded: Tensor) -> Tensor:
        """Map ``[rows, fields, dim]`` to what the fields add to the logit together."""
        total = embedded.sum(1)
        return ((total * total).sum(1) - (embedded * embedded).sum((1, 2))) / 2


class FwFM(FM):
    """Field-weighted FM (Pan et al. 2018): each pair of fields has a learned strength."""

    def __init__(
        self, sizes: Sequence[int], numeric: int, generator: Generator, *, dim: int = 64
    ) -> None:
        super().__init__(sizes, numeric, generator, dim=dim)
        fields = self.embeddings.fields
        self.strengths = nn.Parameter(self.embeddings.table.new_ones(fields, fields).triu(1))

    def interact(self, embedded: Tensor) -> Tensor:
        # With fields first this is one matrix product, not a small one for each row.
        by_field = embedded.transpose(0, 1).contiguous()
        partners = torch.tensordot(self.strengths.triu(1), by_field, 1)
        return (by_field * partners).sum(0).sum(1)


class DeepFM(FM):
    """DeepFM (Guo et al. 2017): `FM` plus a perceptron over the same embeddings.

    `hidden` gives the perceptron's widths, and `dropout` the rate after each of its layers.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        numeric: int,
        generator: Generator,
        *,
        dim: int = 64,
        hidden: Sequence[int] = (128, 128),
        dropout: float = 0.2,
    ) -> None:
        super().__init__(sizes, numeric, generator, dim=dim)
        widths = [self.embeddings.fields * dim, *hidden]
        self.deep = perceptron(widths, dropout, generator)
        self.head = Dense(widths[-1], 1, generator)

    def interact(self, embedded: Tensor) -> Tensor:
        return super().interact(embedded) + self.head(self.deep(embedded.flatten(1)))[:, 0]


class DCNv2(nn.Module):
    """DCN-V2 (Wang et al. 2021): a low-rank cross network beside a perceptron.

    There are `depth` cross layers of rank `rank`. The other settings are as for `DeepFM`.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        numeric: int,
        generator: Generator,
        *,
        dim: int = 32,
        depth: int = 2,
        rank: int = 64,
        hidden: Sequence[int] = (128, 128),
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        self.embeddings = FieldEmbeddings(sizes, numeric, dim, generator)
        widths = [self.embeddings.fields * dim, *hidden]
        self.cross = CrossNetwork(widths[0], rank, depth, generator)
        self.deep = perceptron(widths, dropout, generator)
        self.head = Dense(widths[0] + widths[-1], 1, generator)

    def forward(self, codes: Tensor, numbers: Tensor) -> Tensor:
        x = self.embeddings(codes, numbers).flatten(1)
        return self.head(torch.cat([self.cross(x), self.deep(x)], 1))[:, 0]


BACKBONES: dict[str, Callable[..., nn.Module]] = {
    "lr": LR,
    "fm": FM,
    "fwfm": FwFM,
    "deepfm": DeepFM,
    "dcnv2": DCNv2,
}
