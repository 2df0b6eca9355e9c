import random

import pytest
import torch
from contract import (
    assert_gradcheck,
    assert_matches_reference,
    assert_nan_like_reference,
    assert_threads_agree,
    strided,
)

from charcnn_ext.ops.cluster_distribution import Layout, cluster_distribution

pytestmark = pytest.mark.usefixtures("cpu_path")


def layout_of(offsets, row_words):
    word_rows = row_words.argsort()
    return Layout(
        offsets, row_words, word_rows, torch.bucketize(word_rows, offsets[1:], right=True)
    )


def case(tokens, sizes, layout=lambda x: x):
    offsets, row_words = torch.tensor([0, *sizes]).cumsum(0), torch.randperm(sum(sizes))
    words = Layout(*map(layout, layout_of(offsets, row_words)))

    def function(first, logits):
        return cluster_distribution(layout(first), layout(logits), words)

    return function, [torch.randn(tokens, len(sizes)), 3 * torch.randn(tokens, sum(sizes))]


@pytest.mark.parametrize("seed", range(15))
def test_random_shapes(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([1, 2, 7, 16, 33, 300]) for _ in range(rng.choice([1, 2, 11]))]
    assert_matches_reference(*case(rng.choice([0, 1, 9, 50]), sizes, strided))


def test_gradcheck():
    assert_gradcheck(*case(3, [2, 1, 4]))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_stays_in_its_cluster(value):
    function, inputs = case(5, [4, 4, 4])
    inputs[1][2, 5] = value
    assert_nan_like_reference(function, inputs)


def test_threads(set_threads):
    assert_threads_agree(*case(40, [900, 5, 60, 200]), set_threads)


@pytest.mark.parametrize(
    ("offsets", "row_words", "message"),
    [
        ([0, 2, 3], [0, 1, 3], "expected 0 to 2, received 3"),
        ([0, 2, 9], [0, 1, 2], "the last to be the number of words"),
        ([0, 7, 3], [0, 1, 2], "a rising sequence"),
    ],
)
def test_inconsistent_clusters_are_refused(offsets, row_words, message):
    layout = layout_of(torch.tensor(offsets), torch.tensor(row_words))
    with pytest.raises((IndexError, ValueError), match=message):
        cluster_distribution(torch.randn(1, 2), torch.randn(1, 3), layout)
