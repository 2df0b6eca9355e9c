import pytest
import torch
import torch.nn.functional as F
from contract import (
    assert_bf16_is_close,
    assert_gradcheck,
    assert_half_is_close,
    assert_half_weight_is_read_in_place,
    assert_matches_reference,
    assert_threads_agree,
    strided,
)

from charcnn_ext.ops.dispatch import widen
from charcnn_ext.ops.full_softmax import full_softmax, full_softmax_nll

pytestmark = pytest.mark.usefixtures("cpu_path")


def tensors(tokens, dim, words):
    return [torch.randn(tokens, dim), torch.randn(words, dim) / dim**0.5, torch.randn(words)]


def case(tokens, dim, words, layout=lambda x: x):
    targets = torch.randint(-1, words, (tokens,))
    return (
        lambda *xs: full_softmax_nll(*map(layout, xs), layout(targets), 0.25),
        tensors(tokens, dim, words),
    )


@pytest.mark.parametrize(
    "shape", [(0, 3, 5), (1, 1, 1), (5, 4, 2), (20, 17, 7), (33, 20, 257), (750, 9, 1001)]
)
def test_values_and_gradients(shape):
    assert_matches_reference(*case(*shape, strided))


def test_bf16():
    assert_bf16_is_close(*case(401, 35, 601))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 35, 601), (30, 401, 99)])
def test_half_precision_weight(shape, dtype):
    assert_half_weight_is_read_in_place(*case(*shape), 1, dtype)
    narrow = [x.to(dtype) for x in tensors(*shape)]
    targets = torch.randint(shape[2], shape[:1])
    wide = [x.float() for x in narrow]
    assert torch.equal(full_softmax(*narrow, targets), full_softmax(*wide, targets))


def test_gradcheck():
    assert_gradcheck(*case(5, 3, 6))


def test_threads(set_threads):
    assert_threads_agree(*case(400, 20, 700), set_threads)


@pytest.mark.parametrize("threads", [1, 3, 16])
@pytest.mark.parametrize(
    "shape", [(0, 3, 5), (1, 1, 1), (17, 400, 49), (2100, 9, 301), (900, 40, 9)]
)
@torch.no_grad()
def test_log_probs_without_gradients(shape, threads, set_threads):
    set_threads(threads)
    hidden, weight, bias = tensors(*shape)
    targets = torch.randint(-1, len(bias), (len(hidden),))
    logits = F.linear(hidden.double(), weight.double(), bias.double())
    expected = -F.cross_entropy(logits, targets, ignore_index=-1, reduction="none")
    for dtype in (torch.float32, torch.float64):
        actual = full_softmax(*(x.to(dtype) for x in (hidden, weight, bias)), targets)
        torch.testing.assert_close(actual, expected.to(dtype))


@pytest.mark.parametrize("tokens", [6, 36])
def test_log_probs_with_extreme_logits(tokens):
    hidden, weight, bias = tensors(tokens, 5, 900)
    hidden[0] *= 1000
    hidden[1, 2] = torch.nan
    bias[200:] = -torch.inf
    targets = torch.tensor([3, 4, -1, 199, 500, 0]).repeat(tokens // 6)
    logits = F.linear(hidden, weight, bias)
    expected = -F.cross_entropy(logits, targets, ignore_index=-1, reduction="none")
    actual = full_softmax(hidden, weight, bias, targets)
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("frozen", range(3))
def test_repeated_backward_and_frozen_inputs(frozen):
    function, inputs = case(4, 3, 5)
    leaves = [x.requires_grad_() for i, x in enumerate(inputs) if i != frozen]
    loss = function(*inputs)
    once = [grad.clone() for grad in torch.autograd.grad(loss, leaves, retain_graph=True)]
    for _ in range(3):
        loss.backward(retain_graph=True)
    torch.testing.assert_close([x.grad for x in leaves], [3 * grad for grad in once])
    everything = torch.autograd.grad(function(*(x.requires_grad_() for x in inputs)), leaves)
    torch.testing.assert_close(once, list(everything))


def dropped_case(tokens, dim, words, kept=0.5):
    """With enough zeros, and from a shape of (64, 64, 1500), the float32 kernel skips them."""
    targets = torch.randint(-1, words, (tokens,))
    mask = 2.0 * (torch.rand(tokens, dim) < kept)
    mask[-3], mask[-2:, : dim // 2] = 0, 2
    inputs = tensors(tokens, dim, words)
    inputs[0][:, 5] = 0  # a zero that was kept still has a gradient

    def function(hidden, weight, bias):
        same = mask.to(hidden)
        return full_softmax_nll(hidden * same, weight, bias, targets, 0.25, strided(same))

    return function, inputs


@pytest.mark.parametrize("kept", [0, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("shape", [(5, 9, 7), (64, 64, 1536), (67, 301, 1537), (723, 67, 1501)])
def test_dropout_mask_changes_no_result(shape, kept):
    assert_matches_reference(*dropped_case(*shape, kept))


def test_dropout_mask_with_a_half_precision_weight():
    function, inputs = dropped_case(70, 70, 1601)
    assert_half_is_close(lambda x, *rest: function(widen(x), *rest), inputs, torch.bfloat16)


def test_dropout_mask_with_bf16_and_threads(set_threads):
    assert_bf16_is_close(*dropped_case(70, 70, 1601))
    assert_threads_agree(*dropped_case(401, 70, 1601), set_threads)
    for threads in (3, 16):
        set_threads(threads)
        assert_matches_reference(*dropped_case(401, 200, 1601))


@pytest.mark.parametrize("frozen", range(3))
def test_dropout_mask_with_a_frozen_input(frozen):
    function, inputs = dropped_case(70, 70, 1500)
    assert_matches_reference(
        lambda *xs: function(*(x.detach() if i == frozen else x for i, x in enumerate(xs))), inputs
    )
