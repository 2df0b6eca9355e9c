"""All the layers of an LSTM in one call, on the CPU: see csrc/lstm_stack.h.

It has no gradient. Its reference is `lstm`'s, layer by layer.
"""

from torch import Tensor

from charcnn_ext.ops import dispatch
from charcnn_ext.ops.dispatch import Launch, narrow, widen

State = tuple[Tensor, Tensor]  # hidden and cell, each (layers, batch, units)


def lstm_stack(
    input_gates: Tensor, index: Tensor | None, state: State, weights: list[Tensor]
) -> tuple[Tensor, State]:
    """The first two arguments are `lstm`'s, for the first layer."""
    dtype = weights[0].dtype
    if dtype.itemsize < 4:
        weights = [tensor if tensor.dim() == 2 else widen(tensor) for tensor in weights]
    inputs = widen(input_gates), index, widen(state[0]), widen(state[1])
    output, hidden, cell = _stack(*inputs, weights, dispatch.wants_bf16())
    return narrow(output, dtype), (narrow(hidden, dtype), narrow(cell, dtype))


def _run(
    launch: Launch,
    input_gates: Tensor,
    index: Tensor | None,
    hidden: Tensor,
    cell: Tensor,
    weights: list[Tensor],
    bf16: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    if index is None:
        tokens, input_gates = input_gates.shape[:2], input_gates.flatten(0, 1)
    else:
        tokens, index = index.shape, index.contiguous()
    shapes = (*tokens, hidden.shape[2]), hidden.shape, hidden.shape
    output, last_hidden, last_cell = map(hidden.new_empty, shapes)
    inputs = input_gates.contiguous(), index, hidden.contiguous(), cell.contiguous()
    weights = [tensor.contiguous() for tensor in weights]
    launch("lstm_stack", hidden.device, (*inputs, weights, output, last_hidden, last_cell), bf16)
    return output, last_hidden, last_cell


_stack = dispatch.define(
    "lstm_stack(Tensor input_gates, Tensor? index, Tensor hidden, Tensor cell, Tensor[] weights,"
    " bool bf16) -> (Tensor, Tensor, Tensor)",
    _run,
)
