"""The training step on a GPU, where launching its many kernels would take most of the time."""

from collections.abc import Callable

import torch
from torch import Tensor

from charcnn_ext.ops import unique_rows
from charcnn_ext.text import Streams

DEVICE_BYTES = 1 << 30  # for the text; a longer one is moved there a part at a time
EAGER_STEPS = 3  # in which cuBLAS, cuDNN and the allocator set themselves up

Work = Callable[[], None]


class DeviceBatches:
    """The batches of `streams` on a device, all of one shape and read through fixed tensors.

    `words` has a batch's distinct input ids, filled up with 0 to the most that any batch has.
    `index` is each token's place in it.
    """

    def __init__(self, streams: Streams, device: torch.device) -> None:
        self.streams = streams
        most = max(len(self._parts(batch)[0]) for batch in range(len(streams)))
        capacity, tokens = most + -most % 8, streams.steps * streams.width
        self._sizes = [capacity, tokens, tokens]
        self._current = torch.zeros(sum(self._sizes), dtype=torch.int64, device=device)
        self.words, index, targets = self._current.split(self._sizes)
        self.index, self.targets = (x.view(streams.steps, streams.width) for x in (index, targets))
        self._held = range(0)
        self._table = torch.empty(0)

    def select(self, batch: int) -> None:
        if batch not in self._held:
            self._load(batch)
        self._current.copy_(self._table[batch - self._held.start])

    def _parts(self, batch: int) -> tuple[Tensor, Tensor, Tensor]:
        inputs, targets = map(torch.from_numpy, self.streams[batch])
        distinct, index = unique_rows(inputs.reshape(-1, 1))
        return distinct.flatten(), index, targets.flatten()

    def _load(self, batch: int) -> None:
        count = max(1, DEVICE_BYTES // (4 * len(self._current)))
        self._held = range(len(self.streams))[batch - batch % count :][:count]
        table = torch.zeros(len(self._held), len(self._current), dtype=torch.int32)
        for row, number in zip(table, self._held, strict=True):
            for place, part in zip(row.split(self._sizes), self._parts(number), strict=True):
                place[: len(part)] = part
        self._table = table.to(self._current.device)


class Replayed:
    """Calls `work` a few times, then captures it as a CUDA graph and replays that.

    Each call does the work exactly once. `work` must take its inputs from fixed tensors, and must
    never wait for the device.
    """

    def __init__(self, work: Work) -> None:
        self.work = work
        self.calls = 0
        self.stream = torch.cuda.Stream()
        self.graph = torch.cuda.CUDAGraph()

    def __call__(self) -> None:
        if self.calls < EAGER_STEPS:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.work()
            torch.cuda.current_stream().wait_stream(self.stream)
        else:
            if self.calls == EAGER_STEPS:
                with torch.cuda.graph(self.graph, stream=self.stream):
                    self.work()
            self.graph.replay()
        self.calls += 1
