"""The recurrence of one LSTM layer: see csrc/lstm.h."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from charcnn_ext.ops import dispatch
from charcnn_ext.ops.dispatch import Launch, needs_grad, widen
from charcnn_ext.ops.linear import matmul
from charcnn_ext.ops.rows import sum_rows


def lstm(
    input_gates: Tensor, index: Tensor | None, hidden: Tensor, cell: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the output (steps, batch, units) and the last cell state.

    `input_gates` is the input's share of the gates with both biases: (rows, 4 * units) with an
    `index` (steps, batch) into it, or (steps, batch, 4 * units) without.
    """
    if not dispatch.uses_kernels(weight):
        return lstm_reference(input_gates, index, hidden, cell, weight)
    tensors = widen(input_gates), widen(hidden), widen(cell), weight
    training = needs_grad(*tensors)
    output, last_cell, _ = _forward(*tensors, index, training, dispatch.wants_bf16())
    return dispatch.narrow(output, weight.dtype), dispatch.narrow(last_cell, weight.dtype)


def lstm_reference(
    input_gates: Tensor, index: Tensor | None, hidden: Tensor, cell: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    outputs = []
    for gates in input_gates if index is None else F.embedding(index, input_gates):
        keep, forget, candidate, reveal = (gates + F.linear(hidden, weight)).chunk(4, -1)
        cell = forget.sigmoid() * cell + keep.sigmoid() * candidate.tanh()
        hidden = reveal.sigmoid() * cell.tanh()
        outputs.append(hidden)
    return torch.stack(outputs), cell


def _run_forward(
    launch: Launch,
    input_gates: Tensor,
    hidden: Tensor,
    cell: Tensor,
    weight: Tensor,
    index: Tensor | None,
    training: bool,
    bf16: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    if index is None:
        steps, batch = input_gates.shape[:2]
        index = torch.arange(steps * batch, device=weight.device).view(steps, batch)
        input_gates = input_gates.flatten(0, 1)
    (steps, batch), units = index.shape, weight.shape[1]
    output, last_cell = hidden.new_empty(steps, batch, units), hidden.new_empty(batch, units)
    trace = hidden.new_empty(steps if training else 0, batch, 5 * units)
    layer = (weight.contiguous(), trace if training else None)
    inputs = [tensor.contiguous() for tensor in (input_gates, index, hidden, cell)]
    launch("lstm_forward", weight.device, (layer, *inputs, output, last_cell), bf16)
    return output, last_cell, trace


def _run_backward(
    launch: Launch,
    grad_output: Tensor,
    grad_cell: Tensor | None,
    weight: Tensor,
    trace: Tensor,
    bf16: bool,
) -> tuple[Tensor, Tensor]:
    steps, batch, units = grad_output.shape
    grads = trace.new_empty(steps, batch, 4 * units), trace.new_empty(batch, units)
    layer = (weight.contiguous(), trace.contiguous())
    grad_cell = None if grad_cell is None else grad_cell.contiguous()
    launch(
        "lstm_backward", weight.device, (layer, grad_output.contiguous(), grad_cell, *grads), bf16
    )
    return grads


class LstmFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        input_gates, hidden, _, weight, index, _, ctx.bf16 = arguments
        output, last_cell, trace = _forward(*arguments)
        ctx.save_for_backward(output, hidden, index, weight, trace)
        ctx.rows = input_gates.shape[0]
        ctx.mark_non_differentiable(trace)
        ctx.set_materialize_grads(False)
        return output, last_cell, trace

    @staticmethod
    def backward(
        ctx: Any, grad_output: Tensor | None, grad_cell: Tensor | None, *_: None
    ) -> tuple[Tensor | None, ...]:
        dispatch.refuse_second_derivative()
        output, hidden, index, weight, trace = ctx.saved_tensors
        wants_gates, wants_hidden, _, wants_weight = ctx.needs_input_grad[:4]
        grad_output = torch.zeros_like(output) if grad_output is None else grad_output
        grad_gates, grad_cell = _backward(grad_output, grad_cell, weight, trace, ctx.bf16)
        rows = grad_gates.flatten(0, 1)
        grad_hidden = grad_weight = None
        if wants_hidden:
            grad_hidden = matmul(grad_gates[0], weight, ctx.bf16)
        if wants_weight:
            previous = torch.cat([hidden, output[:-1].flatten(0, 1)])
            grad_weight = matmul(rows.t(), previous, ctx.bf16)
        if wants_gates and index is not None:
            grad_gates = sum_rows(rows, index.flatten(), ctx.rows)
        grad_gates = grad_gates if wants_gates else None
        return grad_gates, grad_hidden, grad_cell, grad_weight, None, None, None


_forward = dispatch.define(
    "lstm(Tensor input_gates, Tensor hidden, Tensor cell, Tensor weight, Tensor? index,"
    " bool training, bool bf16) -> (Tensor, Tensor, Tensor)",
    _run_forward,
    LstmFunction.apply,
)
_backward = dispatch.define(
    "lstm_backward(Tensor grad_output, Tensor? grad_cell, Tensor weight, Tensor trace,"
    " bool bf16) -> (Tensor, Tensor)",
    _run_backward,
)
