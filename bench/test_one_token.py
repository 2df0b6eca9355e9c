"""The modules on a single token, without gradients, where a call's fixed costs are all of it."""

import peers
import pytest
import torch
from harness import compare

from charcnn_ext import FusedCharCNN, HierarchicalSoftmax


def test_one_word(benchmark):
    module = FusedCharCNN(260, 8, [(5, 100)]).requires_grad_(False)
    words = torch.randint(1, 260, (64, 1, 16))

    def side(encode):
        return lambda call: encode(words[call % len(words)])

    plain = {name: side(encode) for name, encode in peers.encoders(module).items()}
    compare(benchmark, side(module), plain, calls=50)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_one_target(benchmark, dtype):
    module = HierarchicalSoftmax(256, 30_000, dtype=dtype).requires_grad_(False)
    loop = peers.TwoLevelSoftmax(module).requires_grad_(False)
    hidden, targets = torch.randn(1, 256, dtype=dtype), torch.randint(30_000, (1000, 1))
    compare(
        benchmark,
        lambda call: module(hidden, targets[call]).loss,
        {"eager": lambda call: loop(hidden, targets[call])},
        calls=20,
        tolerance=4 * torch.finfo(dtype).eps,
    )
