"""One layer of torch's LSTM, given to it in the forms that cuDNN is fastest on."""

import torch
import torch.nn.functional as F
from torch import Tensor

from charcnn_ext.ops.padded import ALIGNMENT

# cuDNN's persistent kernel, which keeps the weights on the chip for all the steps, needs a single
# float16 layer, sizes that are multiples of this, and an aligned batch.
_LSTM_MULTIPLE = 128


def packed_lstm(
    x: Tensor, hidden: Tensor, cell: Tensor, weights: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """The output (steps, batch, units) and the last cell state. `weights` are nn.LSTM's four."""
    # cuDNN wants all four in one buffer, in this order, and otherwise warns and copies them.
    flat = torch.cat([w.flatten() for w in weights]).split([w.numel() for w in weights])
    packed = [piece.view_as(weight) for piece, weight in zip(flat, weights, strict=True)]
    state, training = [hidden[None], cell[None]], torch.is_grad_enabled()
    x, _, cells = torch.lstm(x, state, packed, True, 1, 0.0, training, False, False)
    return x, cells[0]


def padded_lstm(
    x: Tensor,
    hidden: Tensor,
    cell: Tensor,
    weights: list[Tensor],
    dtype: torch.dtype = torch.float16,
) -> tuple[Tensor, Tensor]:
    """`packed_lstm` in `dtype`, at sizes that reach cuDNN's fast path.

    The results have the weights' dtype. An added unit has no input and so stays at zero.
    """
    batch, units = hidden.shape
    gates = [weight.unflatten(0, (4, units)) for weight in weights]
    parts = [_pad(gate, dtype, *[_LSTM_MULTIPLE] * (gate.dim() - 1)) for gate in gates]
    x, hidden, cell = (_pad(y, dtype, ALIGNMENT, _LSTM_MULTIPLE) for y in (x, hidden, cell))
    with torch.autocast(x.device.type, enabled=False):
        x, cell = packed_lstm(x, hidden, cell, [part.flatten(0, 1) for part in parts])
    wide = weights[0].dtype
    return x[:, :batch, :units].to(wide).contiguous(), cell[:batch, :units].to(wide)


def _pad(x: Tensor, dtype: torch.dtype, *multiples: int) -> Tensor:
    """Cast, and extend the last dimensions with zeros to these multiples."""
    pairs = zip(reversed(x.shape), reversed(multiples), strict=False)
    padding = [side for size, multiple in pairs for side in (0, -size % multiple)]
    return F.pad(x.to(dtype), padding) if any(padding) else x.to(dtype)
