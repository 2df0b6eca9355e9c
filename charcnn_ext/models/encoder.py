"""Words to vectors, from their characters, their ids or their morphemes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from charcnn_ext.models.config import ModelConfig
from charcnn_ext.models.lexicon import Lexicon
from charcnn_ext.nn import FusedCharCNN, FusedHighway, FusedLinear


class DeepCharCNN(nn.Module):
    """Each width's convolution is followed by more of width 3, with tanh, before the max."""

    def __init__(self, num_chars: int, config: ModelConfig) -> None:
        super().__init__()
        self.embedding = nn.Embedding(num_chars, config.char_dim, padding_idx=0)
        self.stacks = nn.ModuleList()
        for width, count in config.filter_pairs:
            stack = nn.Sequential(nn.Conv1d(config.char_dim, count, width))
            for _ in range(config.conv_layers - 1):
                stack.append(nn.Tanh()).append(nn.Conv1d(count, count, 3, padding=1))
            self.stacks.append(stack)

    def pool(self, ids: Tensor) -> Tensor:
        chars = self.embedding(ids).transpose(1, 2)
        return torch.cat([stack(chars).amax(2) for stack in self.stacks], 1).float().tanh()


class Encoder(nn.Module):
    """Maps rows of `features`, one for each distinct word, to vectors."""

    def __init__(self, config: ModelConfig, lexicon: Lexicon, sparse: bool = False) -> None:
        super().__init__()
        self.lexicon = lexicon
        self.chars: FusedCharCNN | DeepCharCNN | None = None
        self.words = self.morphemes = None
        self.spelling_width = 0
        if alphabet := lexicon.alphabet:
            self.spelling_width = max(alphabet.width, len(config.filters))
            if config.conv_layers == 1:
                self.chars = FusedCharCNN(len(alphabet), config.char_dim, config.filter_pairs)
            else:
                self.chars = DeepCharCNN(len(alphabet), config)
        if config.embeds_words:
            self.words = nn.Embedding(len(lexicon.vocabulary), config.word_dim, sparse=sparse)
        if lexicon.segmenter:
            self.morphemes = nn.Embedding(len(lexicon.segmenter), config.word_dim, 0, sparse=sparse)
        size = config.vector_size
        self.highway = FusedHighway(size, config.highway_layers)
        self.mlp = nn.ModuleList(FusedLinear(size, size) for _ in range(config.mlp_layers))

    def features(self, words: Sequence[str]) -> Tensor:
        """An int32 row for any word, seen or not: spelling, id and morphemes, those in use."""
        lexicon, columns = self.lexicon, []
        if alphabet := lexicon.alphabet:
            padding = self.spelling_width - alphabet.width
            columns.append(np.pad(alphabet.spell(words), ((0, 0), (0, padding))))
        if self.words is not None:
            columns.append(lexicon.vocabulary.ids(words)[:, None])
        if lexicon.segmenter:
            columns.append(lexicon.segmenter.ids(words))
        return torch.from_numpy(np.concatenate(columns, axis=1))

    def pool(self, features: Tensor) -> Tensor:
        """The vectors before the highway."""
        width, parts = self.spelling_width, []
        features = features.long()
        if self.chars is not None:
            parts.append(self.chars.pool(features[:, :width]))
        if self.words is not None:
            parts.append(self.words(features[:, width]))
        if self.morphemes is not None:
            parts[-1] = parts[-1] + self.morphemes(features[:, width + 1 :]).sum(1)
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def forward(self, features: Tensor) -> Tensor:
        vectors = self.highway(self.pool(features))
        for layer in self.mlp:
            vectors = layer(vectors).relu()
        return vectors
