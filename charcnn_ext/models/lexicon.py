"""All that a model knows about words, apart from its weights."""

from dataclasses import dataclass

from charcnn_ext.models.config import ModelConfig
from charcnn_ext.models.morphology import Segmenter
from charcnn_ext.text import Alphabet, TextOptions, Vocabulary


@dataclass(frozen=True)
class Lexicon:
    """`alphabet` is there for models that read characters, `segmenter` for morpheme models."""

    text: TextOptions
    vocabulary: Vocabulary
    alphabet: Alphabet | None = None
    segmenter: Segmenter | None = None

    def count_parameters(self, config: ModelConfig) -> int:
        return config.count_parameters(
            len(self.vocabulary), len(self.alphabet or ()), len(self.segmenter or ())
        )
