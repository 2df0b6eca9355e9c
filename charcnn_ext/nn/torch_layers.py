"""Moves weights between plain torch layers and the fused modules.

Each layer is read as views of its own parameters in the fused layout, under the fused module's
key, so that one description of a layout serves both directions.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from charcnn_ext.nn.altered import computes_as
from charcnn_ext.nn.linear import FusedLinear
from charcnn_ext.ops.checks import check_choice

# A key's parameter is its parts, one after another. A missing bias has no key.
Parts = dict[str, list[Tensor]]
Conv = nn.Conv1d | nn.Conv2d
HighwayLayer = nn.Linear | Sequence[nn.Linear]


class Convolutions(NamedTuple):
    parts: Parts
    filters: list[tuple[int, int]]
    padding: int
    training: bool


def read_encoder(
    embedding: nn.Embedding | Tensor,
    convs: Conv | Iterable[Conv],
    highway: list[HighwayLayer],
    gate_first: bool,
    projection: nn.Linear | None,
    length_axis: int | None,
) -> tuple[Convolutions, Parts]:
    table = _read_embedding(embedding)
    convolutions = _read_convs(convs, table.shape[1], length_axis)
    parts = {"embedding.weight": [table]} | convolutions.parts
    parts |= read_highway(highway, gate_first, "highway.")
    if projection is not None:
        _check_plain(projection, "projection", nn.Linear)
        parts |= _named("projection", [projection.weight], [projection.bias])
    return convolutions, parts


def _read_embedding(embedding: nn.Embedding | Tensor) -> Tensor:
    if isinstance(embedding, Tensor):
        if embedding.dim() != 2:
            shape = tuple(embedding.shape)
            raise ValueError(f"embedding: expected shape (num_chars, char_dim), received {shape}")
        return embedding
    _check_plain(embedding, "embedding", nn.Embedding)
    _check_settings(embedding, "embedding", max_norm=None, scale_grad_by_freq=False, sparse=False)
    return embedding.weight


def _read_convs(convs: Conv | Iterable[Conv], dim: int, length_axis: int | None) -> Convolutions:
    check_choice("length_axis", length_axis, (None, 0, 1))
    layers = {f"convs.{i}": conv for i, conv in enumerate(as_list(convs))}
    if not layers:
        raise ValueError("convs: expected at least one, received none")
    for name, conv in layers.items():
        _check_plain(conv, name, nn.Conv1d, nn.Conv2d)
        _check_settings(conv, name, groups=1, dilation=(1,) * len(conv.kernel_size))
    axes = {name: _length_axes(conv, name, dim, length_axis) for name, conv in layers.items()}
    # A square kernel fits both ways, and is taken to lie as all its siblings do.
    common = set.intersection(*axes.values())

    parts: Parts = {}
    paddings = []
    for name, conv in layers.items():
        axis = min(common or axes[name])
        if len(common or axes[name]) > 1 and conv.kernel_size != (1, 1):
            raise ValueError(
                f"{name}: the kernel {conv.kernel_size} is square, so pass length_axis: "
                "0 if the input is (words, 1, length, char_dim), 1 if (words, 1, char_dim, length)"
            )
        if conv.stride[axis] != 1:
            raise ValueError(f"{name}: expected stride 1, received {conv.stride}")
        paddings.append(_padding(conv, name)[axis])
        if paddings[-1]:
            _check_settings(conv, name, padding_mode="zeros")
        weight = conv.weight.movedim(2 + axis, -1)
        if weight.dim() == 4:
            weight = weight.squeeze(1 if conv.in_channels == 1 else 2)
        parts |= _named(name, [weight], [conv.bias])
    if len(set(paddings)) > 1:
        raise ValueError(
            f"convs: expected one padding for all, received {paddings}; "
            "make a FusedCharCNN for each padding and concatenate their outputs"
        )
    weights = [parts[f"{name}.weight"][0] for name in layers]
    filters = [(weight.shape[2], weight.shape[0]) for weight in weights]
    return Convolutions(parts, filters, paddings[0], layers["convs.0"].training)


def _length_axes(conv: Conv, name: str, dim: int, given: int | None) -> set[int]:
    """The axes of the kernel that could run along the word."""
    if isinstance(conv, nn.Conv1d):
        _check_settings(conv, name, in_channels=dim)
        return {0}
    padding = _padding(conv, name)
    axes = {
        axis
        for axis in ((0, 1) if given is None else (given,))
        if {conv.in_channels, conv.kernel_size[1 - axis]} == {1, dim} and not padding[1 - axis]
    }
    if not axes:
        raise ValueError(
            f"{name}: expected a kernel that spans char_dim {dim}, padded only along the word"
            + ("" if given is None else f" (length_axis {given})")
            + f", received {conv}"
        )
    return axes


def _padding(conv: Conv, name: str) -> tuple[int, ...]:
    if not isinstance(conv.padding, str):
        return conv.padding
    if conv.padding == "valid":
        return (0, 0)
    if any(size % 2 == 0 for size in conv.kernel_size):
        raise ValueError(f"{name}: expected equal padding on both sides, received {conv}")
    return tuple(size // 2 for size in conv.kernel_size)


def read_highway(layers: list[HighwayLayer], gate_first: bool, prefix: str = "") -> Parts:
    parts: Parts = {}
    for j, layer in enumerate(layers):
        name, linears = f"{prefix}layers.{j}", as_list(layer)
        for linear in linears:
            _check_plain(linear, name, nn.Linear)
        shapes = [(linear.in_features, linear.out_features) for linear in linears]
        dim = shapes[0][0] if shapes else 0
        if shapes not in ([(dim, 2 * dim)], [(dim, dim)] * 2):
            raise ValueError(
                f"{name}: expected Linear(dim, 2 * dim) or a pair of Linear(dim, dim), such as "
                f"[(hidden, gate)]; received {layer}"
            )
        weights = [half for linear in linears for half in linear.weight.split(dim)]
        biases = [
            half for x in linears for half in ([None] if x.bias is None else x.bias.split(dim))
        ]
        order = -1 if gate_first else 1
        parts |= _named(name, weights[::order], biases[::order])
    return parts


def bias_of(layer: Any) -> Tensor:
    """A layer that came without a bias stays without one, and the kernels get zeros."""
    bias = layer.bias
    return layer.weight.new_zeros(layer.weight.shape[0]) if bias is None else bias


def as_list(layers: Any) -> list[Any]:
    """One layer, or any collection of them."""
    if isinstance(layers, nn.ModuleDict | dict):
        return list(layers.values())
    return list(layers) if isinstance(layers, Iterable) else [layers]


def _named(name: str, weights: list[Tensor], biases: Sequence[Tensor | None]) -> Parts:
    present = [bias for bias in biases if bias is not None]
    if not present:
        return {f"{name}.weight": weights}
    if len(present) < len(biases):
        raise ValueError(
            f"{name}: the two halves share one bias, so expected both to have one or neither; "
            "give the other Linear a bias of zeros"
        )
    return {f"{name}.weight": weights, f"{name}.bias": present}


def _check_plain(layer: Any, name: str, *kinds: type[nn.Module]) -> None:
    """The layer must compute what its weights say, and nothing more."""
    if not isinstance(layer, kinds) or not any(
        computes_as(layer, k) for k in (*kinds, FusedLinear)
    ):
        expected = " or ".join(f"nn.{kind.__name__}" for kind in kinds)
        raise TypeError(f"{name}: expected a plain {expected}, received {type(layer)}")
    if layer._forward_hooks or layer._forward_pre_hooks or hasattr(layer, "parametrizations"):
        raise ValueError(
            f"{name}: expected no forward hook or parametrization, which would be lost; "
            "remove it first (pruning and weight norm have functions for that)"
        )


def _check_settings(layer: nn.Module, name: str, **settings: object) -> None:
    for setting, expected in settings.items():
        if (received := getattr(layer, setting)) != expected:
            raise ValueError(f"{name}: expected {setting}={expected!r}, received {received!r}")


def adopt(module: nn.Module, parts: Parts) -> None:
    """Give a module that was built on the meta device a copy of each part."""
    kinds = {(part.dtype, part.device) for pieces in parts.values() for part in pieces}
    if len(kinds) > 1:
        received = " and ".join(sorted(f"{dtype} on {device}" for dtype, device in kinds))
        raise ValueError(f"expected weights of one dtype and device, received {received}")
    for key, _ in list(module.named_parameters()):
        if key.endswith(".bias") and key not in parts:
            _set(module, key, None)
    _check_fit(module.state_dict(), parts)
    copies: dict[tuple, nn.Parameter] = {}  # by where their parts lie, so that tied layers stay so
    for key, pieces in parts.items():
        if len({part.requires_grad for part in pieces}) > 1:
            raise ValueError(f"{key}: expected both halves frozen or neither, received one")
        places = tuple((part.data_ptr() or id(part), part.shape, part.stride()) for part in pieces)
        if places not in copies:
            taken = {place for others in copies for place in others}
            if pieces[0].requires_grad and len(set(places) - taken) < len(places):
                raise ValueError(f"{key}: expected both halves tied to one layer or neither")
            joined = torch.cat([part.detach() for part in pieces]).contiguous()
            copies[places] = nn.Parameter(joined, pieces[0].requires_grad)
        _set(module, key, copies[places])


def write_back(state: dict[str, Tensor], parts: Parts) -> None:
    _check_fit(state, parts)
    for key, pieces in parts.items():
        for part, values in zip(pieces, state[key].chunk(len(pieces)), strict=True):
            part.detach().copy_(values)


def _set(module: nn.Module, key: str, parameter: nn.Parameter | None) -> None:
    path, _, name = key.rpartition(".")
    module.get_submodule(path).register_parameter(name, parameter)


def _check_fit(state: dict[str, Tensor], parts: Parts) -> None:
    for key in state | parts:
        pieces = parts.get(key)
        expected = tuple(state[key].shape) if key in state else None
        received = (sum(map(len, pieces)), *pieces[0].shape[1:]) if pieces else None
        if expected != received:
            raise ValueError(f"{key}: expected shape {expected}, received {received}")
