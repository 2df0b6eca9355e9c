"""Next words from a hierarchical softmax, without computing the whole distribution."""

import numpy as np

from charcnn_ext.inference.neural import Memory, NeuralModel
from charcnn_ext.inference.sampling import Sampler, best
from charcnn_ext.models.neural import LanguageModel
from charcnn_ext.nn import HierarchicalSoftmax
from charcnn_ext.text import UNK_ID

FIRST_CLUSTERS, GROWTH = 8, 4  # the clusters in a search's first round, and the factor after each


def _log_softmaxes(hidden: np.ndarray, layers: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """The log-softmax under each weight and bias, one after another."""
    # Not `@`: on a large cluster BLAS starts threads, which compete with the kernels' own.
    logits = [np.vecdot(weight, hidden) + bias for weight, bias in layers]
    sizes = np.array([len(part) for part in logits])
    starts, flat = sizes.cumsum() - sizes, np.concatenate(logits)
    flat -= np.maximum.reduceat(flat, starts).repeat(sizes)
    return flat - np.log(np.add.reduceat(np.exp(flat), starts)).repeat(sizes)


class ClusteredModel(NeuralModel):
    """For the CPU, and in NumPy: a call to torch costs more than one cluster's product."""

    def __init__(self, network: LanguageModel) -> None:
        super().__init__(network)
        output = network.output
        assert isinstance(output, HierarchicalSoftmax)
        self._first = output.cluster_weight.numpy(), output.cluster_bias.numpy()
        self._clusters = output.clusters.numpy()
        self._row_words = output.word_rows.argsort().numpy()
        self._first_rows = output.offsets[:-1].numpy()
        weights, biases, self._members = (
            np.split(rows, self._first_rows[1:])
            for rows in (output.weight.numpy(), output.bias.numpy(), self._row_words)
        )
        self._second = list(zip(weights, biases, strict=True))

    def _second_level(
        self, hidden: np.ndarray, clusters: list[int], allowed: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The allowed words of these clusters, and their log-probabilities within them."""
        ids = np.concatenate([self._members[c] for c in clusters])
        log_probs = _log_softmaxes(hidden, [self._second[c] for c in clusters])
        wanted = allowed[ids]
        return ids[wanted], log_probs[wanted]

    def best_next(
        self, memory: Memory, k: int, allowed: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """No word is more probable than its cluster, so a cluster below the kth word is skipped."""
        hidden = memory[0].numpy()
        first = _log_softmaxes(hidden, [self._first])
        waiting = np.flatnonzero(np.logical_or.reduceat(allowed[self._row_words], self._first_rows))
        waiting, count = waiting[np.argsort(-first[waiting])], FIRST_CLUSTERS
        ids, log_probs = waiting[:0], first[:0]
        while len(waiting):
            more, within = self._second_level(hidden, waiting[:count].tolist(), allowed)
            ids = np.append(ids, more)
            log_probs = np.append(log_probs, first[self._clusters[more]] + within)
            waiting, count = waiting[count:], count * GROWTH
            if 0 < k <= len(ids):
                kth = np.partition(log_probs, -k)[-k]
                kept = log_probs >= kth
                ids, log_probs, waiting = ids[kept], log_probs[kept], waiting[first[waiting] >= kth]
        order = ids.argsort()  # so that ties go to the lower id
        order = order[best(log_probs[order], k)]
        return ids[order], log_probs[order]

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
        first, of_unknown = _log_softmaxes(hidden, [self._first]), int(self._clusters[UNK_ID])
        _, others = self._second_level(hidden, [of_unknown], self.known)
        first[of_unknown] += np.logaddexp.reduce(others)
        return self._second_level(hidden, [sampler.draw(first, rng)], self.known)
