"""Each public module, tiny, with inputs of any size and a function from those to one tensor."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from charcnn_ext.nn import FullSoftmax, FusedCharCNN, FusedHighway, FusedLSTM, HierarchicalSoftmax


def words(*shape, num_chars=11):
    """Ids (..., length) of words of every length, many of them repeated."""
    length = shape[-1]
    pool = torch.randint(1, num_chars, (9, length))
    pool = pool.masked_fill(torch.arange(length) > torch.randint(length, (9, 1)), 0)
    return pool[torch.randint(9, shape[:-1])]


def hidden_and_target(rows, columns):
    target = torch.randint(23, (rows, columns))
    target[0, 0] = -100
    return torch.randn(rows, columns, 6), target


class Subject(NamedTuple):
    build: Callable  # (device=, dtype=) -> module
    inputs: Callable  # (rows, columns) -> the arguments of forward


def _char_cnn(**options):
    return Subject(
        lambda **factory: FusedCharCNN(11, 4, [(1, 3), (4, 5)], **options, **factory),
        lambda rows, columns: (words(rows, 2, columns),),
    )


SUBJECTS = {
    "char_cnn": _char_cnn(highway_layers=1, output_dim=6),
    "masked_char_cnn": _char_cnn(activation="relu", conv_padding=1, mask_padding=True),
    "highway": Subject(
        lambda **factory: FusedHighway(6, 2, **factory),
        lambda rows, columns: (torch.randn(rows, columns, 6),),
    ),
    "hierarchical_softmax": Subject(
        lambda **factory: HierarchicalSoftmax(6, 23, **factory), hidden_and_target
    ),
    "full_softmax": Subject(lambda **factory: FullSoftmax(6, 23, **factory), hidden_and_target),
    "lstm": Subject(
        lambda **factory: FusedLSTM(6, 4, 2, **factory),
        lambda rows, columns: (torch.randn(rows, columns, 6),),
    ),
}


def first(output):
    return output if isinstance(output, torch.Tensor) else output[0]


def cast(inputs, dtype):
    return tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)


def loss_of(output):
    """A number in which every element has its own weight."""
    return (output.flatten() * torch.arange(output.numel(), device=output.device).cos()).sum()


def results(module, inputs, call=None):
    """The output, then the gradients of the trainable parameters and floating-point inputs."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    output = first((module if call is None else call)(*inputs))
    leaves = [x for x in (*module.parameters(), *inputs) if x.requires_grad]
    return [output.detach(), *torch.autograd.grad(loss_of(output), leaves)]
