"""`sample` of the two softmaxes, untrained, at 300 features in fp32."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import compare

from charcnn_ext import HierarchicalSoftmax
from charcnn_ext.nn import FullSoftmax


def by_multinomial(hidden, weight, bias):
    return torch.multinomial(F.linear(hidden, weight, bias).softmax(1), 1)[:, 0]


def by_running_sum(hidden, weight, bias):
    sums = F.linear(hidden, weight, bias).softmax(1).cumsum(1)
    return torch.searchsorted(sums, torch.rand(len(sums), 1) * sums[:, -1:])[:, 0]


def one_level(layer, draw, hidden):
    return draw(hidden, layer.weight, layer.bias)


def two_levels(layer, draw, hidden):
    clusters, order = draw(hidden, layer.cluster_weight, layer.cluster_bias).sort()
    used, counts = (x.tolist() for x in clusters.unique_consecutive(return_counts=True))
    offsets, rows = layer.offsets.tolist(), []
    for cluster, part in zip(used, hidden[order].split(counts), strict=True):
        first, end = offsets[cluster : cluster + 2]
        rows.append(first + draw(part, layer.weight[first:end], layer.bias[first:end]))
    return layer.row_words[torch.cat(rows)[order.argsort()]]


@pytest.mark.parametrize(
    ("kind", "words", "plain"),
    [(FullSoftmax, 10_000, one_level), (HierarchicalSoftmax, 100_000, two_levels)],
    ids=["full", "hierarchical"],
)
@pytest.mark.parametrize("tokens", [1, 32, 700])
def test_sample(benchmark, kind, words, plain, tokens):
    layer, hidden = kind(300, words).requires_grad_(False), torch.randn(tokens, 300)
    draws = {"multinomial": by_multinomial, "running sum": by_running_sum}
    torch.compiler.reset()
    draws |= {f"{name}, compiled": torch.compile(draw) for name, draw in draws.items()}
    functions = {name: partial(plain, layer, draw) for name, draw in draws.items()}
    sides = {name: lambda _, f=f: f(hidden) for name, f in functions.items()}
    calls = 20 if tokens == 1 else 2
    compare(benchmark, lambda _: layer.sample(hidden), sides, calls=calls, tolerance=None)
