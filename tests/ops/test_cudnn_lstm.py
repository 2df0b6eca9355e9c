import pytest
import torch
from contract import results

from charcnn_ext.ops.cudnn_lstm import padded_lstm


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
