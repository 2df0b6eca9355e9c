"""Gradient clipping and the SGD update, for dense and sparse gradients: see csrc/sgd.h."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from charcnn_ext.ops import dispatch, native
from charcnn_ext.ops.dispatch import Launch

_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_


@torch.no_grad()
def sgd_step(parameters: Iterable[Tensor], lr: float | Tensor, max_norm: float) -> Tensor:
    """Clip the gradients' global norm, step against them, and drop them. Returns that norm.

    The parameters stay as they are if it is not finite.
    """
    parameters, rows, values = _gradients(parameters)
    if _gpu_kernels_serve(parameters + values, rows):
        rate = lr if isinstance(lr, Tensor) else values[0].new_full((), lr)
        norm = _clipped_step(values, parameters, rate.to(values[0]), max_norm)
        torch.autograd.graph.increment_version(parameters)
    elif _kernels_serve(parameters):
        norm = _norm(values)
        if math.isfinite(norm):
            scale = -float(lr) * min(1.0, max_norm / (float(norm) + _EPSILON))
            native.launch("add_scaled", norm.device, (parameters, values, rows, scale))
            torch.autograd.graph.increment_version(parameters)
    else:
        norm = _norm(values)
        finite, rate = norm.isfinite(), lr * _clip_factor(norm, max_norm)
        for parameter, index, value in zip(parameters, rows, values, strict=True):
            if index is not None:
                parameter.index_add_(0, index, torch.where(finite, value * -rate, 0))
            else:
                parameter.sub_(torch.where(finite, value * rate, 0))
    for parameter in parameters:
        parameter.grad = None
    return norm


@torch.no_grad()
def clip_gradients(parameters: Iterable[Tensor], max_norm: float) -> Tensor:
    """Scale the gradients in place to a global norm of at most `max_norm`. Returns the old norm."""
    _, rows, values = _gradients(parameters)
    if _gpu_kernels_serve(values, rows):
        return _clipped_step(values, [], None, max_norm)
    norm = _norm(values)
    if values and (not norm.is_cpu or not norm <= max_norm):
        torch._foreach_mul_(values, _clip_factor(norm, max_norm))
    return norm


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


def _gpu_kernels_serve(tensors: list[Tensor], rows: list[Tensor | None]) -> bool:
    return (
        bool(tensors)
        and not dispatch.uses_kernels(tensors[0])
        and dispatch.uses_kernels(tensors[0], cuda=True)
        and all(index is None for index in rows)
        and all(x.device == tensors[0].device for x in tensors)
        and all(x.dtype == torch.float32 and x.is_contiguous() and x.dim() < 4 for x in tensors)
    )


def _norm(values: list[Tensor]) -> Tensor:
    if not _kernels_serve(values):
        return torch.nn.utils.get_total_norm(values)
    squared = native.launch("squared_norm", values[0].device, (values,))
    return values[0].new_tensor(math.sqrt(squared))


def _clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    return (max_norm / (norm + _EPSILON)).clamp(max=1)


def _run_clipped_step(
    launch: Launch, grads: list[Tensor], parameters: list[Tensor], rate: Any, max_norm: float
) -> Tensor:
    norm = grads[0].new_empty(())
    launch("clipped_step", norm.device, (grads, parameters, rate, max_norm, _EPSILON, norm))
    return norm


_clipped_step = dispatch.define(
    "clipped_step(Tensor(a!)[] grads, Tensor(b!)[] parameters, Tensor? rate, float max_norm)"
    " -> Tensor",
    _run_clipped_step,
    cuda=True,
)
