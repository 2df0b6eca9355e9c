"""A neural language model: an encoder, a context network and an output layer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from charcnn_ext.models.config import Dropouts, ModelConfig
from charcnn_ext.models.context import State, build_context
from charcnn_ext.models.encoder import Encoder
from charcnn_ext.models.lexicon import Lexicon
from charcnn_ext.models.tying import tying_penalty
from charcnn_ext.nn import FullSoftmax, FusedLinear, HierarchicalSoftmax
from charcnn_ext.ops.dropout import dropout
from charcnn_ext.text import UNK
from charcnn_ext.text.spelling import PAD

GATE_BIAS = -2.0


class LanguageModel(nn.Module):
    """Predicts each next word of parallel streams.

    `clusters` gives each word's cluster for the hierarchical softmax. With `sparse`, the tables
    that have a row for each word get gradients only for the rows that a batch touched.
    """

    start: Tensor

    def __init__(
        self,
        config: ModelConfig,
        lexicon: Lexicon,
        dropouts: Dropouts | None = None,
        clusters: Tensor | None = None,
        sparse: bool = False,
    ) -> None:
        super().__init__()
        self.config, self.lexicon, self.dropouts = config, lexicon, dropouts or Dropouts(0.0)
        self.encoder = Encoder(config, lexicon, sparse)
        self.context, state_shape = build_context(config, self.dropouts)
        sizes = config.hidden_size, len(lexicon.vocabulary)
        self.output: FullSoftmax | HierarchicalSoftmax
        if config.softmax == "hierarchical":
            self.output = HierarchicalSoftmax(
                *sizes, num_clusters=config.num_clusters, clusters=clusters, sparse=sparse
            )
        else:
            self.output = FullSoftmax(*sizes)
        self.tie = None  # maps word vectors to the softmax's rows, in training only
        if self.dropouts.tying and config.softmax != "hierarchical":
            self.tie = FusedLinear(config.vector_size, config.hidden_size, bias=False)
        # A model trained on a running stream hardly ever sees a zero state, so a text begins from
        # this one: the mean state at the ends of the validation sentences.
        self.register_buffer("start", torch.zeros(state_shape))

    @torch.no_grad()
    def initialize(self, scale: float) -> None:
        """Draw every parameter from U[-scale, scale], with the highway's gates nearly shut."""
        for parameter in self.parameters():
            parameter.uniform_(-scale, scale)
        for module in self.modules():
            if isinstance(module, nn.Embedding) and module.padding_idx is not None:
                module.weight[module.padding_idx] = 0
        for name, parameter in self.encoder.highway.named_parameters():
            if name.endswith("bias"):
                parameter[self.config.vector_size :] += GATE_BIAS

    @torch.no_grad()
    def give_head_start(self) -> None:
        """Begin with the words' frequencies in the output, and with characters far apart.

        From small uniform weights all words look alike, and the first steps spend the context
        network on imitating a bias.
        """
        counts = torch.from_numpy(self.lexicon.vocabulary.counts + 1.0).float()
        output = self.output
        if isinstance(output, HierarchicalSoftmax):
            totals = torch.bincount(output.clusters, counts)
            output.cluster_bias.copy_(totals.log() - totals.log().mean())
            output.bias[output.word_rows] = counts.log() - counts.log().mean()
        else:
            output.bias.copy_(counts.log() - counts.log().mean())
        if self.encoder.chars is not None:
            self.encoder.chars.embedding.weight[PAD + 1 :].uniform_(-1, 1)

    def saved_weights(self) -> dict[str, Tensor]:
        """The state dict without what only training uses."""
        return {name: x for name, x in self.state_dict().items() if not name.startswith("tie.")}

    def input_features(self, words: Sequence[str]) -> Tensor:
        """The encoder's features of words in running text, where a rare one may be `<unk>`."""
        if not self.config.spell_rare:
            known = self.lexicon.vocabulary.index
            words = [word if word in known else UNK for word in words]
        return self.encoder.features(words)

    def start_state(self, batch_size: int) -> State:
        """The state from which to read end-of-sentence and then a new text."""
        return tuple(part[:, None].repeat(1, batch_size, 1) for part in self.start)

    def zero_state(self, batch_size: int) -> State:
        return tuple(part.zero_() for part in self.start_state(batch_size))

    def hidden(self, features: Tensor, index: Tensor, state: State) -> tuple[Tensor, State]:
        """The context's output (steps, batch, hidden) after each token `features[index]`."""
        return self._read(self.encoder(features), index, state)

    def _read(self, vectors: Tensor, index: Tensor, state: State) -> tuple[Tensor, State]:
        rates = self.dropouts
        vectors = self._drop(vectors, rates.input_dropout)
        vectors = self._drop(vectors, rates.word_dropout, shared_dim=1)
        output, state = self.context(vectors, state, index)
        return output, tuple(state)

    def forward(
        self, features: Tensor, index: Tensor, targets: Tensor, state: State
    ) -> tuple[Tensor, State]:
        """The training loss, summed over the steps and averaged over the batch, and the state.

        The penalties are in the loss's gradient only, so its value stays a likelihood.
        """
        vectors = self.encoder(features)
        hidden, state = self._read(vectors, index, state)
        rate, shared_dim = self.dropouts.dropout, 0 if self.dropouts.variational else None
        scale = 1 / index.shape[1]
        loss = self.output.nll(hidden, targets, scale, dropout=rate, shared_dim=shared_dim)
        penalties = []
        if self.training and self.dropouts.activation_penalty:
            penalties.append((self.dropouts.activation_penalty, hidden.float().square().mean()))
        if self.training and self.tie is not None:
            distance = tying_penalty(self.tie(vectors), self.output.weight, index, targets)
            penalties.append((self.dropouts.tying, distance))
        for weight, penalty in penalties:
            loss = loss + (penalty - penalty.detach()) * (weight * len(index))
        return loss, state

    def _drop(self, x: Tensor, rate: float, shared_dim: int | None = None) -> Tensor:
        return dropout(x, rate, shared_dim) if self.training else x
