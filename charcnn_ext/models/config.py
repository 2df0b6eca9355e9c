"""What a neural model is made of."""

from dataclasses import dataclass
from typing import Literal

from charcnn_ext.errors import CharCNNError, check_range


@dataclass(frozen=True)
class ModelConfig:
    """The architecture. It is saved with the model; the defaults are `char-small`."""

    encoder: Literal["char", "word", "morph", "char+word"] = "char"
    """What a word's vector is made from; char+word concatenates the two."""
    char_dim: int = 15
    """Size of a character's embedding."""
    filters: tuple[int, ...] = (25, 50, 75, 100, 125, 150)
    """Number of filters of width 1, 2, 3...; 0 skips a width."""
    conv_layers: int = 1
    """Convolution layers before the pooling; more than one runs in plain PyTorch."""
    word_dim: int = 200
    """Size of a word's or morpheme's embedding."""
    highway_layers: int = 1
    """Highway layers on the word's vector."""
    mlp_layers: int = 0
    """Plain ReLU layers on the word's vector, after any highway layers."""
    context: Literal["lstm", "rnn", "window"] = "lstm"
    """The network that reads the previous words."""
    hidden_size: int = 300
    """Units in each layer of the context network."""
    num_layers: int = 2
    """Layers of the context network."""
    window: int = 4
    """Previous words that the window model sees."""
    softmax: Literal["auto", "full", "hierarchical"] = "auto"
    """The output layer; auto is hierarchical above 50,000 words."""
    num_clusters: int | None = None
    """Clusters of the hierarchical softmax; None is the square root of the vocabulary's size."""
    spell_rare: bool = False
    """Read a word outside the vocabulary by its spelling, so that only the target is <unk>."""

    def __post_init__(self) -> None:
        check_range(self, "char_dim word_dim hidden_size window num_clusters", 1)
        check_range(self, "conv_layers num_layers", 1, 1000)
        check_range(self, "highway_layers mlp_layers", 0, 1000)
        if not any(self.filters) or min(self.filters) < 0:
            raise CharCNNError(f"--filters needs counts of 0 or more, not all 0: {self.filters}")

    @property
    def reads_chars(self) -> bool:
        return "char" in self.encoder

    @property
    def embeds_words(self) -> bool:
        return self.encoder != "char"

    @property
    def filter_pairs(self) -> tuple[tuple[int, int], ...]:
        """(width, count) for each width in use."""
        return tuple((width, count) for width, count in enumerate(self.filters, 1) if count)

    @property
    def vector_size(self) -> int:
        """Size of the encoder's output."""
        return self.reads_chars * sum(self.filters) + self.embeds_words * self.word_dim

    def count_parameters(self, num_words: int, num_chars: int, num_morphemes: int) -> int:
        """The model's size, known before anything is allocated."""
        vector, hidden = self.vector_size, self.hidden_size
        total = (self.embeds_words * num_words + num_morphemes) * self.word_dim
        total += num_chars * self.char_dim
        for width, count in self.filter_pairs if self.reads_chars else ():
            total += count * (width * self.char_dim + 1 + (self.conv_layers - 1) * (3 * count + 1))
        total += (2 * self.highway_layers + self.mlp_layers) * vector * (vector + 1)
        deeper = (self.num_layers - 1) * hidden
        if self.context == "window":
            total += hidden * (self.window * vector + deeper + self.num_layers)
        else:
            gates = 4 if self.context == "lstm" else 1
            total += gates * hidden * (vector + deeper + self.num_layers * (hidden + 2))
        clusters = (self.num_clusters or 0) if self.softmax == "hierarchical" else 0
        return total + (num_words + clusters) * (hidden + 1)


@dataclass(frozen=True)
class Dropouts:
    """Regularisation. It acts only in training and is no part of a saved model."""

    dropout: float = 0.5
    """Dropout between the context network's layers and before the softmax."""
    input_dropout: float = 0.0
    """Dropout on word vectors, with one mask for each distinct word of a batch."""
    word_dropout: float = 0.0
    """Share of a batch's distinct words whose whole vector is dropped."""
    weight_dropout: float = 0.0
    """Dropout on the LSTM's recurrent weights."""
    variational: bool = False
    """Keep one dropout mask for all steps of a batch."""
    activation_penalty: float = 0.0
    """Add this times the mean square of the context network's output to each token's loss."""
    tying: float = 0.0
    """Weight of a penalty that ties each word's vector to its row of a full softmax."""

    def __post_init__(self) -> None:
        check_range(self, "dropout input_dropout word_dropout weight_dropout", 0, 1)
        check_range(self, "activation_penalty tying", 0, 1e6)
