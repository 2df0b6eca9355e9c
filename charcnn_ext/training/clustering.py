"""Word clusters for the hierarchical softmax, from how the words are used.

The softmax first predicts a cluster from the context, which is easy when a cluster's words occur
in the same contexts. So each word is described by its neighbours and its ending, and the
descriptions are grouped by spherical k-means with a cap on the clusters' size.
"""

import numpy as np
import torch
from torch import Tensor, nn

from charcnn_ext.text import Corpus

MAX_TOKENS = 5_000_000
NUM_CONTEXTS = 2000  # the most frequent words; all others count as one
ENDING_CHARS = 2
ROUNDS = 8
MAX_SIZE_OVER_MEAN = 2  # a large cluster makes each of its tokens slow


def cluster_by_usage(corpus: Corpus, num_clusters: int) -> Tensor:
    """Each vocabulary word's cluster. Uses torch's global generator."""
    num_words = len(corpus.vocabulary)
    word, feature, value, num_features = _describe(corpus)
    offsets = torch.searchsorted(word, torch.arange(num_words + 1))
    pull = value * torch.from_numpy(corpus.vocabulary.counts + 1.0).sqrt().float()[word]
    chunk = -(-num_words // num_clusters)

    # The most frequent words are the first centres.
    clusters = torch.arange(num_words).clamp(max=num_clusters)
    for _ in range(ROUNDS):
        cells = feature * (num_clusters + 1) + clusters[word]
        centres = torch.bincount(cells, pull, num_features * (num_clusters + 1))
        centres = nn.functional.normalize(centres.view(num_features, -1)[:, :-1], dim=0)
        sizes = torch.zeros(num_clusters, dtype=torch.int64)
        for first in range(0, num_words, chunk):  # frequent words choose first
            bounds = offsets[first : first + chunk + 1]
            span = slice(int(bounds[0]), int(bounds[-1]))
            likeness = nn.functional.embedding_bag(
                feature[span],
                centres,
                bounds[:-1] - bounds[0],
                mode="sum",
                per_sample_weights=value[span],
            )
            chosen = likeness.masked_fill_(sizes >= MAX_SIZE_OVER_MEAN * chunk, -1).argmax(1)
            clusters[first : first + chunk] = chosen
            sizes += torch.bincount(chosen, minlength=num_clusters)
    return clusters.unique(return_inverse=True)[1]


def _describe(corpus: Corpus) -> tuple[Tensor, Tensor, Tensor, int]:
    """A sparse matrix of words by features with rows of unit length, sorted by word."""
    words = corpus.vocabulary.words
    ids = corpus.targets(corpus.train[:MAX_TOKENS]).astype(np.int64)
    contexts = np.minimum(ids, NUM_CONTEXTS - 1)
    endings = np.unique([word[-ENDING_CHARS:] for word in words], return_inverse=True)[1]
    num_features = 3 * NUM_CONTEXTS
    cells = [
        ids[1:] * num_features + contexts[:-1],
        ids[:-1] * num_features + contexts[1:] + NUM_CONTEXTS,
        np.arange(len(words)) * num_features + endings % NUM_CONTEXTS + 2 * NUM_CONTEXTS,
    ]
    cell, count = np.unique(np.concatenate(cells), return_counts=True)
    word, feature = np.divmod(cell, num_features)
    value = np.sqrt(count / np.bincount(word, count)[word]).astype(np.float32)
    return torch.from_numpy(word), torch.from_numpy(feature), torch.from_numpy(value), num_features
