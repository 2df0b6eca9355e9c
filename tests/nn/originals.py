"""Small plain-PyTorch encoders that behave as other projects' do, under the same parameter names.

Each has `swap()`, the call that docs/drop-in.md gives for it, and `ids()`, a typical batch.
"""

import torch
import torch.nn.functional as F
from subjects import words
from torch import nn

from charcnn_ext import FusedCharCNN, char_ids

FILTERS = [(1, 3), (2, 5), (7, 18)]
FEATURES = 26
SENTENCES = [["the", "naïve", "cat", "saw", "the", "日本語"], ["<S>", "x" * 60, "cat"], ["[MASK]"]]


def convolutions(dim, filters):
    return nn.ModuleList(nn.Conv1d(dim, count, width) for width, count in filters)


def relu_of_max(convs, chars):
    return torch.cat([conv(chars.transpose(1, 2)).max(2).values for conv in convs], 1).relu()


def carry(layers, x):
    for layer in layers:
        hidden, gate = layer(x).chunk(2, -1)
        x = torch.lerp(hidden.relu(), x, gate.sigmoid())
    return x


class AllenHighway(nn.Module):
    def __init__(self, dim=FEATURES):
        super().__init__()
        self._layers = nn.ModuleList(nn.Linear(dim, 2 * dim) for _ in range(2))

    def forward(self, x):
        return carry(self._layers, x)


class Elmo(nn.Module):
    """A bare table, all of whose rows are learned."""

    scheme, rows = "elmo", 262

    def __init__(self):
        super().__init__()
        self._char_embedding_weights = nn.Parameter(torch.randn(self.rows, 16))
        self._convolutions = list(convolutions(16, FILTERS))
        for i, conv in enumerate(self._convolutions):
            self.add_module(f"char_conv_{i}", conv)
        self._highways = AllenHighway()
        self._projection = nn.Linear(FEATURES, 8)

    def forward(self, ids):
        chars = F.embedding(ids.flatten(0, 1), self._char_embedding_weights)
        vectors = self._projection(self._highways(relu_of_max(self._convolutions, chars)))
        return vectors.unflatten(0, ids.shape[:2])

    def ids(self):
        return char_ids(SENTENCES, self.scheme)

    def layers(self):
        return {
            "embedding": self._char_embedding_weights,
            "convs": self._convolutions,
            "highway": self._highways._layers,
            "gate": "carry",
            "projection": self._projection,
        }

    def swap(self):
        return FusedCharCNN.from_allennlp(self.state_dict())


class CharacterBert(Elmo):
    """Starts from an embedding of zeros, so every window ties."""

    scheme, rows = "character-bert", 263

    def __init__(self):
        super().__init__()
        nn.init.zeros_(self._char_embedding_weights)


class Original(nn.Module):
    options = {"activation": "relu"}  # noqa: RUF012

    def swap(self):
        return FusedCharCNN.from_torch(**self.layers(), **self.options)


class ManyLangs(Original):
    """The padding row is random, frozen, and among the last."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(6000, 50, padding_idx=5997)
        nn.init.uniform_(self.embedding.weight, -0.25, 0.25)
        self.convolutions = convolutions(50, FILTERS)
        self.highways = AllenHighway()

    def forward(self, ids):
        return self.highways(relu_of_max(self.convolutions, self.embedding(ids)))

    def ids(self):
        ids = words(30, 50, num_chars=5997)
        return ids.masked_fill(ids == 0, 5997)

    def layers(self):
        return {
            "embedding": self.embedding,
            "convs": self.convolutions,
            "highway": self.highways._layers,
            "gate": "carry",
        }


class Fairseq(Original):
    def __init__(self):
        super().__init__()
        self.char_embeddings = nn.Embedding(257, 4, padding_idx=0)
        self.convolutions = convolutions(4, [(1, 4), (8, 6), (16, 16)])
        self.highway = nn.ModuleList([nn.Linear(FEATURES, 2 * FEATURES)])
        self.projection = nn.Linear(FEATURES, 8)

    def forward(self, ids):
        pooled = relu_of_max(self.convolutions, self.char_embeddings(ids))
        return self.projection(carry(self.highway, pooled))

    def ids(self):
        return F.pad(words(30, 20, num_chars=257), (0, 30, 0, 2))  # special words are all zeros

    def layers(self):
        return {
            "embedding": self.char_embeddings,
            "convs": self.convolutions,
            "highway": self.highway,
            "gate": "carry",
            "projection": self.projection,
        }


class CnnEncoder(Original):
    """AllenNLP's TokenCharactersEncoder around its CnnEncoder, one word at a time."""

    def __init__(self):
        super().__init__()
        convs = {f"conv_layer_{i}": conv for i, conv in enumerate(convolutions(6, FILTERS))}
        inner = nn.ModuleDict(convs | {"projection_layer": nn.Linear(FEATURES, 8)})
        self._embedding = nn.ModuleDict({"_module": nn.Embedding(40, 6)})
        self._encoder = nn.ModuleDict({"_module": inner})

    def forward(self, ids):
        embedding, convs, projection = self.layers().values()

        def pool(word, conv):
            if len(word) < conv.kernel_size[0]:
                return conv.bias.new_zeros(conv.out_channels)
            return conv(embedding(word).T).relu().max(1).values

        rows = [torch.cat([pool(word[word != 0], conv) for conv in convs]) for word in ids]
        return projection(torch.stack(rows))

    def ids(self):
        return F.pad(words(20, 12, num_chars=40), (0, 0, 0, 1))

    def layers(self):
        *convs, projection = self._encoder._module.values()
        return {"embedding": self._embedding._module, "convs": convs, "projection": projection}

    def swap(self):
        return FusedCharCNN.from_allennlp(self.state_dict())


class Ncrf(Original):
    """Id 0 pads, but its row is learned."""

    options = {"activation": None, "char_dropout": 0.5}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.char_embeddings = nn.Embedding(40, 30)
        self.char_drop = nn.Dropout(0.5)
        self.char_cnn = nn.Conv1d(30, 50, 3, padding=1)

    def forward(self, ids):
        windows = self.char_cnn(self.char_drop(self.char_embeddings(ids)).transpose(1, 2))
        return F.max_pool1d(windows, windows.shape[2]).squeeze(2)

    def ids(self):
        return words(30, 9, num_chars=40)

    def layers(self):
        return {"embedding": self.char_embeddings, "convs": self.char_cnn}


class Cs224n(Original):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(96, 50, padding_idx=0)
        self.conv = nn.Conv1d(50, 20, 5, padding=1)
        self.proj, self.gate = nn.Linear(20, 20), nn.Linear(20, 20)

    def forward(self, ids):
        x = self.conv(self.embedding(ids.flatten(0, 1)).transpose(1, 2)).relu().max(2).values
        return torch.lerp(x, self.proj(x).relu(), self.gate(x).sigmoid()).unflatten(
            0, ids.shape[:2]
        )

    def ids(self):
        return words(4, 7, 21, num_chars=96).transpose(0, 1)  # (time, batch, length)

    def layers(self):
        return {
            "embedding": self.embedding,
            "convs": self.conv,
            "highway": [(self.proj, self.gate)],
            "gate": "transform",
        }


class Port(Original):
    """The paper's encoder on Conv2d. `image` orders (words, 1, length, char_dim)'s axes."""

    options = {"activation": "tanh"}  # noqa: RUF012

    def __init__(self, image=(0, 1, 2, 3), filters=((1, 3), (4, 5), (6, 18)), padding=0, bias=True):
        super().__init__()
        self.image = image
        self.embedding = nn.Embedding(40, 4, padding_idx=0)
        self.convs = nn.ModuleList()
        for width, count in filters:
            _, channels, *kernel = [(0, 1, width, 4)[axis] for axis in image]
            edges = [padding * (axis == 2) for axis in image[2:]]
            self.convs.append(nn.Conv2d(channels, count, kernel, padding=edges, bias=bias))
        self.fc1, self.fc2 = (nn.Linear(FEATURES, FEATURES, bias) for _ in range(2))

    def forward(self, ids):
        image = self.embedding(ids).unsqueeze(1).permute(self.image)
        x = torch.cat([conv(image).tanh().flatten(2).max(2).values for conv in self.convs], 1)
        return torch.lerp(x, self.fc2(x).relu(), self.fc1(x).sigmoid())

    def ids(self):
        return words(30, 12, num_chars=40)

    def layers(self):
        return {
            "embedding": self.embedding,
            "convs": self.convs,
            "highway": [(self.fc1, self.fc2)],
            "gate": "transform",
            "gate_first": True,
        }
