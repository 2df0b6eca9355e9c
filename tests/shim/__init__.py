"""The CUDA kernels' own source, built for the host and called in place of the CPU kernels."""

import contextlib
import ctypes
import hashlib
import importlib.util
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

from charcnn_ext.nn import lstm, output_layer
from charcnn_ext.ops import char_conv, cluster_softmax, dispatch, highway, native

HERE = Path(__file__).parent.resolve()
CSRC = HERE.parents[1] / "csrc"
SOURCES = sorted([*CSRC.glob("cuda/*"), *CSRC.glob("*.*"), *HERE.glob("*.[ch]*")])


def _compile(library):
    import pybind11

    includes = HERE, CSRC, pybind11.get_include(), sysconfig.get_path("include")
    common = [
        *("g++", "-std=c++17", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wno-unknown-pragmas"),
        *("-DCHARCNN_CUDA", '-DCHARCNN_ARCHITECTURES="host"', *(f"-I{path}" for path in includes)),
    ]
    # The second flag keeps loops from becoming calls of memset, whose accesses nothing would see.
    watched = ["-fsanitize=thread", "-fno-tree-loop-distribute-patterns", "-O2", "-xc++"]
    flags = {CSRC / "bindings.cpp": ["-O0"], HERE / "machine.cpp": ["-O2"]}
    flags |= dict.fromkeys(CSRC.glob("cuda/*.cu"), watched)
    with tempfile.TemporaryDirectory(dir=library.parent) as folder, ThreadPoolExecutor() as pool:
        run = partial(subprocess.run, cwd=folder, check=True)
        list(pool.map(run, [[*common, *own, "-c", source] for source, own in flags.items()]))
        run(["g++", "-shared", *Path(folder).glob("*.o"), "-o", "kernels.so"])
        Path(folder, "kernels.so").replace(library)


@cache
def _load():
    """The kernels as a Python module, and the same library for the shim's own controls."""
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the host shim for the CUDA kernels needs Linux and g++")
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, SOURCES))).hexdigest()[:16]
    library = CSRC.parent / "build" / "shim" / f"{digest}{sysconfig.get_config_var('EXT_SUFFIX')}"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        _compile(library)
    spec = importlib.util.spec_from_file_location("shim.kernels", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module, ctypes.CDLL(library)


def launch(kernel, arguments):
    """Run a CUDA kernel, which may touch only its workspace and these tensors."""
    module, controls = _load()
    tensors = []

    def allow(tensor):
        tensors.append(tensor)
        controls.shim_add_buffer(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes))
        return tensor.data_ptr()

    def allocate(size):
        return allow(torch.full((size,), 255, dtype=torch.uint8))  # NaN as a float, -1 as an int

    controls.shim_forget_buffers()
    for tensor in filter(torch.is_tensor, tree_leaves(arguments)):
        allow(tensor)
    context = 1, False, 0, torch.are_deterministic_algorithms_enabled(), allocate
    getattr(module, kernel)(context, arguments)


class _Kernels:
    """Stands for the CPU module. What has no CUDA kernel, float64 included, stays on the CPU."""

    def __init__(self, cpu):
        self.cpu = cpu

    def __getattr__(self, name):
        def call(context, arguments):
            tensors = filter(torch.is_tensor, tree_leaves(arguments))
            if any(tensor.dtype == torch.float64 for tensor in tensors):
                return getattr(self.cpu, name)(context, arguments)
            return launch(name, arguments)

        return call if hasattr(_load()[0], name) else getattr(self.cpu, name)


def install(monkeypatch):
    _load()
    monkeypatch.setattr(native, "cpu", partial(_Kernels, native.cpu()))
    monkeypatch.setattr(char_conv, "meets_cpu_kernels", lambda x: x.dtype == torch.float64)
    for op in (char_conv, cluster_softmax, highway):
        monkeypatch.setattr(op, "widen", lambda tensor: tensor)


def act_as_gpu(monkeypatch):
    """Only the ops with CUDA kernels use kernels, and nothing checks ids on the host."""

    def uses_kernels(tensor, cuda=False):
        return not dispatch._wants_reference() and (cuda or not tensor.is_floating_point())

    def uses_half_precision(weight):
        return not dispatch._wants_reference() and torch.is_autocast_enabled("cpu")

    for module in (dispatch, lstm):
        monkeypatch.setattr(module, "uses_kernels", uses_kernels)
        monkeypatch.setattr(module, "uses_half_precision", uses_half_precision)
    monkeypatch.setattr(native, "bf16_multiprocessors", lambda device: 132)
    monkeypatch.setattr(output_layer, "check_range", lambda *_: None)


@contextlib.contextmanager
def without_barrier(path, line):
    ignore = _load()[1].shim_ignore_barrier
    ignore(bytes(path), line)
    try:
        yield
    finally:
        ignore(b"", 0)


@contextlib.contextmanager
def only_last_blocks(count):
    limit = _load()[1].shim_limit_blocks
    limit(count)
    try:
        yield
    finally:
        limit(-1)
