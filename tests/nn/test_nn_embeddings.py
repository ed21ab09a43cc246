import pytest
import torch
from torch.testing import assert_close

from bayesclick.errors import DataError
from bayesclick.nn import FieldEmbeddings


def make(sizes=(3, 2), numeric=1):
    return FieldEmbeddings(sizes, numeric, 4, torch.Generator().manual_seed(0), scale=1.0)


def test_each_field_reads_its_own_block_and_a_number_scales_its_vector():
    embed = make()
    got = embed(torch.tensor([[2, 0]]), torch.tensor([[-1.5]]))
    assert_close(got[0], torch.stack([embed.table[2], embed.table[3], -1.5 * embed.directions[0]]))


@pytest.mark.parametrize("code", [-1, 3, 10**9])
def test_an_unseen_value_gets_its_fields_mean_and_a_missing_number_gets_zero(code):
    embed = make()
    got = embed(torch.tensor([[code, 1]]), torch.tensor([[torch.nan]]))
    assert_close(got[0], torch.stack([embed.table[:3].mean(0), embed.table[4], torch.zeros(4)]))


def test_a_field_with_no_values_is_zero_until_it_grows():
    embed = make((0, 2), 0)
    row = torch.tensor([[0, 1]]), torch.empty(1, 0)
    assert not embed(*row)[0, 0].any()
    embed.grow((2, 2), torch.Generator())
    assert embed(*row)[0, 0].all()


def test_new_values_learn_apart_from_each_other():
    embed = make(numeric=0)
    embed.grow((5, 2), torch.Generator())
    embed(torch.tensor([[4, 0]]), torch.empty(1, 0)).sum().backward()
    assert embed.table.grad[:, 0].tolist() == [0, 0, 0, 0, 1, 1, 0]


@pytest.mark.parametrize("sizes", [(2, 9), (3,), (3, 2, 1)])
def test_vocabularies_only_grow(sizes):
    embed = make()
    with pytest.raises(DataError, match="only grow"):
        embed.grow(sizes, torch.Generator())
    assert embed.sizes == (3, 2)


def test_wrong_shapes_are_named():
    with pytest.raises(DataError, match=r"got \[5, 1\] and \[5, 1\]"):
        make()(torch.zeros(5, 1, dtype=torch.int64), torch.zeros(5, 1))
    with pytest.raises(DataError, match="at least one feature"):
        make((), 0)
