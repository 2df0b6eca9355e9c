import torch
from torch import Tensor, nn

from charcnn_ext.ops.activation import ACTIVATIONS
from charcnn_ext.ops.checks import check_at_least, check_choice, check_features
from charcnn_ext.ops.highway import highway
from charcnn_ext.ops.linear import as_rows

_GATE_BIASES = {"transform": -2.0, "carry": 1.0}  # both start by letting the input through


class FusedHighway(nn.Module):
    """Highway layers: (..., dim) -> (..., dim).

    Each of `layers` maps dim to 2 * dim: the hidden half h first, the gate half g second.
    A "transform" gate gives g * h + (1 - g) * x, and a "carry" gate g * x + (1 - g) * h.
    """

    def __init__(
        self,
        dim: int,
        num_layers: int = 1,
        *,
        activation: str | None = "relu",
        gate: str = "transform",
        gate_bias: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_at_least(1, dim=dim)
        check_at_least(0, num_layers=num_layers)
        check_choice("activation", activation, ACTIVATIONS)
        check_choice("gate", gate, tuple(_GATE_BIASES))
        self.dim = dim
        self.activation = activation
        self.gate = gate
        self.gate_bias = _GATE_BIASES[gate] if gate_bias is None else gate_bias
        self.layers = nn.ModuleList(
            nn.Linear(dim, 2 * dim, device=device, dtype=dtype) for _ in range(num_layers)
        )
        self._reset_gate_biases()

    def reset_parameters(self) -> None:
        for layer in self._linears():
            layer.reset_parameters()
        self._reset_gate_biases()

    def _reset_gate_biases(self) -> None:
        for layer in self._linears():
            nn.init.constant_(layer.bias[self.dim :], self.gate_bias)

    def _linears(self) -> list[nn.Linear]:
        return list(self.layers)  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        layers = self._linears()
        if not layers:
            return x
        check_features(x, "input", self.dim, layers[0].weight)
        rows = as_rows(x)
        for layer in layers:
            rows = highway(rows, layer.weight, layer.bias, self.activation, self.gate == "carry")
        return rows if x.dim() == 2 else rows.view(x.shape)

    def extra_repr(self) -> str:
        return f"{self.dim}, activation={self.activation!r}, gate={self.gate!r}"
