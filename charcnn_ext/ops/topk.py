"""The best words of a softmax, on the CPU: see csrc/topk.h.

It has no gradient. Its reference is `topk` of the whole distribution.
"""

from typing import Any

import torch
from torch import Tensor

from charcnn_ext.ops import dispatch
from charcnn_ext.ops.cluster_softmax import Clusters
from charcnn_ext.ops.dispatch import Launch, widen

Found = tuple[Tensor, Tensor]  # log-probabilities and labels, (tokens, k) each


def topk(hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor | None, k: int) -> Found:
    return _topk(widen(hidden), weight, widen(bias), labels, k, dispatch.wants_bf16())


def cluster_topk(
    hidden: Tensor, first: Tensor, clusters: Clusters, labels: Tensor, k: int
) -> Found:
    """`first` holds the clusters' own log-probabilities."""
    tensors = widen(hidden), clusters.weight, clusters.bias, labels
    return _cluster_topk(first, clusters.offsets, *tensors, k, dispatch.wants_bf16())


def _fields(hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor | None, k: int) -> tuple:
    values = hidden.new_empty(hidden.shape[0], k)
    inputs = (x if x is None else x.contiguous() for x in (hidden, weight, bias, labels))
    return *inputs, values, torch.empty_like(values, dtype=torch.int64)


def _run(launch: Launch, *arguments: Any) -> Found:
    fields = _fields(*arguments[:-1])
    launch("topk", fields[0].device, fields, arguments[-1])
    return fields[-2:]


def _run_on_clusters(launch: Launch, first: Tensor, offsets: Tensor, *arguments: Any) -> Found:
    fields = _fields(*arguments[:-1])
    levels = first.contiguous(), offsets.contiguous()
    launch("cluster_topk", first.device, (fields, *levels), arguments[-1])
    return fields[-2:]


_ARGUMENTS = "Tensor hidden, Tensor weight, Tensor bias, Tensor? labels, SymInt k, bool bf16"
_topk = dispatch.define(f"topk({_ARGUMENTS}) -> (Tensor, Tensor)", _run)
_cluster_topk = dispatch.define(
    f"cluster_topk(Tensor first, Tensor offsets, {_ARGUMENTS}) -> (Tensor, Tensor)",
    _run_on_clusters,
)
