"""Words as morphemes, found without supervision by Morfessor."""

import random
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from charcnn_ext.errors import require
from charcnn_ext.text import EOS, UNK

MAX_CHARS = 63  # segmenting takes time quadratic in a word's length


class Segmenter:
    """Morpheme ids of any word. Id 0 is padding, and stands for unknown morphemes too."""

    def __init__(self, segmentations: Mapping[str, Sequence[str]]) -> None:
        self.segmentations = segmentations
        morphemes = sorted({morpheme for parts in segmentations.values() for morpheme in parts})
        self._index = {morpheme: i for i, morpheme in enumerate(morphemes, 1)}

    @classmethod
    def train(cls, words: Sequence[str], seed: int) -> "Segmenter":
        morfessor = require("morfessor", "morph")
        morfessor.utils.show_progress_bar = False
        types = list(dict.fromkeys(word[:MAX_CHARS] for word in words if word not in (EOS, UNK)))
        model = morfessor.BaselineModel()
        model.load_data([(1, word) for word in types])
        callers_state = random.getstate()  # Morfessor shuffles with the global generator
        random.seed(seed)
        model.train_batch()
        random.setstate(callers_state)
        return cls({word: model.segment(word) for word in types})

    def __len__(self) -> int:
        return len(self._index) + 1

    @cached_property
    def _model(self) -> Any:
        """A Morfessor model of the stored morphemes, which only unseen words need."""
        model = require("morfessor", "morph").BaselineModel()
        model.load_data([(1, part) for parts in self.segmentations.values() for part in parts])
        return model

    def segment(self, word: str) -> Sequence[str]:
        if word in (EOS, UNK, ""):
            return ()
        word = word[:MAX_CHARS]
        return self.segmentations.get(word) or self._model.viterbi_segment(word, addcount=0)[0]

    def ids(self, words: Sequence[str]) -> np.ndarray:
        """(words, most morphemes in one of them) int32."""
        segmented = [self.segment(word) for word in words]
        rows = np.zeros((len(words), max(map(len, segmented), default=0)), dtype=np.int32)
        for row, parts in zip(rows, segmented, strict=True):
            row[: len(parts)] = [self._index.get(part, 0) for part in parts]
        return rows
