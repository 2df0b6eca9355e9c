import os
from pathlib import Path

import contract
import pytest
import shim
import torch

from charcnn_ext.ops import native


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


GPU = pytest.param("gpu", marks=pytest.mark.gpu)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def _use_kernels(path, monkeypatch):
    forget_cpu_module = native.cpu.cache_clear
    if path == "shim":
        shim.install(monkeypatch)
    elif path == "gpu":
        assert not native.cuda_obstacle(0)
        monkeypatch.setattr(contract, "DEVICE", "cuda")
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # for a strict reference
    elif path in native.usable_instruction_sets():
        monkeypatch.setenv("CHARCNN_CPU", path)
    else:
        pytest.skip(f"{path} is not built, or this processor lacks it")
    forget_cpu_module()
    yield path
    forget_cpu_module()


@pytest.fixture(params=native.INSTRUCTION_SETS)
def cpu_path(request, monkeypatch):
    """Runs a test on each build of the CPU kernels."""
    yield from _use_kernels(request.param, monkeypatch)


@pytest.fixture(params=["shim", GPU])
def cuda_path(request, monkeypatch):
    """Runs a test on the CUDA kernels: under the host shim, and on a GPU."""
    yield from _use_kernels(request.param, monkeypatch)


@pytest.fixture
def gpu_device(cuda_path, monkeypatch):
    """The device on which the ops choose as they do on a GPU."""
    if cuda_path == "shim":
        shim.act_as_gpu(monkeypatch)
    return contract.DEVICE


@pytest.fixture(params=[*native.INSTRUCTION_SETS, "shim", GPU])
def kernel_path(request, monkeypatch):
    """Runs a test on every build of an op's kernels."""
    yield from _use_kernels(request.param, monkeypatch)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def set_default_dtype():
    before = torch.get_default_dtype()
    yield torch.set_default_dtype
    torch.set_default_dtype(before)


@pytest.fixture
def test_data():
    """The optional folder of corpora and ELMo files."""
    if "CHARCNN_TEST_DATA" not in os.environ:
        pytest.skip("CHARCNN_TEST_DATA is not set")
    return Path(os.environ["CHARCNN_TEST_DATA"])
