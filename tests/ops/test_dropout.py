import pytest
import torch

from charcnn_ext.ops import reference_backend
from charcnn_ext.ops.dropout import dropout

pytestmark = pytest.mark.usefixtures("cpu_path")


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_masks_have_the_rate_and_are_independent(rate, dtype):
    x = torch.ones(1000, 500, dtype=dtype, requires_grad=True)
    first, second = dropout(x, rate), dropout(x, rate)
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert float((first == 0).double().mean()) == pytest.approx(rate, abs=0.003)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    related = torch.stack([first, second, first.roll(1, 0), first.roll(1, 1)]).flatten(1)
    assert (related.corrcoef() - torch.eye(4)).abs().max() < 0.006


def test_the_seed_alone_decides_the_mask(set_threads):
    masks = []
    for threads in (1, 3):
        set_threads(threads)
        torch.manual_seed(5)
        masks.append(dropout(torch.ones(100_001), 0.5))
    assert torch.equal(*masks)


@pytest.mark.parametrize("reference", [False, True])
def test_shared_mask_and_extreme_rates(reference):
    x = torch.ones(4, 30, 7)
    with reference_backend(reference):
        shared = dropout(x, 0.5, shared_dim=0)
        assert (shared == shared[0]).all()
        assert 0 < shared.count_nonzero() < x.numel()
        assert torch.equal(dropout(x, 0), x)
        assert not dropout(x, 1).any()
