"""CUDA graphs, since launching a step's many kernels one by one would take most of its time."""

from collections.abc import Callable

import torch

EAGER_STEPS = 3  # in which cuBLAS, cuDNN and the allocator set themselves up

Work = Callable[[], None]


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
