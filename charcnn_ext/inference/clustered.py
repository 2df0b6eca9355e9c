"""Drawing from a hierarchical softmax on the CPU, without computing the whole distribution."""

import numpy as np

from charcnn_ext.inference.neural import Memory, NeuralModel
from charcnn_ext.inference.sampling import Sampler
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
        self._first = output.cluster_weight.numpy(), output.cluster_bias.numpy()
        self._unknown_cluster = int(output.clusters[UNK_ID])
        rows = self._row_words, output.weight.numpy(), output.bias.numpy()
        cuts = output.offsets[1:-1].numpy()
        self._second = list(zip(*(np.split(part, cuts) for part in rows), strict=True))

    def draw_next(self, memory: Memory, sampler: Sampler, rng: np.random.Generator) -> int:
        if sampler.top_k or not sampler.temperature == sampler.top_p == 1:
            return super().draw_next(memory, sampler, rng)
        ids, log_probs = self._draw_cluster(memory[0].numpy(), sampler, rng)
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
