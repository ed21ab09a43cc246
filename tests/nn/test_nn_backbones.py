import copy
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.testing import assert_close

from bayesclick.nn import BACKBONES, CL4CTR, grow
from bayesclick.nn.layers import Dropout

SIZES = (5, 3, 4)


def make(name, sizes=SIZES, numeric=2, rows=7, **settings):
    """A backbone with weights far from their start, and rows for it."""
    generator = torch.Generator().manual_seed(0)
    net = BACKBONES[name](sizes, numeric, generator, **settings).double().eval()
    for weight in net.parameters():
        weight.data.normal_(0, 0.3, generator=generator)
    draws = torch.rand(rows, len(sizes), generator=generator)
    numbers = torch.randn(rows, numeric, generator=generator).double()
    return net, (draws * torch.tensor(sizes)).long(), numbers


def design(codes, numbers):
    columns = [torch.eye(size)[codes[:, field]] for field, size in enumerate(SIZES)]
    return torch.cat([*columns, numbers], 1)


def stacked(embeddings):
    return torch.cat([embeddings.table, embeddings.directions])


def linear_part(net, x):
    return net.bias + x @ stacked(net.weights)[:, 0]


def fm_part(net, x):
    v = stacked(net.embeddings)
    return linear_part(net.linear, x) + torch.einsum("ri,ij,rj->r", x, (v @ v.T).triu(1), x)


def deep_part(net, x):
    for layer in net.deep[::3]:
        x = (x @ layer.weight.T + layer.bias).clamp(min=0)
    return x


def test_lr_is_linear_in_the_one_hot_design():
    net, *rows = make("lr")
    assert_close(net(*rows), linear_part(net, design(*rows)))


def test_fm_is_the_sum_over_pairs_of_features():
    net, *rows = make("fm")
    assert_close(net(*rows), fm_part(net, design(*rows)))


def test_fwfm_weighs_each_pair_of_fields_once():
    net, *rows = make("fwfm")
    e = net.embeddings(*rows)
    pairs = sum(
        net.strengths[f, g] * (e[:, f] * e[:, g]).sum(1) for f, g in combinations(range(5), 2)
    )
    assert_close(net(*rows), linear_part(net.linear, design(*rows)) + pairs)


def test_deepfm_is_fm_plus_a_perceptron():
    net, *rows = make("deepfm")
    deep = deep_part(net, net.embeddings(*rows).flatten(1)) @ net.head.weight[0] + net.head.bias
    assert_close(net(*rows), fm_part(net, design(*rows)) + deep)


def test_dcnv2_follows_the_cross_recursion():
    net, *rows = make("dcnv2", dim=3, rank=2, depth=3)
    x = first = net.embeddings(*rows).flatten(1)
    for down, up in zip(net.cross.down, net.cross.up, strict=True):
        x = first * (x @ (down @ up.weight.T) + up.bias) + x
    both = torch.cat([x, deep_part(net, first)], 1)
    assert_close(net(*rows), both @ net.head.weight[0] + net.head.bias)


@pytest.mark.parametrize("name", ["lr", "fm", "fwfm"])
def test_an_unseen_value_scores_the_mean_of_the_known_ones(name):
    net, codes, numbers = make(name, rows=1)
    codes = codes.repeat(6, 1)
    codes[:, 0] = torch.arange(-1, 5)
    logits = net(codes, numbers.expand(6, -1))
    assert_close(logits[0], logits[1:].mean())


@pytest.mark.parametrize("name", BACKBONES)
@pytest.mark.parametrize("training", [False, True])
def test_no_row_depends_on_another(name, training):
    net, codes, numbers = make(name)
    twin = copy.deepcopy(net.train(training))
    before = net(codes, numbers)
    codes[1:], numbers[1:] = -1, 9.0
    after = twin(codes, numbers)
    assert_close(after[0], before[0])
    assert (after[1:] != before[1:]).all()


@pytest.mark.parametrize("name", BACKBONES)
@pytest.mark.parametrize(("sizes", "numeric"), [(SIZES, 0), ((), 2), ((1,), 0)])
@pytest.mark.parametrize("rows", [0, 1, 3])
def test_any_mix_of_fields_gives_a_finite_logit_a_row(name, sizes, numeric, rows):
    net, *inputs = make(name, sizes, numeric, rows)
    logits = net.train()(*inputs)
    assert logits.shape == (rows,)
    assert logits.isfinite().all()


@pytest.mark.parametrize("name", BACKBONES)
def test_growing_moves_no_prediction_and_the_state_loads_at_the_new_sizes(name):
    net, codes, numbers = make(name)
    codes[0, 0], codes[1, 2], codes[2, 1] = 6, 4, -1
    before = net(codes, numbers)
    grow(net, (8, 3, 6), torch.Generator())
    assert_close(net(codes, numbers), before)
    loaded, *_ = make(name, (8, 3, 6))
    loaded.load_state_dict(net.state_dict())
    assert_close(loaded(codes, numbers), before)


def test_dropout_keeps_the_mean():
    out = Dropout(0.2, torch.Generator().manual_seed(0))(torch.ones(100_001))
    assert out.unique().tolist() == [0, 1.25]
    assert out.mean().item() == pytest.approx(1, abs=0.01)


def first_gradient(name, encoder, seed):
    generator = torch.Generator().manual_seed(seed)
    net = BACKBONES[name](SIZES, 1, generator)
    extra = CL4CTR(encoder=encoder).build(net, generator)
    rows = torch.arange(24).view(8, 3) % 3, torch.ones(8, 1)
    loss = binary_cross_entropy_with_logits(net(*rows), torch.ones(8))
    (loss + extra(net.embeddings, *rows)).backward()
    return net.embeddings.table.grad


@pytest.mark.parametrize(
    ("name", "encoder"), [("fwfm", "mlp"), ("deepfm", "cross"), ("dcnv2", "transformer")]
)
def test_one_seed_gives_one_result_in_any_thread_and_the_global_seed_is_untouched(name, encoder):
    state = torch.get_rng_state()
    alone = first_gradient(name, encoder, 0)
    with ThreadPoolExecutor(2) as pool:
        same, other = pool.map(lambda seed: first_gradient(name, encoder, seed), [0, 1])
    assert torch.equal(same, alone)
    assert not torch.equal(other, alone)
    assert torch.equal(torch.get_rng_state(), state)


def embedded_by(name, **options):
    generator = torch.Generator().manual_seed(0)
    module = BACKBONES[name]((4, 5, 3), 0, generator, dim=4, **options).eval()
    with torch.no_grad():
        for weight in module.parameters():
            weight.normal_(generator=generator)
    return module, torch.randn(6, 3, 4, generator=generator)


def test_fmfm_has_a_matrix_for_each_two_fields():
    module, e = embedded_by("fmfm")
    blocks = module.matrices.view(3, 4, 3, 4) / 4
    expected = sum(
        (e[:, f] @ (blocks[f, :, g] + module.strengths[f, g] * torch.eye(4)) * e[:, g]).sum(1)
        for f, g in ((0, 1), (0, 2), (1, 2))
    )
    torch.testing.assert_close(module.interact(e), expected)


def test_the_compressed_interaction_network_follows_its_equation():
    module, e = embedded_by("xdeepfm", maps=2)
    x, pooled = e, []
    for weight in module.compressed.weights:
        x = torch.einsum("ijh,rid,rjd->rhd", weight.view(x.shape[1], 3, 2), x, e)
        pooled.append(x.sum(2))
    torch.testing.assert_close(module.compressed(e), torch.cat(pooled, 1), atol=1e-4, rtol=1e-4)


def test_autoints_layer_is_unscaled_attention_by_head_with_a_residual():
    module, e = embedded_by("autoint")
    layer = module.attention[0]
    query, key, value, residual = (e @ layer.weight).split(4, -1)
    attend = torch.nn.functional.scaled_dot_product_attention
    heads = [
        attend(query[..., h], key[..., h], value[..., h], scale=1) for h in (slice(2), slice(2, 4))
    ]
    torch.testing.assert_close(
        layer(e), (torch.cat(heads, -1) + residual).relu(), atol=1e-4, rtol=1e-4
    )
