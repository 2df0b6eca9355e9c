"""A run's corpus."""

from charcnn_ext.errors import CharCNNError
from charcnn_ext.text import UNK_ID, Corpus, Vocabulary, load_corpus
from charcnn_ext.training.config import TrainConfig
from charcnn_ext.training.report import Reporter


def read_corpus(config: TrainConfig, vocabulary: Vocabulary | None, report: Reporter) -> Corpus:
    """Read the data, with the vocabulary of a saved model if there is one, and describe it."""
    source = config.corpus
    if config.run.init_from and (source.min_count or source.max_vocab):
        raise CharCNNError(
            "--init-from keeps the model's vocabulary: no --min-count or --max-vocab"
        )
    corpus = load_corpus(
        source.data,
        config.text,
        encoding=source.encoding,
        min_count=source.min_count,
        max_vocab=source.max_vocab,
        vocabulary=vocabulary,
        progress=report.enabled,
    )
    unknown = (corpus.targets(corpus.valid) == UNK_ID).mean()
    report.say(
        f"{source.data}: {len(corpus.train):,} / {len(corpus.valid):,} / {len(corpus.test):,} "
        f"tokens, a vocabulary of {len(corpus.vocabulary):,}, {unknown:.1%} <unk> in validation"
    )
    return corpus
