"""Training: `train(configure(model="char-large", epochs=3))`."""

from charcnn_ext.training.config import TrainConfig
from charcnn_ext.training.job import train
from charcnn_ext.training.recipes import configure
from charcnn_ext.training.run import Interrupted, Result

__all__ = ["Interrupted", "Result", "TrainConfig", "configure", "train"]
