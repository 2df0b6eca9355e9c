"""The fused ops. Each file holds an op's kernels, its gradient and its plain-PyTorch reference."""

from charcnn_ext.ops import native
from charcnn_ext.ops.dispatch import reference_backend
from charcnn_ext.ops.native import retain_freed_memory
from charcnn_ext.ops.rows import unique_rows
from charcnn_ext.ops.sgd import clip_gradients, sgd_step

__all__ = [
    "clip_gradients",
    "native",
    "reference_backend",
    "retain_freed_memory",
    "sgd_step",
    "unique_rows",
]
