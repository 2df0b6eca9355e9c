"""The entry point for any model, and the whole of an n-gram model's run."""

import math
import os
import time

import numpy as np

from charcnn_ext.errors import CharCNNError
from charcnn_ext.models import saved
from charcnn_ext.models.lexicon import Lexicon
from charcnn_ext.models.ngram import estimate
from charcnn_ext.text import EOS_ID
from charcnn_ext.training.config import TrainConfig
from charcnn_ext.training.data import read_corpus
from charcnn_ext.training.report import Reporter
from charcnn_ext.training.run import Result, claim_folder, record_options, write_metrics


def train(config: TrainConfig) -> Result | None:
    """Train, save the best model in the run's folder, and test it.

    Under torchrun every process calls this, and all but the first return None.
    """
    if config.model == "ngram":
        return _train_ngram(config)
    from charcnn_ext.training.neural import train_neural  # only this needs torch

    return train_neural(config)


def _train_ngram(config: TrainConfig) -> Result:
    if config.run.init_from or int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise CharCNNError("an n-gram model is estimated in one process, without --init-from")
    started, report = time.perf_counter(), Reporter()
    with claim_folder(config) as folder:
        corpus = read_corpus(config, None, report)
        record_options(folder, config, corpus.fingerprint())
        model = estimate(corpus.targets(corpus.train), len(corpus.vocabulary), EOS_ID, config.ngram)
        saved.save_description(folder, config.ngram, Lexicon(config.text, corpus.vocabulary))
        saved.save_weights(folder, model)
        valid, test = (
            math.exp(-np.mean(model.log_probs(corpus.targets(ids))))
            for ids in (corpus.valid, corpus.test)
        )
        seconds = time.perf_counter() - started
        row = {"epoch": 1, "step": 1, "train_ppl": None, "valid_ppl": valid}
        row |= {"tokens_per_s": len(corpus.train) / seconds, "seconds": seconds}
        write_metrics(folder, [row, {"test_ppl": test, "test_tokens": len(corpus.test)}])
    size = sum(len(table.keys) for table in model.tables)
    report.say(f"{size:,} n-grams in {folder}, validation perplexity {valid:.2f}")
    return Result(str(folder), valid, test, len(corpus.test), size, seconds)
