"""The best words of a hierarchical softmax, on the CPU: see csrc/cluster_topk.h.

It has no gradient. Its reference is `topk` of the whole distribution.
"""

from torch import Tensor

from charcnn_ext.ops import dispatch
from charcnn_ext.ops.cluster_softmax import Clusters
from charcnn_ext.ops.dispatch import Launch, widen


def cluster_topk(
    hidden: Tensor, first: Tensor, clusters: Clusters, labels: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """Log-probabilities and labels, (tokens, k) each. `first` holds the clusters' own."""
    tensors = widen(hidden), first, clusters.weight, widen(clusters.bias)
    return _topk(*tensors, clusters.offsets, labels, k, dispatch.wants_bf16())


def _run(
    launch: Launch,
    hidden: Tensor,
    first: Tensor,
    weight: Tensor,
    bias: Tensor,
    offsets: Tensor,
    labels: Tensor,
    k: int,
    bf16: bool,
) -> tuple[Tensor, Tensor]:
    results = hidden.new_empty(hidden.shape[0], k), labels.new_empty(hidden.shape[0], k)
    inputs = (x.contiguous() for x in (hidden, first, weight, bias, offsets, labels))
    launch("cluster_topk", hidden.device, (*inputs, *results), bf16)
    return results


_topk = dispatch.define(
    "cluster_topk(Tensor hidden, Tensor first, Tensor weight, Tensor bias, Tensor offsets,"
    " Tensor labels, SymInt k, bool bf16) -> (Tensor, Tensor)",
    _run,
)
