"""Swap a tagger's character encoder for FusedCharCNN, and print the agreement and the speed-up.

python python/examples/swap_encoder.py
"""

import argparse
import copy
import statistics
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from charcnn_ext import FusedCharCNN, char_ids
from charcnn_ext.text import ptb_lines


class Encoder(nn.Module):
    """A small encoder in ELMo's style, in plain PyTorch."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(262, 16)
        self.convs = nn.ModuleList(nn.Conv1d(16, 16 * width, width) for width in range(1, 6))
        self.highway = nn.Linear(240, 2 * 240)
        self.projection = nn.Linear(240, 64)

    def forward(self, ids: Tensor) -> Tensor:
        chars = self.embedding(ids.flatten(0, 1)).transpose(1, 2)
        x = torch.cat([conv(chars).max(2).values for conv in self.convs], 1).relu()
        hidden, gate = self.highway(x).chunk(2, 1)
        x = torch.lerp(hidden.relu(), x, gate.sigmoid())
        return self.projection(x).unflatten(0, ids.shape[:2])


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder: nn.Module = Encoder()
        self.lstm = nn.LSTM(64, 32, batch_first=True, bidirectional=True)
        self.tags = nn.Linear(64, 2)

    def forward(self, ids: Tensor) -> Tensor:
        return self.tags(self.lstm(self.encoder(ids))[0])


def step(model: Tagger, ids: Tensor) -> tuple[Tensor, float]:
    """The logits, and the seconds for forward and backward. The tag is "starts with t"."""
    start = time.perf_counter()
    model.zero_grad()
    logits = model(ids)
    F.cross_entropy(logits.transpose(1, 2), (ids[..., 1] == ord("t") + 1).long()).backward()
    return logits.detach(), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, default=20, choices=range(1, 201), metavar="1-200")
    batches = parser.parse_args().batches

    torch.manual_seed(0)
    before = Tagger()
    after = copy.deepcopy(before)
    old = after.encoder
    after.encoder = FusedCharCNN.from_torch(
        old.embedding,
        old.convs,
        activation="relu",
        highway=old.highway,
        gate="carry",
        projection=old.projection,
    )

    sentences = [line.split() for line in ptb_lines("valid")]
    difference, old_seconds, new_seconds = 0.0, [], []
    for start in range(0, 16 * batches, 16):
        ids = char_ids(sentences[start : start + 16], "elmo")
        (expected, old_time), (logits, new_time) = step(before, ids), step(after, ids)
        difference = max(difference, float((logits - expected).abs().max()))
        old_seconds.append(old_time)
        new_seconds.append(new_time)

    old_ms, new_ms = (1000 * statistics.median(times) for times in (old_seconds, new_seconds))
    print(f"largest difference in the logits: {difference:.1e}")
    print(f"the whole tagger, forward and backward: {old_ms:.1f} ms before, {new_ms:.1f} ms after")
    print(f"speed-up: {old_ms / new_ms:.1f}x")


if __name__ == "__main__":
    main()
