"""What a character convolution has learnt about the n-grams of the vocabulary."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import torch

from charcnn_ext.inference.model import Model
from charcnn_ext.inference.neural import WORDS_AT_ONCE, NeuralModel
from charcnn_ext.inference.sampling import best
from charcnn_ext.nn import FusedCharCNN
from charcnn_ext.text import Alphabet
from charcnn_ext.text.spelling import END, FIRST_CHAR, PAD, START

GROUPS = ("prefix", "suffix", "hyphenated", "other")
SHORTEST_PLOTTED, LONGEST_PLOTTED = 3, 10


class NgramMap(NamedTuple):
    ngrams: list[str]  # ⟨ and ⟩ stand for the word's start and end
    groups: list[str]  # one of GROUPS
    points: np.ndarray  # (n-grams, 2): the first two principal components


class Filter(NamedTuple):
    width: int
    number: int  # its column in `embed(..., before_highway=True)`
    ngrams: list[tuple[str, float]]  # with the filter's output, largest first


class Convolution:
    def __init__(self, model: Model) -> None:
        if not isinstance(model, NeuralModel) or not model.network.lexicon.alphabet:
            raise model.lacks("character convolution")
        self.model, self.encoder = model, model.network.encoder
        self.alphabet: Alphabet = model.network.lexicon.alphabet
        self.spellings = self.alphabet.spell(model.vocabulary.words[2:])

    def _ngrams(self, width: int, min_words: int) -> np.ndarray:
        """(n-grams, width) character ids, marks included, found in at least `min_words` words."""
        found = Counter(
            ngram
            for word in ([char for char in row if char != PAD] for row in self.spellings.tolist())
            for ngram in set(zip(*(word[i:] for i in range(width)), strict=False))
        )
        kept = sorted(ngram for ngram, words in found.items() if words >= min_words)
        return np.array(kept, np.int64).reshape(-1, width)

    def _text(self, ids: list[int]) -> str:
        marks, chars = {START: "⟨", END: "⟩"}, self.alphabet.chars
        return "".join(marks.get(i) or chars[i - FIRST_CHAR] for i in ids)

    @torch.inference_mode()
    def ngram_map(self) -> NgramMap:
        """The convolution's output for each n-gram that two words share, projected by PCA."""
        assert self.encoder.chars is not None
        width, ngrams, padded = self.encoder.spelling_width, [], []
        for length in range(SHORTEST_PLOTTED, min(LONGEST_PLOTTED, width) + 1):
            ids = self._ngrams(length, min_words=2)
            ngrams += ids.tolist()
            padded.append(np.pad(ids, ((0, 0), (0, width - length))))
        if len(ngrams) < 3:
            raise self.model.lacks("n-gram map with so few words: they share hardly any characters")
        rows = torch.from_numpy(np.concatenate(padded)).to(self.model.device)
        vectors = torch.cat([self.encoder.chars.pool(part) for part in rows.split(WORDS_AT_ONCE)])
        vectors -= vectors.mean(0)
        axes = torch.linalg.eigh((vectors.T @ vectors).double()).eigenvectors[
            :, [-1, -2 % vectors.shape[1]]
        ]
        texts = [self._text(ids) for ids in ngrams]
        groups = [
            GROUPS[[ids[0] == START, ids[-1] == END, "-" in text, True].index(True)]
            for ids, text in zip(ngrams, texts, strict=True)
        ]
        return NgramMap(texts, groups, (vectors @ axes.float()).cpu().numpy())

    @torch.inference_mode()
    def filters(self, k: int = 5) -> list[Filter]:
        """For each filter, the k n-grams of the vocabulary that it responds to most."""
        cnn = self.encoder.chars
        if not isinstance(cnn, FusedCharCNN):
            raise self.model.lacks("filters of single n-grams when it has more convolution layers")
        filters: list[Filter] = []
        for (width, _), conv in zip(cnn.filters, cnn.convs, strict=True):
            ids = self._ngrams(width, min_words=1)
            chars = cnn.embedding(torch.from_numpy(ids).to(self.model.device))
            # Ranked before the tanh, which rounds strong responses to a tie.
            for logits in conv(chars.transpose(1, 2))[:, :, 0].T.contiguous().cpu().numpy():
                top = [(self._text(ids[i]), float(np.tanh(logits[i]))) for i in best(logits, k)]
                filters.append(Filter(width, len(filters), top))
        return filters
