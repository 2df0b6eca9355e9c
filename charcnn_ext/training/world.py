"""The processes of a run: one, or those that torchrun started."""

import atexit
import gc
import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from charcnn_ext.errors import CharCNNError


@dataclass(frozen=True)
class World:
    """Every process must call the methods in the same order."""

    device: torch.device
    rank: int = 0
    size: int = 1

    def on_first[T](self, work: Callable[[], T]) -> T:
        """Do `work` in the first process only; all get its result, or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except (CharCNNError, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            tensor = tensor.to(self.device, copy=True)
            dist.all_reduce(tensor)
        return tensor

    def gather[T](self, value: T) -> list[T]:
        """Each process's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values


def join_world(device_option: str) -> World:
    """Under torchrun, the first call starts a process group that lasts until the program exits."""
    on_gpu = device_option != "cpu" and torch.cuda.is_available()
    if device_option == "cuda" and not on_gpu:
        raise CharCNNError(f"--device cuda: torch {torch.__version__} finds no GPU")
    device = torch.device("cpu")
    if on_gpu:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        if device.index >= torch.cuda.device_count():
            raise CharCNNError(f"more processes on this node than its {device.index} GPUs")
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not _has_group():
        # DDP imports this module, whose default arguments would then hold the group for good.
        importlib.import_module("torch.distributed.nn")
        dist.init_process_group("nccl" if on_gpu else "gloo")
        atexit.register(_leave_world)
    return World(device, dist.get_rank(), dist.get_world_size()) if _has_group() else World(device)


def _leave_world() -> None:
    """End gloo's threads, since one that frees a tensor while Python shuts down aborts the process.

    They end with the last reference to the group. That must not be DDP's, which would wait for them
    while it holds the interpreter's lock.
    """
    gc.collect()
    if _has_group():
        dist.destroy_process_group()


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()
