"""Networks that read the previous words.

Each is called as `network(vectors, state, index)`: `vectors` is (distinct words, size) and `index`
(steps, batch) picks each token's row. It returns the output (steps, batch, hidden) and the next
state. A state is a tuple of (layers, batch, size) tensors.
"""

import torch
from torch import Tensor, nn

from charcnn_ext.models.config import Dropouts, ModelConfig
from charcnn_ext.nn import FusedLinear, FusedLSTM
from charcnn_ext.ops.dropout import dropout

State = tuple[Tensor, ...]


class Elman(nn.Module):
    """A simple recurrent network with tanh."""

    def __init__(self, config: ModelConfig, rate: float) -> None:
        super().__init__()
        sizes = config.vector_size, config.hidden_size, config.num_layers
        self.rnn = nn.RNN(*sizes, dropout=rate)

    def forward(self, vectors: Tensor, state: State, index: Tensor) -> tuple[Tensor, State]:
        # Rounding the state to bf16 at every step would add up, for little gain at 20 rows.
        with torch.autocast(vectors.device.type, enabled=False):
            output, hidden = self.rnn(nn.functional.embedding(index, vectors.float()), state[0])
        return output, (hidden,)


class Window(nn.Module):
    """Bengio's feed-forward model. Its state is the vectors of the words still in the window."""

    def __init__(self, config: ModelConfig, rate: float) -> None:
        super().__init__()
        self.window, self.dropout = config.window, rate
        sizes = [config.window * config.vector_size] + [config.hidden_size] * config.num_layers
        self.layers = nn.ModuleList(map(FusedLinear, sizes, sizes[1:]))

    def forward(self, vectors: Tensor, state: State, index: Tensor) -> tuple[Tensor, State]:
        steps = len(index)
        words = torch.cat([state[0], nn.functional.embedding(index, vectors)])
        hidden = torch.cat([words[lag : lag + steps] for lag in range(self.window)], 2)
        for depth, layer in enumerate(self.layers):
            if depth:
                hidden = dropout(hidden, self.dropout if self.training else 0.0)
            hidden = layer(hidden).tanh()
        return hidden, (words[steps:],)


def build_context(config: ModelConfig, rates: Dropouts) -> tuple[nn.Module, tuple[int, int, int]]:
    """The network, and its state's (tensors, layers, size)."""
    layers, hidden = config.num_layers, config.hidden_size
    rate = rates.dropout if layers > 1 else 0.0
    if config.context == "window":
        return Window(config, rate), (1, config.window - 1, config.vector_size)
    if config.context == "rnn":
        return Elman(config, rate), (1, layers, hidden)
    lstm = FusedLSTM(config.vector_size, hidden, layers, dropout=rate)
    lstm.weight_dropout, lstm.variational = rates.weight_dropout, rates.variational
    return lstm, (2, layers, hidden)
