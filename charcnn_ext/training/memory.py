"""Refusing a run that cannot fit, before anything large is allocated."""

import contextlib
import os
from pathlib import Path

import torch

from charcnn_ext.errors import CharCNNError
from charcnn_ext.models.config import ModelConfig
from charcnn_ext.training.config import Optimization


def check_memory(
    network: ModelConfig, parameters: int, options: Optimization, tokens: int, device: torch.device
) -> None:
    """`tokens` is one process's share of a batch. The estimate errs on the low side."""
    stored = 1 + 2 * (options.optimizer == "adamw") + (options.average > 0)
    # Beyond what is stored: the gradients during a step, or the file's bytes during a save.
    copies = stored + (1 if device.type == "cuda" else stored)
    activations = tokens * network.hidden_size * (6 * network.num_layers + 2)
    needed, present = 4 * (copies * parameters + activations), _capacity(device)
    if needed > present:
        raise CharCNNError(
            f"a model of {parameters:,} parameters needs at least {needed / 1e9:,.1f} GB to train "
            f"on batches of {tokens:,} tokens, and the {device.type} has {present / 1e9:,.1f} GB: "
            "lower --hidden-size, --max-vocab, --batch-size or --bptt"
        )


def _capacity(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # a container's limit, if there is one
        size = min(size, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return size
