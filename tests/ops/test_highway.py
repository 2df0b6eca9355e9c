import pytest
import torch
from contract import (
    assert_gradcheck,
    assert_half_is_close,
    assert_half_weight_is_read_in_place,
    assert_matches_reference,
    assert_nan_like_reference,
    assert_threads_agree,
    strided,
)

from charcnn_ext import FusedHighway
from charcnn_ext.ops.highway import highway

every_path = pytest.mark.usefixtures("kernel_path")
cpu_paths = pytest.mark.usefixtures("cpu_path")


def case(rows, dim, activation="relu", carry=False, layout=lambda x: x):
    inputs = [torch.randn(rows, dim), torch.randn(2 * dim, dim) / dim**0.5, torch.randn(2 * dim)]
    return lambda *xs: highway(*map(layout, xs), activation, carry), inputs


@every_path
@pytest.mark.parametrize("shape", [(0, 5), (1, 1), (3, 16), (37, 75), (5, 301)])
@pytest.mark.parametrize("activation", ["relu", "tanh", None])
@pytest.mark.parametrize("carry", [False, True])
def test_values_and_gradients(shape, activation, carry):
    assert_matches_reference(*case(*shape, activation, carry, strided))


@every_path
@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_saturated_gates(activation):
    function, (x, weight, _) = case(4, 8, activation)
    extremes = torch.tensor([-1e4, -200, -88, -20, 20, 88, 200, 1e4])
    assert_matches_reference(function, [x, weight, extremes.repeat(2)])


@cpu_paths
@pytest.mark.parametrize("carry", [False, True])
def test_gradcheck(carry):
    assert_gradcheck(*case(3, 5, carry=carry))


@every_path
@pytest.mark.parametrize("row", [1, 7])
def test_nan_propagates(row):
    function, inputs = case(4, 6)
    inputs[2][row] = torch.nan
    assert_nan_like_reference(function, inputs)


@every_path
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    assert_half_is_close(*case(20, 150, "tanh"), dtype)


@cpu_paths
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weight(dtype):
    assert_half_weight_is_read_in_place(*case(3, 37), 1, dtype)


@cpu_paths
def test_threads(set_threads):
    assert_threads_agree(*case(300, 70), set_threads)


@cpu_paths
@pytest.mark.parametrize(("gate", "bias"), [("transform", -2), ("carry", 1)])
def test_module_follows_its_formula(gate, bias):
    module, x = FusedHighway(6, 2, gate=gate), torch.randn(2, 3, 6)
    expected = x
    for layer in module.layers:
        assert layer.bias[6:].tolist() == [bias] * 6
        hidden, weight = layer(expected)[..., :6].relu(), layer(expected)[..., 6:].sigmoid()
        weight = weight if gate == "transform" else 1 - weight
        expected = weight * hidden + (1 - weight) * expected
    torch.testing.assert_close(module(x), expected)


@cpu_paths
def test_bad_input():
    with pytest.raises(ValueError, match=r"expected shape \(..., 6\), received \(2, 5\)"):
        FusedHighway(6)(torch.randn(2, 5))
    with pytest.raises(TypeError, match=r"expected dtype torch\.float32, received torch\.float64"):
        FusedHighway(6)(torch.randn(2, 6).double())
    with pytest.raises(ValueError, match=r"gate: expected one of .* received 'open'"):
        FusedHighway(6, gate="open")
