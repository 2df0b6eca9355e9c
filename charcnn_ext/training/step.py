"""One optimisation step. Nothing in it waits for the device."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from charcnn_ext.models.neural import LanguageModel
from charcnn_ext.ops import dispatch, unique_rows
from charcnn_ext.text import Streams
from charcnn_ext.training.graph import DeviceBatches, Replayed, Work
from charcnn_ext.training.optimizers import Optimizer


def place_batch(
    batch: tuple[np.ndarray, np.ndarray], features: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct words' rows of `features`, each token's index into those, and the targets."""
    inputs, targets = map(torch.from_numpy, batch)
    distinct, index = unique_rows(inputs.reshape(-1, 1))
    distinct, index, targets = (
        tensor.to(features.device, non_blocking=True) for tensor in (distinct, index, targets)
    )
    return features.index_select(0, distinct[:, 0]), index.view(inputs.shape), targets


class Step:
    """Forward, backward, clip and update on a batch of `streams`.

    `features` has a row for each input id, on the model's device. The caller may read and
    overwrite, in place, the carried `state` and `loss_sum`, the negative log-likelihood of the
    batches so far, which turns non-finite once a loss or a gradient has.
    """

    def __init__(
        self,
        model: LanguageModel,
        features: Tensor,
        streams: Streams,
        optimizer: Optimizer,
        bf16: bool = False,
        distributed: bool = False,
    ) -> None:
        self.features, self.streams, self.optimizer, self.bf16 = features, streams, optimizer, bf16
        self.state = model.zero_state(streams.width)
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=features.device)
        self.network: nn.Module = model
        if distributed:
            self.network = nn.parallel.DistributedDataParallel(model)
        self._batches: DeviceBatches | None = None
        if features.is_cuda:
            # The reference of the hierarchical softmax reads its clusters' sizes back.
            waits = model.config.softmax == "hierarchical" and not dispatch.uses_kernels(
                model.output.weight, cuda=True
            )
            self.keep_on_device(None if waits or distributed else Replayed)

    def keep_on_device(self, replayer: Callable[[Work], Work] | None) -> None:
        """From now on read the batch and the rate from fixed tensors, as a CUDA graph must."""
        self._replayer = replayer
        batches = self._batches = DeviceBatches(self.streams, self.features.device)
        self._lr = self.features.new_zeros((), dtype=torch.float32)

        def work() -> None:
            words = self.features.index_select(0, batches.words)
            self._train((words, batches.index, batches.targets), self._lr)

        self._work = replayer(work) if replayer else work

    def shuffle(self, seed: Sequence[int]) -> None:
        self.streams.shuffle(seed)
        if self._batches is not None:  # new batches may hold more distinct words than were captured
            self.keep_on_device(self._replayer)

    def __call__(self, batch: int, lr: float) -> None:
        if self._batches is None:
            self._train(place_batch(self.streams[batch], self.features), lr)
        else:
            self._batches.select(batch)
            self._lr.fill_(lr)
            self._work()

    def _train(self, inputs: tuple[Tensor, Tensor, Tensor], lr: float | Tensor) -> None:
        # A graph cannot use autocast's cache of cast weights.
        device = self.features.device.type
        with torch.autocast(device, torch.bfloat16, enabled=self.bf16, cache_enabled=False):
            loss, state = self.network(*inputs, self.state)
        loss.backward()
        norm = self.optimizer.step(lr)
        with torch.no_grad():
            for carried, new in zip(self.state, state, strict=True):
                carried.copy_(new)
            self.loss_sum.add_(loss + 0 * norm, alpha=self.streams.width)
