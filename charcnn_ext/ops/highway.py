"""One highway layer: a single product for both halves, then the gate of csrc/highway.h."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from charcnn_ext.ops import dispatch
from charcnn_ext.ops.activation import activate
from charcnn_ext.ops.dispatch import Launch, widen
from charcnn_ext.ops.linear import wide_linear


def highway(x: Tensor, weight: Tensor, bias: Tensor, activation: str | None, carry: bool) -> Tensor:
    """(rows, dim) -> (rows, dim). The weight is (2 * dim, dim), hidden half first."""
    if not dispatch.uses_kernels(weight, cuda=True):
        return highway_reference(x, weight, bias, activation, carry)
    wide = widen(x)
    logits = wide_linear(wide, weight, bias)
    output = _forward(dispatch.narrow(wide, logits.dtype), logits, activation or "none", carry)
    return dispatch.narrow(output, weight.dtype) if x.is_cpu else output


def highway_reference(
    x: Tensor, weight: Tensor, bias: Tensor, activation: str | None, carry: bool
) -> Tensor:
    return gated(x, F.linear(x, weight, bias), activation, carry)


def gated(x: Tensor, logits: Tensor, activation: str | None, carry: bool) -> Tensor:
    """The rest of a layer after its product, in plain PyTorch."""
    hidden, gate = logits.chunk(2, -1)
    hidden, gate = activate(hidden, activation), torch.sigmoid(gate)
    return gate * x + (1 - gate) * hidden if carry else gate * hidden + (1 - gate) * x


def _run_forward(launch: Launch, x: Tensor, logits: Tensor, *options: Any) -> Tensor:
    output = x.new_empty(x.shape)
    launch("highway_forward", x.device, ((x.contiguous(), logits.contiguous(), *options), output))
    return output


def _run_backward(
    launch: Launch, grad: Tensor, x: Tensor, logits: Tensor, *options: Any
) -> tuple[Tensor, Tensor]:
    grads = x.new_empty(x.shape), x.new_empty(logits.shape)
    layer = (x.contiguous(), logits.contiguous(), *options)
    launch("highway_backward", x.device, (layer, grad.contiguous(), *grads))
    return grads


class HighwayFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, logits: Tensor, *options: Any) -> Tensor:
        ctx.save_for_backward(x, logits)
        ctx.options = options
        return _forward(x, logits, *options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dispatch.refuse_second_derivative()
        return *_backward(grad, *ctx.saved_tensors, *ctx.options), None, None


_ARGUMENTS = "Tensor x, Tensor logits, str activation, bool carry"
_forward = dispatch.define(
    f"highway({_ARGUMENTS}) -> Tensor", _run_forward, HighwayFunction.apply, cuda=True
)
_backward = dispatch.define(
    f"highway_backward(Tensor grad, {_ARGUMENTS}) -> (Tensor, Tensor)", _run_backward, cuda=True
)
