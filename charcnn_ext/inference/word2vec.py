"""Word vectors in word2vec's text format."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from charcnn_ext.inference.model import Model

if TYPE_CHECKING:
    from torch import Tensor

WORDS_AT_ONCE = 1024


def word2vec_text(
    model: Model, words: Sequence[str], before_highway: bool = False
) -> Iterator[str]:
    """The file's text in pieces: "count size", then a line for each word, which holds no blank."""
    yield f"{len(words)} {model.embed([], before_highway=before_highway).shape[1]}\n"
    for start in range(0, len(words), WORDS_AT_ONCE):
        some = words[start : start + WORDS_AT_ONCE]
        yield labelled_rows(some, model.embed(some, before_highway=before_highway))


def labelled_rows(labels: Sequence[str], vectors: "Tensor") -> str:
    line = "%s" + " %.6g" * vectors.shape[1] + "\n"
    return "".join(
        line % (label, *row) for label, row in zip(labels, vectors.tolist(), strict=True)
    )
