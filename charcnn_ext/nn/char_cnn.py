from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from charcnn_ext.nn.highway import FusedHighway
from charcnn_ext.nn.linear import FusedLinear
from charcnn_ext.ops.activation import ACTIVATIONS
from charcnn_ext.ops.char_conv import ConvOptions, char_conv
from charcnn_ext.ops.checks import check_at_least, check_choice, check_integers
from charcnn_ext.ops.linear import as_rows
from charcnn_ext.ops.rows import gather_rows, unique_rows

SMALL_FILTERS = tuple((width, 25 * width) for width in range(1, 7))


class FusedCharCNN(nn.Module):
    """A vector for each word from its characters: integer ids (..., length) -> (..., output_dim).

    Embeds the characters, convolves them with `filters`, given as (width, count) pairs, takes the
    max over positions and applies `activation`; then `highway_layers` highway layers, and a
    projection if `output_dim` is given.

    Args:
        padding_idx: as in nn.Embedding, this row gets no gradient. None makes every row learned.
        gate: the highway's kind of gate, "transform" or "carry".
        conv_padding: zero vectors on each side of a word, as nn.Conv1d's `padding`.
        mask_padding: leave padding out of the max, so that its amount does not matter. A filter
            wider than the word then gives 0.
        char_dropout: dropout on the embedded characters. Steps that apply it use torch's
            convolution.
    """

    def __init__(
        self,
        num_chars: int,
        char_dim: int = 15,
        filters: Iterable[tuple[int, int]] = SMALL_FILTERS,
        *,
        activation: str | None = "tanh",
        padding_idx: int | None = 0,
        highway_layers: int = 0,
        gate: str = "transform",
        output_dim: int | None = None,
        conv_padding: int = 0,
        mask_padding: bool = False,
        char_dropout: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.filters = tuple((width, count) for width, count in filters)
        check_at_least(1, num_chars=num_chars, char_dim=char_dim, filters=len(self.filters))
        for width, count in self.filters:
            check_at_least(1, filter_width=width, filter_count=count)
        check_at_least(0, highway_layers=highway_layers, conv_padding=conv_padding)
        check_choice("activation", activation, ACTIVATIONS)
        if not 0 <= char_dropout <= 1:
            raise ValueError(f"char_dropout: expected 0 to 1, received {char_dropout}")
        if padding_idx is None and mask_padding:
            raise ValueError("mask_padding: expected a padding_idx to mask, received None")
        if padding_idx is not None and not -num_chars <= padding_idx < num_chars:
            raise ValueError(f"padding_idx: expected 0 to {num_chars - 1}, received {padding_idx}")

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.activation = activation
        self.conv_padding = conv_padding
        self.mask_padding = mask_padding
        self.char_dropout = char_dropout
        self.embedding = nn.Embedding(num_chars, char_dim, padding_idx, **factory)
        self.convs = nn.ModuleList(
            nn.Conv1d(char_dim, count, width, padding=conv_padding, **factory)
            for width, count in self.filters
        )
        features = sum(count for _, count in self.filters)
        self.highway = FusedHighway(features, highway_layers, gate=gate, **factory)
        self.output_dim = features if output_dim is None else output_dim
        check_at_least(1, output_dim=self.output_dim)
        self.projection = (
            None if output_dim is None else FusedLinear(features, output_dim, **factory)
        )

    def forward(self, ids: Tensor) -> Tensor:
        words = self._as_words(ids)
        if self._dropout() > 0:
            vectors = self.encode(words).clone()  # the caller may write into the result
        else:
            distinct, index = unique_rows(words)
            vectors = gather_rows(self.encode(distinct), index)
        return vectors.view(*ids.shape[:-1], self.output_dim)

    def encode(self, words: Tensor) -> Tensor:
        """The forward pass for (words, length) ids that are already distinct."""
        vectors = self.highway(self.pool(words))
        return vectors if self.projection is None else self.projection(vectors)

    def pool(self, words: Tensor) -> Tensor:
        """`encode` before the highway and the projection."""
        embedding, convs = self.embedding, list(self.convs)
        options = ConvOptions(
            self.activation, self.conv_padding, embedding.padding_idx, self.mask_padding
        )
        weights: list[Any] = [conv.weight for conv in convs]
        biases: list[Any] = [conv.bias for conv in convs]
        return char_conv(words.long(), embedding.weight, weights, biases, options, self._dropout())

    def _dropout(self) -> float:
        return self.char_dropout if self.training else 0.0

    def _as_words(self, ids: Tensor) -> Tensor:
        check_integers(ids, "ids")
        if ids.dim() == 0:
            raise ValueError("ids: expected shape (..., length), received ()")
        device = self.embedding.weight.device
        if ids.device != device:
            raise ValueError(f"ids: expected device {device}, received {ids.device}")
        return as_rows(ids).long()

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, mask_padding={self.mask_padding}"
