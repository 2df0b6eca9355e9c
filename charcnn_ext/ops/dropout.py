"""Dropout with a fast mask on the CPU: see csrc/dropout.h."""

import torch
import torch.nn.functional as F
from torch import Tensor

from charcnn_ext.ops import dispatch
from charcnn_ext.ops.dispatch import Launch


def dropout(x: Tensor, rate: float, shared_dim: int | None = None) -> Tensor:
    """F.dropout, optionally with one mask along `shared_dim`. It draws on torch's generator."""
    return masked_dropout(x, rate, shared_dim)[0]


def masked_dropout(x: Tensor, rate: float, shared_dim: int | None) -> tuple[Tensor, Tensor | None]:
    """`dropout`, and if the kernel drew it, the mask that x was multiplied by."""
    if rate == 0:
        return x, None
    shape = list(x.shape)
    if shared_dim is not None:
        shape[shared_dim] = 1
    if rate < 1 and dispatch.uses_kernels(x) and x.dtype.itemsize >= 4:
        mask = _mask(torch.randint(2**63 - 1, (1,), device=x.device), shape, rate, x.dtype)
        return x * mask, mask.expand_as(x)
    if shared_dim is None:
        return F.dropout(x, rate), None
    return x * F.dropout(x.new_ones(shape), rate), None


def _run(launch: Launch, seed: Tensor, shape: list[int], rate: float, dtype: torch.dtype) -> Tensor:
    mask = seed.new_empty(shape, dtype=dtype)
    launch("dropout_mask", seed.device, (seed, rate, mask.view(-1)))
    return mask


_mask = dispatch.define(
    "dropout_mask(Tensor seed, SymInt[] shape, float rate, ScalarType dtype) -> Tensor", _run
)
