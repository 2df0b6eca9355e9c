"""Registers ops with torch, and decides between an op's kernels and its reference."""

import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from charcnn_ext.ops import native

Launch = Callable[..., Any]

_library = torch.library.Library("charcnn", "DEF")
# torch.compile keeps backward passes on disk under the names of the forward ops, so each revision
# of the ops needs names of its own.
_sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("[!.]*.py")))
REVISION = f"r{zlib.crc32(_sources):08x}"


def _launch_nothing(*arguments: Any) -> None:
    pass


def define(
    schema: str,
    implementation: Callable[..., Any],
    autograd: Callable[..., Any] | None = None,
    *,
    cuda: bool = False,
    fake: Callable[..., Any] | None = None,
) -> Any:
    """Register torch.ops.charcnn.<name>.<REVISION>.

    `implementation(launch, *arguments)` allocates the results and launches kernels. With a launch
    that does nothing it also tells the compiler the results' shapes, unless `fake` must.
    """
    op, _, signature = schema.partition("(")
    name = f"{op}.{REVISION}"
    _library.define(f"{name}({signature}")
    for key in ("CPU", "CUDA") if cuda else ("CPU",):
        _library.impl(name, partial(implementation, native.launch), key)
    fake = fake or partial(implementation, _launch_nothing)
    torch.library.register_fake(f"charcnn::{name}", fake, lib=_library)
    overload = getattr(getattr(torch.ops.charcnn, op), REVISION)
    if autograd is None:
        return overload
    _library.impl(name, autograd, "Autograd")
    return _skipping_autograd(overload)


def _skipping_autograd(op: Any) -> Callable[..., Any]:
    """The op, which enters its Function only for a gradient: that can double a small call's time.

    Gradients are off in the Function's `forward`, so it reaches the kernels by the same call.
    """

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or (
            torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)
        ):
            return op(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return op(*arguments)

    return call


def refuse_second_derivative() -> None:
    # once_differentiable is not enough: when the incoming gradient is a constant, it lets a
    # gradient penalty pass silently as a constant too.
    if torch.is_grad_enabled():
        raise RuntimeError(
            "the fused kernels have no second derivative (create_graph=True): "
            "run the forward pass under charcnn_ext.ops.reference_backend()"
        )


class _Choice(threading.local):
    reference = False


_choice = _Choice()


@contextmanager
def reference_backend(enabled: bool = True) -> Iterator[None]:
    """Run every op of this thread in plain PyTorch."""
    before, _choice.reference = _choice.reference, enabled
    try:
        yield
    finally:
        _choice.reference = before


def is_exporting() -> bool:
    # In torch 2.11 the public function is also true under torch.compile; the flag behind it is not.
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def _wants_reference() -> bool:
    """Exported and traced programs get the reference, so that they run without this package.

    So do torch.func's transforms and forward-mode derivatives, for which the kernels have no rules.
    """
    return (
        _choice.reference
        or is_exporting()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def uses_kernels(tensor: Tensor, *, cuda: bool = False) -> bool:
    """Whether an op should run its kernels on this tensor; `cuda` says that it has CUDA ones."""
    # A tensor that wraps others, such as a quantised weight, has no data for a kernel to read.
    if _wants_reference() or hasattr(tensor, "__tensor_flatten__"):
        return False
    if tensor.is_cpu:
        return True
    return (
        cuda
        and tensor.is_cuda
        and tensor.dtype in native.CUDA_DTYPES
        and native.runs_on_gpu(tensor.device.index)
    )


def uses_half_precision(weight: Tensor) -> bool:
    """Whether autocast lowers the products with this weight on a GPU."""
    return (
        weight.is_cuda
        and weight.dtype != torch.float64
        and torch.is_autocast_enabled("cuda")
        and not _wants_reference()
    )


def uses_half_kernels(weight: Tensor) -> bool:
    return uses_half_precision(weight) and uses_kernels(weight, cuda=True)


def wants_bf16() -> bool:
    """Whether the caller has asked for bfloat16 products on the CPU."""
    return torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16


def without_autocast(device_type: str) -> AbstractContextManager:
    """Enters torch's context only if that changes anything, since it costs tens of microseconds."""
    if torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return nullcontext()


def on_cpu_by_default() -> AbstractContextManager:
    """Undoes the caller's `set_default_device`, if any: torch's context slows every call in it."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def joining() -> AbstractContextManager:
    """For `cat` and `stack`, which CPU autocast refuses the half-precision type it does not use."""
    return without_autocast("cpu")


def needs_grad(*tensors: Tensor) -> bool:
    """Whether any of them does."""
    return torch.is_grad_enabled() and any([x.requires_grad for x in tensors])  # noqa: C419 (traceable)


def widen(tensor: Tensor) -> Tensor:
    """The CPU kernels hold half-precision data as float32, but for the weights of products."""
    return tensor.float() if tensor.is_cpu and tensor.dtype.itemsize < 4 else tensor


def narrow(result: Tensor, dtype: torch.dtype) -> Tensor:
    """Undo `widen`."""
    return result if result.dtype == dtype else result.to(dtype)
