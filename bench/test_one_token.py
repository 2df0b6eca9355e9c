"""The modules on a single token, without gradients, where a call's fixed costs weigh most."""

import peers
import pytest
import torch
import torch.nn.functional as F
from harness import compare

from charcnn_ext import FusedCharCNN, FusedHighway, HierarchicalSoftmax
from charcnn_ext.nn import FullSoftmax, FusedLSTM

every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str
)


def test_one_word(benchmark):
    module = FusedCharCNN(260, 8, [(5, 100)]).requires_grad_(False)
    words = torch.randint(1, 260, (64, 1, 16))

    def side(encode):
        return lambda call: encode(words[call % len(words)])

    plain = {name: side(encode) for name, encode in peers.encoders(module).items()}
    compare(benchmark, side(module), plain, calls=50)


@every_dtype
def test_one_target(benchmark, dtype):
    module = HierarchicalSoftmax(256, 30_000, dtype=dtype).requires_grad_(False)
    loop = peers.TwoLevelSoftmax(module).requires_grad_(False)
    hidden, targets = torch.randn(1, 256, dtype=dtype), torch.randint(30_000, (1000, 1))
    weight, bias = peers.padded_clusters(module)

    def gathered(hidden, target):
        cluster = module.clusters[target]
        logits = weight.index_select(0, cluster).bmm(hidden[:, :, None])[..., 0] + bias[cluster]
        first = F.cross_entropy(loop.top(hidden), cluster)
        return first + F.cross_entropy(logits, loop.positions[target])

    plain = {"loop": loop, "gathered": gathered, "compiled": torch.compile(gathered)}
    compare(
        benchmark,
        lambda call: module(hidden, targets[call]).loss,
        {name: lambda call, f=f: f(hidden, targets[call]) for name, f in plain.items()},
        calls=20,
        tolerance=4 * torch.finfo(dtype).eps,
    )


def compare_on(benchmark, x, ours, plain, **more):
    functions = {"eager": plain, "compiled": torch.compile(plain), **more}
    sides = {name: lambda _, function=function: function(x) for name, function in functions.items()}
    tolerance = max(1e-4, 4 * torch.finfo(x.dtype).eps)
    compare(benchmark, lambda _: ours(x), sides, calls=20, tolerance=tolerance)


@every_dtype
def test_one_highway_row(benchmark, dtype):
    module = FusedHighway(1100).to(dtype).requires_grad_(False)
    compare_on(
        benchmark, torch.randn(1, 1100, dtype=dtype), module, lambda x: peers.highway(module, x)
    )


@every_dtype
def test_one_lstm_step(benchmark, dtype):
    module, plain = (kind(650, 650, 2, dtype=dtype) for kind in (FusedLSTM, torch.nn.LSTM))
    plain.requires_grad_(False).load_state_dict(module.requires_grad_(False).state_dict())
    x = torch.randn(1, 1, 650, dtype=dtype)
    native = peers.without_onednn(plain)
    compare_on(
        benchmark, x, lambda x: module(x)[0], lambda x: plain(x)[0], native=lambda x: native(x)[0]
    )


@every_dtype
def test_one_distribution(benchmark, dtype):
    module = FullSoftmax(650, 10_000, dtype=dtype).requires_grad_(False)
    x = torch.randn(1, 650, dtype=dtype)
    compare_on(
        benchmark,
        x,
        module.log_prob,
        lambda x: F.linear(x, module.weight, module.bias).log_softmax(1),
    )
