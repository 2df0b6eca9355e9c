from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from charcnn_ext.nn import assignment
from charcnn_ext.nn.output_layer import OutputLayer, SoftmaxOutput
from charcnn_ext.ops.checks import is_symbolic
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
    _indexed: tuple[Tensor | None, int]  # the `clusters` that those follow, and its version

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
            self._assignment = assignment.assign(num_classes, num_clusters, counts, clusters)
        self.num_clusters = int(self._assignment.max()) + 1
        self.cluster_weight = nn.Parameter(self.weight.new_empty(self.num_clusters, in_features))
        self.cluster_bias = nn.Parameter(self.weight.new_empty(self.num_clusters))
        self.reset_parameters()
        if self.weight.is_meta:  # Accelerate puts only parameters there, and loads no index
            self._set_clusters(torch.empty(0, device=device).device)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._set_clusters()

    @torch.inference_mode(False)  # such tensors count no writes, and serve no backward pass
    def _set_clusters(self, device: torch.device | None = None) -> None:
        """Make the buffers agree with `_assignment`."""
        device = device or next(self.parameters()).device  # a pruned `weight` may lag behind
        old = self._buffers.get("clusters")  # which a loader may hold, to write into it again
        if old is None or old.device != device or old.is_inference() or not self._is_assigned(old):
            self.register_buffer("clusters", self._assignment.to(device, copy=True))
        sizes = self._assignment.bincount()
        self.largest_cluster = int(sizes.max())
        row_words = self._assignment.argsort(stable=True)
        offsets = nn.functional.pad(sizes.cumsum(0), (1, 0))
        index = {"word_rows": row_words.argsort(), "row_words": row_words, "offsets": offsets}
        for name, values in index.items():
            self.register_buffer(name, values.to(device), persistent=False)
        self._mark_indexed()

    def _follow_clusters(self) -> None:
        """Many loaders bypass `load_state_dict`: they replace `clusters`, or write into it."""
        if not torch.compiler.is_compiling() and self._is_untouched():
            return
        clusters = self.clusters
        if is_symbolic(clusters):  # a graph can only refuse them
            self._assert_indexed()
        elif self._is_assigned(clusters) and clusters is self._indexed[0]:  # as DDP writes them
            self._mark_indexed()
        else:
            self._indexed = None, 0  # first, or another thread could take the branch above
            self._assignment = assignment.checked(clusters, self.num_classes, self.num_clusters)
            self._set_clusters(clusters.device)

    def _mark_indexed(self) -> None:
        self._indexed = self.clusters, self.clusters._version

    def _is_untouched(self) -> bool:
        clusters, version = self._indexed
        present = self._buffers["clusters"]  # much faster than the attribute
        return clusters is not None and clusters is present and version == clusters._version

    def _is_assigned(self, clusters: Tensor) -> bool:
        readable = clusters.dtype == torch.int64 and not is_symbolic(clusters)
        return readable and torch.equal(clusters.to(self._assignment.device), self._assignment)

    def _assert_indexed(self) -> None:
        """On about a thousand words, since all of them would take longer than a short call."""
        step = self.num_classes // 1000 + 1
        rows, clusters = self.word_rows[::step], self.clusters[::step]
        inside = (self.offsets[clusters] <= rows) & (rows < self.offsets[clusters + 1])
        in_vmap = torch._C._are_functorch_transforms_active()  # where `all` leaves the batches
        torch._assert_async(
            torch._is_all_true(inside) if in_vmap else inside.all(),
            "HierarchicalSoftmax: its clusters were changed without load_state_dict. "
            "Call module.load_state_dict(module.state_dict()) first",
        )

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        """Index a moved module now, so that its first call need not wait for the device."""
        before = self.clusters
        super()._apply(fn, recurse)
        if self.clusters is not before and self._is_assigned(before):
            self._set_clusters(self.clusters.device)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_indexed": self._is_untouched()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._indexed = None, 0
        if state.get("_indexed") and not self.clusters.is_inference():
            self._mark_indexed()
        if "row_words" not in self._buffers:  # pickled before 0.4.2
            self.register_buffer("row_words", self.word_rows.argsort(), persistent=False)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        saved = state_dict.get(prefix + "clusters")
        if saved is not None and not saved.is_meta:
            self._assignment = assignment.checked(saved, self.num_classes, self.num_clusters)
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._set_clusters()

    def _rows(self, hidden: Tensor) -> Tensor:
        self._follow_clusters()  # every method passes here before it reads the index
        return super()._rows(hidden)

    def _in_one_call(self, hidden: Tensor, target: Tensor) -> SoftmaxOutput | None:
        """On the CPU, without gradients."""
        tensors = self.cluster_weight, self.cluster_bias, self.weight, self.bias
        if not uses_kernels(hidden) or needs_grad(hidden, *tensors):
            return None
        rows, targets = self._flat(hidden, target)
        cluster_weight, cluster_bias, weight, bias = tensors
        levels = cluster_weight, widen(cluster_bias), weight, bias
        buffers = self._buffers
        layout = buffers["offsets"], buffers["word_rows"], buffers["clusters"]
        output, loss = hierarchical_softmax(
            widen(rows), targets, *levels, *layout, self.ignore_index, wants_bf16()
        )
        return SoftmaxOutput(output if target.dim() == 1 else output.view(target.shape), loss)

    def _second_level(self) -> Clusters:
        return Clusters(self.weight, self.bias, self.offsets, self.largest_cluster)

    def _target_log_prob(self, rows: Tensor, targets: Tensor, ignored: Tensor) -> Tensor:
        cluster_ids = self.clusters.index_select(0, targets).masked_fill_(ignored, -1)
        word_rows = self.word_rows.index_select(0, targets).masked_fill_(ignored, -1)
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
