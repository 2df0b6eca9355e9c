"""Linear map, log-softmax and loss without tokens x vocabulary: see csrc/full_softmax.h.

`hidden` is (tokens, dim), and `targets` is int64 (tokens), with -1 for a token to ignore.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from charcnn_ext.ops import dispatch
from charcnn_ext.ops.cross_entropy import target_log_probs
from charcnn_ext.ops.dispatch import Launch, needs_grad, widen
from charcnn_ext.ops.linear import wide_linear
from charcnn_ext.ops.padded import padded_product


def full_softmax_nll(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    targets: Tensor,
    scale: float = 1.0,
    mask: Tensor | None = None,
) -> Tensor:
    """`scale` times the summed negative log-likelihood.

    If `hidden` is the product of something and a dropout `mask`, giving that saves work. The
    gradient is then right for that something, but may be 0 for the dropped part of `hidden`.
    """
    if not dispatch.uses_kernels(weight):
        return full_softmax_by_logits(hidden, weight, bias, targets).sum() * -scale
    tensors = widen(hidden), weight, widen(bias)
    wanted = [needs_grad(tensor) for tensor in tensors]
    return _full_softmax(*tensors, targets, mask, scale, wanted, dispatch.wants_bf16())[0]


def full_softmax(hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    """Each target's log-probability. The kernel differentiates only their sum."""
    if not dispatch.uses_kernels(weight) or needs_grad(hidden, weight, bias):
        return full_softmax_by_logits(hidden, weight, bias, targets)
    tensors = widen(hidden), weight, widen(bias)
    return _full_softmax(*tensors, targets, None, 1.0, [False] * 3, dispatch.wants_bf16())[1]


def full_softmax_by_logits(hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    """`full_softmax` through all the logits at once."""
    if not dispatch.uses_half_kernels(weight):
        return full_softmax_reference(hidden, weight, bias, targets)
    return target_log_probs(padded_product(hidden, weight, bias), weight.shape[0], targets)


def full_softmax_reference(hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    logits = wide_linear(hidden, weight, bias)
    return -F.cross_entropy(logits, targets, ignore_index=-1, reduction="none")


def _run(
    launch: Launch,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    targets: Tensor,
    mask: Tensor | None,
    scale: float,
    wanted: list[bool],
    bf16: bool,
) -> tuple[Tensor, ...]:
    """The loss, the log-probabilities, and the loss's three gradients (empty if not wanted)."""
    inputs = hidden.contiguous(), weight.contiguous(), bias.contiguous()
    log_probs = hidden.new_empty(targets.shape)
    grads = [
        hidden.new_empty(x.shape if want else 0) for x, want in zip(inputs, wanted, strict=True)
    ]
    given = [grad if want else None for grad, want in zip(grads, wanted, strict=True)]
    mask = None if mask is None else mask.contiguous()
    arguments = (*inputs, targets.contiguous(), mask, log_probs, scale, *given)
    launch("full_softmax", hidden.device, arguments, bf16)
    return log_probs.sum() * -scale, log_probs, *grads


class FullSoftmaxFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        loss, log_probs, *grads = _full_softmax(*arguments)
        ctx.save_for_backward(*grads)
        ctx.mark_non_differentiable(log_probs, *grads)
        ctx.set_materialize_grads(False)
        return loss, log_probs, *grads

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        dispatch.refuse_second_derivative()
        if grad is None:
            return (None,) * 8
        # After a plain loss.backward() the saved gradients are the answer as they stand.
        as_saved = type(grad) is Tensor and grad.item() == 1
        grads = [
            None if not want else saved if as_saved else saved * grad
            for saved, want in zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
        ]
        return *grads, None, None, None, None, None


_full_softmax = dispatch.define(
    "full_softmax(Tensor hidden, Tensor weight, Tensor bias, Tensor targets, Tensor? mask,"
    " float scale, bool[] wanted, bool bf16) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run,
    FullSoftmaxFunction.apply,
)
