import torch
from torch import Tensor

from charcnn_ext.nn.altered import refresh_weights
from charcnn_ext.nn.output_layer import OutputLayer
from charcnn_ext.ops.dispatch import narrow, needs_grad, uses_kernels
from charcnn_ext.ops.draw import draw
from charcnn_ext.ops.full_softmax import full_softmax, full_softmax_nll
from charcnn_ext.ops.linear import linear, wide_linear
from charcnn_ext.ops.topk import topk


class FullSoftmax(OutputLayer):
    """A linear map and a softmax over all the classes, called like HierarchicalSoftmax.

    On the CPU, `nll`, and `target_log_prob` without gradients, never hold tokens x classes.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        ignore_index: int = -100,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, num_classes, ignore_index, device, dtype)
        self.reset_parameters()

    def _nll(self, hidden: Tensor, target: Tensor, scale: float, mask: Tensor | None) -> Tensor:
        refresh_weights(self)
        rows, targets, ignored = self._checked(hidden, target)
        targets = targets.masked_fill(ignored, -1)
        mask = None if mask is None else mask.reshape(rows.shape)
        return full_softmax_nll(rows, self.weight, self.bias, targets, scale, mask)

    def _target_log_prob(self, rows: Tensor, targets: Tensor, ignored: Tensor) -> Tensor:
        return full_softmax(rows, self.weight, self.bias, targets.masked_fill(ignored, -1))

    def _log_prob(self, rows: Tensor) -> Tensor:
        return linear(rows, self.weight, self.bias).log_softmax(1)

    def _topk(self, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
        weight, bias = self.weight, self.bias
        few = 32 * k <= self.num_classes  # torch sorts many words as fast
        if few and uses_kernels(weight) and not needs_grad(rows, weight, bias):
            values, indices = topk(rows, weight, bias, None, k)
            return narrow(values, weight.dtype), indices
        # By the logits: in half precision, log-probabilities that differ are often rounded to one.
        logits = wide_linear(rows, weight, bias)
        indices = logits.topk(k).indices
        return narrow(logits, weight.dtype).log_softmax(1).gather(1, indices), indices

    def topk_among(self, rows: Tensor, k: int, labels: Tensor) -> tuple[Tensor, Tensor]:
        return topk(rows, self.weight, self.bias, labels, k)

    def _predict(self, rows: Tensor) -> Tensor:
        return wide_linear(rows, self.weight, self.bias).max(1).indices  # faster than argmax

    def _sample(self, rows: Tensor, generator: torch.Generator | None) -> Tensor:
        logits = (wide_linear(chunk, self.weight, self.bias) for chunk in self._chunks(rows))
        return torch.cat([draw(chunk, generator) for chunk in logits])
