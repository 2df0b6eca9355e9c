"""Gradient clipping and the SGD update, for dense and sparse gradients: see csrc/sgd.h."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from charcnn_ext.ops import dispatch, native

_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_


@torch.no_grad()
def sgd_step(parameters: Iterable[Tensor], lr: float | Tensor, max_norm: float) -> Tensor:
    """Clip the gradients' global norm, step against them, and drop them. Returns that norm.

    The parameters stay as they are if it is not finite.
    """
    parameters, rows, values = _gradients(parameters)
    norm = _norm(values)
    if _kernels_serve(parameters):
        if math.isfinite(norm):
            scale = -float(lr) * min(1.0, max_norm / (float(norm) + _EPSILON))
            native.launch("add_scaled", norm.device, (parameters, values, rows, scale))
            torch.autograd.graph.increment_version(parameters)
    else:
        finite, rate = norm.isfinite(), lr * _clip_factor(norm, max_norm)
        together = []
        for parameter, index, value in zip(parameters, rows, values, strict=True):
            if index is not None:
                parameter.index_add_(0, index, torch.where(finite, value * -rate, 0))
            elif _is_fusable(parameter) and _is_fusable(value) and value.device == norm.device:
                together.append(parameter)
            else:
                parameter.sub_(torch.where(finite, value * rate, 0))
        if together:
            _fused_step(together, rate.float(), (~finite).float())
    for parameter in parameters:
        parameter.grad = None
    return norm


@torch.no_grad()
def clip_gradients(parameters: Iterable[Tensor], max_norm: float) -> Tensor:
    """Scale the gradients in place to a global norm of at most `max_norm`. Returns the old norm."""
    _, _, values = _gradients(parameters)
    norm = _norm(values)
    if values and (not norm.is_cpu or not norm <= max_norm):
        torch._foreach_mul_(values, _clip_factor(norm, max_norm))
    return norm


def _is_fusable(x: Tensor) -> bool:
    return (x.is_cuda or x.is_cpu) and x.dtype == torch.float32 and x.is_contiguous()


def _fused_step(parameters: list[Tensor], rate: Tensor, skip: Tensor) -> None:
    """torch's fused SGD: one launch, which reads the rate, and whether to skip, on the device."""
    grads: Any = [parameter.grad for parameter in parameters]
    plain: dict[str, Any] = dict.fromkeys(("weight_decay", "momentum", "dampening"), 0.0)
    plain |= dict.fromkeys(("nesterov", "maximize", "is_first_step"), False)
    torch._fused_sgd_(parameters, grads, [], lr=rate, found_inf=skip, **plain)
    torch.autograd.graph.increment_version(parameters)


def _gradients(
    parameters: Iterable[Tensor],
) -> tuple[list[Tensor], list[Tensor | None], list[Tensor]]:
    """The parameters that have a gradient; its distinct rows if it is sparse; and its values."""
    kept, values = [], []
    rows: list[Tensor | None] = []
    for parameter in parameters:
        grad = parameter.grad
        if grad is None:
            continue
        kept.append(parameter)
        if grad.is_sparse:
            # Autograd forgets that a gradient is coalesced, and coalescing again copies it all.
            if not bool((grad._indices()[0].diff() > 0).all()):
                parameter.grad = grad = grad.coalesce()
            rows.append(grad._indices()[0])
            values.append(grad._values())
        else:
            rows.append(None)
            values.append(grad)
    return kept, rows, values


def _kernels_serve(tensors: list[Tensor]) -> bool:
    return (
        bool(tensors)
        and dispatch.uses_kernels(tensors[0])
        and tensors[0].dtype in (torch.float32, torch.float64)
        and all(x.dtype == tensors[0].dtype and x.is_contiguous() and x.dim() < 4 for x in tensors)
    )


def _norm(values: list[Tensor]) -> Tensor:
    if not _kernels_serve(values):
        return torch.nn.utils.get_total_norm(values)
    squared = native.launch("squared_norm", values[0].device, (values,))
    return values[0].new_tensor(math.sqrt(squared))


def _clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    return (max_norm / (norm + _EPSILON)).clamp(max=1)
