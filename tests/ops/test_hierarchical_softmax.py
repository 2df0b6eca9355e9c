import random

import pytest
import torch
from contract import assert_errs_like_plain, strided

from charcnn_ext import HierarchicalSoftmax
from charcnn_ext.ops import reference_backend

pytestmark = pytest.mark.usefixtures("cpu_path")


def case(tokens=40, dim=5, words=30, **options):
    layer = HierarchicalSoftmax(dim, words, **options).requires_grad_(False)
    target = torch.randint(words, (tokens,))
    target[1::7] = layer.ignore_index
    return layer, 3 * torch.randn(tokens, dim), target


def reference(layer, hidden, target, dtype=torch.float64):
    with reference_backend():
        return layer.to(dtype)(hidden.to(dtype), target)


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes(seed, set_threads):
    rng = random.Random(seed)
    set_threads(rng.choice([1, 2, 3]))
    words = rng.choice([1, 7, 3000])
    clusters = torch.randint(40, (words,)) ** 2 // rng.choice([1, 200])
    layer, hidden, target = case(
        [1, 8, 9, 1100][seed % 4], rng.choice([1, 16, 37]), words, clusters=clusters
    )
    ours = layer(strided(hidden), strided(target))
    plain = reference(layer, hidden, target, torch.float32)
    exact = reference(layer, hidden, target)
    torch.testing.assert_close(layer(hidden.double(), target), exact, rtol=1e-10, atol=1e-10)
    assert_errs_like_plain(ours, plain, exact)


@pytest.mark.parametrize("ignore_index", [-100, -1, 3])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int8])
@pytest.mark.parametrize("shape", [(), (0,), (1,), (2, 0), (5, 8)])
def test_every_form_of_target(ignore_index, dtype, shape):
    layer, hidden, target = case(torch.Size(shape).numel(), ignore_index=ignore_index)
    hidden = hidden.view(*shape, 5)
    for ids in (target.view(shape).to(dtype), torch.full(shape, ignore_index)):
        expected = reference(layer, hidden, ids, torch.float32)
        torch.testing.assert_close(layer(hidden, ids), expected, equal_nan=True)
        torch.testing.assert_close(layer.target_log_prob(hidden, ids), expected.output)


def test_bf16():
    layer, hidden, target = case(300, 35, 500)
    with torch.autocast("cpu", torch.bfloat16):
        ours = layer(hidden.bfloat16(), target)
    for value, truth in zip(ours, reference(layer, hidden, target), strict=True):
        assert (value - truth).norm() <= 2**-7 * truth.norm()


def test_nan_stays_in_its_token():
    layer, hidden, target = case()
    hidden[[1, 2]] = torch.nan  # the first of these is ignored
    assert layer(hidden, target).output.isnan().nonzero().tolist() == [[2]]


@pytest.mark.parametrize(
    ("buffer", "change", "message"),
    [
        ("clusters", lambda x: x + 6, "out of range"),
        ("clusters", lambda x: x[1:], "clusters: expected"),
        ("word_rows", lambda x: x + 30, "out of range"),
        ("word_rows", lambda x: x.int(), "word_rows: expected"),
        ("offsets", lambda x: x * 2, "the last to be the number of words"),
    ],
)
def test_inconsistent_clusters_are_refused(buffer, change, message):
    layer, hidden, target = case()
    setattr(layer, buffer, change(getattr(layer, buffer)))
    with pytest.raises((IndexError, ValueError), match=message):
        layer(hidden, target)
