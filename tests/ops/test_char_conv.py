import random

import pytest
import torch
import torch.nn.functional as F
from contract import (
    assert_gradcheck,
    assert_half_is_close,
    assert_matches_reference,
    assert_nan_like_reference,
    assert_threads_agree,
    results,
    strided,
)

from charcnn_ext import FusedCharCNN
from charcnn_ext.ops import reference_backend
from charcnn_ext.ops.char_conv import ConvOptions, char_conv

every_path = pytest.mark.usefixtures("kernel_path")
cpu_paths = pytest.mark.usefixtures("cpu_path")


def words(count, length, num_chars, padding=0):
    """Random words of every length from 0, some with padding inside."""
    ids = torch.randint(num_chars, (count, length))
    return ids.masked_fill(torch.arange(length) >= torch.randint(length + 1, (count, 1)), padding)


def case(ids, num_chars, dim, filters, layout=lambda x: x, **options):
    def function(embedding, *rest):
        rest = [layout(x) for x in rest]
        weights, biases = rest[: len(filters)], rest[len(filters) :]
        placed = layout(ids.to(embedding.device))
        return char_conv(placed, layout(embedding), weights, biases, ConvOptions(**options))

    weights = [torch.randn(n, dim, width) / (dim * width) ** 0.5 for width, n in filters]
    return function, [torch.randn(num_chars, dim), *weights, *(torch.randn(n) for _, n in filters)]


@every_path
@pytest.mark.parametrize("seed", range(60))
def test_random_shapes_and_options(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    num_chars = rng.choice([1, 2, 5, 60, 3000])
    padding_idx = rng.choice([None, 0, num_chars - 1])
    ids = words(
        rng.choice([0, 1, 7, 33]), rng.choice([0, 1, 3, 9, 21]), num_chars, padding_idx or 0
    )
    filters = [
        (rng.choice([1, 2, 3, 5, 7, 16]), rng.choice([1, 3, 16, 25, 70, 131]))
        for _ in range(rng.randint(1, 3))
    ]
    assert_matches_reference(
        *case(
            ids,
            num_chars,
            rng.choice([1, 4, 15, 17]),
            filters,
            rng.choice([strided, torch.clone]),
            activation=rng.choice(["tanh", "relu", None]),
            conv_padding=rng.choice([0, 0, 1, 4]),
            padding_idx=padding_idx,
            mask_padding=padding_idx is not None and rng.random() < 0.4,
        )
    )


@cpu_paths
def test_reference_is_the_papers_encoder():
    ids = words(20, 12, 30)
    function, (embedding, weight, bias) = case(ids, 30, 15, [(3, 8)])
    expected = F.conv1d(embedding[ids].transpose(1, 2), weight, bias).tanh().amax(2)
    with reference_backend():
        torch.testing.assert_close(function(embedding, weight, bias), expected)


@cpu_paths
@pytest.mark.parametrize("mask_padding", [False, True])
def test_gradcheck(mask_padding):
    # gradcheck would find the frozen padding row's missing gradient, unless that row is masked.
    options = {"padding_idx": 0 if mask_padding else None, "mask_padding": mask_padding}
    assert_gradcheck(*case(words(5, 6, 7), 7, 3, [(1, 2), (3, 3)], conv_padding=1, **options))


@every_path
def test_winner_beyond_position_255():
    ids = torch.ones(2, 700, dtype=torch.int64)
    ids[0, 300], ids[1, 698] = 2, 3
    assert_matches_reference(*case(ids, 4, 5, [(2, 20)]))


@every_path
def test_first_of_tied_windows_gets_the_gradient():
    function, inputs = case(words(9, 8, 12), 12, 4, [(2, 18)], padding_idx=None)
    inputs[0].zero_()
    assert_matches_reference(function, inputs)
    assert results(function, inputs, torch.float32)[1].any()


@every_path
@pytest.mark.parametrize("activation", ["tanh", "relu", None])
@pytest.mark.parametrize("where", [0, 1, 2])
def test_nan_propagates(activation, where):
    function, inputs = case(words(30, 6, 9), 9, 4, [(2, 5)], activation=activation)
    inputs[where][3] = torch.nan
    assert_nan_like_reference(function, inputs)


@every_path
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    assert_half_is_close(*case(words(300, 9, 20), 20, 15, [(1, 9), (4, 30)]), dtype)


@cpu_paths
def test_threads(set_threads):
    assert_threads_agree(*case(words(200, 12, 40), 40, 15, [(1, 25), (6, 150)]), set_threads)


@cpu_paths
@pytest.mark.parametrize("conv_padding", [0, 2])
def test_masked_word_ignores_its_padding(conv_padding):
    module = FusedCharCNN(9, 4, [(1, 3), (9, 5)], mask_padding=True, conv_padding=conv_padding)
    word = torch.tensor([[3, 4, 5]])
    for padding in [(0, 1), (0, 30), (4, 4)]:
        assert torch.equal(module(F.pad(word, padding)), module(word))
    assert not module(word)[:, 3:].any()


@every_path
@pytest.mark.parametrize("shape", [(6,), (0, 6), (4, 0, 6), (3, 5, 6), (2, 0)])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
@pytest.mark.parametrize("layers", [{}, {"highway_layers": 1, "output_dim": 7}])
def test_module_shares_repeated_words(shape, dtype, layers):
    module = FusedCharCNN(3, 4, [(1, 5), (3, 6)], **layers)
    ids = torch.randint(3, shape, dtype=dtype)
    ids[..., 2:] = 0
    names = [name for name, _ in module.named_parameters()]

    def function(*parameters):
        named = dict(zip(names, parameters, strict=True))
        return torch.func.functional_call(module, named, (ids.to(parameters[0].device),))

    assert module(ids).shape == (*shape[:-1], module.output_dim)
    assert_matches_reference(function, list(module.parameters()))


@cpu_paths
@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        (torch.tensor([[1, 9]]), IndexError, "expected 0 to 8, received 9"),
        (torch.tensor([[-1, 2]]), IndexError, "expected 0 to 8, received -1"),
        (torch.tensor([[2**40, 2]]), IndexError, f"received {2**40}"),
        (torch.ones(2, 3), TypeError, "expected an integer dtype, received torch.float32"),
        (torch.tensor(1), ValueError, r"expected shape \(..., length\), received \(\)"),
    ],
)
def test_bad_ids(ids, error, message, reference):
    with reference_backend(reference), pytest.raises(error, match=message):
        FusedCharCNN(9)(ids)


@cpu_paths
def test_word_past_the_limit_is_refused():
    with pytest.raises(IndexError, match=r"word length .* expected 0 to 65535, received 70000"):
        FusedCharCNN(9)(torch.ones(1, 70000, dtype=torch.int64))


@cpu_paths
def test_mismatched_weights_are_refused():
    function, (embedding, weight, bias) = case(words(2, 5, 9), 9, 4, [(2, 5)])
    with pytest.raises(ValueError, match=r"expected float32 of shape \(5, 4, 2\), .* \(5, 3, 2\)"):
        function(embedding, weight[:, :3], bias)
    with pytest.raises(ValueError, match=r"bias: expected float32 .* received float64"):
        function(embedding, weight, bias.double())
