"""Both softmaxes' `topk`, and `HierarchicalSoftmax.log_prob`, without gradients, fp32.

The trained layer and its hidden states come from the model in CHARCNN_BENCH_MODEL. An untrained
layer is the worst case, since no cluster can be skipped.
"""

import os
from functools import cache

import peers
import pytest
import torch
import torch.nn.functional as F
from harness import compare

from charcnn_ext import HierarchicalSoftmax, load
from charcnn_ext.nn import FullSoftmax
from charcnn_ext.ops.cluster_distribution import Layout, cluster_distribution_reference

STATES = 2100


@cache
def setting(trained):
    if not trained:
        return HierarchicalSoftmax(300, 50_000).requires_grad_(False), torch.randn(STATES, 300) / 4
    if not (folder := os.environ.get("CHARCNN_BENCH_MODEL")):
        pytest.skip("CHARCNN_BENCH_MODEL names no model")
    lm = load(folder)
    states = lm.hidden_states(lm.generate(sentences=300, seed=0).replace("\n", " </s> "))
    return lm.network.output, states[torch.randperm(len(states))[:STATES]]


def _scattered(layer, hidden):
    first = F.linear(hidden, layer.cluster_weight, layer.cluster_bias).log_softmax(1)
    logits = F.linear(hidden, layer.weight, layer.bias)
    layout = Layout(layer.offsets, layer.row_words, layer.word_rows, layer.clusters)
    return cluster_distribution_reference(first, logits, layout)


def whole_distributions(layer):
    compiled = torch.compile(_scattered, dynamic=False)
    return {
        "eager": lambda hidden: peers.two_level_log_prob(layer, hidden),
        "compiled": lambda hidden: compiled(layer, hidden),
    }


def timed(benchmark, ours, plain, states, tokens):
    batches = states[: len(states) // tokens * tokens].split(tokens)

    def side(function):
        return lambda call: function(batches[call % len(batches)])

    rivals = {name: side(function) for name, function in plain.items()}
    compare(benchmark, side(ours), rivals, rounds=9, calls=10 if tokens == 1 else 1)


@pytest.mark.parametrize(
    ("trained", "k"), [(True, 1), (True, 10), (True, 1000), (False, 10)], ids=str
)
@pytest.mark.parametrize("tokens", [1, 700])
def test_topk(benchmark, trained, k, tokens):
    layer, states = setting(trained)
    plain = {
        name: lambda hidden, f=f: f(hidden).topk(k).values
        for name, f in whole_distributions(layer).items()
    }
    plain["search"] = lambda hidden: peers.two_level_topk(layer, hidden, k)[0]
    if tokens == 1 or (trained and k <= 10):  # in the other cases it would gather tens of gigabytes
        gathering = peers.gathering_topk(layer, k)
        plain["gathering search"] = lambda hidden: gathering(hidden)[0]
    timed(benchmark, lambda hidden: layer.topk(hidden, k).values, plain, states, tokens)


@pytest.mark.parametrize("tokens", [1, 700])
def test_log_prob(benchmark, tokens):
    layer, states = setting(trained=False)
    timed(benchmark, layer.log_prob, whole_distributions(layer), states, tokens)


@pytest.mark.parametrize("k", [1, 10, 1000])
@pytest.mark.parametrize("tokens", [1, 700])
def test_full_topk(benchmark, k, tokens):
    layer = FullSoftmax(300, 10_000).requires_grad_(False)

    def best(values):
        return values.topk(k).values if k > 1 else values.max(1, keepdim=True).values

    def by_log_probs(hidden):
        return best(F.linear(hidden, layer.weight, layer.bias).log_softmax(1))

    def by_logits(hidden):
        logits = F.linear(hidden, layer.weight, layer.bias)
        return best(logits) - logits.logsumexp(1, keepdim=True)

    plain = {"log-probabilities": by_log_probs, "logits": by_logits}
    plain |= {f"compiled {name}": torch.compile(f, dynamic=False) for name, f in plain.items()}
    timed(benchmark, lambda x: layer.topk(x, k).values, plain, torch.randn(STATES, 300), tokens)
