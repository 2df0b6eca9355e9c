"""Finds the compiled kernels and calls them."""

import os
from functools import cache
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import ModuleType
from typing import Any

import torch  # before any kernels, so that they share its OpenMP runtime

INSTRUCTION_SETS = ("avx512", "avx2", "baseline")  # fastest first
REBUILD = "run `pip install -e .` in the charcnn_ext checkout"

_MODULES = Path(__file__).parent.parent / "_native"


def is_built(backend: str) -> bool:
    return (_MODULES / backend / f"kernels{EXTENSION_SUFFIXES[0]}").exists()


def load(backend: str) -> ModuleType:
    if not is_built(backend):
        raise ImportError(f"charcnn_ext's {backend} kernels are not built: {REBUILD}")
    return import_module(f"charcnn_ext._native.{backend}.kernels")


def usable_instruction_sets() -> list[str]:
    baseline = load("baseline")
    return [name for name in INSTRUCTION_SETS if is_built(name) and baseline.runs_here(name)]


def instruction_set() -> str:
    """The fastest usable instruction set, unless CHARCNN_CPU names another."""
    usable = usable_instruction_sets()
    name = os.environ.get("CHARCNN_CPU") or usable[0]
    if name not in usable:
        raise ValueError(f"CHARCNN_CPU: expected one of {', '.join(usable)}, received {name!r}")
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


def launch(kernel: str, device: torch.device, arguments: tuple, bf16: bool = False) -> Any:
    """Run a kernel. `arguments` lists the fields of its struct in csrc/<op>.h."""
    return getattr(cpu(), kernel)((torch.get_num_threads(), bf16, 0, True), arguments)


def describe() -> dict[str, Any]:
    """What was built, and what is in use."""
    return {
        "torch": str(torch.__version__),
        "cpu_built": [name for name in INSTRUCTION_SETS if is_built(name)],
        "cpu_in_use": instruction_set(),
        "cpu_bf16": has_bf16(),
        "openmp": cpu().has_openmp(),
        "threads": torch.get_num_threads() if cpu().has_openmp() else 1,
    }
