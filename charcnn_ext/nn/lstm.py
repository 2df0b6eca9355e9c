from collections.abc import Callable

import torch
from torch import Tensor, nn

from charcnn_ext.ops.checks import check_features
from charcnn_ext.ops.cudnn_lstm import packed_lstm, padded_lstm
from charcnn_ext.ops.dispatch import joining, needs_grad, uses_half_precision, uses_kernels
from charcnn_ext.ops.dropout import dropout
from charcnn_ext.ops.linear import linear
from charcnn_ext.ops.lstm import lstm
from charcnn_ext.ops.lstm_stack import State, lstm_stack
from charcnn_ext.ops.resident_lstm import is_resident, resident_lstm


def _lowered(x: Tensor) -> Tensor:
    """Left to cast this itself, torch picks oneDNN's LSTM even on a CPU that lacks the type."""
    if x.is_cpu and x.dtype == torch.float32 and torch.is_autocast_enabled("cpu"):
        return x.to(torch.get_autocast_dtype("cpu"))
    return x


class FusedLSTM(nn.LSTM):
    """nn.LSTM, time first, with its parameter names and results, that can share repeated inputs.

    Attributes:
        weight_dropout: DropConnect on the recurrent weights while training.
        variational: keep one dropout mask between layers for all the steps.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        dropout: float = 0.0,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        between_layers = dropout if num_layers > 1 else 0.0
        super().__init__(
            input_size, hidden_size, num_layers, dropout=between_layers, device=device, dtype=dtype
        )
        self.weight_dropout = 0.0
        self.variational = False

    def forward(  # type: ignore[override]
        self, x: Tensor, state: State | None = None, index: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """x is (steps, batch, input_size), or (rows, input_size) with an index (steps, batch)."""
        if self.batch_first:
            raise ValueError("batch_first: expected False; transpose the input instead")
        weight = self._weights(0)[0]
        check_features(x, "input", self.input_size, weight)
        shape = self._check_shapes(x, index, state)
        if uses_kernels(weight):
            return self.recur(self.input_gates(x), index, state)
        if index is not None:
            x = x.float() if uses_half_precision(weight) else x  # the copies' gradients add up here
            x = x.index_select(0, index.flatten()).unflatten(0, shape)
        own_dropout = self.training and (self.weight_dropout or self.variational)
        if not (own_dropout or uses_half_precision(weight)):
            return super().forward(_lowered(x), state)
        return self._stack(lambda h, c: self._layer(0, x, h, c), state or self._zeros(shape[1]))

    def input_gates(self, x: Tensor, layer: int = 0) -> Tensor:
        """The input's share of a layer's gates, which a frozen model can keep for each word."""
        weight, _, bias, recurrent_bias = self._weights(layer)
        return linear(x, weight, bias + recurrent_bias)

    def recur(
        self, gates: Tensor, index: Tensor | None = None, state: State | None = None
    ) -> tuple[Tensor, State]:
        """The forward pass from the first layer's `input_gates`."""
        shape = self._check_shapes(gates, index, state)
        state = state or self._zeros(shape[1])
        drops = self.training and (self.dropout or self.weight_dropout)
        if not drops and not needs_grad(gates) and uses_kernels(gates):
            weights = [self._recurrent_weight(0)]
            for layer in range(1, self.num_layers):
                weights += self._weights(layer)
            if not needs_grad(*state, *weights):
                return lstm_stack(gates, index, state, weights)
        return self._stack(lambda h, c: lstm(gates, index, h, c, self._recurrent_weight(0)), state)

    def _zeros(self, batch: int) -> State:
        zeros = self._weights(0)[0].new_zeros(self.num_layers, batch, self.hidden_size)
        return zeros, zeros

    def _stack(
        self, first_layer: Callable[[Tensor, Tensor], State], state: State
    ) -> tuple[Tensor, State]:
        x, cell = first_layer(state[0][0], state[1][0])
        hiddens, cells = [x[-1]], [cell]
        for layer in range(1, self.num_layers):
            x = dropout(x, self.dropout if self.training else 0.0, 0 if self.variational else None)
            x, cell = self._layer(layer, x, state[0][layer], state[1][layer])
            hiddens.append(x[-1])
            cells.append(cell)
        with joining():
            return x, (torch.stack(hiddens), torch.stack(cells))

    def _layer(self, layer: int, x: Tensor, hidden: Tensor, cell: Tensor) -> State:
        weights = self._weights(layer)
        weights[1] = self._recurrent_weight(layer)
        if uses_kernels(weights[1]):
            return lstm(self.input_gates(x, layer), None, hidden, cell, weights[1])
        if is_resident(weights[1], x.shape[1]):
            return resident_lstm(self.input_gates(x, layer), hidden, cell, weights[1])
        if uses_half_precision(weights[1]):
            return padded_lstm(x, hidden, cell, weights)
        return packed_lstm(_lowered(x), hidden, cell, weights)

    def _weights(self, layer: int) -> list[Tensor]:
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        return [getattr(self, f"{name}_l{layer}") for name in names]

    def _recurrent_weight(self, layer: int) -> Tensor:
        weight = getattr(self, f"weight_hh_l{layer}")
        return dropout(weight, self.weight_dropout if self.training else 0.0)

    def _check_shapes(self, x: Tensor, index: Tensor | None, state: State | None) -> torch.Size:
        """Returns (steps, batch)."""
        shape = x.shape[:-1] if index is None else index.shape
        if len(shape) != 2 or shape[0] == 0 or (index is not None and x.dim() != 2):
            raise ValueError(
                "expected an input (steps, batch, features), or (rows, features) with an index "
                f"(steps, batch), and at least one step; received {tuple(x.shape)}"
                + ("" if index is None else f" with {tuple(index.shape)}")
            )
        expected = (self.num_layers, shape[1], self.hidden_size)
        for part in state or ():
            if part.shape != expected:
                raise ValueError(f"state: expected shape {expected}, received {tuple(part.shape)}")
        return shape
