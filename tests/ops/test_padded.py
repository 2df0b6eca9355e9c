import pytest
import torch
import torch.nn.functional as F
from contract import results

from charcnn_ext.nn import FusedLSTM
from charcnn_ext.ops.padded import padded_linear, padded_lstm


@pytest.mark.parametrize("shape", [(130, 13), (20, 7, 16), (3, 13)])
@pytest.mark.parametrize("outputs", [5, 16])
@pytest.mark.parametrize("has_bias", [False, True])
def test_linear_is_unchanged(shape, outputs, has_bias):
    # Small integers, which bfloat16 multiplies and adds exactly.
    sizes = [shape, (outputs, shape[-1]), (outputs,)][: 2 + has_bias]
    inputs = [torch.randint(-2, 3, size).float().requires_grad_() for size in sizes]

    def run(function):
        with torch.autocast("cpu", torch.bfloat16):
            output = function(*[*inputs, None][:3])
        return output, *torch.autograd.grad(output.sum(), inputs)

    torch.testing.assert_close(run(padded_linear), run(F.linear), rtol=0, atol=0)


@pytest.mark.parametrize(("batch", "size", "units"), [(3, 5, 7), (8, 128, 128), (9, 130, 1)])
def test_lstm_is_unchanged(batch, size, units):
    weights = list(torch.nn.LSTM(size, units).parameters())
    inputs = [torch.randn(4, batch, size), *torch.randn(2, batch, units), *weights]

    def plain(x, hidden, cell, *weights):
        x, _, cell = torch.lstm(
            x, [hidden[None], cell[None]], weights, True, 1, 0, True, False, False
        )
        return x, cell[0]

    def padded(x, hidden, cell, *weights):
        return padded_lstm(x, hidden, cell, weights, torch.float64)

    torch.testing.assert_close(*(results(f, inputs, torch.float64) for f in (padded, plain)))


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:RNN module weights")
def test_lstm_under_autocast_on_a_gpu():
    module, x = FusedLSTM(525, 300, 2, device="cuda"), torch.randn(35, 20, 525, device="cuda")

    def run(mixed):
        with torch.autocast("cuda", torch.bfloat16, enabled=mixed):
            output, state = module(x)
        return output, *state, *torch.autograd.grad(output.square().sum(), module.parameters())

    for value, truth in zip(run(True), run(False), strict=True):
        assert (value - truth).norm() <= 0.01 * truth.norm()
