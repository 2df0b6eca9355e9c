"""A hierarchical softmax's whole distribution from its logits: see csrc/cluster_distribution.h."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from charcnn_ext.ops import dispatch
from charcnn_ext.ops.dispatch import Launch


class Layout(NamedTuple):
    """Where the words lie, all int64. The kernels go by row, and the reference by word."""

    offsets: Tensor  # cluster -> its first row, then the number of rows
    row_words: Tensor  # row -> word
    word_rows: Tensor  # word -> row
    clusters: Tensor  # word -> cluster


def cluster_distribution(first: Tensor, logits: Tensor, layout: Layout) -> Tensor:
    """Each word's log-probability, from the clusters' (`first`) and the logits of the rows."""
    if not dispatch.uses_kernels(logits):
        return cluster_distribution_reference(first, logits, layout)
    return _forward(first, logits, layout.offsets, layout.row_words)


def cluster_distribution_reference(first: Tensor, logits: Tensor, layout: Layout) -> Tensor:
    logits = logits.gather(1, layout.word_rows.expand_as(logits))
    clusters = layout.clusters.expand_as(logits)
    peaks = torch.full_like(first, -torch.inf)
    peaks = peaks.scatter_reduce(1, clusters, logits.detach(), "amax")
    logits = logits - peaks.gather(1, clusters)
    sums = torch.zeros_like(first).scatter_add(1, clusters, logits.exp())
    return logits + (first - sums.log()).gather(1, clusters)


def _run_forward(launch: Launch, first: Tensor, *second: Tensor) -> Tensor:
    log_probs = first.new_empty(second[0].shape)
    arguments = tuple(x.contiguous() for x in second), first.contiguous(), log_probs
    launch("cluster_distribution_forward", first.device, arguments)
    return log_probs


def _run_backward(launch: Launch, grad: Tensor, *second: Tensor) -> tuple[Tensor, Tensor]:
    grads = grad.new_empty(grad.shape[0], second[1].shape[0] - 1), grad.new_empty(grad.shape)
    arguments = tuple(x.contiguous() for x in second), grad.contiguous(), *grads
    launch("cluster_distribution_backward", grad.device, arguments)
    return grads


class ClusterDistributionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, *second: Tensor) -> Tensor:
        ctx.save_for_backward(*second)
        return _forward(first, *second)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dispatch.refuse_second_derivative()
        return *_backward(grad, *ctx.saved_tensors), None, None


_SECOND = "Tensor logits, Tensor offsets, Tensor row_words"
_forward = dispatch.define(
    f"cluster_distribution(Tensor first, {_SECOND}) -> Tensor",
    _run_forward,
    ClusterDistributionFunction.apply,
)
_backward = dispatch.define(
    f"cluster_distribution_backward(Tensor grad, {_SECOND}) -> (Tensor, Tensor)", _run_backward
)
