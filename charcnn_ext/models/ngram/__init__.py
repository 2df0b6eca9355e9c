"""Count-based language models, on numpy alone."""

from charcnn_ext.models.ngram.model import NgramModel
from charcnn_ext.models.ngram.smoothing import NgramConfig, estimate

__all__ = ["NgramConfig", "NgramModel", "estimate"]
