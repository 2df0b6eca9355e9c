"""Brings each batch to the model: on a GPU through fixed tensors, so that the work can replay."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from charcnn_ext.models.neural import LanguageModel
from charcnn_ext.ops import dispatch, unique_rows
from charcnn_ext.text import Streams
from charcnn_ext.training.graph import Replayed, Work

DEVICE_BYTES = 1 << 30  # for the text; a longer one is moved there a part at a time
_TOKENS_AT_ONCE = 1 << 20  # while preparing it
_WORDS_MULTIPLE = 16


class DeviceBatches:
    """The batches of `streams` on a device, read through fixed tensors.

    `words` has a batch's distinct input ids, filled up with 0, and `index` each token's place in
    it. `words` is replaced by a longer view when a part of the text needs that.
    """

    def __init__(self, streams: Streams, device: torch.device) -> None:
        self.streams, shape = streams, (streams.steps, streams.width)
        self._current = torch.zeros(3, *shape, dtype=torch.int64, device=device).flatten(1)
        self.words = self._current[0, :0]
        self.index, self.targets = self._current[1:].view(2, *shape)
        self.forget()

    def forget(self) -> None:
        """Call this after the streams have changed."""
        self._held, self._table = range(0), torch.empty(0)

    def select(self, batch: int) -> None:
        if batch not in self._held:
            self._load(batch)
        self._current.copy_(self._table[batch - self._held.start])

    def _load(self, batch: int) -> None:
        self.forget()
        count = max(1, DEVICE_BYTES // (4 * self._current.numel()))
        held = range(len(self.streams))[batch - batch % count :][:count]
        table = self._current.new_zeros(len(held), *self._current.shape, dtype=torch.int32)
        stride = max(1, _TOKENS_AT_ONCE // self.index.numel())
        for first in range(0, len(held), stride):
            arrays = self.streams.take(np.array(held[first : first + stride]))
            inputs, targets = (torch.from_numpy(x).to(table).flatten(1) for x in arrays)
            rows = table[first : first + stride]
            ids, order = inputs.sort()
            places = (ids.diff(prepend=ids[:, :1]) > 0).cumsum(1)
            rows[:, 0].scatter_(1, places, ids)
            rows[:, 1].scatter_(1, order, places.int())
            rows[:, 2] = targets
        if (most := int(table[:, 1].max()) + 1) > len(self.words):
            self.words = self._current[0, : most + -most % _WORDS_MULTIPLE]
        self._held, self._table = held, table


class Feeder:
    """Called with a batch's number, calls `work(words, index, targets)`.

    `words` has the rows of `features` for the batch's distinct inputs, and `index` each token's
    place among them. On a GPU, `work` must keep to the rules of `Replayed`.
    """

    def __init__(
        self,
        work: Callable[[Tensor, Tensor, Tensor], None],
        model: LanguageModel,
        features: Tensor,
        streams: Streams,
        replay: bool = True,
    ) -> None:
        self.work, self.features, self.streams = work, features, streams
        self.batches: DeviceBatches | None = None
        if features.is_cuda:
            # The reference of the hierarchical softmax reads its clusters' sizes back.
            waits = model.config.softmax == "hierarchical" and not dispatch.uses_kernels(
                model.output.weight, cuda=True
            )
            self.keep_on_device(Replayed if replay and not waits else None)

    def keep_on_device(self, replayer: Callable[[Work], Work] | None) -> None:
        self.batches = DeviceBatches(self.streams, self.features.device)
        self._replayer, self._words = replayer, self.batches.words

    def shuffle(self, seed: Sequence[int]) -> None:
        self.streams.shuffle(seed)
        if self.batches is not None:
            self.batches.forget()

    def __call__(self, batch: int) -> None:
        if self.batches is None:
            inputs, targets = map(torch.from_numpy, self.streams[batch])
            distinct, index = unique_rows(inputs.reshape(-1, 1))
            tensors = distinct[:, 0], index.view(inputs.shape), targets
            self._feed(*(x.to(self.features.device) for x in tensors))
            return
        batches = self.batches
        batches.select(batch)
        if batches.words is not self._words:
            self._words = batches.words

            def work() -> None:
                self._feed(batches.words, batches.index, batches.targets)

            self._run = self._replayer(work) if self._replayer else work
        self._run()

    def _feed(self, words: Tensor, index: Tensor, targets: Tensor) -> None:
        self.work(self.features.index_select(0, words), index, targets)
