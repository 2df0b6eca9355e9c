"""Rows that a frozen model computes once for each word."""

import contextlib
import threading
from collections.abc import Callable

import torch
from torch import Tensor

CACHE_BYTES = 1 << 28
MAX_ROWS = 1 << 20


class WordCache:
    """A table of `compute(words)` that fills on demand, and starts again when it is full."""

    def __init__(self, compute: Callable[[list[str]], Tensor]) -> None:
        self._compute = compute
        self._table = torch.empty(0)
        self._rows: dict[str, int] = {}
        self._lock = threading.Lock()

    def look_up(self, words: list[str]) -> tuple[Tensor, list[int]]:
        """A table, and the row in it of each of at least one word."""
        with self._lock:
            with contextlib.suppress(KeyError):
                return self._table, list(map(self._rows.__getitem__, words))
            missing = [word for word in dict.fromkeys(words) if word not in self._rows]

            if len(self._rows) + len(missing) > len(self._table):
                # A new table, since another thread may be reading this one.
                missing = list(dict.fromkeys(words))
                values = self._compute(missing)
                size = max(len(missing), min(CACHE_BYTES // values[0].nbytes, MAX_ROWS))
                self._table, self._rows = values.new_empty(size, values.shape[1]), {}
                self._append(missing, values)
            else:
                self._append(missing, self._compute(missing))
            return self._table, [self._rows[word] for word in words]

    def _append(self, words: list[str], values: Tensor) -> None:
        first, end = len(self._rows), len(self._rows) + len(words)
        self._table[first:end] = values
        self._rows.update(zip(words, range(first, end), strict=True))
