"""Next words from a hierarchical softmax, against computing its whole distribution on our kernels.

The clusters that a search reads depend on the weights, so this needs a trained model's folder in
CHARCNN_BENCH_MODEL. The contexts are the first five words of sentences that the model generates.
"""

import os
from functools import cache

import numpy as np
import pytest
import torch
from harness import compare

from charcnn_ext import load
from charcnn_ext.inference.model import Model
from charcnn_ext.inference.neural import NeuralModel
from charcnn_ext.inference.sampling import Sampler

FOLDER = os.environ.get("CHARCNN_BENCH_MODEL")
pytestmark = pytest.mark.skipif(not FOLDER, reason="CHARCNN_BENCH_MODEL names no model")


class WholeDistribution(NeuralModel):
    best_next, draw_next = Model.best_next, Model.draw_next


@cache
def setting():
    lm = load(FOLDER)
    whole = WholeDistribution(lm.network)
    whole.warm_up()
    return lm, whole, lm.generate(sentences=400, max_words=5, seed=0).split("\n")


@pytest.mark.parametrize(("k", "prefix"), [(5, ""), (5, "ver"), (100, ""), (1000, "")])
def test_suggest(benchmark, k, prefix):
    ours, whole, contexts = setting()

    def side(lm):
        return lambda n: torch.tensor([p for _, p in lm.suggest(contexts[n], k, prefix=prefix)])

    compare(benchmark, side(ours), {"whole distribution": side(whole)}, calls=20)


@pytest.mark.parametrize("top_k", [None, 40])
def test_generate_a_word(benchmark, top_k):
    ours, whole, _ = setting()

    def side(lm):
        sampler, rng, memory = Sampler(1, top_k, 1), np.random.default_rng(0), lm.read([])

        def call(_):
            nonlocal memory
            memory = lm.read([lm.vocabulary.words[lm.draw_next(memory, sampler, rng)]], memory)

        return call

    compare(benchmark, side(ours), {"whole distribution": side(whole)}, calls=20, tolerance=None)
