"""From files to batches: reading, the vocabulary, spelling and streams."""

from charcnn_ext.text.batching import IGNORE, Streams
from charcnn_ext.text.corpus import SPLITS, Corpus, load_corpus, number_words, ptb_lines
from charcnn_ext.text.reading import TextOptions, read_lines
from charcnn_ext.text.spelling import Alphabet
from charcnn_ext.text.vocabulary import BOS, EOS, EOS_ID, UNK, UNK_ID, Vocabulary

__all__ = [
    "BOS",
    "EOS",
    "EOS_ID",
    "IGNORE",
    "SPLITS",
    "UNK",
    "UNK_ID",
    "Alphabet",
    "Corpus",
    "Streams",
    "TextOptions",
    "Vocabulary",
    "load_corpus",
    "number_words",
    "ptb_lines",
    "read_lines",
]
