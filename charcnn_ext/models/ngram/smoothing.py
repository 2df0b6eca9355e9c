"""Counting n-grams and turning the counts into a back-off model."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from charcnn_ext.errors import CharCNNError
from charcnn_ext.models.ngram.model import WORD_BITS, NgramModel, Table, pack

MAX_ORDER = 32
MAX_TOKENS = 2**31 - 1  # rows are int32
KATZ_RELIABLE_ABOVE = 5


@dataclass(frozen=True)
class NgramConfig:
    order: int = 5
    """Length of the longest n-gram."""
    smoothing: Literal["kneser-ney", "katz", "add-delta"] = "kneser-ney"
    """Interpolated modified Kneser-Ney, Katz back-off, or add-delta."""
    delta: float = 0.01
    """What add-delta adds to every count."""

    def __post_init__(self) -> None:
        if not 1 <= self.order <= MAX_ORDER:
            raise CharCNNError(f"order must be from 1 to {MAX_ORDER}, got {self.order}")
        if self.smoothing not in ("kneser-ney", "katz", "add-delta"):
            raise CharCNNError(
                f"smoothing must be kneser-ney, katz or add-delta, got {self.smoothing!r}"
            )
        if not 0 < self.delta < math.inf:
            raise CharCNNError(f"delta must be a positive number, got {self.delta}")


@dataclass(frozen=True)
class Counts:
    """The distinct n-grams of one order. Below the unigrams lies one row, the empty context."""

    keys: np.ndarray
    count: np.ndarray
    suffix: np.ndarray  # the row, one order down, of the n-gram without its first word
    opens_sentence: np.ndarray
    num_contexts: int

    @property
    def context(self) -> np.ndarray:
        return self.keys >> WORD_BITS

    def per_context(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.context, values, self.num_contexts).astype(np.float64, copy=False)


# For each order: its n-grams' probabilities, and the back-off weights of the order below.
Estimates = Iterator[tuple[np.ndarray, np.ndarray]]


def estimate(
    tokens: np.ndarray, vocab_size: int, eos: int, config: NgramConfig | None = None
) -> NgramModel:
    """Estimate a model from word ids in which every sentence ends in `eos`."""
    config = config or NgramConfig()
    if not 0 < len(tokens) <= MAX_TOKENS:
        raise CharCNNError(f"an n-gram model takes 1 to {MAX_TOKENS:,} tokens, got {len(tokens):,}")
    levels = _count(tokens, vocab_size, eos, config.order)
    if config.smoothing == "add-delta":
        estimates = _add_delta(levels, config.delta)
    else:
        estimates = _katz(levels) if config.smoothing == "katz" else _kneser_ney(levels)
    probs, backoffs = zip(*((_log10(p), _log10(b)) for p, b in estimates), strict=True)
    backoffs = (*backoffs[1:], np.empty(0, np.float32))
    return NgramModel(list(map(Table, (level.keys for level in levels), probs, backoffs)), eos)


def _log10(values: np.ndarray) -> np.ndarray:
    return np.log10(values).astype(np.float32)


def _count(tokens: np.ndarray, vocab_size: int, eos: int, order: int) -> list[Counts]:
    words = np.arange(vocab_size, dtype=np.int64)
    count = np.bincount(tokens, minlength=vocab_size)
    levels = [Counts(words, count, np.zeros_like(words), np.zeros(vocab_size, bool), 1)]
    # For each position that ends an n-gram of the current order: its context and its suffix.
    context, suffix = np.concatenate(([eos], tokens[:-1]), dtype=np.int32), tokens
    opens_sentence = words == eos
    for _ in range(1, order):
        codes, count, rows = _distinct(context.astype(np.int64) * vocab_size + tokens)
        keys = pack(*np.divmod(codes, vocab_size))
        suffix_of_row = np.empty(len(keys), np.int32)
        suffix_of_row[rows] = suffix
        opens_sentence = opens_sentence[keys >> WORD_BITS]
        levels.append(Counts(keys, count, suffix_of_row, opens_sentence, len(levels[-1].keys)))
        # Each sentence loses its first position.
        goes_on = tokens[:-1] != eos
        context, suffix, tokens = rows[:-1][goes_on], rows[1:][goes_on], tokens[1:][goes_on]
    return levels


def _distinct(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """np.unique's values, counts and inverse, faster and in less memory. Overwrites `codes`."""
    position_bits = len(codes).bit_length()
    if int(codes.max(initial=0)).bit_length() + position_bits <= 64:
        # Each position rides in its code's spare bits, because sort is far faster than argsort.
        tagged = codes.view(np.uint64)
        tagged <<= position_bits
        tagged |= np.arange(len(codes), dtype=np.uint32)
        tagged.sort()
        positions = codes & ((1 << position_bits) - 1)
        tagged >>= position_bits
    else:
        positions = codes.argsort()
        codes = codes[positions]
    is_first = np.ones(len(codes), bool)
    np.not_equal(codes[1:], codes[:-1], out=is_first[1:])
    firsts = np.flatnonzero(is_first)
    inverse = np.empty(len(codes), np.int32)
    inverse[positions] = is_first.cumsum(dtype=np.int32) - 1
    return codes[firsts], np.diff(firsts, append=len(codes)), inverse


def _count_of_counts(count: np.ndarray, largest: int) -> np.ndarray:
    """How many n-grams occur 1, 2, ..., `largest` times."""
    return np.bincount(np.minimum(count, largest + 1), minlength=largest + 2)[1:-1]


def _kneser_ney_discounts(count: np.ndarray) -> np.ndarray:
    """What is taken from counts of 0, 1, 2 and more (Chen and Goodman, 1998)."""
    n = _count_of_counts(count, 4)
    if n[:3].all():
        r = np.arange(1, 4)
        discounts = r - (r + 1) * n[0] / (n[0] + 2 * n[1]) * n[1:] / n[:3]
        if (discounts > 0).all():
            return np.concatenate(([0], discounts))
    return np.array([0, 0.5, 1, 1.5])  # too little text to estimate them: KenLM's fallback


def _kneser_ney(levels: list[Counts]) -> Estimates:
    prob = np.array([1 / len(levels[0].keys)])
    for order, level in enumerate(levels, 1):
        count = level.count
        if order < len(levels):
            # A lower order counts the distinct words that precede it. Nothing precedes <s>.
            preceding = np.bincount(levels[order].suffix, minlength=len(count))
            count = np.where(level.opens_sentence, count, preceding)
        discount = _kneser_ney_discounts(count)[np.minimum(count, 3)]
        total, freed = level.per_context(count), level.per_context(discount)
        context = level.context
        prob = (count - discount + freed[context] * prob[level.suffix]) / total[context]
        yield prob, np.divide(freed, total, out=np.ones_like(total), where=total > 0)


def _good_turing_discounts(count: np.ndarray) -> np.ndarray:
    """What is taken from counts of 0, 1, ...; the last entry holds for all larger ones."""
    for largest in range(KATZ_RELIABLE_ABOVE, 1, -1):
        n = _count_of_counts(count, largest + 1)
        if n.all() and (common := (largest + 1) * n[-1] / n[0]) < 1:
            r = np.arange(1, largest + 1)
            kept = ((r + 1) * n[1:] / (r * n[:-1]) - common) / (1 - common)
            if ((kept > 0) & (kept < 1)).all():
                return np.concatenate(([0], r * (1 - kept), [0]))
    return np.array([0, 0.5])  # Good-Turing needs counts of counts that fall smoothly


def _katz(levels: list[Counts]) -> Estimates:
    vocab_size = len(levels[0].keys)
    prob = np.array([1 / vocab_size])
    for level in levels:
        context, seen, lower = level.context, level.count > 0, prob[level.suffix]
        discounts = _good_turing_discounts(level.count)
        backs_off = level.per_context(seen) < vocab_size
        discount = discounts[np.minimum(level.count, len(discounts) - 1)] * backs_off[context]
        freed = level.per_context(discount)
        # A context with only large counts frees nothing, so unseen words get one extra count.
        extra = backs_off & (freed == 0)
        total = level.per_context(level.count) + extra
        unseen_below = 1 - level.per_context(lower * seen)
        backoff = np.divide(
            freed + extra, total * unseen_below, out=np.ones_like(total), where=backs_off
        )
        prob = np.where(seen, (level.count - discount) / total[context], backoff[context] * lower)
        yield prob, backoff


def _add_delta(levels: list[Counts], delta: float) -> Estimates:
    """Only whole histories are estimated. Shorter ones are uniform, for the unseen words."""
    vocab_size = len(levels[0].keys)
    for order, level in enumerate(levels, 1):
        count = level.count if order == len(levels) else level.count * level.opens_sentence
        total = level.per_context(count) + delta * vocab_size
        yield (count + delta) / total[level.context], delta * vocab_size / total
