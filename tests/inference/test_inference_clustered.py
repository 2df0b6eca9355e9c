"""The shortcuts through a hierarchical softmax, against its whole distribution."""

import numpy as np
import pytest
import torch

from charcnn_ext import load
from charcnn_ext.errors import CharCNNError
from charcnn_ext.inference.clustered import ClusteredModel
from charcnn_ext.inference.model import Model
from charcnn_ext.inference.neural import NeuralModel
from charcnn_ext.inference.sampling import Sampler
from charcnn_ext.models.config import ModelConfig
from charcnn_ext.models.lexicon import Lexicon
from charcnn_ext.models.neural import LanguageModel
from charcnn_ext.text import UNK_ID, TextOptions, Vocabulary


class WholeDistribution(NeuralModel):
    best_next, draw_next = Model.best_next, Model.draw_next


def models(clusters, scale):
    """One network, with the shortcuts and without."""
    words = ["</s>", "<unk>", *map(str, range(len(clusters) - 2))]
    lexicon = Lexicon(TextOptions(), Vocabulary(words, np.ones(len(words), int)))
    sizes = {"word_dim": 8, "hidden_size": 12, "highway_layers": 0}
    sizes["num_clusters"] = len(clusters.unique())
    config = ModelConfig(encoder="word", softmax="hierarchical", **sizes)
    network = LanguageModel(config, lexicon, clusters=clusters).eval().requires_grad_(False)
    network.initialize(scale)
    return ClusteredModel(network), WholeDistribution(network)


def unequal_clusters(scale):
    torch.manual_seed(0)
    return models((torch.rand(2000) ** 3 * 150).long(), scale)


def test_loading_takes_the_shortcuts(run):
    assert type(load(run("spelling"))) is ClusteredModel


@pytest.mark.parametrize("scale", [0.3, 3])
@pytest.mark.parametrize("prefix", ["", "1", "177", "x", "<"])
@pytest.mark.parametrize("k", [1, 5, 100, 10**12])
def test_suggestions_are_those_of_the_whole_distribution(scale, prefix, k):
    quick, whole = unequal_clusters(scale)
    for context in ["", "3 1 4", "1 5 9 2 6"]:
        found = quick.suggest(context, k, prefix=prefix)
        expected = whole.suggest(context, k, prefix=prefix)
        assert dict(found) == pytest.approx(dict(expected), rel=1e-4, abs=0)
        assert [p for _, p in found] == sorted((p for _, p in found), reverse=True)


def test_improbable_clusters_are_not_read():
    quick, _ = unequal_clusters(3)
    output, expected = quick.network.output, quick.suggest("3 1 4")
    first = output.cluster_weight @ quick.state("3 1 4").memory[0] + output.cluster_bias
    improbable = first < first.topk(40).values[-1]
    output.weight[improbable[output.clusters[output.row_words]]] = torch.nan
    assert quick.suggest("3 1 4") == expected


@pytest.mark.parametrize("size", [1, 3])
def test_ties_go_to_the_lower_id(size):
    quick, _ = models(torch.arange(60).flip(0) // size, scale=0)
    assert [word for word, _ in quick.suggest("", 4)] == ["</s>", "0", "1", "2"]


@pytest.mark.parametrize("k", [0, -1])
def test_k_is_at_least_one(k):
    with pytest.raises(CharCNNError, match="k must be at least 1"):
        unequal_clusters(1)[0].suggest("", k)


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"top_k": 20, "temperature": 2, "top_p": 0.8}, {"temperature": 0.7}],
)
def test_generation_is_that_of_the_whole_distribution(options):
    quick, whole = (
        lm.generate("3", max_words=30, seed=0, **options) for lm in unequal_clusters(scale=2)
    )
    assert quick == whole
    assert len(quick.split()) > 10


@pytest.mark.parametrize("clusters", [[0, 1, 2, 1, 0, 1, 2], [0, 1, 2, 0, 0, 2, 2], [0] * 7])
@pytest.mark.parametrize("unknown_bias", [2, 200])
def test_drawing_a_cluster_and_then_a_word_leaves_out_only_unk(clusters, unknown_bias):
    """`<unk>` takes much or all of the probability, in a cluster with others or alone."""
    torch.manual_seed(0)
    quick, whole = models(torch.tensor(clusters), scale=1)
    output = whole.network.output
    output.bias[output.word_rows[UNK_ID]] = unknown_bias
    output.cluster_bias[clusters[UNK_ID]] = unknown_bias
    memory, rng = whole.read(["1"]), np.random.default_rng(0)
    weights = np.exp(whole.next_log_probs(memory), dtype=float) * whole.known
    drawn = [quick.draw_next(memory, Sampler(1, None, 1), rng) for _ in range(3000)]
    assert UNK_ID not in drawn
    shares = np.bincount(drawn, minlength=7) / 3000
    np.testing.assert_allclose(shares, weights / weights.sum(), atol=0.03)
