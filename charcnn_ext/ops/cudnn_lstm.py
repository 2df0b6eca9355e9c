"""cuDNN's LSTM under autocast, padded with zeros to sizes that reach its fast path."""

import torch
import torch.nn.functional as F
from torch import Tensor

from charcnn_ext.ops.padded import ALIGNMENT

# cuDNN's persistent kernel, which keeps the weights on the chip for all the steps, needs a single
# float16 layer, sizes that are multiples of this, and an aligned batch.
_LSTM_MULTIPLE = 128


def padded_lstm(
    x: Tensor,
    hidden: Tensor,
    cell: Tensor,
    weights: list[Tensor],
    dtype: torch.dtype = torch.float16,
) -> tuple[Tensor, Tensor]:
    """One layer: the output (steps, batch, units) and the last cell state, in the weights' dtype.

    `weights` are nn.LSTM's four. An added unit has no input and so stays at zero.
    """
    batch, units = hidden.shape
    gates = [weight.unflatten(0, (4, units)) for weight in weights]
    parts = [_pad(gate, dtype, *[_LSTM_MULTIPLE] * (gate.dim() - 1)) for gate in gates]
    x, *state = (_pad(y, dtype, ALIGNMENT, _LSTM_MULTIPLE) for y in (x, hidden[None], cell[None]))
    with torch.autocast(x.device.type, enabled=False):
        # cuDNN wants all four in one buffer, in this order, and otherwise warns and copies them.
        flat = torch.cat([part.flatten() for part in parts]).split([part.numel() for part in parts])
        packed = [piece.view(-1, *part.shape[2:]) for piece, part in zip(flat, parts, strict=True)]
        training = torch.is_grad_enabled()
        x, _, cells = torch.lstm(x, state, packed, True, 1, 0.0, training, False, False)
    wide = weights[0].dtype
    return x[:, :batch, :units].to(wide).contiguous(), cells[0, :batch, :units].to(wide)


def _pad(x: Tensor, dtype: torch.dtype, *multiples: int) -> Tensor:
    """Cast, and extend the last dimensions with zeros to these multiples."""
    pairs = zip(reversed(x.shape), reversed(multiples), strict=False)
    padding = [side for size, multiple in pairs for side in (0, -size % multiple)]
    return F.pad(x.to(dtype), padding) if any(padding) else x.to(dtype)
