"""The words that a model predicts."""

from collections.abc import Iterable, Sequence
from itertools import repeat

import numpy as np

from charcnn_ext.errors import CharCNNError

BOS, EOS, UNK = "<s>", "</s>", "<unk>"
EOS_ID, UNK_ID = 0, 1


class Vocabulary:
    """Words by id: end-of-sentence, `<unk>`, then the rest, the most frequent first.

    `counts[i]` is how often word i is a target in the training text, so the count of `<unk>`
    includes the rare words. It is all zeros where the training text is not known.
    """

    def __init__(self, words: Sequence[str], counts: Sequence[int] | np.ndarray | None = None):
        self.words = list(words)
        self.counts = np.asarray([0] * len(words) if counts is None else counts, dtype=np.int64)
        self.index = {word: i for i, word in enumerate(self.words)}
        if self.words[:2] != [EOS, UNK] or len(self.index) != len(self.words):
            raise CharCNNError(f"a vocabulary starts with {EOS} and {UNK} and repeats no word")
        if self.counts.shape != (len(self.words),):
            raise CharCNNError(f"expected {len(self.words)} word counts, got {self.counts.size}")

    @classmethod
    def from_counts(
        cls,
        types: Sequence[str],
        counts: np.ndarray,
        min_count: int | None = None,
        max_size: int | None = None,
    ) -> "Vocabulary":
        """Keep the frequent `types`, which begin with `</s>` and `<unk>`; ties keep their order.

        By default words seen once are dropped, unless the text already contains `<unk>`.
        """
        if min_count is None:
            min_count = 1 if counts[UNK_ID] else 2
        by_count = 2 + np.argsort(-counts[2:], kind="stable")
        frequent = by_count[counts[by_count] >= min_count]
        kept = np.r_[EOS_ID, UNK_ID, frequent][:max_size]
        kept_counts = counts[kept]
        kept_counts[UNK_ID] += counts.sum() - kept_counts.sum()
        return cls([types[i] for i in kept.tolist()], kept_counts)

    def __len__(self) -> int:
        return len(self.words)

    def __contains__(self, word: str) -> bool:
        return word in self.index

    def ids(self, words: Iterable[str]) -> np.ndarray:
        """Each word's id as int32, `UNK_ID` for a word outside the vocabulary."""
        return np.fromiter(map(self.index.get, words, repeat(UNK_ID)), dtype=np.int32)
