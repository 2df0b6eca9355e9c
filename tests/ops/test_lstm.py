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

from charcnn_ext.nn import FusedLSTM
from charcnn_ext.ops import reference_backend
from charcnn_ext.ops.lstm import lstm

pytestmark = pytest.mark.usefixtures("cpu_path")


def case(steps, batch, units, shared=True, layout=lambda x: x):
    index = torch.randint(9, (steps, batch)) if shared else None
    gates = torch.randn(9, 4 * units) if shared else torch.randn(steps, batch, 4 * units)
    inputs = [gates, *torch.randn(2, batch, units), torch.randn(4 * units, units) / units**0.5]
    return lambda gates, *rest: lstm(layout(gates), index, *map(layout, rest)), inputs


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (2, 3, 17), (1, 20, 33), (4, 0, 5), (9, 1, 64), (5, 53, 21), (3, 7, 401)]
)
@pytest.mark.parametrize("shared", [False, True])
def test_values_and_gradients(shape, shared):
    assert_matches_reference(*case(*shape, shared, strided))


def test_bf16():
    assert_bf16_is_close(*case(6, 20, 201))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 1, 33), (2, 20, 33), (5, 3, 101)])
def test_half_precision_weight(shape, dtype):
    assert_half_weight_is_read_in_place(*case(*shape), 3, dtype)


def test_gradcheck():
    assert_gradcheck(*case(3, 2, 3))


def test_nan_propagates():
    function, inputs = case(4, 3, 5, shared=False)
    inputs[0][1, 1, 7] = torch.nan
    assert_nan_like_reference(function, inputs)


def test_threads(set_threads):
    assert_threads_agree(*case(4, 30, 70), set_threads)


@pytest.mark.parametrize("reference", [False, True])
def test_module_matches_torch(reference):
    theirs, ours = torch.nn.LSTM(7, 19, 2).double(), FusedLSTM(7, 19, 2).double()
    ours.load_state_dict(theirs.state_dict())
    rows, index = torch.randn(6, 7).double(), torch.randint(6, (5, 3))
    state = tuple(torch.randn(2, 2, 3, 19).double())
    expected = theirs(rows[index], state)
    with reference_backend(reference):
        torch.testing.assert_close(ours(rows[index]), theirs(rows[index]))
        torch.testing.assert_close(ours.recur(ours.input_gates(rows), index, state), expected)
        actual = ours(rows, state, index)
    torch.testing.assert_close(actual, expected)
    grads = [
        torch.autograd.grad(output.sum() + hidden.sum() + 2 * cell.sum(), list(module.parameters()))
        for module, (output, (hidden, cell)) in [(ours, actual), (theirs, expected)]
    ]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize("kind", [{"dropout": 0.5}, {"weight_dropout": 0.5}])
def test_dropout_acts_only_in_training(reference, kind):
    module, x = FusedLSTM(4, 8, 2), torch.randn(5, 3, 4)
    expected = module(x)[0]
    vars(module).update(kind)
    with reference_backend(reference):
        assert not torch.allclose(module(x)[0], expected, atol=1e-3)
        torch.testing.assert_close(module.eval()(x)[0], expected)


def test_bad_input():
    module = FusedLSTM(4, 8)
    with pytest.raises(IndexError, match="expected 0 to 1, received 2"):
        module(torch.randn(2, 4), index=torch.tensor([[2]]))
    with pytest.raises(ValueError, match=r"expected shape \(1, 3, 8\), received \(1, 2, 8\)"):
        module(torch.randn(5, 3, 4), tuple(torch.zeros(2, 1, 2, 8)))
    with pytest.raises(ValueError, match=r"at least one step; received \(0, 3, 4\)"):
        module(torch.randn(0, 3, 4))


@pytest.mark.parametrize("variational", [False, True])
def test_the_reference_runs_under_autocast_on_any_processor(variational):
    module, x = FusedLSTM(6, 5, 2), torch.randn(4, 3, 6)
    module.variational = variational
    with reference_backend(), torch.autocast("cpu", torch.bfloat16):
        output = module(x)[0]
    torch.testing.assert_close(output.float(), module(x)[0], rtol=0, atol=2**-6)
