"""Character embedding, convolutions, max over positions and activation: see csrc/char_conv.h."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from charcnn_ext.ops import dispatch
from charcnn_ext.ops.activation import activate
from charcnn_ext.ops.checks import check_range
from charcnn_ext.ops.dispatch import Launch, widen
from charcnn_ext.ops.dropout import dropout as drop
from charcnn_ext.ops.linear import linear

Layer = Callable[[Tensor], Tensor]

_MAX_CUDA_CONVS = 32  # kMaxConvs in csrc/cuda/char_conv.cu


class ConvOptions(NamedTuple):
    activation: str | None = "tanh"
    conv_padding: int = 0
    padding_idx: int | None = 0
    mask_padding: bool = False


def char_conv(
    ids: Tensor,
    embedding: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    options: ConvOptions,
    dropout: float = 0.0,
    index: Tensor | None = None,
) -> Tensor:
    """int64 ids (words, length) -> (words, features). Each weight is (count, char_dim, width).

    With an `index` the result is those rows, and the backward pass sums their gradients as it goes.
    """
    # Dropout gives each occurrence of a character its own vector, so no table can stand for them.
    if dropout > 0 or not dispatch.uses_kernels(embedding, cuda=len(weights) <= _MAX_CUDA_CONVS):
        output = char_conv_reference(ids, embedding, weights, biases, options, dropout)
        return output if index is None else output.index_select(0, index)
    output, copies, *_ = _forward(
        ids,
        index,
        widen(embedding),
        [widen(weight) for weight in weights],
        [widen(bias) for bias in biases],
        options.activation or "none",
        options.conv_padding,
        -1 if options.padding_idx is None else options.padding_idx,
        options.mask_padding,
    )
    return dispatch.narrow(output if index is None else copies, embedding.dtype)


def char_conv_reference(
    ids: Tensor,
    embedding: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    options: ConvOptions,
    dropout: float = 0.0,
) -> Tensor:
    check_range(ids, "character id", embedding.shape[0])
    embed = partial(F.embedding, weight=embedding, padding_idx=options.padding_idx)
    widest = max([weight.shape[2] for weight in weights])
    x, blocked, missing = _embedded(ids, embed, widest, options, dropout)
    edge = options.conv_padding
    if _is_traced() or missing or not ids.shape[1]:
        x, edge = F.pad(x, (0, 0, edge, edge + missing)), 0
    x = x.transpose(1, 2)

    pooled = []
    for weight, bias in zip(weights, biases, strict=True):
        if blocked is None:
            pooled.append(activate(_best_window(x, weight, bias, edge), options.activation))
        else:
            windows = _convolve(x, weight, bias, edge)
            pooled.append(_pool(windows, blocked, weight.shape[2], options.activation))
    return torch.cat(pooled, 1)


def char_conv_by_calls(
    ids: Tensor,
    embed: Layer,
    convs: Sequence[Layer],
    widths: Sequence[int],
    options: ConvOptions,
    dropout: float,
) -> Tensor:
    """`char_conv` for layers that must be called. Each convolution adds its own padding."""
    x, blocked, missing = _embedded(ids, embed, max(widths), options, dropout)
    x = F.pad(x, (0, 0, 0, missing)).transpose(1, 2)
    layers = zip(convs, widths, strict=True)
    return torch.cat([_pool(f(x), blocked, width, options.activation) for f, width in layers], 1)


def _embedded(
    ids: Tensor, embed: Layer, widest: int, options: ConvOptions, dropout: float
) -> tuple[Tensor, Tensor | None, int]:
    """(words, length, char_dim); the positions that no window may cover; and how many zero vectors
    must still follow for the widest filter to fit.
    """
    _, edge, padding_idx, mask_padding = options
    length = ids.shape[1]  # a symbol under torch.export, a tensor under torch.jit.trace
    larger: Any = torch.clamp_min if isinstance(length, Tensor) else torch.sym_max
    if isinstance(length, int):  # torch 2.11 cannot compile sym_max of two plain numbers
        larger = max
    missing = larger(length, widest - 2 * edge) - length
    if padding_idx is not None:
        ids, missing = F.pad(ids, (0, missing), value=padding_idx), 0
    x = drop(embed(ids), dropout)
    blocked = None
    if mask_padding and padding_idx is not None:
        real = ids != padding_idx
        x = x.masked_fill(~real.unsqueeze(2), 0)
        blocked = _blocked_positions(real, edge)
    if isinstance(length, torch.SymInt):
        # A program exported for any length would refuse the length that leaves a filter a single
        # window, so it gets one more, which never counts.
        if blocked is None:
            blocked = ids.new_zeros(1, 1, x.shape[1] + missing + 2 * edge, dtype=torch.bool)
        blocked, missing = F.pad(blocked, (0, 1), value=True), missing + 1
    return x, blocked, missing


def _pool(windows: Tensor, blocked: Tensor | None, width: int, activation: str | None) -> Tensor:
    if blocked is None:
        return activate(windows.max(2).values, activation)
    excluded = _any_within(blocked, width)
    best = activate(windows.masked_fill(excluded, -torch.inf).max(2).values, activation)
    return best.masked_fill(excluded.all(2), 0)


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _convolve(x: Tensor, weight: Tensor, bias: Tensor, edge: int) -> Tensor:
    if edge or not torch.compiler.is_compiling() or dispatch.is_exporting():
        return F.conv1d(x, weight, bias, padding=edge)
    # As a product, since Inductor would compile a convolution's gradient anew for each length.
    width, chars = weight.shape[2], x.transpose(1, 2)
    taps = [chars[:, tap : chars.shape[1] - width + 1 + tap] for tap in range(width)]
    return linear(torch.cat(taps, 2), weight.transpose(1, 2).flatten(1), bias).transpose(1, 2)


def _best_window(x: Tensor, weight: Tensor, bias: Tensor, edge: int) -> Tensor:
    if _is_traced() or not x.is_cpu:
        return _convolve(x, weight, bias, edge).max(2).values
    # Faster on the CPU, since it stays channels-last; but pooling would fix a trace's length.
    windows = F.conv2d(x.unsqueeze(2), weight.unsqueeze(2), bias, padding=(0, edge))
    return F.max_pool2d(windows, (1, windows.shape[3])).flatten(1)


def _blocked_positions(real: Tensor, edge: int) -> Tensor:
    """(words, 1, length + 2 * edge): padding inside a word, and all beyond `edge` from its ends."""
    seen = real.cumsum(1)
    inside = (seen > 0) & ((seen < real.sum(1, keepdim=True)) | real)
    near = _any_within(F.pad(inside, (2 * edge, 2 * edge)), 2 * edge + 1)
    return (~near | F.pad(inside & ~real, (edge, edge))).unsqueeze(1)


def _any_within(flags: Tensor, width: int) -> Tensor:
    """Whether each window along the last axis holds a flag."""
    counts = F.pad(flags.cumsum(-1), (1, 0))
    return counts[..., width:] > counts[..., :-width]


def meets_cpu_kernels(x: Tensor) -> bool:
    """Only those take an index going backward, and only the CUDA ones keep notes."""
    return x.is_cpu


def _fields(ids: Tensor, embedding: Tensor, weights: list[Tensor], *rest: Any) -> tuple:
    return (ids.contiguous(), embedding.contiguous(), [w.contiguous() for w in weights], *rest)


def _run_forward(
    launch: Launch,
    ids: Tensor,
    index: Tensor | None,
    embedding: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    *options: Any,
) -> tuple[Tensor, ...]:
    output = embedding.new_empty(ids.shape[0], sum(weight.shape[0] for weight in weights))
    winners = torch.empty_like(output, dtype=torch.int16)
    room = 0
    if not meets_cpu_kernels(output):  # see Spelling in csrc/cuda/spelling.cuh
        stride = ids.shape[1] + max(weight.shape[2] for weight in weights) + 2 * options[1]
        room = 4 + embedding.shape[0] + ids.shape[0] * (stride + 6)
    notes = ids.new_empty(room, dtype=torch.int32)
    conv = _fields(ids, embedding, weights, *options, output, winners, notes)
    launch("char_conv_forward", ids.device, (conv, [bias.contiguous() for bias in biases]))
    copies = output.new_empty(0) if index is None else output.index_select(0, index)
    return output, copies, winners, notes


def _run_backward(
    launch: Launch,
    grad: Tensor,
    wanted: list[bool],
    index: Tensor | None,
    output: Tensor,
    winners: Tensor,
    notes: Tensor,
    ids: Tensor,
    embedding: Tensor,
    weights: list[Tensor],
    *options: Any,
) -> list[Tensor]:
    """The wanted ones among the gradients of the embedding, the weights and the biases."""
    shapes = [embedding.shape, *(w.shape for w in weights), *(w.shape[:1] for w in weights)]
    grads = [grad.new_empty(s) if want else None for s, want in zip(shapes, wanted, strict=True)]
    conv = _fields(
        ids, embedding, weights, *options, output.contiguous(), winners.contiguous(), notes
    )
    first_bias = 1 + len(weights)
    if index is not None and not meets_cpu_kernels(grad):
        grad, index = output.new_zeros(output.shape).index_add_(0, index, grad), None
    index = None if index is None else index.contiguous()
    arguments = (conv, grad.contiguous(), grads[0], grads[1:first_bias], grads[first_bias:], index)
    launch("char_conv_backward", ids.device, arguments)
    return [gradient for gradient in grads if gradient is not None]


class CharConvFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        ids: Tensor,
        index: Tensor | None,
        options: tuple,
        embedding: Tensor,
        *filters: Tensor,
    ) -> tuple[Tensor, ...]:
        weights, biases = filters[: len(filters) // 2], filters[len(filters) // 2 :]
        output, copies, *kept = _forward(ids, index, embedding, weights, biases, *options)
        ctx.save_for_backward(index, output, *kept, ids, embedding, *weights)
        ctx.options = options
        ctx.mark_non_differentiable(copies if index is None else output)
        ctx.set_materialize_grads(False)
        return output, copies, *kept

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        dispatch.refuse_second_derivative()
        saved = ctx.saved_tensors
        wanted, grad = ctx.needs_input_grad, output_grads[0 if saved[0] is None else 1]
        if grad is None:
            return (None,) * len(wanted)
        grads = iter(_backward(grad, wanted[3:], *saved[:6], saved[6:], *ctx.options))
        return tuple(next(grads) if want else None for want in wanted)


_OPTIONS = "str activation, int conv_padding, int padding_idx, bool mask_padding"
_forward = dispatch.define(
    "char_conv(Tensor ids, Tensor? index, Tensor embedding, Tensor[] weights, Tensor[] biases,"
    f" {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _run_forward,
    lambda ids, index, embedding, weights, biases, *options: CharConvFunction.apply(
        ids, index, options, embedding, *weights, *biases
    ),
    cuda=True,
)
_backward = dispatch.define(
    "char_conv_backward(Tensor grad, bool[] wanted, Tensor? index, Tensor output, Tensor winners,"
    f" Tensor notes, Tensor ids, Tensor embedding, Tensor[] weights, {_OPTIONS}) -> Tensor[]",
    _run_backward,
    cuda=True,
)
