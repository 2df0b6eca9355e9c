"""Finds the compiled modules. setup.py runs this file too, so it imports nothing of the package."""

import hashlib
from functools import cache
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import ModuleType

REBUILD = "run `pip install -e .` in the charcnn_ext checkout"
STAMP = "sources.sha256"

_MODULES = Path(__file__).parent / "_native"
_SOURCES = Path(__file__).parent.parent / "csrc"


class ExtensionError(ImportError):
    """A compiled module is missing or out of date."""


@cache
def source_hash() -> str:
    paths = sorted(p for p in _SOURCES.rglob("[!.]*") if p.suffix in (".h", ".cpp", ".cu", ".cuh"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def is_built(backend: str) -> bool:
    return (_MODULES / backend / f"kernels{EXTENSION_SUFFIXES[0]}").exists()


def load(backend: str) -> ModuleType:
    if not is_built(backend):
        raise ExtensionError(f"charcnn_ext's {backend} kernels are not built: {REBUILD}")
    # Only a checkout has sources that can change after the build.
    stamp, in_checkout = _MODULES / STAMP, (_SOURCES / "char_conv.h").exists()
    if in_checkout and not (stamp.exists() and stamp.read_text() == source_hash()):
        raise ExtensionError(f"charcnn_ext's kernels are older than their sources: {REBUILD}")
    return import_module(f"charcnn_ext._native.{backend}.kernels")
