"""Perplexity of the validation text, in fp32."""

import math

import torch
from torch import Tensor

from charcnn_ext.models.neural import LanguageModel
from charcnn_ext.text import EOS_ID, Streams
from charcnn_ext.training.feeding import Feeder
from charcnn_ext.training.world import World


def perplexity(loss_sum: float, tokens: int) -> float:
    """Infinite where the exponential would overflow or the loss is not a number."""
    return math.exp(loss_sum / tokens) if loss_sum / tokens < 700 else math.inf


class Evaluation:
    """Reads `streams` with the model's current weights, each time that it is called."""

    def __init__(
        self, model: LanguageModel, features: Tensor, streams: Streams, world: World
    ) -> None:
        self.model, self.streams, self.world = model, streams, world
        self.state = model.zero_state(streams.width)
        self.loss_sum = features.new_zeros((), dtype=torch.float64)
        self.state_sums = features.new_zeros((2, *model.start.shape), dtype=torch.float32)
        self.counts = features.new_zeros(2, dtype=torch.float32)
        self.feeder = Feeder(self._read, model, features, streams)

    @torch.no_grad()
    def __call__(self) -> tuple[float, Tensor]:
        """The perplexity over every token, and the mean state at the ends of sentences.

        States are seen only between batches. If no sentence ends at one, the mean is of them all.
        """
        sums = self.loss_sum, self.state_sums, self.counts
        for tensor in (*self.state, *sums):
            tensor.zero_()
        self.model.eval()
        for batch in range(len(self.streams)):
            self.feeder(batch)
        self.model.train()
        loss_sum, state_sums, counts = map(self.world.sum, sums)
        kind = 0 if counts[0] else 1
        return perplexity(loss_sum.item(), len(self.streams.ids)), state_sums[kind] / counts[kind]

    def _read(self, words: Tensor, index: Tensor, targets: Tensor) -> None:
        hidden, state = self.model.hidden(words, index, self.state)
        self.loss_sum -= self.model.output.target_log_prob(hidden, targets).sum()
        chosen = torch.stack([targets[-1] == EOS_ID, targets[-1] >= 0]).float()
        self.state_sums += torch.einsum("kb,plbh->kplh", chosen, torch.stack(state))
        self.counts += chosen.sum(1)
        for carried, new in zip(self.state, state, strict=True):
            carried.copy_(new)
