"""The drawing kernels, against a running sum in float64 with the same random numbers."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from charcnn_ext import HierarchicalSoftmax
from charcnn_ext.nn import FullSoftmax
from charcnn_ext.ops.draw import _cluster_draw, _draw

pytestmark = pytest.mark.usefixtures("cpu_path")
each_dtype = pytest.mark.parametrize(
    ("dtype", "slack"), [(torch.float64, 1e-12), (torch.float32, 1e-5)], ids=["float64", "float32"]
)


def assert_drawn(words, logits, uniforms, slack):
    sums = F.pad(logits.double().softmax(1).cumsum(1), (1, 0))
    lower, upper = sums.gather(1, torch.stack([words, words + 1], 1)).T
    assert (lower - slack <= uniforms).all()
    assert (uniforms < upper + slack).all()


def cluster_inputs(sizes, tokens, dim, dtype=torch.float32):
    return [
        torch.rand(tokens, dtype=torch.float64),
        torch.randn(dim, tokens, dtype=dtype).T / dim**0.5,
        torch.randint(len(sizes), (tokens,)),
        torch.randn(sum(sizes), dim, dtype=dtype),
        torch.randn(sum(sizes), dtype=dtype),
        torch.tensor([0, *sizes]).cumsum(0),
        False,
    ]


@each_dtype
@pytest.mark.parametrize("width", [1, 2, 3, 16, 17, 333, 20_011])
@pytest.mark.parametrize("sharpness", [0, 1, 30])
def test_columns(dtype, slack, width, sharpness):
    logits = 1000 + sharpness * torch.randn(width, 50, dtype=dtype).T
    uniforms, before = torch.rand(50, dtype=torch.float64), logits.clone()
    assert_drawn(_draw(uniforms, logits), logits, uniforms, slack)
    assert torch.equal(logits, before)


@each_dtype
@pytest.mark.parametrize("seed", range(15))
def test_clusters(dtype, slack, seed):
    rng = random.Random(seed)
    sizes = [rng.choice([1, 2, 7, 16, 33, 300]) for _ in range(rng.choice([1, 2, 40]))]
    inputs = cluster_inputs(sizes, rng.choice([0, 1, 9, 250]), rng.choice([1, 16, 37]), dtype)
    uniforms, hidden, clusters, weight, bias, offsets, _ = inputs
    inside = torch.arange(len(sizes)).repeat_interleave(offsets.diff()) == clusters[:, None]
    logits = F.linear(hidden.double(), weight.double(), bias.double()).where(inside, -math.inf)
    words = _cluster_draw(*inputs)
    assert inside.gather(1, words[:, None]).all()
    assert_drawn(words, logits, uniforms, slack)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_extreme_numbers_give_the_first_and_last_possible_words(dtype):
    possible = torch.rand(200, 90) < 0.2
    logits = torch.randn(200, 90, dtype=dtype).where(possible, -math.inf)
    first, last = possible.int().argmax(1), 89 - possible.flip(1).int().argmax(1)
    for uniform, expected in [(0, first), (math.nextafter(1, 0), last)]:
        assert torch.equal(
            _draw(torch.full((200,), uniform, dtype=torch.float64), logits), expected
        )


def test_a_word_too_rare_for_a_float32_running_sum_keeps_its_share():
    logits = torch.tensor([[0.0, -20.0, -20.0]]).expand(3, 3)
    uniforms = 1 - math.exp(-20) * torch.tensor([2.5, 1.5, 0.5], dtype=torch.float64)
    assert _draw(uniforms, logits).tolist() == [0, 1, 2]


@pytest.mark.parametrize("row", [[0, math.nan], [0, math.inf], [-math.inf, -math.inf]])
def test_logits_without_a_softmax(row):
    with pytest.raises(RuntimeError, match="cannot sample"):
        _draw(torch.rand(2, dtype=torch.float64), torch.tensor([[0, 0], row]))


@pytest.mark.parametrize("cluster", [-1, 2])
def test_cluster_out_of_range(cluster):
    inputs = cluster_inputs([3, 4], 5, 6)
    inputs[2][3] = cluster
    with pytest.raises(IndexError, match="cluster"):
        _cluster_draw(*inputs)


@pytest.mark.parametrize("kind", [FullSoftmax, HierarchicalSoftmax])
def test_threads_do_not_change_a_draw(kind, set_threads):
    layer, hidden, draws = kind(64, 3000), torch.randn(300, 64), []
    for threads in (1, 2, 5):
        set_threads(threads)
        draws.append(layer.sample(hidden, torch.Generator().manual_seed(3)).tolist())
    assert draws[0] == draws[1] == draws[2]
