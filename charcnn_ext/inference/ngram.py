"""An n-gram model behind the shared interface."""

import numpy as np

from charcnn_ext.inference.model import Model
from charcnn_ext.models.ngram import NgramModel
from charcnn_ext.text import EOS_ID, TextOptions, Vocabulary


class CountModel(Model):
    """It starts afresh at every sentence, and remembers only that sentence's last words."""

    kind = "an n-gram model"

    def __init__(self, ngrams: NgramModel, vocabulary: Vocabulary, text: TextOptions) -> None:
        super().__init__(vocabulary, text)
        self.ngrams = ngrams

    def stream_log_probs(
        self, types: list[str], ids: np.ndarray, progress: bool = False
    ) -> np.ndarray:
        return self.ngrams.log_probs(self.vocabulary.ids(types)[ids])

    def sentence_log_probs(
        self, types: list[str], ids: np.ndarray, lengths: np.ndarray
    ) -> np.ndarray:
        return self.stream_log_probs(types, ids)

    def read(self, words: list[str], memory: list[int] | None = None) -> list[int]:
        history = ((memory or []) + self.vocabulary.ids(words).tolist())[-self.ngrams.order :]
        while EOS_ID in history:
            del history[0]
        return history

    def next_log_probs(self, memory: list[int]) -> np.ndarray:
        return self.ngrams.next_log_probs(memory)
