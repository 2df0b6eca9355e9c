"""`sample` of the two softmaxes, untrained, at 300 features in fp32."""

from functools import partial

import peers
import pytest
import torch
import torch.nn.functional as F
from harness import compare

from charcnn_ext import HierarchicalSoftmax
from charcnn_ext.nn import FullSoftmax


def by_multinomial(logits):
    return torch.multinomial(logits.softmax(1), 1)[:, 0]


def by_running_sum(logits):
    sums = logits.softmax(1).cumsum(1)
    return torch.searchsorted(sums, torch.rand(len(sums), 1) * sums[:, -1:])[:, 0]


def from_product(draw, wrap):
    return wrap(lambda hidden, weight, bias: draw(F.linear(hidden, weight, bias)))


def one_level(layer, draw, wrap):
    return partial(from_product(draw, wrap), weight=layer.weight, bias=layer.bias)


def looped(layer, draw, wrap):
    choose, offsets = from_product(draw, wrap), layer.offsets.tolist()

    def sample(hidden):
        clusters, order = choose(hidden, layer.cluster_weight, layer.cluster_bias).sort()
        used, counts = (x.tolist() for x in clusters.unique_consecutive(return_counts=True))
        rows = []
        for cluster, part in zip(used, hidden[order].split(counts), strict=True):
            first, end = offsets[cluster : cluster + 2]
            rows.append(first + choose(part, layer.weight[first:end], layer.bias[first:end]))
        return layer.row_words[torch.cat(rows)[order.argsort()]]

    return sample


def gathered(product, layer, draw, wrap):
    weight, bias = peers.padded_clusters(layer)

    def sample(hidden):
        clusters = draw(F.linear(hidden, layer.cluster_weight, layer.cluster_bias))
        logits = product(weight.index_select(0, clusters), hidden) + bias[clusters]
        return layer.row_words[layer.offsets[clusters] + draw(logits)]

    return wrap(sample)


LAYERS = {
    "full": (FullSoftmax, 10_000, {"product": one_level}),
    "hierarchical": (
        HierarchicalSoftmax,
        100_000,
        {
            "loop": looped,
            "bmm": partial(gathered, lambda weight, hidden: weight.bmm(hidden[:, :, None])[..., 0]),
            "sum": partial(gathered, lambda weight, hidden: (weight * hidden[:, None]).sum(2)),
        },
    ),
}


@pytest.mark.parametrize(("kind", "words", "ways"), LAYERS.values(), ids=LAYERS)
@pytest.mark.parametrize("tokens", [1, 32, 700])
def test_sample(benchmark, kind, words, ways, tokens):
    layer, hidden = kind(300, words).requires_grad_(False), torch.randn(tokens, 300)
    torch.compiler.reset()
    functions = {
        f"{way}, {draw.__name__}, {mode}": build(layer, draw, wrap)
        for way, build in ways.items()
        for draw in (by_multinomial, by_running_sum)
        for mode, wrap in {"eager": lambda f: f, "compiled": torch.compile}.items()
    }
    sides = {name: lambda _, f=f: f(hidden) for name, f in functions.items()}
    calls = 20 if tokens == 1 else 2
    compare(benchmark, lambda _: layer.sample(hidden), sides, calls=calls, tolerance=None)
