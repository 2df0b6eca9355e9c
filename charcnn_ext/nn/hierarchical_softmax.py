import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from charcnn_ext.nn.output_layer import OutputLayer, SoftmaxOutput
from charcnn_ext.ops.checks import check_integers, check_range
from charcnn_ext.ops.cluster_distribution import Layout, cluster_distribution
from charcnn_ext.ops.cluster_softmax import Clusters, cluster_softmax
from charcnn_ext.ops.dispatch import needs_grad, uses_kernels, wants_bf16, widen
from charcnn_ext.ops.draw import cluster_draw, draw
from charcnn_ext.ops.full_softmax import full_softmax_by_logits
from charcnn_ext.ops.hierarchical_softmax import hierarchical_softmax
from charcnn_ext.ops.linear import wide_linear
from charcnn_ext.ops.topk import cluster_topk


class HierarchicalSoftmax(OutputLayer):
    """A softmax in two levels: P(word) = P(its cluster) * P(word | its cluster).

    Called like nn.AdaptiveLogSoftmaxWithLoss: `module(hidden, target)` gives (output, loss).
    `weight` and `bias` hold the words sorted by cluster, and by id within one; `clusters`, each
    word's cluster, is saved with them.

    Args:
        num_clusters: ceil(sqrt(num_classes)) unless given. The clusters are of equal size and
            random, unless `counts` or `clusters` is given.
        counts: each word's frequency. Words of like frequency then share a cluster, and the
            frequent words' clusters are small, which is faster.
        clusters: each word's cluster; sizes may differ.
        sparse: as in nn.Embedding, the gradients of `weight` and `bias` hold only the rows that
            the batch touched.
    """

    clusters: Tensor  # word -> cluster
    word_rows: Tensor  # word -> row of the weight
    row_words: Tensor  # its inverse
    offsets: Tensor  # cluster -> its first row

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        num_clusters: int | None = None,
        ignore_index: int = -100,
        counts: Sequence[float] | Tensor | None = None,
        clusters: Sequence[int] | Tensor | None = None,
        sparse: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, num_classes, ignore_index, device, dtype)
        self.sparse = sparse
        with torch.device("cpu"):
            self._assignment = _assign(num_classes, num_clusters, counts, clusters)
        self.num_clusters = int(self._assignment.max()) + 1
        self.cluster_weight = nn.Parameter(self.weight.new_empty(self.num_clusters, in_features))
        self.cluster_bias = nn.Parameter(self.weight.new_empty(self.num_clusters))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._index_clusters()

    def _index_clusters(self) -> None:
        sizes = self._assignment.bincount()
        self.largest_cluster = int(sizes.max())
        device = next(self.parameters()).device  # a pruned `weight` moves only at the next call
        self.register_buffer("clusters", self._assignment.to(device, copy=True))
        row_words = self._assignment.argsort(stable=True)
        self.register_buffer("word_rows", row_words.argsort().to(device), persistent=False)
        self.register_buffer("row_words", row_words.to(device), persistent=False)
        offsets = nn.functional.pad(sizes.cumsum(0), (1, 0))
        self.register_buffer("offsets", offsets.to(device), persistent=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "row_words" not in self._buffers:  # pickled before 0.4.2
            self.register_buffer("row_words", self.word_rows.argsort(), persistent=False)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        saved = state_dict.get(prefix + "clusters")
        if saved is not None and not saved.is_meta:
            assignment = _per_word(saved, "clusters", self.num_classes)
            check_integers(assignment, "clusters")
            check_range(assignment, "cluster", self.num_clusters)
            if (used := len(assignment.unique())) != self.num_clusters:
                raise ValueError(f"clusters: expected {self.num_clusters} in use, received {used}")
            self._assignment = assignment.to(torch.int64, copy=True)
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._index_clusters()

    def _in_one_call(self, hidden: Tensor, target: Tensor) -> SoftmaxOutput | None:
        """On the CPU, without gradients."""
        tensors = self.cluster_weight, self.cluster_bias, self.weight, self.bias
        if not uses_kernels(hidden) or needs_grad(hidden, *tensors):
            return None
        rows, targets = self._flat(hidden, target)
        cluster_weight, cluster_bias, weight, bias = tensors
        levels = cluster_weight, widen(cluster_bias), weight, bias
        layout = self.offsets, self.word_rows, self.clusters
        output, loss = hierarchical_softmax(
            widen(rows), targets, *levels, *layout, self.ignore_index, wants_bf16()
        )
        return SoftmaxOutput(output if target.dim() == 1 else output.view(target.shape), loss)

    def _second_level(self) -> Clusters:
        return Clusters(self.weight, self.bias, self.offsets, self.largest_cluster)

    def _target_log_prob(self, rows: Tensor, targets: Tensor, ignored: Tensor) -> Tensor:
        cluster_ids = self.clusters.index_select(0, targets).masked_fill(ignored, -1)
        word_rows = self.word_rows.index_select(0, targets).masked_fill(ignored, -1)
        first = full_softmax_by_logits(rows, self.cluster_weight, self.cluster_bias, cluster_ids)
        return first + cluster_softmax(rows, self._second_level(), word_rows, self.sparse)

    def _first_level(self, rows: Tensor) -> Tensor:
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        return wide_linear(rows, self.cluster_weight, self.cluster_bias).log_softmax(1, dtype=dtype)

    def _log_prob(self, rows: Tensor) -> Tensor:
        first = self._first_level(rows)
        logits = wide_linear(rows, self.weight, self.bias).to(first.dtype)
        layout = Layout(self.offsets, self.row_words, self.word_rows, self.clusters)
        return cluster_distribution(first, logits, layout)

    def _topk(self, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
        if not uses_kernels(self.weight):
            return super()._topk(rows, k)
        if not needs_grad(rows, *self.parameters()):
            return self.topk_among(rows, k, self.row_words)
        if 4 * k * self.largest_cluster > self.num_classes:  # the whole distribution is as cheap
            return super()._topk(rows, k)
        return self._topk_with_gradients(rows, k)

    def _topk_with_gradients(self, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Search without gradients, then score the words that were found as targets."""
        first_level, clusters = self._first_level(rows), self._second_level()
        with torch.no_grad():
            words = cluster_topk(rows, first_level, clusters, self.row_words, k)[1]
        first = first_level.gather(1, self.clusters[words])
        word_rows = self.word_rows[words].flatten()
        second = cluster_softmax(rows.repeat_interleave(k, 0), clusters, word_rows)
        # The search's sums can differ from these in the last bit.
        values, order = (first + second.view_as(first)).sort(descending=True, stable=True)
        return values, words.gather(1, order)

    def topk_among(self, rows: Tensor, k: int, labels: Tensor) -> tuple[Tensor, Tensor]:
        return cluster_topk(rows, self._first_level(rows), self._second_level(), labels, k)

    def _sample(self, rows: Tensor, generator: torch.Generator | None) -> Tensor:
        cluster_ids = draw(wide_linear(rows, self.cluster_weight, self.cluster_bias), generator)
        word_rows = cluster_draw(rows, self._second_level(), cluster_ids, generator)
        return self.row_words.index_select(0, word_rows)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, num_clusters={self.num_clusters}, sparse={self.sparse}"


def _per_word(values: Any, name: str, num_classes: int) -> Tensor:
    tensor = torch.as_tensor(values, device="cpu")
    if tensor.shape != (num_classes,):
        raise ValueError(f"{name}: expected shape ({num_classes},), received {tuple(tensor.shape)}")
    return tensor


def _assign(num_classes: int, num_clusters: int | None, counts: Any, clusters: Any) -> Tensor:
    """Each word's cluster, numbered from 0 with none empty."""
    if clusters is not None:
        if counts is not None:
            raise ValueError("expected counts or clusters, received both")
        given = _per_word(clusters, "clusters", num_classes)
        check_integers(given, "clusters")
        if given.min() < 0:
            raise ValueError(f"clusters: expected at least 0, received {int(given.min())}")
        labels, assignment = given.unique(return_inverse=True)
        if num_clusters not in (None, len(labels)):
            raise ValueError(f"clusters: expected {num_clusters} in use, received {len(labels)}")
        return assignment

    if num_clusters is None:
        num_clusters = math.isqrt(num_classes - 1) + 1
    if not 1 <= num_clusters <= num_classes:
        raise ValueError(f"num_clusters: expected 1 to {num_classes}, received {num_clusters}")
    if counts is None:
        return torch.randperm(num_classes) * num_clusters // num_classes
    frequencies = _per_word(counts, "counts", num_classes).double()
    if not (frequencies.min() >= 0 and frequencies.isfinite().all()):
        received = float(frequencies.min() if frequencies.min() < 0 else frequencies.max())
        raise ValueError(f"counts: expected finite numbers of at least 0, received {received}")
    return _by_frequency(frequencies, num_clusters)


def _by_frequency(frequencies: Tensor, num_clusters: int) -> Tensor:
    """Runs of the words by frequency, each with an equal sum of share of text and share of words.

    By words alone, the first cluster is so probable that SGD oscillates on it. By text alone, the
    last clusters are so large that a batch reads most of the weight.
    """
    frequencies, order = frequencies.sort(descending=True, stable=True)
    masses, ranks = frequencies + (frequencies.mean() or 1), torch.arange(len(order))
    clusters = ((masses.cumsum(0) - masses) / masses.sum() * num_clusters).long()
    clusters = clusters.maximum(ranks * num_clusters // len(order))  # against rounding
    clusters = (clusters - ranks).cummin(0).values + ranks  # a heavy word must not skip a cluster
    return clusters[order.argsort()]
