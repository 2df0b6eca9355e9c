from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from charcnn_ext.nn import altered, checkpoints, torch_layers
from charcnn_ext.nn.torch_layers import HighwayLayer
from charcnn_ext.ops.activation import ACTIVATIONS
from charcnn_ext.ops.checks import check_at_least, check_choice, check_features
from charcnn_ext.ops.highway import gated, highway
from charcnn_ext.ops.linear import as_rows

_GATE_BIASES = {"transform": -2.0, "carry": 1.0}  # both start by letting the input through


class _Layer(nn.Linear):
    """Holds one layer's weights. It sets its own gate bias, since tools reset layers one by one."""

    def __init__(self, dim: int, gate_bias: float, **factory: Any) -> None:
        self.gate_bias = gate_bias
        super().__init__(dim, 2 * dim, **factory)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.bias is not None:
            nn.init.constant_(self.bias[self.in_features :], self.gate_bias)


class FusedHighway(nn.Module):
    """Highway layers: (..., dim) -> (..., dim).

    Each of `layers` maps dim to 2 * dim: the hidden half h first, the gate half g second.
    A "transform" gate gives g * h + (1 - g) * x, and a "carry" gate g * x + (1 - g) * h.
    `load_state_dict` also takes the keys of AllenNLP's Highway.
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
            _Layer(dim, self.gate_bias, device=device, dtype=dtype) for _ in range(num_layers)
        )

    @classmethod
    def from_torch(
        cls,
        layers: nn.Linear | Iterable[HighwayLayer],
        *,
        gate: str,
        gate_first: bool = False,
        activation: str | None = "relu",
    ) -> Self:
        """A highway with a copy of these layers' weights, frozen where they are.

        Args:
            layers: each a Linear(dim, 2 * dim), or a pair (hidden, gate) of Linear(dim, dim).
            gate: "transform" or "carry". The weights do not show which, so there is no default.
            gate_first: the gate is the first half, or the first of the pair.
        """
        given = torch_layers.as_list(layers)
        check_at_least(1, layers=len(given))
        parts = torch_layers.read_highway(given, gate_first)
        dim = parts["layers.0.weight"][0].shape[1]
        module = cls(dim, len(given), activation=activation, gate=gate, device="meta")
        torch_layers.adopt(module, parts)
        return module.train(torch_layers.as_list(given[0])[0].training)

    def to_torch(
        self, layers: nn.Linear | Iterable[HighwayLayer], *, gate: str, gate_first: bool = False
    ) -> None:
        """Copy the weights into plain layers, described as for `from_torch`."""
        parts = torch_layers.read_highway(torch_layers.as_list(layers), gate_first)
        torch_layers.write_back(self.state_for_gate(gate), parts)

    def state_for_gate(self, gate: Any, prefix: str = "") -> dict[str, Tensor]:
        """The state dict of the equal highway with this kind of gate."""
        check_choice("gate", gate, tuple(_GATE_BIASES))
        state = self.state_dict(prefix=prefix)
        if gate == self.gate:
            return state
        return {key: checkpoints.other_gate(tensor) for key, tensor in state.items()}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        checkpoints.rename_highway_keys(state_dict, prefix, self.gate)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def reset_parameters(self) -> None:
        layer: Any
        for layer in self.layers:
            layer.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = self._through(layer, x)
        return x

    def _through(self, layer: Any, x: Tensor) -> Tensor:
        options = self.activation, self.gate == "carry"
        if not altered.is_plain_linear(layer):
            return gated(x, layer(x), *options)
        altered.refresh_weights(layer)
        weight = layer.weight
        check_features(x, "input", self.dim, weight)
        rows = highway(as_rows(x), weight, torch_layers.bias_of(layer), *options)
        return rows if x.dim() == 2 else rows.view(x.shape)

    def extra_repr(self) -> str:
        return f"{self.dim}, activation={self.activation!r}, gate={self.gate!r}"
