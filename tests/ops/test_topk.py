"""Both softmaxes' best words, against `topk` of their reference distributions."""

import random

import pytest
import torch
from torch.testing import assert_close

from charcnn_ext import HierarchicalSoftmax
from charcnn_ext.nn import FullSoftmax
from charcnn_ext.ops import reference_backend

pytestmark = pytest.mark.usefixtures("cpu_path")


def frozen_layer(sizes, dim=16, sharpness=1, dtype=torch.float64):
    clusters = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    clusters = clusters[torch.randperm(len(clusters))]
    layer = HierarchicalSoftmax(dim, len(clusters), clusters=clusters).requires_grad_(False)
    for parameter in layer.parameters():
        parameter.mul_(sharpness)
    return layer.to(dtype)


def distribution(layer, hidden):
    with reference_backend():
        return layer.log_prob(hidden)


@pytest.mark.parametrize("seed", range(40))
def test_random_shapes(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([1, 2, 7, 16, 33, 300]) for _ in range(rng.choice([1, 2, 11, 90]))]
    layer = frozen_layer(sizes, rng.choice([1, 16, 37]), rng.choice([0.1, 1, 10]))
    hidden = torch.randn(layer.in_features, rng.choice([0, 1, 9, 250])).double().T
    k = min(rng.choice([1, 2, 40, 10**6]), sum(sizes))
    expected = distribution(layer, hidden).topk(k)
    assert_close(tuple(layer.topk(hidden, k)), tuple(expected), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(
    ("dtype", "autocast", "tolerance"),
    [
        (torch.float32, False, 1e-5),
        (torch.float32, True, 2**-5),
        (torch.bfloat16, False, 2**-5),
        (torch.float16, False, 2**-8),
    ],
)
def test_lower_precisions(dtype, autocast, tolerance):
    layer, hidden = frozen_layer([50] * 20, 35, 2, dtype), torch.randn(60, 35).to(dtype)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        values, indices = layer.topk(hidden, 5)
    exact = distribution(layer.double(), hidden.double()).float()
    assert_close(values, exact.topk(5).values, rtol=0, atol=tolerance)
    assert_close(values, exact.gather(1, indices), rtol=0, atol=tolerance)


def test_any_thread_count_gives_the_same_bits(set_threads):
    layer, hidden = frozen_layer([900, 5, 60, 200] * 9, 70, 3, torch.float32), torch.randn(400, 70)
    set_threads(1)
    serial = layer.topk(hidden, 30)
    for threads in (2, 3, 16):
        set_threads(threads)
        assert all(map(torch.equal, layer.topk(hidden, 30), serial))


@pytest.mark.parametrize("grad", [False, True])
def test_improbable_clusters_are_not_read(grad):
    layer, hidden = frozen_layer([9] * 40), torch.randn(20, 16).double()
    layer.cluster_bias[3:] = -50
    expected = distribution(layer, hidden).topk(8)
    layer.weight[27:] = torch.nan
    assert_close(tuple(layer.topk(hidden.requires_grad_(grad), 8)), tuple(expected))


@pytest.mark.parametrize("grad", [False, True])
def test_ties_go_to_the_lower_id(grad):
    layer = frozen_layer([3] * 40, sharpness=0).requires_grad_(grad)
    assert layer.topk(torch.randn(16).double(), 7).indices.tolist() == list(range(7))


def test_words_of_no_probability_come_last():
    layer = frozen_layer([4] * 9)
    layer.bias[::2] = layer.cluster_bias[5] = -torch.inf
    hidden = torch.randn(3, 16).double()
    values, indices = distribution(layer, hidden).sort(descending=True, stable=True)
    assert_close(tuple(layer.topk(hidden, 30)), (values[:, :30], indices[:, :30]))


@pytest.mark.parametrize("grad", [False, True])
def test_nan_stays_in_its_row(grad):
    layer, hidden = frozen_layer([40] * 30).requires_grad_(grad), torch.randn(5, 16).double()
    hidden[2, 0] = torch.nan
    values, indices = layer.topk(hidden, 3)
    assert_close(values, distribution(layer, hidden).topk(3).values, equal_nan=True)
    assert indices[2].tolist() == [0, 1, 2]


@pytest.mark.parametrize("count", [0, 2, 50])
def test_unlabelled_rows_are_left_out_but_keep_their_probability(count):
    layer, hidden = frozen_layer([10] * 30), torch.randn(5, 16).double()
    allowed = torch.randperm(300) < count
    labels = layer.row_words.where(allowed[layer.row_words], -1)
    values, indices = distribution(layer, hidden).where(allowed, -torch.inf).topk(4)
    assert_close(
        layer.topk_among(hidden, 4, labels), (values, indices.where(values.isfinite(), -1))
    )


@pytest.mark.parametrize("tokens", [0, 1, 150])
@pytest.mark.parametrize("k", [1, 5, 6])
def test_gradients_are_those_of_the_whole_distribution(tokens, k):
    layer = frozen_layer([1, 7, 20] * 15, sharpness=3).requires_grad_()
    hidden = torch.randn(tokens, 16, dtype=torch.float64, requires_grad=True)
    actual, expected = layer.topk(hidden, k), distribution(layer, hidden).topk(k)
    assert_close(tuple(actual), tuple(expected), rtol=1e-10, atol=1e-10)
    leaves, grad = [hidden, *layer.parameters()], torch.randn(tokens, k).double()
    assert_close(*(torch.autograd.grad(x.values, leaves, grad) for x in (actual, expected)))


def full_layer(words, dim=16):
    return FullSoftmax(dim, words, dtype=torch.float64).requires_grad_(False)


@pytest.mark.parametrize(
    ("tokens", "words", "k"), [(0, 9, 2), (1, 1, 1), (1, 3001, 5), (9, 17, 17), (70, 3001, 900)]
)
@pytest.mark.parametrize("threads", [1, 3])
def test_full_softmax(tokens, words, k, threads, set_threads):
    set_threads(threads)
    layer, hidden = full_layer(words), torch.randn(16, tokens).double().T
    hidden[::2] *= 300  # so that one token's bar is far above the next one's logits
    expected = distribution(layer, hidden).topk(k)
    for found in (layer.topk(hidden, k), layer.topk_among(hidden, k, torch.arange(words))):
        assert_close(tuple(found), tuple(expected), rtol=1e-10, atol=1e-10)
    actual = layer.float().topk(hidden[1::2].float(), k).values
    assert_close(actual, expected.values[1::2].float())


def test_full_softmax_with_ties_nan_and_words_of_no_probability():
    layer, hidden = full_layer(40), torch.randn(3, 16).double()
    layer.weight[:], layer.bias[:], layer.bias[::2], hidden[1] = 0, 1, -torch.inf, torch.nan
    values, indices = distribution(layer, hidden).sort(descending=True, stable=True)
    found = layer.topk_among(hidden, 25, torch.arange(40))
    assert_close(found, (values[:, :25], indices[:, :25]), equal_nan=True)


@pytest.mark.parametrize("count", [0, 2, 50])
def test_full_softmax_leaves_out_unlabelled_rows(count):
    layer, hidden = full_layer(300), torch.randn(5, 16).double()
    allowed = torch.randperm(300) < count
    values, indices = distribution(layer, hidden).where(allowed, -torch.inf).topk(4)
    found = layer.topk_among(hidden, 4, torch.arange(300).where(allowed, -1))
    assert_close(found, (values, indices.where(values.isfinite(), -1)))
