"""Finds the compiled kernels and calls them."""

import os
import warnings
from functools import cache
from types import ModuleType
from typing import Any

import torch  # before any kernels, so that they share its OpenMP runtime

from charcnn_ext.errors import CharCNNError
from charcnn_ext.extension import REBUILD, is_built, load

INSTRUCTION_SETS = ("avx512", "avx2", "baseline")  # fastest first
CUDA_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def usable_instruction_sets() -> list[str]:
    baseline = load("baseline")
    return [name for name in INSTRUCTION_SETS if is_built(name) and baseline.runs_here(name)]


def instruction_set() -> str:
    """The fastest usable instruction set, unless CHARCNN_CPU names another."""
    usable = usable_instruction_sets()
    name = os.environ.get("CHARCNN_CPU") or usable[0]
    if name not in usable:
        raise CharCNNError(f"CHARCNN_CPU: expected one of {', '.join(usable)}, received {name!r}")
    return name


@cache
def cpu() -> ModuleType:
    return load(instruction_set())


def has_bf16() -> bool:
    """Whether the CPU kernels in use multiply bfloat16 in hardware."""
    return bool(cpu().has_bf16())


def retain_freed_memory() -> None:
    """Make malloc keep freed blocks, so that a training step does not fault its pages in anew.

    This holds for the whole process, whose memory then stays at its peak.
    """
    cpu().retain_freed_memory()


@cache
def cuda() -> ModuleType:
    return load("cuda")


def cuda_obstacle(device: int) -> str:
    """Why this GPU cannot run the CUDA kernels, and the remedy; empty if it can."""
    if not is_built("cuda"):
        return f"they were not built. Put nvcc on PATH and {REBUILD}, with CHARCNN_CUDA=1 set"
    try:
        module = cuda()
    except ImportError as error:
        return f"they do not load ({error}). To rebuild them, {REBUILD}"
    with torch.cuda.device(device):
        problem = module.obstacle()
    return problem and (
        f"they were built for {module.architectures}, and here CUDA says: {problem}. With an nvcc "
        f"no newer than the driver, and this card in TORCH_CUDA_ARCH_LIST, {REBUILD}"
    )


_cuda_obstacles: dict[int, str] = {}


def runs_on_gpu(device: int) -> bool:
    """Whether this GPU can run the CUDA kernels. Warns once of each reason why not."""
    if device not in _cuda_obstacles:
        obstacle = cuda_obstacle(device)
        is_news = obstacle and obstacle not in _cuda_obstacles.values()
        _cuda_obstacles[device] = obstacle
        if is_news:
            message = f"charcnn_ext uses plain PyTorch in place of its CUDA kernels: {obstacle}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return not _cuda_obstacles[device]


def bf16_multiprocessors(device: int) -> int:
    """How many of this GPU's multiprocessors have bfloat16 tensor cores."""
    card = torch.cuda.get_device_properties(device)
    return card.multi_processor_count if card.major >= 8 else 0


# What torch.compiler.assume_constant_result does, without importing the compiler.
for _function in (runs_on_gpu, bf16_multiprocessors):
    _function._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _launch_on_gpu(kernel: str, device: torch.device, arguments: tuple) -> None:
    # Freeing the workspace on return is safe: torch reuses it only for later work on this stream.
    workspace = []

    def allocate(size: int) -> int:
        workspace.append(torch.empty(size, dtype=torch.uint8, device=device))
        return workspace[-1].data_ptr()

    with torch.cuda.device(device.index):
        stream = torch._C._cuda_getCurrentRawStream(device.index)  # spares making a Stream
        context = 1, False, stream, torch.are_deterministic_algorithms_enabled(), allocate
        getattr(cuda(), kernel)(context, arguments)


def launch(kernel: str, device: torch.device, arguments: tuple, bf16: bool = False) -> Any:
    """Run a kernel. `arguments` lists the fields of its struct in csrc/<op>.h."""
    if device.type == "cuda":
        return _launch_on_gpu(kernel, device, arguments)
    return getattr(cpu(), kernel)((torch.get_num_threads(), bf16, 0, True), arguments)


def describe() -> dict[str, Any]:
    """What was built, and what is in use."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return {
        "torch": str(torch.__version__),
        "cpu_built": [name for name in INSTRUCTION_SETS if is_built(name)],
        "cpu_in_use": instruction_set(),
        "cpu_bf16": has_bf16(),
        "openmp": cpu().has_openmp(),
        "threads": torch.get_num_threads() if cpu().has_openmp() else 1,
        "cuda_built": cuda().architectures.split() if is_built("cuda") else [],
        "cuda_in_use": [_describe_gpu(device) for device in range(gpus)],
    }


def _describe_gpu(device: int) -> str:
    card = torch.cuda.get_device_properties(device)
    path = "kernels" if runs_on_gpu(device) else "plain PyTorch"
    return f"{path} on {card.name} (sm_{card.major}{card.minor})"
