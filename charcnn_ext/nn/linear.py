from torch import Tensor, nn

from charcnn_ext.ops.checks import check_features
from charcnn_ext.ops.linear import linear


class FusedLinear(nn.Linear):
    """nn.Linear on this package's matrix product."""

    def forward(self, input: Tensor) -> Tensor:
        check_features(input, "input", self.in_features, self.weight)
        return linear(input, self.weight, self.bias)
