"""Targets' log-probabilities from padded half-precision logits: see csrc/cross_entropy.h."""

from typing import Any

import torch
from torch import Tensor

from charcnn_ext.ops import dispatch
from charcnn_ext.ops.dispatch import Launch


def target_log_probs(logits: Tensor, classes: int, targets: Tensor) -> Tensor:
    """float32 (tokens), over the first `classes` columns; 0 where the target is -1."""
    return _forward(logits, classes, targets)[0]


def _run_forward(
    launch: Launch, logits: Tensor, classes: int, targets: Tensor
) -> tuple[Tensor, Tensor]:
    log_probs, log_sums = (logits.new_empty(targets.shape, dtype=torch.float32) for _ in range(2))
    loss = logits.contiguous(), classes, targets.contiguous(), log_sums
    launch("cross_entropy_forward", logits.device, (loss, log_probs))
    return log_probs, log_sums


def _run_backward(
    launch: Launch, grad: Tensor, logits: Tensor, targets: Tensor, log_sums: Tensor, classes: int
) -> Tensor:
    grad_logits = logits.new_empty(logits.shape)
    loss = logits.contiguous(), classes, targets.contiguous(), log_sums
    launch("cross_entropy_backward", logits.device, (loss, grad.contiguous(), grad_logits))
    return grad_logits


class CrossEntropyFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, classes: int, targets: Tensor) -> tuple[Tensor, Tensor]:
        log_probs, log_sums = _forward(logits, classes, targets)
        ctx.save_for_backward(logits, targets, log_sums)
        ctx.classes = classes
        ctx.mark_non_differentiable(log_sums)
        ctx.set_materialize_grads(False)
        return log_probs, log_sums

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        dispatch.refuse_second_derivative()
        if grad is None:
            return None, None, None
        return _backward(grad, *ctx.saved_tensors, ctx.classes), None, None


_forward = dispatch.define(
    "cross_entropy(Tensor logits, SymInt classes, Tensor targets) -> (Tensor, Tensor)",
    _run_forward,
    CrossEntropyFunction.apply,
    cuda=True,
)
_backward = dispatch.define(
    "cross_entropy_backward(Tensor grad, Tensor logits, Tensor targets, Tensor log_sums,"
    " SymInt classes) -> Tensor",
    _run_backward,
    cuda=True,
)
