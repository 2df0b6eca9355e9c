"""The same functions as their users write them in plain PyTorch, at their fastest.

Each peer computes with the parameters of one of our modules, so the results can be compared.
"""

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from charcnn_ext import FusedCharCNN, FusedHighway, HierarchicalSoftmax


def conv(module: FusedCharCNN, ids: Tensor) -> Tensor:
    """Conv1d for each width, with the activation after the max."""
    chars = module.embedding(ids.flatten(0, -2)).transpose(1, 2)
    pooled = torch.cat([layer(chars).max(2).values for layer in module.convs], 1)
    return getattr(torch, module.activation)(pooled).unflatten(0, ids.shape[:-1])


def conv_channels_last(module: FusedCharCNN, ids: Tensor) -> Tensor:
    """The same through Conv2d and max pooling, in the memory layout that oneDNN prefers."""
    chars = module.embedding(ids.flatten(0, -2)).unsqueeze(1).permute(0, 3, 1, 2)
    pooled = []
    for layer in module.convs:
        windows = F.conv2d(chars, layer.weight.unsqueeze(2), layer.bias)
        pooled.append(F.max_pool2d(windows, (1, windows.shape[3])).flatten(1))
    return getattr(torch, module.activation)(torch.cat(pooled, 1)).unflatten(0, ids.shape[:-1])


def highway(module: FusedHighway, x: Tensor) -> Tensor:
    for layer in module.layers:
        hidden, gate = layer(x).chunk(2, -1)
        ends = (hidden.relu(), x) if module.gate == "carry" else (x, hidden.relu())
        x = torch.lerp(*(end.to(gate.dtype) for end in ends), gate.sigmoid())
    return x


def encoder(module: FusedCharCNN, ids: Tensor, convolution: Callable = conv) -> Tensor:
    x = highway(module.highway, convolution(module, ids))
    if module.projection is None:
        return x
    return F.linear(x, module.projection.weight, module.projection.bias)


def encoders(module: FusedCharCNN) -> dict[str, Callable[[Tensor], Tensor]]:
    """Every way to run the encoder on every token."""
    compiled = torch.compile(encoder, dynamic=False)
    return {
        "eager": lambda ids: encoder(module, ids),
        "eager channels-last": lambda ids: encoder(module, ids, conv_channels_last),
        "compiled": lambda ids: compiled(module, ids),
    }


def without_onednn(lstm: nn.LSTM) -> Callable:
    """oneDNN packs the weights at each call, which a few steps of one sequence do not repay."""

    def call(*arguments):
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return lstm(*arguments)

    return call


def sharing_words(encode: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """The same encoder on the distinct words only."""

    def shared(ids: Tensor) -> Tensor:
        distinct, index = ids.flatten(0, -2).unique(dim=0, return_inverse=True)
        return F.embedding(index.view(ids.shape[:-1]), encode(distinct))

    return shared


class TwoLevelSoftmax(nn.Module):
    """A Linear for each cluster, so that only the touched ones get a gradient or an update.

    The loop depends on the data, so `compiled` compiles its body.
    """

    def __init__(self, module: HierarchicalSoftmax, compiled: bool = False) -> None:
        super().__init__()
        self.nll = _compiled_nll() if compiled else _nll
        self.top = _linear(module.cluster_weight, module.cluster_bias)
        bounds = itertools.pairwise(module.offsets.tolist())
        self.inner = nn.ModuleList(_linear(module.weight[a:b], module.bias[a:b]) for a, b in bounds)
        self.clusters = module.clusters
        self.positions = module.word_rows - module.offsets[module.clusters]

    def forward(self, hidden: Tensor, target: Tensor) -> Tensor:
        """The summed negative log-likelihood."""
        clusters = self.clusters[target]
        loss = self.nll(hidden, self.top.weight, self.top.bias, clusters)
        clusters, order = clusters.sort()
        used, counts = (x.tolist() for x in clusters.unique_consecutive(return_counts=True))
        groups = hidden[order].split(counts), self.positions[target[order]].split(counts)
        for cluster, rows, positions in zip(used, *groups, strict=True):
            layer = self.inner[cluster]
            loss = loss + self.nll(rows, layer.weight, layer.bias, positions)
        return loss


def padded_clusters(module: HierarchicalSoftmax) -> tuple[Tensor, Tensor]:
    """The weight and bias with all clusters of one size, so that each token can gather its own.

    That suits inference only: with gradients it took 2.5 times as long as the loop, for 10 tokens.
    """
    sizes = module.offsets.diff().tolist()
    return (
        pad_sequence(module.weight.split(sizes), batch_first=True),
        pad_sequence(module.bias.split(sizes), batch_first=True, padding_value=-torch.inf),
    )


def two_level_log_prob(module: HierarchicalSoftmax, hidden: Tensor) -> Tensor:
    """The whole distribution: one product, then a log-softmax over each cluster's part of it."""
    first = F.linear(hidden, module.cluster_weight, module.cluster_bias).log_softmax(1)
    parts = F.linear(hidden, module.weight, module.bias).split(module.offsets.diff().tolist(), 1)
    parts = [part.log_softmax(1).add_(first[:, c, None]) for c, part in enumerate(parts)]
    return torch.cat(parts, 1).gather(1, module.word_rows.expand(len(hidden), -1))


def two_level_topk(module: HierarchicalSoftmax, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """A search like ours, which skips the clusters below a token's kth word."""
    first = F.linear(hidden, module.cluster_weight, module.cluster_bias).log_softmax(1)
    values = first.new_full((len(hidden), k), -torch.inf)
    indices = torch.zeros_like(values, dtype=torch.int64)
    offsets, ranks = module.offsets.tolist(), first.argsort(1, descending=True).argsort(1)
    done = 0
    while (visits := (ranks >= done) & (ranks <= 4 * done) & (first >= values[:, -1:])).any():
        for c in visits.any(0).nonzero().flatten().tolist():
            tokens, rows = visits[:, c].nonzero().flatten(), slice(offsets[c], offsets[c + 1])
            logits = F.linear(hidden[tokens], module.weight[rows], module.bias[rows])
            log_probs = logits.log_softmax(1) + first[tokens, c, None]
            values[tokens], best = torch.cat([values[tokens], log_probs], 1).topk(k)
            words = module.row_words[rows].expand(len(tokens), -1)
            indices[tokens] = torch.cat([indices[tokens], words], 1).gather(1, best)
        done = 4 * done + 1
    return values, indices


def gathering_topk(
    module: HierarchicalSoftmax, k: int
) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """The same search, in which each token gathers its clusters' weights in compiled code."""
    weight, bias = padded_clusters(module)
    words = pad_sequence(module.row_words.split(module.offsets.diff().tolist()), batch_first=True)

    @torch.compile(dynamic=False)
    def first_level(hidden):
        first = F.linear(hidden, module.cluster_weight, module.cluster_bias).log_softmax(1)
        return first.sort(descending=True)

    @torch.compile(dynamic=True)
    def visit(hidden, clusters, first, values, indices):
        logits = (weight[clusters] * hidden[:, None, None]).sum(3) + bias[clusters]
        log_probs = logits.log_softmax(2) + first[..., None]
        values, best = torch.cat([values, log_probs.flatten(1)], 1).topk(k)
        return values, torch.cat([indices, words[clusters].flatten(1)], 1).gather(1, best)

    def search(hidden):
        first, order = first_level(hidden)
        values = first.new_full((len(hidden), k), -torch.inf)
        indices = torch.zeros_like(values, dtype=torch.int64)
        values, indices = visit(hidden, order[:, :1], first[:, :1], values, indices)
        done = 1
        while (hopes := first[:, done : 4 * done + 1] >= values[:, -1:]).any():
            tokens = hopes[:, 0].nonzero().flatten()
            ranks = slice(done, done + int(hopes.sum(1).max()))
            values[tokens], indices[tokens] = visit(
                *(x[tokens] for x in (hidden, order[:, ranks], first[:, ranks], values, indices))
            )
            done = ranks.stop
        return values, indices

    return search


def _nll(hidden: Tensor, weight: Tensor, bias: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight, bias), target, reduction="sum")


def _compiled_nll() -> Callable[..., Tensor]:
    """Takes the parameters as views, or each size of cluster would be compiled anew."""
    nll = torch.compile(_nll, dynamic=True)
    return lambda hidden, weight, bias, target: nll(
        hidden, weight.view_as(weight), bias.view_as(bias), target
    )


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], device=weight.device, dtype=weight.dtype)
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer
