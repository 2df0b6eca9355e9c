"""The hierarchical softmax with sparse gradients on de-10m: forward and backward, fp32."""

import peers
import pytest
import texts
import torch
from harness import backward, compare
from torch import nn

from charcnn_ext import HierarchicalSoftmax


@pytest.mark.parametrize(
    ("clustering", "batch", "steps"), [("counts", 100, 35), ("random", 100, 35), ("counts", 1, 10)]
)
def test_hierarchical_softmax(benchmark, clustering, batch, steps):
    counts = torch.tensor(texts.corpus("de-10m").vocabulary.counts)
    ranks = counts.argsort(descending=True).argsort()  # the adaptive softmax needs this order
    targets = [ranks[words.flatten()] for words in texts.word_batches("de-10m", batch, steps)]
    counts = counts.sort(descending=True).values
    hidden = torch.randn(batch * steps, 650, requires_grad=True)
    module = HierarchicalSoftmax(
        650, len(counts), counts=counts if clustering == "counts" else None, sparse=True
    )
    loops = {
        "eager": peers.TwoLevelSoftmax(module),
        "compiled": peers.TwoLevelSoftmax(module, compiled=True),
    }
    adaptive = nn.AdaptiveLogSoftmaxWithLoss(650, len(counts), [2000, 10000], div_value=4.0)

    def side(layer, loss):
        inputs = [hidden, *layer.parameters()]
        return lambda call: backward(loss(targets[call % len(targets)]), None, inputs)[:2]

    def looping(layer):
        return side(layer, lambda target: layer(hidden, target) / len(target))

    compare(
        benchmark,
        side(module, lambda target: module(hidden, target).loss),
        {name: looping(layer) for name, layer in loops.items()},
        others={"adaptive": side(adaptive, lambda target: adaptive(hidden, target).loss)},
        rounds=9,
        calls=2,
    )
