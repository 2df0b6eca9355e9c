"""Both levels and the loss in one call: see csrc/hierarchical_softmax.h.

It has no gradient. The reference is that of `full_softmax` plus that of `cluster_softmax`.
"""

from typing import Any

from torch import Tensor

from charcnn_ext.ops import dispatch
from charcnn_ext.ops.dispatch import Launch


def _run(launch: Launch, hidden: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """The targets' log-probabilities, and the loss."""
    *tensors, ignore_index, bf16 = rest
    results = hidden.new_empty(hidden.shape[0]), hidden.new_empty(())
    inputs = [tensor.contiguous() for tensor in (hidden, *tensors)]
    launch("hierarchical_softmax", hidden.device, (*inputs, ignore_index, *results), bf16)
    return results


hierarchical_softmax = dispatch.define(
    "hierarchical_softmax(Tensor hidden, Tensor targets, Tensor cluster_weight,"
    " Tensor cluster_bias, Tensor weight, Tensor bias, Tensor offsets, Tensor word_rows,"
    " Tensor clusters, int ignore_index, bool bf16) -> (Tensor, Tensor)",
    _run,
)
