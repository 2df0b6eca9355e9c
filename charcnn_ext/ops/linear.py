"""Linear maps on our own matrix product: see csrc/linear.h."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from charcnn_ext.ops import dispatch
from charcnn_ext.ops.dispatch import Launch, widen
from charcnn_ext.ops.padded import padded_linear


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear, which is also the reference."""
    if dispatch.uses_kernels(weight):
        output = dispatch.narrow(_by_kernel(as_rows(x), weight, bias), weight.dtype)
    elif dispatch.uses_half_kernels(weight):
        output = padded_linear(as_rows(x), weight, bias)
    else:
        return F.linear(x, weight, bias)
    return output if x.dim() == 2 else output.view(*x.shape[:-1], weight.shape[0])


def wide_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` without rounding the CPU kernel's float32 sums to a half-precision weight's type."""
    return (_by_kernel if dispatch.uses_kernels(weight) else linear)(rows, weight, bias)


def _by_kernel(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    bias = None if bias is None else widen(bias)
    return _linear(widen(rows), weight, bias, dispatch.wants_bf16())


def as_rows(x: Tensor) -> Tensor:
    """(..., n) -> (rows, n), also when there are no elements."""
    # Through a flat view, since torch 2.11 cannot export flatten(0, -2) with a dynamic n.
    return x if x.dim() == 2 else x.flatten().view(math.prod(x.shape[:-1]), x.shape[-1])


def _stored(matrix: Tensor) -> tuple[Tensor, bool]:
    """A contiguous tensor, and whether the matrix is its transpose."""
    # Not is_contiguous(): torch.compile cannot answer that for a count of distinct words.
    if matrix.stride(0) == 1 and matrix.stride(1) != 1:
        return matrix.t().contiguous(), True
    return matrix.contiguous(), False


def _run_matmul(
    launch: Launch, left: Tensor, right: Tensor, bf16: bool, bias: Tensor | None = None
) -> Tensor:
    output = left.new_empty(left.shape[0], right.shape[1])
    bias = None if bias is None else bias.contiguous()
    launch("matmul", left.device, (*_stored(left), *_stored(right), bias, output), bf16)
    return output


def _run_linear(
    launch: Launch, x: Tensor, weight: Tensor, bias: Tensor | None, bf16: bool
) -> Tensor:
    return _run_matmul(launch, x, weight.t(), bf16, bias)


class LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, bf16: bool) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.bf16 = bf16
        return _linear(x, weight, bias, bf16)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dispatch.refuse_second_derivative()
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        grad = grad.contiguous()
        return (
            matmul(grad, weight, ctx.bf16) if wants_x else None,
            matmul(grad.t(), x, ctx.bf16) if wants_weight else None,
            grad.sum(0) if wants_bias else None,
            None,
        )


_linear = dispatch.define(
    "linear(Tensor x, Tensor weight, Tensor? bias, bool bf16) -> Tensor",
    _run_linear,
    LinearFunction.apply,
)
# For backward passes: it has no gradient of its own.
matmul = dispatch.define("matmul(Tensor left, Tensor right, bool bf16) -> Tensor", _run_matmul)
