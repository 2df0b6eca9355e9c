import torch

from charcnn_ext.ops.recycling import Recycler

SHAPE = (3000, 3000)


def test_a_block_is_lent_again_only_when_nothing_refers_to_it():
    recycler, like = Recycler(), torch.empty(0)
    first = recycler.empty(SHAPE, like)
    address, view = first.data_ptr(), first[5].detach()
    del first
    second = recycler.empty(SHAPE, like)
    assert second.data_ptr() != address
    del view
    third = recycler.empty((2900, 3000), like)
    assert (third.data_ptr(), third.shape, third.dtype) == (address, (2900, 3000), torch.float32)


def test_a_larger_request_gets_a_larger_block():
    recycler = Recycler()
    recycler.empty(SHAPE, torch.empty(0))
    larger = recycler.empty(SHAPE, torch.empty(0, dtype=torch.float64))
    assert larger.untyped_storage().nbytes() == 8 * 3000 * 3000
