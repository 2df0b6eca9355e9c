"""One highway layer: forward and backward, fp32."""

import peers
import pytest
import torch
from harness import backward, compare

from charcnn_ext import FusedHighway


@pytest.mark.parametrize(("rows", "dim"), [(700, 1100), (10, 1100), (10, 525), (10, 64)])
def test_highway(benchmark, rows, dim):
    module, grad = FusedHighway(dim), torch.randn(rows, dim)
    batches = [torch.randn(rows, dim, requires_grad=True) for _ in range(4)]

    def side(function):
        def call(number):
            x = batches[number % len(batches)]
            return backward(function(module, x), grad, [x, *module.parameters()])

        return call

    plain = {"eager": side(peers.highway), "compiled": side(torch.compile(peers.highway))}
    flops, calls = (12 * rows * dim * dim, 1) if rows > 100 else (0, 20)
    ours = side(FusedHighway.__call__)
    compare(benchmark, ours, plain, flops=flops, calls=calls, tolerance=5e-3)
