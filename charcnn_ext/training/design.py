"""Fitting a new model's shape to its corpus: output layer, alphabet, morphemes and clusters."""

import dataclasses
import math

from torch import Tensor

from charcnn_ext.errors import CharCNNError
from charcnn_ext.models.config import ModelConfig
from charcnn_ext.models.lexicon import Lexicon
from charcnn_ext.models.morphology import Segmenter
from charcnn_ext.nn import HierarchicalSoftmax
from charcnn_ext.text import Alphabet, Corpus
from charcnn_ext.training.clustering import cluster_by_usage
from charcnn_ext.training.config import TrainConfig
from charcnn_ext.training.report import Reporter

MAX_WORDS_FOR_FULL_SOFTMAX = 50_000


def choose_softmax(network: ModelConfig, num_words: int) -> ModelConfig:
    """Settle `softmax="auto"` and the number of clusters."""
    softmax, clusters = network.softmax, network.num_clusters
    if softmax == "auto":
        is_large = num_words > MAX_WORDS_FOR_FULL_SOFTMAX
        softmax = "hierarchical" if is_large or clusters else "full"
    if softmax == "hierarchical":
        clusters = clusters or math.isqrt(num_words - 1) + 1
        if clusters > num_words:
            raise CharCNNError(f"--num-clusters {clusters} exceeds the {num_words:,} words")
    return dataclasses.replace(network, softmax=softmax, num_clusters=clusters)


def build_lexicon(config: TrainConfig, corpus: Corpus, report: Reporter) -> Lexicon:
    network, vocabulary = config.network, corpus.vocabulary
    alphabet = segmenter = None
    if network.reads_chars:
        # Only characters that training will read get an embedding; it would stay random otherwise.
        read = corpus.num_train_types if network.spell_rare else len(vocabulary)
        alphabet = Alphabet.from_words(corpus.types[:read])
    if network.encoder == "morph":
        report.say(f"segmenting {len(vocabulary):,} words with Morfessor")
        segmenter = Segmenter.train(vocabulary.words, config.optimization.seed)
    return Lexicon(config.text, vocabulary, alphabet, segmenter)


def build_clusters(method: str, num_clusters: int, corpus: Corpus) -> Tensor:
    if method == "usage":
        return cluster_by_usage(corpus, num_clusters)
    counts = corpus.vocabulary.counts.tolist() if method == "counts" else None
    size = len(corpus.vocabulary)
    return HierarchicalSoftmax(1, size, num_clusters=num_clusters, counts=counts).clusters
