import random

import pytest
import torch
from contract import (
    assert_bf16_is_close,
    assert_gradcheck,
    assert_half_weight_is_read_in_place,
    assert_matches_reference,
    assert_nan_like_reference,
    assert_threads_agree,
    strided,
)

from charcnn_ext.ops import native
from charcnn_ext.ops.linear import linear

pytestmark = pytest.mark.usefixtures("cpu_path")


def inputs(rows, depth, columns):
    return [torch.randn(rows, depth), torch.randn(columns, depth), torch.randn(columns)]


@pytest.mark.parametrize("seed", range(40))
def test_random_shapes(seed):
    rng = random.Random(seed)
    shape = [rng.choice([0, 1, 2, 5, 16, 17, 49, 65, 100, 385, 801]) for _ in range(3)]
    layout = rng.choice([torch.clone, strided, lambda x: x.t().contiguous().t()])
    assert_matches_reference(lambda *xs: linear(*map(layout, xs)), inputs(*shape))


@pytest.mark.parametrize("shape", [(17, 1, 20), (50, 33, 47), (801, 1555, 99)])
def test_bf16(shape):
    assert_bf16_is_close(linear, inputs(*shape))


@pytest.mark.parametrize("seed", range(40))
def test_bf16_is_exact_on_small_integers(seed):
    rng = random.Random(seed)
    rows, depth, columns = rng.choices([0, 1, 2, 17, 31, 32, 33, 65, 100, 513, 801], k=3)
    shapes = (rows, depth), (columns, depth), (columns,), (rows, columns)
    *tensors, grad = (torch.randint(-9, 10, shape).float() for shape in shapes)
    layout = rng.choice([torch.clone, lambda x: x.t().contiguous().t()])
    tensors = [layout(x).requires_grad_() for x in tensors]
    with torch.autocast("cpu", torch.bfloat16):
        ours = linear(*tensors)
    outputs = ours, torch.nn.functional.linear(*tensors)
    results = [(output, *torch.autograd.grad(output, tensors, grad)) for output in outputs]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_precision_is_lowered_only_when_asked():
    x, weight, _ = inputs(40, 64, 40)
    torch.testing.assert_close(linear(x, weight), x @ weight.T)
    if native.has_bf16():
        rounded = x.bfloat16().float() @ weight.bfloat16().float().T
        with torch.autocast("cpu", torch.bfloat16):
            torch.testing.assert_close(linear(x, weight), rounded)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 3, 5), (5, 301, 43), (17, 31, 9), (60, 790, 803)])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_weight(shape, dtype, autocast):
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        assert_half_weight_is_read_in_place(linear, inputs(*shape), 1, dtype)


@pytest.mark.parametrize("depth", range(1, 36))
def test_an_infinite_weight_in_any_lane_stays_infinite(depth):
    weight = torch.ones(depth, depth).fill_diagonal_(torch.inf)
    assert linear(torch.ones(2, depth), weight).isposinf().all()


def test_gradcheck():
    assert_gradcheck(linear, inputs(18, 3, 5))


@pytest.mark.parametrize("rows", [3, 30])
def test_nan_propagates(rows):
    tensors = inputs(rows, 21, 19)
    tensors[0][1, 0] = tensors[1][2, 20] = torch.nan
    assert_nan_like_reference(linear, tensors)


def test_threads(set_threads):
    assert_threads_agree(linear, inputs(130, 70, 210), set_threads)


def test_second_derivative_raises():
    x, weight, bias = (tensor.requires_grad_() for tensor in inputs(2, 3, 4))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(linear(x, weight, bias).sum(), x, create_graph=True)
