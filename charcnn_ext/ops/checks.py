"""Checks of what users pass in. The kernels check again whatever their memory safety needs."""

import torch
from torch import Tensor


def _check_tensor(x: object, name: str) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name}: expected a tensor, received {type(x).__name__}")


def check_integers(ids: Tensor, name: str) -> None:
    _check_tensor(ids, name)
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"{name}: expected an integer dtype, received {ids.dtype}")


def is_symbolic(tensor: Tensor) -> bool:
    """Whether Python may not read its values, as in a trace."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or type(tensor) is not Tensor
        or tensor.is_meta
    )


def check_range(ids: Tensor, name: str, limit: int) -> None:
    """Only on the CPU and outside a trace; elsewhere the look-up that follows fails instead."""
    if is_symbolic(ids) or not ids.is_cpu or not ids.numel():
        return
    lowest, highest = map(int, ids.aminmax())
    if lowest < 0 or highest >= limit:
        received = lowest if lowest < 0 else highest
        raise IndexError(f"{name} out of range: expected 0 to {limit - 1}, received {received}")


def check_features(x: Tensor, name: str, features: int, weight: Tensor) -> None:
    """`x` must be (..., features), and match the weight that it will meet."""
    _check_tensor(x, name)
    if x.dim() == 0 or x.shape[-1] != features:
        raise ValueError(f"{name}: expected shape (..., {features}), received {tuple(x.shape)}")
    if x.device != weight.device:
        raise ValueError(f"{name}: expected device {weight.device}, received {x.device}")
    if x.dtype != weight.dtype and not (
        x.is_floating_point() and torch.is_autocast_enabled(x.device.type)
    ):
        raise TypeError(f"{name}: expected dtype {weight.dtype}, received {x.dtype}")


def check_at_least(minimum: int, **values: int) -> None:
    for name, value in values.items():
        if value < minimum:
            raise ValueError(f"{name}: expected at least {minimum}, received {value}")


def check_choice(name: str, value: object, choices: tuple) -> None:
    if value not in choices:
        raise ValueError(f"{name}: expected one of {choices}, received {value!r}")
