"""Real text for the benchmarks."""

import os
from functools import cache
from pathlib import Path

import pytest
import torch
from torch import Tensor

from charcnn_ext.text import Alphabet, Corpus, Streams, TextOptions, load_corpus


@cache
def corpus(name: str = "ptb") -> Corpus:
    """PTB, or the folder corpora/<name> under CHARCNN_TEST_DATA."""
    if name == "ptb":
        return load_corpus("ptb", TextOptions())
    folder = Path(os.environ.get("CHARCNN_TEST_DATA", ""), "corpora", name)
    if not folder.is_dir():
        pytest.skip(f"CHARCNN_TEST_DATA has no corpora/{name}")
    return load_corpus(folder, TextOptions())


def streams(name: str = "ptb", batch: int = 20, steps: int = 35) -> Streams:
    return Streams(corpus(name).train, len(corpus(name).vocabulary), batch, steps)


@cache
def spellings(name: str = "ptb") -> Tensor:
    """Character ids (words, width) of the vocabulary."""
    words = corpus(name).vocabulary.words
    return torch.from_numpy(Alphabet.from_words(words).spell(words)).long()


def word_batches(name: str = "ptb", batch: int = 20, steps: int = 35) -> list[Tensor]:
    """Word ids (steps, batch) of 64 training batches."""
    source = streams(name, batch, steps)
    return [torch.from_numpy(source[number][0]) for number in range(64)]
