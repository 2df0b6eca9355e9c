import random

import pytest
import torch
from contract import (
    assert_bf16_is_close,
    assert_gradcheck,
    assert_half_is_close,
    assert_matches_reference,
    assert_nan_like_reference,
    assert_threads_agree,
    strided,
)

from charcnn_ext.ops.cluster_softmax import Clusters, cluster_softmax

every_path = pytest.mark.usefixtures("kernel_path")
cpu_paths = pytest.mark.usefixtures("cpu_path")


def case(tokens, dim, sizes, sparse=False, layout=lambda x: x):
    words = sum(sizes)
    offsets, targets = torch.tensor([0, *sizes]).cumsum(0), torch.randint(-1, words, (tokens,))

    def function(hidden, weight, bias):
        clusters = Clusters(layout(weight), layout(bias), offsets.to(bias.device), max(sizes))
        return cluster_softmax(layout(hidden), clusters, layout(targets.to(bias.device)), sparse)

    inputs = [torch.randn(tokens, dim), torch.randn(words, dim) / dim**0.5, torch.randn(words)]
    return function, inputs


@every_path
@pytest.mark.parametrize("seed", range(30))
def test_random_shapes(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([1, 2, 7, 16, 33, 300]) for _ in range(rng.choice([1, 2, 11]))]
    tokens, dim = rng.choice([0, 1, 9, 250]), rng.choice([1, 16, 37])
    sparse = rng.random() < 0.5
    assert_matches_reference(*case(tokens, dim, sizes, sparse, torch.clone if sparse else strided))


@cpu_paths
def test_bf16():
    assert_bf16_is_close(*case(300, 35, [100, 3, 41]))


@cpu_paths
def test_gradcheck():
    assert_gradcheck(*case(8, 3, [2, 1, 4]))


@every_path
def test_nan_stays_in_its_cluster():
    function, inputs = case(30, 5, [4, 4, 4])
    inputs[1][5, 0] = torch.nan
    assert_nan_like_reference(function, inputs)


@every_path
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    assert_half_is_close(*case(200, 150, [140, 3, 41]), dtype)


@cpu_paths
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_precision_weight_is_read_exactly(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    weight = torch.stack([values, torch.zeros_like(values)], 1).view(-1, 1)
    offsets = torch.arange(0, len(weight) + 1, 2)
    hidden = (1 / values.float().abs().clamp(1e-30, 1e30)).nan_to_num(1).unsqueeze(1)
    narrow, wide = (
        cluster_softmax(hidden, Clusters(w, torch.zeros(len(w)), offsets, 2), offsets[1:] - 1)
        for w in (weight, weight.float())
    )
    torch.testing.assert_close(narrow, wide, rtol=0, atol=0, equal_nan=True)


@cpu_paths
def test_sparse_gradient_in_half_precision():
    assert_half_is_close(*case(20, 30, [14, 3, 41], sparse=True), torch.bfloat16)


@cpu_paths
def test_threads(set_threads):
    assert_threads_agree(*case(400, 70, [900, 5, 60, 200]), set_threads)


@cpu_paths
@pytest.mark.parametrize(
    ("offsets", "largest", "target", "message"),
    [
        ([0, 2, 5], 3, 5, "expected 0 to 4, received 5"),
        ([0, 2, 9], 7, 8, "the last to be the number of words"),
        ([0, 7, 5], 7, 0, "a rising sequence"),
        ([0, 2, 5], 2, 0, "the largest cluster"),
    ],
)
def test_inconsistent_clusters_are_refused(offsets, largest, target, message):
    weight = torch.randn(5, 3, requires_grad=True)
    clusters = Clusters(weight, torch.randn(5), torch.tensor(offsets), largest)
    with pytest.raises((IndexError, ValueError), match=message):
        cluster_softmax(torch.randn(1, 3), clusters, torch.tensor([target]))


@cpu_paths
def test_kernel_refuses_hidden_states_that_are_not_widened(monkeypatch):
    monkeypatch.setattr("charcnn_ext.ops.cluster_softmax.widen", lambda tensor: tensor)
    function, inputs = case(4, 3, [2, 3])
    with pytest.raises(ValueError, match="float32 or float64"):
        function(*(x.bfloat16() for x in inputs))
