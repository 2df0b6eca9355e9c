"""What scoring and evaluation return."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from charcnn_ext.text import EOS, EOS_ID, UNK_ID, Vocabulary


@dataclass(frozen=True, slots=True)
class Score:
    """One sentence. Logarithms are natural, and an unknown word's includes its spelling."""

    log_prob: float
    tokens: int  # the words and end-of-sentence
    unknown: int  # how many of them are outside the vocabulary
    words: list[str]  # the tokens as the model read them, ending in </s>
    token_log_probs: list[float]


@dataclass(frozen=True)
class Evaluation:
    """A text, or the tokens of one band of training frequency."""

    perplexity: float
    tokens: int
    unknown: int
    by_frequency: dict[str, Evaluation] = field(default_factory=dict)

    @property
    def unknown_rate(self) -> float:
        return self.unknown / self.tokens


def summarise(log_probs: np.ndarray, targets: np.ndarray, vocabulary: Vocabulary) -> Evaluation:
    """The bands are powers of ten, and are left out where the training counts are not known."""
    tokens = np.bincount(targets, minlength=len(vocabulary))
    totals = np.bincount(targets, log_probs, len(vocabulary))
    ids, counts = np.arange(len(vocabulary)), vocabulary.counts

    def over(words: np.ndarray) -> Evaluation:
        count = int(tokens[words].sum())
        perplexity = float(np.exp(-totals[words].sum() / count))
        return Evaluation(perplexity, count, int(tokens[UNK_ID] * words[UNK_ID]))

    bands = {"unknown": ids == UNK_ID}
    for digits in range(len(str(counts.max()))):
        low, high = 10**digits if digits else 0, 10 ** (digits + 1) - 1
        bands[f"{max(low, 1)}-{high}"] = (ids > UNK_ID) & (low <= counts) & (counts <= high)
    bands[EOS] = ids == EOS_ID
    whole = over(ids >= 0)
    if counts.any():
        whole.by_frequency.update({k: over(v) for k, v in bands.items() if tokens[v].any()})
    return whole
