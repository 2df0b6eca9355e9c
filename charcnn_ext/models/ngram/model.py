"""The back-off form that every smoothing method and every ARPA file is stored in.

An n-gram never crosses a line end, so one id serves both marks: end-of-sentence stands for
`<s>` at the start of an n-gram and for `</s>` at its end. Its unigram holds the probability of
`</s>` and the back-off weight of `<s>`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

WORD_BITS = 32
WORD_MASK = (1 << WORD_BITS) - 1


def pack(context_rows: np.ndarray, words: np.ndarray) -> np.ndarray:
    """Keys of the n-grams that extend rows of the next lower order by one word."""
    return (context_rows.astype(np.int64) << WORD_BITS) | words


class Table(NamedTuple):
    """The n-grams of one order. The row of a unigram is its word id."""

    keys: np.ndarray  # int64, ascending: see pack()
    log10_prob: np.ndarray  # float32, in ARPA's base so that export loses nothing
    log10_backoff: np.ndarray  # float32; empty at the highest order

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The row of each key, or -1."""
        rows = np.full(len(keys), -1)
        if len(self.keys):
            # Searching in key order is several times faster than at random, sorting included.
            order = keys.argsort()
            wanted = keys[order]
            near = self.keys.searchsorted(wanted).clip(max=len(self.keys) - 1)
            rows[order] = np.where(self.keys[near] == wanted, near, -1)
        return rows


def find_ngrams(tables: Sequence[Table], ids: np.ndarray) -> np.ndarray:
    """Rows, or -1, of the n-grams `ids` (count, n) in the table of order n."""
    rows = ids[:, 0]
    for column in range(1, ids.shape[1]):
        rows = tables[column].find(pack(rows, ids[:, column]))
    return rows


@dataclass(frozen=True)
class NgramModel:
    """A back-off n-gram model over word ids. `tables[k]` holds the (k + 1)-grams."""

    tables: Sequence[Table]
    eos: int

    @property
    def order(self) -> int:
        return len(self.tables)

    @property
    def vocab_size(self) -> int:
        return len(self.tables[0].keys)

    def log_probs(self, tokens: np.ndarray) -> np.ndarray:
        """Natural log-probability of each token of sentences that end in end-of-sentence."""
        total = self.tables[0].log10_prob[tokens].astype(np.float64)
        # The positions whose context is in the lower table, and its row there.
        at = np.arange(len(tokens))
        rows = np.concatenate(([self.eos], tokens))[:-1]
        for lower, table in zip(self.tables, self.tables[1:], strict=False):
            total[at] += lower.log10_backoff[rows]
            rows = table.find(pack(rows, tokens[at]))
            at, rows = at[rows >= 0], rows[rows >= 0]
            total[at] = table.log10_prob[rows]
            goes_on = (tokens[at] != self.eos) & (at + 1 < len(tokens))
            at, rows = at[goes_on] + 1, rows[goes_on]
        return total * math.log(10)

    def next_log_probs(self, sentence: Sequence[int]) -> np.ndarray:
        """Natural log-probability of every word after the first words of a sentence."""
        history = np.array([[self.eos, *sentence]])
        total = self.tables[0].log10_prob.astype(np.float64)
        for length in range(1, min(self.order, history.size + 1)):
            row = int(find_ngrams(self.tables, history[:, -length:])[0])
            if row >= 0:
                table = self.tables[length]
                seen = slice(*table.keys.searchsorted([row << WORD_BITS, (row + 1) << WORD_BITS]))
                total += self.tables[length - 1].log10_backoff[row]
                total[table.keys[seen] & WORD_MASK] = table.log10_prob[seen]
        return total * math.log(10)

    def ngrams(self, order: int, rows: slice) -> np.ndarray:
        """Word ids (count, order) of some rows of one order's table."""
        keys = self.tables[order - 1].keys[rows]
        ids = np.empty((len(keys), order), np.int32)
        for column in reversed(range(order)):
            ids[:, column] = keys & WORD_MASK
            if column:
                keys = self.tables[column - 1].keys[keys >> WORD_BITS]
        return ids

    def arrays(self) -> dict[str, np.ndarray]:
        """What is saved. The names are part of the file format."""
        return {
            f"ngram.{order}.{name}": array
            for order, table in enumerate(self.tables, 1)
            for name, array in table._asdict().items()
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], vocab_size: int, eos: int) -> NgramModel:
        """The inverse of `arrays`. Raises ValueError when they do not form a model."""
        highest = max(1, len(arrays) // len(Table._fields))
        tables: list[Table] = []
        for order in range(1, highest + 1):
            try:
                table = Table(*(arrays[f"ngram.{order}.{name}"] for name in Table._fields))
            except KeyError as error:
                raise ValueError(f"the array {error} is missing") from None
            keys = table.keys
            size = keys.size if tables else vocab_size
            contexts = len(tables[-1].keys) if tables else 1
            if not (
                [array.shape for array in table] == [(size,), (size,), (size * (order < highest),)]
                and [array.dtype for array in table] == [np.int64, np.float32, np.float32]
                and (keys[1:] > keys[:-1]).all()
                and (size == 0 or (keys[0] >= 0 and keys[-1] >> WORD_BITS < contexts))
                and (keys & WORD_MASK).max(initial=0) < vocab_size
            ):
                raise ValueError(f"the {order}-grams do not fit a vocabulary of {vocab_size} words")
            tables.append(table)
        return cls(tables, eos)
