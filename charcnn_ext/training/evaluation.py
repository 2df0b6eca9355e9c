"""Perplexity of the validation text, in fp32."""

import math

import torch
from torch import Tensor

from charcnn_ext.models.neural import LanguageModel
from charcnn_ext.text import EOS_ID, Streams
from charcnn_ext.training.step import place_batch
from charcnn_ext.training.world import World


def perplexity(loss_sum: float, tokens: int) -> float:
    """Infinite where the exponential would overflow or the loss is not a number."""
    return math.exp(loss_sum / tokens) if loss_sum / tokens < 700 else math.inf


@torch.no_grad()
def evaluate(
    model: LanguageModel, features: Tensor, streams: Streams, world: World
) -> tuple[float, Tensor]:
    """The perplexity over every token, and the mean state at the ends of sentences.

    States are seen only between batches. If no sentence ends at one, the mean is of all of them.
    """
    model.eval()
    state = model.zero_state(streams.width)
    loss_sum = torch.zeros((), dtype=torch.float64, device=features.device)
    state_sums = features.new_zeros((2, *model.start.shape), dtype=torch.float32)
    counts = features.new_zeros(2, dtype=torch.float32)
    for batch in range(len(streams)):
        words, index, targets = place_batch(streams[batch], features)
        hidden, state = model.hidden(words, index, state)
        loss_sum -= model.output.target_log_prob(hidden.flatten(0, 1), targets.flatten()).sum()
        chosen = torch.stack([targets[-1] == EOS_ID, targets[-1] >= 0]).float()
        state_sums += torch.einsum("kb,plbh->kplh", chosen, torch.stack(state))
        counts += chosen.sum(1)
    model.train()
    state_sums, counts = world.sum(state_sums), world.sum(counts)
    kind = 0 if counts[0] else 1
    return perplexity(world.sum(loss_sum).item(), len(streams.ids)), state_sums[kind] / counts[kind]
