"""Layers that a user or a tool has changed: pruned, hooked, wrapped in an adapter, or replaced.

The kernels read a layer's weights and never call it. That is right only while the layer is plain.
"""

from typing import Any

from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from charcnn_ext.nn.linear import FusedLinear

# These ignore the input, and only compute a weight from other parameters.
_WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)


def computes_as(layer: Any, kind: type[nn.Module]) -> bool:
    """Whether the layer's `forward` is that of this class."""
    if "forward" in layer.__dict__:
        return getattr(layer.forward, "__func__", None) is kind.forward
    return type(layer).forward is kind.forward  # torch.compile cannot compare a bound method's


def is_plain(layer: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether `refresh_weights` and the formula of this class can stand in for a call."""
    if layer._forward_hooks or layer._backward_hooks or layer._backward_pre_hooks:
        return False
    hooks = layer._forward_pre_hooks
    if hooks and not all(isinstance(hook, _WEIGHT_HOOKS) for hook in hooks.values()):
        return False
    return computes_as(layer, kind)


def is_plain_linear(layer: nn.Module) -> bool:
    return is_plain(layer, nn.Linear) or is_plain(layer, FusedLinear)


def is_plain_embedding(layer: Any) -> bool:
    return (
        is_plain(layer, nn.Embedding)
        and layer.max_norm is None
        and not (layer.scale_grad_by_freq or layer.sparse)
    )


def is_plain_conv(layer: Any, padding: int) -> bool:
    return is_plain(layer, nn.Conv1d) and (
        (layer.stride, layer.dilation, layer.groups, layer.padding, layer.padding_mode)
        == ((1,), (1,), 1, (padding,), "zeros")
    )


def refresh_weights(layer: nn.Module) -> None:
    """Compute pruned and normalised weights anew, as a call of the layer would."""
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, _WEIGHT_HOOKS):
            hook(layer, ())
