"""Lists of words as the tensors that FusedCharCNN takes."""

from collections.abc import Iterable, Sequence, Sized
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from charcnn_ext.text.spelling import Alphabet

_WIDTH = 50
_START, _END, _PAD = 259, 260, 261
# The single id that each special word has between its marks; 0 stands for an absent word.
_SPECIAL_WORDS = {
    "elmo": {"<S>": 257, "</S>": 258},
    "character-bert": {"[CLS]": 257, "[SEP]": 258, "[MASK]": 262, "[PAD]": 0},
}


def char_ids(words: Iterable[str] | Iterable[Sequence[str]], scheme: Alphabet | str) -> Tensor:
    """int64 ids: (words, length) for words, or (sentences, words, length) for lists of words.

    `scheme` is "elmo", "character-bert", or an Alphabet for the paper's spelling. A sentence that
    is shorter than the longest ends in rows of zeros.
    """
    if not isinstance(scheme, Alphabet) and scheme not in _SPECIAL_WORDS:
        names = ", ".join(map(repr, _SPECIAL_WORDS))
        raise ValueError(f"scheme: expected {names} or an Alphabet, received {scheme!r}")
    items: list[Any] = list(words)
    nested = bool(items) and all(isinstance(i, Sized) and not isinstance(i, str) for i in items)
    flat = list(chain.from_iterable(items)) if nested else items
    kinds = {kind.__name__ for kind in set(map(type, flat)) if not issubclass(kind, str)}
    if kinds or isinstance(words, str):
        received = f"an item of type {min(kinds)}" if kinds else "one str; split it into words"
        raise TypeError(f"words: expected a list of str or of such lists, received {received}")

    numbers: dict[str, int] = {}  # each distinct word is spelt once; 0 is the absent word
    places = [numbers.setdefault(word, len(numbers) + 1) for word in flat]
    index: np.ndarray = np.array(places, dtype=np.int64)
    if nested:
        lengths = np.array([len(sentence) for sentence in items])
        present = np.arange(lengths.max()) < lengths[:, None]
        index, flat_index = np.zeros(present.shape, dtype=np.int64), index
        index[present] = flat_index

    distinct = ["", *numbers]
    if isinstance(scheme, Alphabet):
        rows = scheme.spell(distinct).astype(np.int64)
    else:
        rows = _spell_bytes(distinct)
        for word, mark in _SPECIAL_WORDS[scheme].items():
            if word in numbers:
                rows[numbers[word]] = [_START, mark, _END] + [_PAD] * (_WIDTH - 3) if mark else 0
    rows[0] = 0
    return torch.from_numpy(rows.take(index, axis=0))


def _spell_bytes(words: list[str]) -> np.ndarray:
    """Start mark, each UTF-8 byte plus 1, end mark, padding. Like ELMo, drops lone surrogates."""
    cut = [word.encode("utf-8", "ignore")[: _WIDTH - 2] for word in words]
    lengths = np.fromiter(map(len, cut), dtype=np.int64, count=len(cut))
    rows = np.full((len(cut), _WIDTH), _PAD, dtype=np.int64)
    rows[:, 0] = _START
    inside = np.arange(_WIDTH - 1) < lengths[:, None]
    rows[:, 1:][inside] = np.frombuffer(b"".join(cut), dtype=np.uint8).astype(np.int64) + 1
    rows[np.arange(len(cut)), lengths + 1] = _END
    return rows
