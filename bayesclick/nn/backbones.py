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
from bayesclick.nn.layers import (
    CompressedInteraction,
    CrossNetwork,
    Dense,
    Interacting,
    SqueezeExcitation,
    normal,
    pair_products,
    perceptron,
)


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


class FmFM(FM):
    """Field-matrixed FM (Sun et al. 2021): ``e_f' M_fg e_g``, with a matrix for each two fields."""

    def __init__(
        self, sizes: Sequence[int], numeric: int, generator: Generator, *, dim: int = 32
    ) -> None:
        super().__init__(sizes, numeric, generator, dim=dim)
        fields, table = self.embeddings.fields, self.embeddings.table
        # M_fg = strength_fg I + matrix_fg / dim. It starts as FM, and Adam's steps, which are of
        # one size for every entry, then change both parts at a like speed.
        self.strengths = nn.Parameter(table.new_ones(fields, fields))
        self.matrices = nn.Parameter(table.new_zeros(fields * dim, fields * dim))

    def interact(self, embedded: Tensor) -> Tensor:
        _, fields, dim = embedded.shape
        identity = torch.eye(dim, device=embedded.device)
        blocks = self.matrices.view(fields, dim, fields, dim) / dim
        blocks = blocks + self.strengths[:, None, :, None] * identity[:, None]
        blocks = blocks * torch.ones_like(self.strengths).triu(1)[:, None, :, None]
        flat = embedded.flatten(1)
        return (flat @ blocks.view_as(self.matrices) * flat).sum(1)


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


class IPNN(nn.Module):
    """Inner-product network (Qu et al. 2016): a perceptron over embeddings and their products.

    The settings are as for `DeepFM`.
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
        super().__init__()
        self.embeddings = FieldEmbeddings(sizes, numeric, dim, generator)
        fields = self.embeddings.fields
        widths = [fields * dim + fields * (fields - 1) // 2, *hidden]
        self.deep = perceptron(widths, dropout, generator)
        self.head = Dense(widths[-1], 1, generator)

    def forward(self, codes: Tensor, numbers: Tensor) -> Tensor:
        x = self.embeddings(codes, numbers)
        first, second = torch.triu_indices(x.shape[1], x.shape[1], 1, device=x.device)
        products = (x @ x.mT).flatten(1).index_select(1, first * x.shape[1] + second)
        return self.head(self.deep(torch.cat([x.flatten(1), products], 1)))[:, 0]


class XDeepFM(nn.Module):
    """xDeepFM (Lian et al. 2018): `LR`, a compressed interaction network, and a perceptron.

    The network has `depth` layers of `maps` feature maps. The rest is as for `DeepFM`.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        numeric: int,
        generator: Generator,
        *,
        dim: int = 32,
        depth: int = 2,
        maps: int = 16,
        hidden: Sequence[int] = (128, 128),
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        self.linear = LR(sizes, numeric, generator)
        self.embeddings = FieldEmbeddings(sizes, numeric, dim, generator)
        widths = [self.embeddings.fields * dim, *hidden]
        self.compressed = CompressedInteraction(self.embeddings.fields, maps, depth, generator)
        self.deep = perceptron(widths, dropout, generator)
        self.head = Dense(maps * depth + widths[-1], 1, generator)

    def forward(self, codes: Tensor, numbers: Tensor) -> Tensor:
        x = self.embeddings(codes, numbers)
        features = torch.cat([self.compressed(x), self.deep(x.flatten(1))], 1)
        return self.linear(codes, numbers) + self.head(features)[:, 0]


class FiBiNet(nn.Module):
    """FiBiNET (Huang et al. 2019): `LR`, and a perceptron over bilinear products ``e_f W_f * e_g``.

    The products are taken of the embeddings, and again after squeeze-and-excitation has reweighted
    the fields. The settings are as for `DeepFM`.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        numeric: int,
        generator: Generator,
        *,
        dim: int = 16,
        hidden: Sequence[int] = (128, 128),
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        self.linear = LR(sizes, numeric, generator)
        # The perceptron sees only products. From small vectors it would get too little gradient,
        # and the penalty would take them to zero.
        self.embeddings = FieldEmbeddings(sizes, numeric, dim, generator, scale=0.25)
        fields = self.embeddings.fields
        self.reweight = SqueezeExcitation(fields, generator)
        self.bilinear = nn.Parameter(normal((2, fields, dim, dim), dim**-0.5, generator))
        widths = [fields * (fields - 1) * dim, *hidden]
        self.deep = perceptron(widths, dropout, generator)
        self.head = Dense(widths[-1], 1, generator)

    def forward(self, codes: Tensor, numbers: Tensor) -> Tensor:
        x = self.embeddings(codes, numbers)
        products = [
            pair_products(torch.einsum("rfd,fde->rfe", each, matrices), each).flatten(1)
            for each, matrices in zip((x, self.reweight(x)), self.bilinear, strict=True)
        ]
        return self.linear(codes, numbers) + self.head(self.deep(torch.cat(products, 1)))[:, 0]


class AutoInt(nn.Module):
    """AutoInt+ (Song et al. 2019): self-attention over the fields, beside a perceptron.

    There are `depth` layers of `heads` heads, each ``dim / heads`` wide, rounded up. The rest is as
    for `DeepFM`.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        numeric: int,
        generator: Generator,
        *,
        dim: int = 32,
        depth: int = 2,
        heads: int = 2,
        hidden: Sequence[int] = (128, 128),
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        self.embeddings = FieldEmbeddings(sizes, numeric, dim, generator)
        fields, width = self.embeddings.fields, -(-dim // heads) * heads
        self.attention = nn.Sequential(
            *(Interacting(width if i else dim, width, heads, generator) for i in range(depth))
        )
        widths = [fields * dim, *hidden]
        self.deep = perceptron(widths, dropout, generator)
        self.head = Dense(fields * width + widths[-1], 1, generator)

    def forward(self, codes: Tensor, numbers: Tensor) -> Tensor:
        x = self.embeddings(codes, numbers)
        features = torch.cat([self.attention(x).flatten(1), self.deep(x.flatten(1))], 1)
        return self.head(features)[:, 0]


BACKBONES: dict[str, Callable[..., nn.Module]] = {
    "lr": LR,
    "fm": FM,
    "fwfm": FwFM,
    "fmfm": FmFM,
    "deepfm": DeepFM,
    "dcnv2": DCNv2,
    "ipnn": IPNN,
    "xdeepfm": XDeepFM,
    "fibinet": FiBiNet,
    "autoint": AutoInt,
}
