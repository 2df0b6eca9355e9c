"""One LSTM layer's recurrence on a GPU under bfloat16 autocast: see csrc/resident_lstm.h."""

from typing import Any

import torch
from torch import Tensor

from charcnn_ext.ops import dispatch, native
from charcnn_ext.ops.dispatch import Launch, needs_grad

_TILE_UNITS, _TILE_ROWS, _MAX_UNITS = 16, 8, 1024
_MAX_UNITS_FOR_TWO_TILES = 512  # on one multiprocessor


def is_resident(weight: Tensor, batch: int) -> bool:
    """Whether `resident_lstm` serves this layer, with all its tiles on the chip at once."""
    units = weight.shape[1]
    if not (
        dispatch.uses_half_kernels(weight)
        and torch.get_autocast_dtype(weight.device.type) == torch.bfloat16
        and weight.dtype == torch.float32
        and units <= _MAX_UNITS
    ):
        return False
    room = native.bf16_multiprocessors(weight.device.index)
    room *= 2 if units <= _MAX_UNITS_FOR_TWO_TILES else 1
    return batch <= room // _tiles(units) * _TILE_ROWS


def resident_lstm(
    input_gates: Tensor, hidden: Tensor, cell: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    """`lstm` without an index, for bfloat16 `input_gates` and a float32 weight."""
    tensors = input_gates, hidden.float(), cell.float(), weight
    training = needs_grad(*tensors)
    return _forward(*tensors, training)[:2]


def _tiles(units: int) -> int:
    return (units + _TILE_UNITS - 1) // _TILE_UNITS


def _run_forward(
    launch: Launch, gates: Tensor, hidden: Tensor, cell: Tensor, weight: Tensor, training: bool
) -> tuple[Tensor, ...]:
    (steps, batch, _), units = gates.shape, weight.shape[1]
    results = (
        weight.new_empty(steps, batch, units),
        weight.new_empty(batch, units),
        gates.new_empty(steps + 1, batch, _tiles(units) * _TILE_UNITS),
    )
    trace = weight.new_empty(steps if training else 0, batch, 5 * units)
    layer = weight.contiguous(), trace if training else None
    inputs = gates.contiguous(), hidden.contiguous(), cell.contiguous()
    launch("resident_lstm_forward", weight.device, (layer, *inputs, *results))
    return *results, trace


def _run_backward(
    launch: Launch, grad_output: Tensor, grad_cell: Tensor | None, weight: Tensor, trace: Tensor
) -> tuple[Tensor, Tensor]:
    steps, batch, units = grad_output.shape
    grad_gates = weight.new_empty(steps, batch, 4 * units, dtype=torch.bfloat16)
    grads = grad_gates, weight.new_empty(batch, units)
    layer = weight.contiguous(), trace.contiguous()
    given = grad_output.contiguous(), None if grad_cell is None else grad_cell.contiguous()
    launch("resident_lstm_backward", weight.device, (layer, *given, *grads))
    return grads


class ResidentLstmFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        results = _forward(*arguments)
        ctx.save_for_backward(arguments[3], *results[2:])
        ctx.mark_non_differentiable(*results[2:])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(
        ctx: Any, grad_output: Tensor | None, grad_cell: Tensor | None, *_: None
    ) -> tuple[Tensor | None, ...]:
        dispatch.refuse_second_derivative()
        weight, hiddens, trace = ctx.saved_tensors
        units = weight.shape[1]
        if grad_output is None:
            grad_output = weight.new_zeros(*trace.shape[:2], units)
        grad_gates, grad_cell = _backward(grad_output, grad_cell, weight, trace)
        grad_hidden = grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_hidden = grad_gates[0].float() @ weight
        if ctx.needs_input_grad[3]:
            padded = grad_gates.flatten(0, 1).t() @ hiddens[:-1].flatten(0, 1)
            grad_weight = padded[:, :units].float()
        return grad_gates, grad_hidden, grad_cell, grad_weight, None


_forward = dispatch.define(
    "resident_lstm(Tensor input_gates, Tensor hidden, Tensor cell, Tensor weight, bool training)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _run_forward,
    ResidentLstmFunction.apply,
    cuda=True,
)
_backward = dispatch.define(
    "resident_lstm_backward(Tensor grad_output, Tensor? grad_cell, Tensor weight, Tensor trace)"
    " -> (Tensor, Tensor)",
    _run_backward,
    cuda=True,
)
