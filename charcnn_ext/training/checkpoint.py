"""The state to resume from, in one file so that it is replaced in one rename."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import safetensors
import safetensors.torch
from torch import Tensor

from charcnn_ext.models import saved
from charcnn_ext.training.run import CHECKPOINT


@dataclass
class Progress:
    """How far a run has come. `batch`, `loss_sum` and `train_seconds` are within `epoch`."""

    epoch: int = 1
    batch: int = 0
    step: int = 0
    loss_sum: float = 0.0
    train_seconds: float = 0.0
    seconds: float = 0.0
    lr_factor: float = 1.0
    best_ppl: float | None = None
    rows: list = field(default_factory=list)


@dataclass
class Checkpoint:
    progress: Progress
    tensors: dict[str, Tensor]

    def save(self, folder: Path) -> None:
        metadata = {"progress": json.dumps(dataclasses.asdict(self.progress))}
        tensors = {name: tensor.contiguous() for name, tensor in self.tensors.items()}
        saved.write_atomically(folder / CHECKPOINT, safetensors.torch.save(tensors, metadata))

    @classmethod
    def load(cls, folder: Path) -> Self:
        with saved.reading(folder / CHECKPOINT) as path, safetensors.safe_open(path, "pt") as file:
            progress = saved.from_json(Progress, json.loads(file.metadata()["progress"]))
            return cls(progress, {name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118

    def group(self, prefix: str) -> dict[str, Tensor]:
        """The tensors named `prefix.*`, without that prefix."""
        return {
            name.partition(".")[2]: tensor
            for name, tensor in self.tensors.items()
            if name.startswith(prefix + ".")
        }
