"""Next words from a hierarchical softmax on the CPU, without computing the whole distribution."""

import numpy as np
import torch
from torch import Tensor

from charcnn_ext.inference.neural import Memory, NeuralModel, frozen
from charcnn_ext.inference.sampling import Sampler, check_k
from charcnn_ext.models.neural import LanguageModel
from charcnn_ext.nn import HierarchicalSoftmax
from charcnn_ext.text import UNK_ID


def _log_softmax(hidden: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """In NumPy, since a call to torch costs more than one cluster's product."""
    # Not `@`: on a large cluster BLAS starts threads, which compete with the kernels' own.
    logits = np.vecdot(weight, hidden) + bias
    logits -= logits.max()
    return logits - np.log(np.exp(logits).sum())


class ClusteredModel(NeuralModel):
    def __init__(self, network: LanguageModel) -> None:
        super().__init__(network)
        output = network.output
        assert isinstance(output, HierarchicalSoftmax)
        self._output, self._row_words = output, output.row_words.numpy()
        self._known_labels = self._labels(self.known)
        self._first = output.cluster_weight.numpy(), output.cluster_bias.numpy()
        self._unknown_cluster = int(output.clusters[UNK_ID])
        rows = self._row_words, output.weight.numpy(), output.bias.numpy()
        cuts = output.offsets[1:-1].numpy()
        self._second = list(zip(*(np.split(part, cuts) for part in rows), strict=True))

    def _labels(self, allowed: np.ndarray) -> Tensor:
        return torch.from_numpy(np.where(allowed[self._row_words], self._row_words, -1))

    @frozen
    def best_next(
        self, memory: Memory, k: int, allowed: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        check_k(k)
        labels = self._known_labels if allowed is self.known else self._labels(allowed)
        found = self._output.topk_among(memory[0][None], min(k, len(labels)), labels)
        log_probs, ids = (part.numpy()[0] for part in found)
        finite = np.isfinite(log_probs)
        return ids[finite], log_probs[finite]

    def draw_next(self, memory: Memory, sampler: Sampler, rng: np.random.Generator) -> int:
        if k := 1 if sampler.temperature == 0 else sampler.top_k:
            ids, log_probs = self.best_next(memory, k, self.known)
        elif sampler.temperature == sampler.top_p == 1:
            ids, log_probs = self._draw_cluster(memory[0].numpy(), sampler, rng)
        else:
            return super().draw_next(memory, sampler, rng)
        return int(ids[sampler.draw(log_probs, rng)])

    def _draw_cluster(
        self, hidden: np.ndarray, sampler: Sampler, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """The second level of a cluster that is drawn by its probability without `<unk>`."""
        first = _log_softmax(hidden, *self._first)
        _, others = self._second_level(hidden, self._unknown_cluster)
        first[self._unknown_cluster] += np.logaddexp.reduce(others)
        return self._second_level(hidden, sampler.draw(first, rng))

    def _second_level(self, hidden: np.ndarray, cluster: int) -> tuple[np.ndarray, np.ndarray]:
        """A cluster's words but `<unk>`, and their log-probabilities within it."""
        ids, weight, bias = self._second[cluster]
        known = self.known[ids]
        return ids[known], _log_softmax(hidden, weight, bias)[known]
