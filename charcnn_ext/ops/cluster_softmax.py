"""A target's log-probability within its cluster: see csrc/cluster_softmax.h."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from charcnn_ext.ops import dispatch
from charcnn_ext.ops.dispatch import Launch, needs_grad, widen
from charcnn_ext.ops.recycling import Recycler

_weight_gradients = Recycler()


class Clusters(NamedTuple):
    weight: Tensor  # (words, dim), a cluster's rows together
    bias: Tensor  # (words)
    offsets: Tensor  # int64 (clusters + 1): cluster c owns rows offsets[c] to offsets[c + 1]
    largest: int  # rows in the largest cluster


def cluster_softmax(
    hidden: Tensor, clusters: Clusters, targets: Tensor, sparse: bool = False
) -> Tensor:
    """hidden (tokens, dim), int64 targets (tokens): rows of the weight, or -1 to give 0."""
    weight, bias, offsets, largest = clusters
    if not dispatch.uses_kernels(weight, cuda=True):
        return cluster_softmax_reference(hidden, clusters, targets, sparse)
    if not hidden.is_cpu:
        hidden = hidden.to(weight.dtype)
    wanted = [needs_grad(hidden), needs_grad(weight, bias)]
    tensors = widen(hidden), weight, bias
    return _forward(*tensors, offsets, targets, largest, wanted, sparse, dispatch.wants_bf16())[0]


def cluster_softmax_reference(
    hidden: Tensor, clusters: Clusters, targets: Tensor, sparse: bool = False
) -> Tensor:
    dtype = torch.promote_types(clusters.weight.dtype, torch.float32)
    cluster_ids = _cluster_ids(clusters.offsets, targets)
    # The empty sums keep every input in the graph when no token counts.
    inputs = (hidden,) if sparse else (hidden, clusters.weight, clusters.bias)
    log_probs = hidden.new_zeros(targets.shape, dtype=dtype) + sum(x[:0].sum() for x in inputs)
    for tokens, first_row, logits in logits_by_cluster(hidden, clusters, cluster_ids, sparse):
        losses = F.cross_entropy(logits.to(dtype), targets[tokens] - first_row, reduction="none")
        log_probs = log_probs.index_put((tokens,), -losses)
    return log_probs


def logits_by_cluster(
    hidden: Tensor, clusters: Clusters, cluster_ids: Tensor, sparse: bool = False
) -> Iterator[tuple[Tensor, int, Tensor]]:
    """For each cluster in use: its tokens, its first row, and those tokens' logits over it."""
    sorted_ids, order = cluster_ids.sort(stable=True)
    used, counts = sorted_ids.unique_consecutive(return_counts=True)
    rows = _rows_of(clusters.offsets, used[used >= 0])
    # One look-up for all the clusters, so that autograd builds one gradient and not one for each.
    weights = F.embedding(rows, clusters.weight, sparse=sparse)
    biases = clusters.bias.gather(0, rows, sparse_grad=sparse)
    offsets = clusters.offsets.tolist()
    groups = [
        (tokens, offsets[cluster], offsets[cluster + 1] - offsets[cluster])
        for cluster, tokens in zip(used.tolist(), order.split(counts.tolist()), strict=True)
        if cluster >= 0
    ]
    sizes = [size for _, _, size in groups]
    for (tokens, first_row, _), weight, bias in zip(
        groups, weights.split(sizes), biases.split(sizes), strict=True
    ):
        yield tokens, first_row, F.linear(hidden[tokens], weight, bias)


def _cluster_ids(offsets: Tensor, targets: Tensor) -> Tensor:
    return torch.searchsorted(offsets, targets.contiguous(), right=True) - 1


def _rows_of(offsets: Tensor, cluster_ids: Tensor) -> Tensor:
    """The rows of these clusters, one after another."""
    ends = offsets[cluster_ids + 1]
    sizes = ends - offsets[cluster_ids]
    shifts = (ends - sizes.cumsum(0)).repeat_interleave(sizes)
    return shifts + torch.arange(len(shifts), device=offsets.device)


def _run_forward(
    launch: Launch,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    offsets: Tensor,
    targets: Tensor,
    largest: int,
    wanted: list[bool],
    sparse: bool,
    bf16: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probabilities, then what the gradients of `hidden` and of the weights need."""
    tokens, dim = hidden.shape
    log_probs = hidden.new_empty(tokens, dtype=torch.promote_types(hidden.dtype, torch.float32))
    directions = log_probs.new_empty(tokens, dim if wanted[0] else 0)
    residuals = log_probs.new_zeros(tokens, largest if wanted[1] else 0)
    inputs = hidden.contiguous(), offsets.contiguous(), targets.contiguous()
    arguments = (
        (*inputs, residuals if wanted[1] else None),
        weight.contiguous(),
        bias.contiguous(),
        log_probs,
        directions if wanted[0] else None,
        largest,
    )
    launch("cluster_softmax_forward", hidden.device, arguments, bf16)
    return log_probs, directions, residuals


def _run_backward(
    launch: Launch,
    grad: Tensor,
    hidden: Tensor,
    offsets: Tensor,
    targets: Tensor,
    residuals: Tensor,
    rows: int,
    compact: bool,
    bf16: bool,
) -> tuple[Tensor, Tensor]:
    grads = _weight_gradients.empty((rows, hidden.shape[1]), hidden), hidden.new_empty(rows)
    softmax = tuple(tensor.contiguous() for tensor in (hidden, offsets, targets, residuals))
    arguments = (softmax, grad.contiguous(), compact, *grads)
    launch("cluster_softmax_backward", hidden.device, arguments, bf16)
    return grads


class ClusterSoftmaxFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        hidden, weight, _, offsets, targets, _, _, ctx.sparse, ctx.bf16 = arguments
        log_probs, directions, residuals = _forward(*arguments)
        ctx.save_for_backward(directions, hidden, offsets, targets, residuals)
        ctx.words, ctx.dtype = weight.shape[0], weight.dtype
        ctx.mark_non_differentiable(directions, residuals)
        ctx.set_materialize_grads(False)
        return log_probs, directions, residuals

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        dispatch.refuse_second_derivative()
        grads: list[Tensor | None] = [None] * 9
        if grad is None:
            return tuple(grads)
        directions, *saved = ctx.saved_tensors
        hidden, offsets, targets, _ = saved
        wants_hidden, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        if wants_hidden:
            grads[0] = (grad.unsqueeze(1) * directions).to(hidden.dtype)
        if (wants_weight or wants_bias) and ctx.sparse:
            rows = _rows_of(offsets, _cluster_ids(offsets, targets[targets >= 0]).unique())
            compact = _backward(grad, *saved, len(rows), True, ctx.bf16)
            grads[1:3] = [_sparse_rows(part.to(ctx.dtype), rows, ctx.words) for part in compact]
        elif wants_weight or wants_bias:
            grads[1:3] = _backward(grad, *saved, ctx.words, False, ctx.bf16)
        return tuple(grads)


def _sparse_rows(values: Tensor, rows: Tensor, words: int) -> Tensor:
    # Autograd adopts a sparse gradient without copying it only if nothing shares its indices.
    return torch.sparse_coo_tensor(
        rows.unsqueeze(0).clone(),
        values,
        (words, *values.shape[1:]),
        is_coalesced=True,
        check_invariants=False,
    )


_forward = dispatch.define(
    "cluster_softmax(Tensor hidden, Tensor weight, Tensor bias, Tensor offsets, Tensor targets,"
    " SymInt largest, bool[] wanted, bool sparse, bool bf16) -> (Tensor, Tensor, Tensor)",
    _run_forward,
    ClusterSoftmaxFunction.apply,
    cuda=True,
)
_backward = dispatch.define(
    "cluster_softmax_backward(Tensor grad, Tensor hidden, Tensor offsets, Tensor targets,"
    " Tensor residuals, SymInt rows, bool compact, bool bf16) -> (Tensor, Tensor)",
    _run_backward,
    cuda=True,
)
