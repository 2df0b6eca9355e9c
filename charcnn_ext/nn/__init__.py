"""Modules to drop into any PyTorch model."""

from charcnn_ext.nn.char_cnn import FusedCharCNN
from charcnn_ext.nn.full_softmax import FullSoftmax
from charcnn_ext.nn.hierarchical_softmax import HierarchicalSoftmax
from charcnn_ext.nn.highway import FusedHighway
from charcnn_ext.nn.linear import FusedLinear
from charcnn_ext.nn.lstm import FusedLSTM

__all__ = [
    "FullSoftmax",
    "FusedCharCNN",
    "FusedHighway",
    "FusedLSTM",
    "FusedLinear",
    "HierarchicalSoftmax",
]
