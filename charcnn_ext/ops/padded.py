"""Linear maps on a GPU under autocast, at sizes that reach the tensor cores: see csrc/padding.h.

The paper's sizes (300, 525, 650, 1100) do not. Padding them with zeros changes no result.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from charcnn_ext.ops import dispatch
from charcnn_ext.ops.dispatch import Launch

ALIGNMENT = 8  # tensor cores read 16 bytes at a time
_MIN_ROWS = 128  # with fewer, cuBLAS is about as fast on any size


def padded_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """F.linear of a matrix, in the dtype of autocast."""
    outputs, inputs = weight.shape
    if rows.shape[0] < _MIN_ROWS or outputs % ALIGNMENT == inputs % ALIGNMENT == 0:
        return F.linear(rows, weight, bias)
    output = padded_product(rows, weight, bias)
    return output[:, :outputs].contiguous() if outputs % ALIGNMENT else output


def padded_product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The same, followed by columns of zeros up to a multiple of ALIGNMENT."""
    dtype = torch.get_autocast_dtype(rows.device.type)
    rows, weight = (x if x.dtype == dtype else x.float() for x in (rows, weight))
    bias = None if bias is None else bias.to(weight.dtype)
    return F.linear(*_pad(rows, weight, bias, dtype))


def _aligned(size: int) -> int:
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def _run_pad(
    launch: Launch, rows: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    depth = _aligned(weight.shape[1] + (0 if bias is None else 1))
    left = rows.new_empty(rows.shape[0], depth, dtype=dtype)
    right = rows.new_empty(_aligned(weight.shape[0]), depth, dtype=dtype)
    factors = (
        (rows.contiguous(), None, bias is not None, left),
        (weight.contiguous(), None if bias is None else bias.contiguous(), False, right),
    )
    launch("padding_forward", rows.device, factors)
    return left, right


def _run_crop(
    launch: Launch,
    left: Tensor | None,
    right: Tensor | None,
    shape: list[int],
    wide: list[bool],
    has_bias: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the rows, of the weight of this `shape` and of the bias; or empty ones."""
    given: Any = right if left is None else left
    dtypes = [torch.float32 if is_wide else given.dtype for is_wide in wide]
    rows = given.new_empty(0 if left is None else left.shape[0], shape[1], dtype=dtypes[0])
    weight = given.new_empty(0 if right is None else shape[0], shape[1], dtype=dtypes[1])
    bias = weight.new_empty(weight.shape[0] if has_bias else 0)
    left, right = (None if x is None else x.contiguous() for x in (left, right))
    factors = (rows, None, False, left), (weight, bias if has_bias else None, False, right)
    launch("padding_backward", given.device, factors)
    return rows, weight, bias


class PadFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        rows, weight, bias, dtype = arguments
        ctx.layout = weight.shape, [x.dtype != dtype for x in (rows, weight)], bias is not None
        left, right = _pad(*arguments)
        wanted = ctx.needs_input_grad
        ctx.mark_non_differentiable(*[left] * (not wanted[0]), *[right] * (not any(wanted[1:])))
        ctx.set_materialize_grads(False)
        return left, right

    @staticmethod
    def backward(ctx: Any, left: Tensor | None, right: Tensor | None) -> tuple[Tensor | None, ...]:
        dispatch.refuse_second_derivative()
        if left is None and right is None:
            return (None,) * 4
        grads = zip(_crop(left, right, *ctx.layout), ctx.needs_input_grad, strict=False)
        return *(grad if wanted else None for grad, wanted in grads), None


_pad = dispatch.define(
    "pad(Tensor rows, Tensor weight, Tensor? bias, ScalarType dtype) -> (Tensor, Tensor)",
    _run_pad,
    PadFunction.apply,
    cuda=True,
)
_crop = dispatch.define(
    "crop(Tensor? left, Tensor? right, SymInt[] shape, bool[] wide, bool has_bias)"
    " -> (Tensor, Tensor, Tensor)",
    _run_crop,
    cuda=True,
)
