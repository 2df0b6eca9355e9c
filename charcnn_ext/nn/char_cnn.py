from collections.abc import Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from charcnn_ext.nn import altered, checkpoints, torch_layers
from charcnn_ext.nn.checkpoints import File
from charcnn_ext.nn.highway import FusedHighway
from charcnn_ext.nn.linear import FusedLinear
from charcnn_ext.nn.torch_layers import Conv, HighwayLayer
from charcnn_ext.ops.activation import ACTIVATIONS
from charcnn_ext.ops.char_conv import ConvOptions, char_conv, char_conv_by_calls
from charcnn_ext.ops.checks import check_at_least, check_choice, check_integers
from charcnn_ext.ops.dispatch import uses_kernels
from charcnn_ext.ops.linear import as_rows
from charcnn_ext.ops.rows import gather_rows, unique_rows

SMALL_FILTERS = tuple((width, 25 * width) for width in range(1, 7))


class FusedCharCNN(nn.Module):
    """A vector for each word from its characters: integer ids (..., length) -> (..., output_dim).

    Embeds the characters, convolves them with `filters`, given as (width, count) pairs, takes the
    max over positions and applies `activation`; then `highway_layers` highway layers, and a
    projection if `output_dim` is given. `load_state_dict` also takes AllenNLP's and CharacterBERT's
    keys.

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
        if padding_idx is not None and not -num_chars <= padding_idx < num_chars:
            raise ValueError(f"padding_idx: expected 0 to {num_chars - 1}, received {padding_idx}")

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.activation = activation
        self.conv_padding = conv_padding
        self.mask_padding = mask_padding
        self.char_dropout = char_dropout
        self._options(padding_idx)  # checks
        table = torch.empty(num_chars, char_dim, **factory)
        self.embedding = nn.Embedding.from_pretrained(table, False, padding_idx)
        if not table.is_meta:  # there, normal_ would spend a second importing the compiler
            self.embedding.reset_parameters()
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

    @classmethod
    def from_torch(
        cls,
        embedding: nn.Embedding | Tensor,
        convs: Conv | Iterable[Conv],
        *,
        activation: str | None,
        highway: nn.Linear | Iterable[HighwayLayer] = (),
        gate: str | None = None,
        gate_first: bool = False,
        projection: nn.Linear | None = None,
        length_axis: int | None = None,
        padding_idx: int | None = None,
        mask_padding: bool = False,
        char_dropout: float = 0.0,
    ) -> Self:
        """An encoder with a copy of these layers' weights, frozen where they are.

        The weights show neither `activation` nor `gate`, so those have no default.

        Args:
            embedding: an nn.Embedding, or its table alone.
            highway, gate, gate_first: as for FusedHighway.from_torch.
            length_axis: the axis of a Conv2d's kernel that runs along the word, 0 or 1. Needed
                only when every kernel is square.
            padding_idx: in place of the embedding's own.
        """
        layers = torch_layers.as_list(highway)
        convolutions, parts = torch_layers.read_encoder(
            embedding, convs, layers, gate_first, projection, length_axis
        )
        options: dict[str, Any] = {"gate": gate} if layers or gate else {}
        if padding_idx is None:
            padding_idx = getattr(embedding, "padding_idx", None)
        num_chars, char_dim = parts["embedding.weight"][0].shape
        module = cls(
            num_chars,
            char_dim,
            convolutions.filters,
            activation=activation,
            padding_idx=padding_idx,
            highway_layers=len(layers),
            output_dim=None if projection is None else projection.out_features,
            conv_padding=convolutions.padding,
            mask_padding=mask_padding,
            char_dropout=char_dropout,
            device="meta",
            **options,
        )
        torch_layers.adopt(module, parts)
        # Convolutions kept in a plain list miss their model's eval(), and an embedding does not.
        return module.train(getattr(embedding, "training", convolutions.training))

    def to_torch(
        self,
        embedding: nn.Embedding | Tensor,
        convs: Conv | Iterable[Conv],
        *,
        highway: nn.Linear | Iterable[HighwayLayer] = (),
        gate: str | None = None,
        gate_first: bool = False,
        projection: nn.Linear | None = None,
        length_axis: int | None = None,
    ) -> None:
        """Copy the weights into plain layers, described as for `from_torch`."""
        layers = torch_layers.as_list(highway)
        convolutions, parts = torch_layers.read_encoder(
            embedding, convs, layers, gate_first, projection, length_axis
        )
        if convolutions.padding != self.conv_padding:
            raise ValueError(
                f"convs: expected padding {self.conv_padding}, received {convolutions.padding}"
            )
        state = self.state_dict()
        if layers:
            state |= self.highway.state_for_gate(gate, "highway.")
        torch_layers.write_back(state, parts)

    @classmethod
    def from_elmo(cls, options: File | Mapping[str, Any], weights: File) -> Self:
        """The encoder of a published ELMo model, from its JSON options and its HDF5 weights."""
        state, activation = checkpoints.read_elmo(options, weights)
        return cls._from_state(state, activation=activation, padding_idx=None, gate="carry")

    @classmethod
    def from_allennlp(
        cls, state_dict: Mapping[str, Tensor], prefix: str = "", *, activation: str | None = "relu"
    ) -> Self:
        """The encoder under `prefix` in a state dict of AllenNLP's or CharacterBERT's."""
        state, conventions = checkpoints.read_allennlp(state_dict, prefix)
        return cls._from_state(state, activation=activation, **conventions)

    @classmethod
    def _from_state(cls, state: dict[str, Tensor], **options: Any) -> Self:
        module = cls(**checkpoints.sizes_of(state), **options, device="meta")
        module.load_state_dict({key: tensor.to("meta") for key, tensor in state.items()})  # checks
        torch_layers.adopt(module, {key: [tensor] for key, tensor in state.items()})
        return module.requires_grad_()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        checkpoints.rename_encoder_keys(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def reset_parameters(self) -> None:
        layer: Any
        for layer in (self.embedding, *self.convs, self.highway, self.projection):
            if layer is not None:
                layer.reset_parameters()

    def forward(self, ids: Tensor) -> Tensor:
        check_integers(ids, "ids")
        if ids.dim() == 0:
            raise ValueError("ids: expected shape (..., length), received ()")
        words, rest = as_rows(ids).long(), self._after_pooling()
        one_word = not torch.compiler.is_compiling() and words.shape[0] == 1
        if not uses_kernels(words) or one_word or not self._can_share_words(rest):
            vectors = _through(rest, self.pool(words))
            # The gradient needs them, and the caller may write there. torch.jit.trace checks that
            # it finds the same graph without gradients.
            if not rest and (vectors.requires_grad or torch.jit.is_tracing()):
                vectors = vectors.clone()
        elif not rest:
            vectors = self._pool_by_weights(*unique_rows(words))
        else:
            distinct, index = unique_rows(words)
            vectors = gather_rows(_through(rest, self._pool_by_weights(distinct)), index)
        return vectors.view(*ids.shape[:-1], self.output_dim)

    def encode(self, words: Tensor) -> Tensor:
        """The forward pass for (words, length) ids that are already distinct."""
        return _through(self._after_pooling(), self.pool(words))

    def pool(self, words: Tensor) -> Tensor:
        """`encode` before the highway and the projection."""
        pool = self._pool_by_weights if self._pools_plainly() else self._pool_by_calls
        return pool(words.long())

    def _pool_by_weights(self, words: Tensor, index: Tensor | None = None) -> Tensor:
        """With an `index`, those rows of the result."""
        embedding, convs = self.embedding, list(self.convs)
        for layer in (embedding, *convs):
            altered.refresh_weights(layer)
        table = embedding.weight
        if words.device != table.device:
            raise ValueError(f"ids: expected device {table.device}, received {words.device}")
        weights: list[Any] = [conv.weight for conv in convs]
        biases = [torch_layers.bias_of(conv) for conv in convs]
        options = self._options(embedding.padding_idx)
        return char_conv(words, table, weights, biases, options, self._dropout(), index)

    def _pool_by_calls(self, words: Tensor) -> Tensor:
        # An adapter holds the embedding that it wraps.
        rows = [getattr(layer, "padding_idx", None) for layer in self.embedding.modules()]
        options = self._options(next((row for row in rows if row is not None), None))
        widths = [width for width, _ in self.filters]
        return char_conv_by_calls(
            words, self.embedding, list(self.convs), widths, options, self._dropout()
        )

    def _options(self, padding_idx: int | None) -> ConvOptions:
        if padding_idx is None and self.mask_padding:
            raise ValueError("mask_padding: expected a padding_idx to mask, received None")
        return ConvOptions(self.activation, self.conv_padding, padding_idx, self.mask_padding)

    def _dropout(self) -> float:
        return self.char_dropout if self.training else 0.0

    def _pools_plainly(self) -> bool:
        convs = [altered.is_plain_conv(conv, self.conv_padding) for conv in self.convs]
        return all(convs) and altered.is_plain_embedding(self.embedding)

    def _after_pooling(self) -> list[nn.Module]:
        highway, projection = self.highway, self.projection
        idle = altered.is_plain(highway, FusedHighway) and len(highway.layers) == 0
        rest: list[nn.Module] = [] if idle else [highway]
        return rest if projection is None else [*rest, projection]

    def _can_share_words(self, rest: list[nn.Module]) -> bool:
        """Not with dropout, nor with an altered layer, which may be random or count its rows."""
        for part in rest:
            layers: Any = part.layers if altered.is_plain(part, FusedHighway) else [part]
            if not all(altered.is_plain_linear(layer) for layer in layers):
                return False
        return not self._dropout() and self._pools_plainly()

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, mask_padding={self.mask_padding}"


def _through(layers: list[nn.Module], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x
