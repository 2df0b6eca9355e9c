"""Reusing the memory of a large gradient from one step to the next.

malloc returns a large block to the system, which has to clear each page before it is used again.
For a gradient that is written once and read once, that is a large part of the whole cost.
"""

import math
import weakref

import numpy as np
import torch
from torch import Tensor

_MIN_BYTES = 32 << 20  # glibc keeps smaller blocks by itself
_ALIGNMENT = 64


class Recycler:
    """Keeps one block of memory, which it lends out whenever no tensor refers to it."""

    def __init__(self) -> None:
        self._free: list[np.ndarray] = []

    def empty(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        size = math.prod(shape) * like.dtype.itemsize
        if type(like) is not Tensor or not like.is_cpu or size < _MIN_BYTES:
            return like.new_empty(shape)
        try:
            block = self._free.pop()
        except IndexError:
            block = np.empty(0, np.uint8)
        if len(block) < size + _ALIGNMENT:
            block = np.empty(size + size // 4, np.uint8)  # sizes vary; untouched pages are free
        # The tensor's storage keeps this view alive, and nothing else does.
        view = block[-block.ctypes.data % _ALIGNMENT :][:size]
        weakref.finalize(view, self._free.__setitem__, slice(None), [block])
        return torch.from_numpy(view).view(like.dtype).view(shape)
