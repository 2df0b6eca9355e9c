"""One optimisation step. Nothing in it waits for the device."""

import torch
from torch import Tensor, nn

from charcnn_ext.models.neural import LanguageModel
from charcnn_ext.text import Streams
from charcnn_ext.training.feeding import Feeder
from charcnn_ext.training.optimizers import Optimizer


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
        self.feeder = Feeder(self._train, model, features, streams, replay=not distributed)
        self._lr: float | Tensor
        self._fixed_lr = features.new_zeros((), dtype=torch.float32)

    def __call__(self, batch: int, lr: float) -> None:
        self._lr = lr if self.feeder.batches is None else self._fixed_lr.fill_(lr)
        self.feeder(batch)

    def _train(self, *inputs: Tensor) -> None:
        # A graph cannot use autocast's cache of cast weights.
        device = self.features.device.type
        with torch.autocast(device, torch.bfloat16, enabled=self.bf16, cache_enabled=False):
            loss, state = self.network(*inputs, self.state)
        loss.backward()
        norm = self.optimizer.step(self._lr)
        with torch.no_grad():
            for carried, new in zip(self.state, state, strict=True):
                carried.copy_(new)
            self.loss_sum.add_(loss + 0 * norm, alpha=self.streams.width)
