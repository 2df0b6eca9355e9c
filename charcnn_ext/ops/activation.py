"""The activations that the kernels know. None of them ever decreases."""

import torch
from torch import Tensor

ACTIVATIONS = ("tanh", "relu", None)


def activate(x: Tensor, activation: str | None) -> Tensor:
    if activation == "tanh":
        return torch.tanh(x)
    return torch.relu(x) if activation == "relu" else x
