"""Drawing from a softmax: see csrc/draw.h. The reference is torch.multinomial."""

import torch
from torch import Generator, Tensor

from charcnn_ext.ops import dispatch
from charcnn_ext.ops.cluster_softmax import Clusters, logits_by_cluster
from charcnn_ext.ops.dispatch import Launch, widen


def draw(logits: Tensor, generator: Generator | None) -> Tensor:
    """One column for each row of logits."""
    if not dispatch.uses_kernels(logits):
        return torch.multinomial(logits.float().softmax(1), 1, generator=generator).squeeze(1)
    return _draw(_uniforms(logits, generator), widen(logits))


def cluster_draw(
    hidden: Tensor, clusters: Clusters, cluster_ids: Tensor, generator: Generator | None
) -> Tensor:
    """For each token, one of its cluster's rows of the weight."""
    weight, bias, offsets, _ = clusters
    if dispatch.uses_kernels(weight):
        inputs = widen(hidden), cluster_ids, weight, bias, offsets
        return _cluster_draw(_uniforms(hidden, generator), *inputs, dispatch.wants_bf16())
    rows = torch.empty_like(cluster_ids)
    for tokens, first_row, logits in logits_by_cluster(hidden, clusters, cluster_ids):
        rows[tokens] = first_row + draw(logits, generator)
    return rows


def _uniforms(rows: Tensor, generator: Generator | None) -> Tensor:
    return rows.new_empty(rows.shape[0], dtype=torch.float64).uniform_(generator=generator)


def _run(launch: Launch, kernel: str, uniforms: Tensor, *inputs: Tensor, bf16: bool) -> Tensor:
    words = torch.empty_like(uniforms, dtype=torch.int64)
    launch(kernel, words.device, ((uniforms, words), *(x.contiguous() for x in inputs)), bf16)
    return words


_draw = dispatch.define(
    "draw(Tensor uniforms, Tensor logits) -> Tensor",
    lambda launch, *tensors: _run(launch, "draw", *tensors, bf16=False),
)
_cluster_draw = dispatch.define(
    "cluster_draw(Tensor uniforms, Tensor hidden, Tensor clusters, Tensor weight, Tensor bias,"
    " Tensor offsets, bool bf16) -> Tensor",
    lambda launch, *rest: _run(launch, "cluster_draw", *rest[:-1], bf16=rest[-1]),
)
