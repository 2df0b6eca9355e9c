"""Words as rows of character ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from charcnn_ext.errors import CharCNNError
from charcnn_ext.text.vocabulary import EOS, UNK

PAD, START, END, UNK_MARK, EOS_MARK = range(5)
FIRST_CHAR = 5
MAX_WIDTH = 65
_MARKS = {UNK: UNK_MARK, EOS: EOS_MARK}


@dataclass(frozen=True)
class Alphabet:
    """Spells a word as start mark, characters, end mark and padding, `width` ids in all.

    `chars[i]` has id `FIRST_CHAR + i`. Any other character is spelt as padding, whose embedding
    is zero, so it adds nothing to the windows that cover it.
    """

    chars: str
    width: int

    def __post_init__(self) -> None:
        if not 3 <= self.width <= MAX_WIDTH or list(self.chars) != sorted(set(self.chars)):
            raise CharCNNError(
                f"an alphabet has sorted, distinct characters and a width of 3 to {MAX_WIDTH}"
            )

    @classmethod
    def from_words(cls, words: Sequence[str]) -> "Alphabet":
        cut = [word[: MAX_WIDTH - 2] for word in words if word not in _MARKS]
        return cls("".join(sorted(set("".join(cut)))), max(map(len, cut), default=1) + 2)

    def __len__(self) -> int:
        """The number of ids, marks included."""
        return FIRST_CHAR + len(self.chars)

    @cached_property
    def _id_of_code_point(self) -> np.ndarray:
        """The last entry stands for all higher code points."""
        points = _code_points(self.chars)
        table = np.full(points.max(initial=0) + 2, PAD, dtype=np.int32)
        table[points] = FIRST_CHAR + np.arange(len(points))
        return table

    def spell(self, words: Sequence[str]) -> np.ndarray:
        """(words, width) int32. A word that is too long is cut and keeps its end mark."""
        cut = ["?" if word in _MARKS else word[: self.width - 2] for word in words]
        lengths = np.fromiter(map(len, cut), dtype=np.int64, count=len(cut))
        rows = np.full((len(cut), self.width), PAD, dtype=np.int32)
        rows[:, 0] = START
        inside = np.arange(self.width - 1) < lengths[:, None]
        rows[:, 1:][inside] = self._id_of_code_point.take(_code_points("".join(cut)), mode="clip")
        rows[np.arange(len(cut)), lengths + 1] = END
        for i, word in enumerate(words):
            if word in _MARKS:
                rows[i, 1] = _MARKS[word]
        return rows


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), dtype="<u4")
